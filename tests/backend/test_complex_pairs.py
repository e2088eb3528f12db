"""Complex arithmetic between `view_as_complex` and `view_as_real` fuses, forward and backward."""

import pytest
import torch
from support import DEVICE, assert_close, edge_values, sample
from torch import view_as_complex, view_as_real
from torch.utils.checkpoint import checkpoint

import nvfuser

from .comparing import assert_like_eager, compiled, leaf, left_to_torch


def rotate(x, turns):
    pairs = view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    return view_as_real(pairs * turns.view(1, x.shape[1], 1, -1)).flatten(3).type_as(x)


def table(*shape):
    return sample(*shape, dtype=torch.complex64)


@pytest.mark.parametrize("wrap", [compiled, nvfuser.fuse], ids=["compile", "fuse"])
def test_a_rotary_embedding_is_one_kernel_each_way(wrap):
    inputs = [leaf(2, 5, 3, 8, dtype=torch.bfloat16), table(5, 4)]
    report = assert_like_eager(rotate, inputs, wrap=wrap, kernels=2, rtol=0.02, atol=0.02)
    assert not left_to_torch(report)


def test_sizes_may_vary(on_reference):
    function = compiled(rotate, dynamic=True)
    for length in 5, 7:
        inputs = [leaf(2, length, 3, 8), table(length, 4)]
        assert not left_to_torch(assert_like_eager(rotate, inputs, wrap=lambda _: function, kernels=...))


FORMS = {
    "polar": lambda z, w, angle: z * torch.polar(torch.ones_like(angle), angle),
    "parts": lambda z, w, angle: torch.complex(angle.cos(), z.imag) * w.conj() - z.real,
    "numbers": lambda z, w, angle: torch.sub(-z * 1j, w, alpha=2) * 0.5 + (1 - 2j),
    "real factor": lambda z, w, angle: angle * z + angle * 2j,
    "views": lambda z, w, angle: (z.t()[1:, None] * w.expand(2, -1, -1).permute(-1, 0, 1)[:-1])[..., 0].unsqueeze(-1),
    "copies": lambda z, w, angle: torch.cat([z.conj(), w.repeat(1, 2)[:, 1:]], -1).sum(0) * z.to(torch.cdouble)[0, :1],
    "transposed": lambda z, w, angle: z.t() * w.t(),
}


@pytest.mark.parametrize("form", FORMS)
def test_other_arithmetic_fuses_too(form, on_reference):
    def function(x, y, angle):
        return view_as_real(FORMS[form](view_as_complex(x), view_as_complex(y), angle))

    report = assert_like_eager(function, [leaf(3, 4, 2), leaf(3, 4, 2), leaf(3, 4)], kernels=...)
    assert not left_to_torch(report)


def test_turns_may_be_looked_up_or_conjugate(on_reference):
    def function(x, turns, positions):
        return rotate(x, turns[positions]), rotate(x, turns.conj()[:5]), rotate(x, turns.index_select(-2, positions))

    inputs = [leaf(2, 5, 3, 8), table(9, 4), torch.tensor([8, 0, 3, 3, 1], device=DEVICE)]
    assert not left_to_torch(assert_like_eager(function, inputs, kernels=...))
    x, turns = sample(2, 5, 3, 8), table(5, 4).conj()
    assert_close(compiled(rotate)(x, turns), rotate(x, turns))


def test_a_value_that_is_needed_as_complex_stays_with_torch(on_reference):
    def function(x, w):
        product = view_as_complex(x) * w
        return product, view_as_real(torch.fft.fft(product) * product)

    report = assert_like_eager(function, [leaf(3, 4, 2), table(4).requires_grad_()], kernels=..., rtol=1e-4, atol=1e-4)
    assert report.graphs[0].left["aten.mul", "it uses torch.complex64"] == 1
    assert "aten.mul" in report.graphs[0].fused


def test_a_view_of_an_input_stays_one(on_reference):
    def function(x, w):
        z = view_as_complex(x)
        z[0] *= w
        return view_as_real(z[1:])

    inputs = [sample(3, 4, 2), table(4)]
    assert_like_eager(function, inputs, kernels=...)
    assert compiled(function)(*inputs).data_ptr() == inputs[0][1].data_ptr()


def test_special_values_are_eagers(on_reference):
    values = edge_values(torch.float32).to(DEVICE)
    values = values[~(values.isfinite() & (values.abs() > 1e30))]  # whether these overflow depends on contraction
    x = torch.cartesian_prod(values, values)

    def function(x, factor):
        return view_as_real(view_as_complex(x)[:, None] * factor)

    assert_close(compiled(function)(x, values), function(x, values))


def test_checkpointing_saves_no_part(on_reference):
    def function(x, angle):
        return checkpoint(
            lambda x: rotate(x.sin(), torch.polar(angle.exp().detach(), angle)).sin(), x, use_reentrant=False
        )

    inputs, saved = [leaf(2, 5, 3, 8), sample(5, 4)], []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.data_ptr()) or x, lambda x: x):
        compiled(function)(*inputs)
    assert set(saved) == {each.data_ptr() for each in inputs}


def test_a_gradient_sees_an_input_as_it_was_before_a_write(on_reference):
    def function(x, z):
        result = view_as_real(view_as_complex(x) * z.clone())
        z.mul_(2)
        return result

    def on_a_copy(run):
        return lambda x, z: run(x, z * 1)  # a leaf cannot be written

    for z in table(3), table(3).requires_grad_():
        assert_like_eager(
            on_a_copy(function), [leaf(3, 2), z], wrap=lambda _: on_a_copy(compiled(function)), kernels=...
        )
