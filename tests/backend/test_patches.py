"""A convolution over patches that do not overlap becomes a product."""

import pytest
import torch
from support import assert_close, sample
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import nvfuser

from .comparing import assert_like_eager, compiled, left_to_torch, outcome, traced_graphs


def whole_numbers(*shape, dtype=torch.float16):
    """Sums of these are exact in any order."""
    return sample(*shape).mul(2).round().clamp(-1, 1).to(dtype).requires_grad_()


def embedding(x, weight, bias, **settings):
    convolve = getattr(functional, f"conv{x.ndim - 2}d")
    return convolve(x, weight, bias, **{"stride": weight.shape[2:]} | settings)


def tokens(x, weight, bias):
    return embedding(x, weight, bias).flatten(2).mT * 2


def inputs(image=(2, 3, 16, 24), window=(8, 8), dtype=torch.float16):
    return [whole_numbers(*shape, dtype=dtype) for shape in (image, (5, image[1], *window), (5,))]


def convolves(report):
    return any("convolution" in op for op in left_to_torch(report))


@pytest.mark.parametrize(
    "function", [embedding, tokens, lambda *given: checkpoint(tokens, *given, use_reentrant=False)]
)
@pytest.mark.parametrize(
    ("image", "window"),
    [((2, 3, 16, 24), (8, 8)), ((1, 3, 7, 18), (7, 9)), ((2, 2, 192), (64,)), ((2, 3, 4, 10, 6), (2, 5, 6))],
)
def test_results_and_gradients_are_eagers(function, image, window):
    assert not convolves(assert_like_eager(function, inputs(image, window), rtol=0, atol=0))


@pytest.mark.parametrize("changed", [[0], [1], [0, 1]])
def test_each_gradient_has_the_layout_of_eagers(changed):
    given = inputs()
    for place in changed:
        given[place] = given[place].detach().contiguous(memory_format=torch.channels_last).requires_grad_()
    assert not convolves(assert_like_eager(embedding, given, rtol=0, atol=0))
    ours, theirs = (outcome(each, given)[1][1] for each in (compiled(embedding), embedding))
    assert ours.stride() == theirs.stride()


@pytest.mark.parametrize("frozen", [[0], [1], [0, 1, 2]])
def test_only_some_gradients_are_wanted(frozen):
    given = [x.requires_grad_(place not in frozen) for place, x in enumerate(inputs(dtype=torch.bfloat16))]
    assert not convolves(assert_like_eager(tokens, given, rtol=0, atol=0))


def test_one_graph_serves_any_batch():
    function, before = compiled(tokens), traced_graphs()
    for batch in 2, 3, 5:
        given = inputs((batch, 3, 16, 24))
        with nvfuser.report() as report:
            assert_close(outcome(function, given), outcome(tokens, given), rtol=0, atol=0)
        assert not convolves(report)
    assert traced_graphs() - before == 2


@pytest.mark.parametrize(
    ("given", "settings"),
    [
        ({}, {"stride": 4}),
        ({}, {"padding": 4}),
        ({"image": (2, 3, 16, 16)}, {"dilation": 2}),
        ({"image": (2, 3, 17, 24)}, {}),
        ({"image": (2, 8, 16, 24)}, {}),
        ({"window": (4, 4)}, {}),
        ({"dtype": torch.float32}, {}),
    ],
    ids=str,
)
def test_other_convolutions_stay_with_torch(given, settings):
    assert convolves(assert_like_eager(lambda *each: embedding(*each, **settings), inputs(**given), rtol=0, atol=0))
