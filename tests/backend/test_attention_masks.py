"""What is proved of a mask. Each claim is also checked on the mask itself, at several sizes."""

import math

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from nvfuser._backend.attention.masks import Proved, prove
from nvfuser._backend.decompose.decompositions import decompositions

LEAST = torch.finfo(torch.float32).min
NOTHING, CAUSAL, SHOWS_ALL = Proved(), Proved(is_causal=True), Proved(changes_nothing=True)


def packed(x, i, j, step=1):
    positions = (j * step).expand(x.shape[0], -1)
    starts = (torch.diff(positions, prepend=positions[:, :1] - 1) != 1).cumsum(-1)
    batch, i = torch.arange(x.shape[0])[:, None, None], i[None]
    return i.new_ones((), dtype=torch.bool) & (j <= i) & (starts[batch, i] == starts[batch, j[None, None]])


def ones(x, **options):
    return torch.ones(x.shape[1], x.shape[1], **options)


def overwritten(x, i, j):
    mask = j <= i
    mask[2] = True
    return mask


# They take data of [batch, length, length], a column of the queries' positions, and a vector of the keys'.
MASKS = {
    "comparison": (lambda x, i, j: j <= i, CAUSAL),
    "negated": (lambda x, i, j: ~(j - i > 0), CAUSAL),
    "shifted_alike": (lambda x, i, j: 2 * (j + x.shape[0]) < 2 * (i + x.shape[0]) + 2, CAUSAL),
    "tril": (lambda x, i, j: ones(x, dtype=torch.bool).tril(), CAUSAL),
    "transposed_triu": (lambda x, i, j: ones(x).triu().t().bool(), CAUSAL),
    "triu_of_infinity": (lambda x, i, j: (ones(x) * -math.inf).triu(1), CAUSAL),
    "filled": (lambda x, i, j: torch.zeros_like(x).masked_fill_(ones(x).tril() == 0, -math.inf), CAUSAL),
    "least_float": (lambda x, i, j: (1.0 - (j <= i).float()) * LEAST, CAUSAL),
    "literal": (lambda x, i, j: torch.where(j <= i, torch.tensor(0.0), LEAST), CAUSAL),
    "one_packed_sequence": (packed, CAUSAL),
    "always_true": (lambda x, i, j: (i >= 0).expand(x.shape), SHOWS_ALL),
    "in_range": (lambda x, i, j: (j < x.shape[1]) | (x > 0), SHOWS_ALL),
    "zeros": (lambda x, i, j: torch.where(i >= 0, torch.zeros_like(x), LEAST), SHOWS_ALL),
    "strict": (lambda x, i, j: j < i, NOTHING),
    "one_ahead": (lambda x, i, j: j <= i + 1, NOTHING),
    "anticausal": (lambda x, i, j: j >= i, NOTHING),
    "window": (lambda x, i, j: (j <= i) & (j > i - 8), NOTHING),
    "short_keys": (lambda x, i, j: (j < 8) & (i >= 0), Proved(repeated_axes=(-2,))),
    "prefix": (lambda x, i, j: (j <= i) | (j < 2), NOTHING),
    "blocks": (lambda x, i, j: j // 2 <= i // 2, NOTHING),
    "overwritten": (overwritten, NOTHING),
    "many_packed_sequences": (lambda x, i, j: packed(x, i, j, 2), NOTHING),
    "added_ones": (lambda x, i, j: ones(x).tril(), NOTHING),
    "mild": (lambda x, i, j: (j > i) * -1e4, NOTHING),
    "nan_where_shown": (lambda x, i, j: (j > i) * -math.inf, NOTHING),
    "wrapping": (lambda x, i, j: (j * 40).to(torch.int8) <= (i * 40).to(torch.int8), NOTHING),
    "overflowing": (lambda x, i, j: j * 2**61 <= i * 2**61, NOTHING),
    "rounded": (lambda x, i, j: (j + 300).bfloat16() <= (i + 300).bfloat16(), NOTHING),
    "padded": (lambda x, i, j: (j <= i) & (x[:, :1] > 0), NOTHING),
    "random": (lambda x, i, j: torch.rand_like(x[:1].expand(x.shape)) > 0.5, NOTHING),
    "by_batch": (lambda x, i, j: j <= i + torch.arange(x.shape[0])[:, None, None], NOTHING),
    "only_padded": (lambda x, i, j: (i >= 0) & (x[:, :1] > 0), Proved(repeated_axes=(-2,))),
    "shared_bias": (
        lambda x, i, j: torch.where((j <= i).expand(x.shape), x[0].t(), LEAST),
        Proved(repeated_axes=(-3,)),
    ),
}


@pytest.fixture(autouse=True)
def _cpu_counts_as_a_gpu(monkeypatch):
    """Ops such as `tril` and `zeros_like` are decomposed only on a device that runs kernels."""
    monkeypatch.setenv("NVFUSER_ENABLE", "emulate")


def building(name):
    return lambda x: MASKS[name][0](x, torch.arange(x.shape[1])[:, None], torch.arange(x.shape[1]))


def proved(name, mode):
    function = torch.func.functionalize(building(name))
    traced = make_fx(function, decompositions(), tracing_mode=mode)(torch.randn(3, 6, 6))
    x = traced.graph.find_nodes(op="placeholder")[0].meta["val"]
    guards = len(x.fake_mode.shape_env.guards)
    result = prove(traced.graph.output_node().all_input_nodes[0], x.shape[1], x.shape[1], traced)
    assert len(x.fake_mode.shape_env.guards) == guards
    return result, traced.code


@pytest.mark.parametrize("name", MASKS)
def test_for_every_size(name):
    claim = MASKS[name][1]
    found, code = proved(name, "symbolic")
    assert found == claim, code
    facts = []
    for length in 6, 12:
        mask = building(name)(torch.randn(3, length, length))
        shows, hides = (mask, ~mask) if mask.dtype == torch.bool else (mask == 0, mask <= LEAST)
        facts.append([shows.all(), torch.where(torch.ones(length, length).tril().bool(), shows, hides).all()])
        assert all((mask == mask.narrow(axis, 0, 1)).all() for axis in claim.repeated_axes)
    assert torch.tensor(facts).all(0).tolist() == [claim.changes_nothing, claim.is_causal]


@pytest.mark.parametrize(("name", "claim"), [("window", CAUSAL), ("short_keys", SHOWS_ALL), ("overflowing", NOTHING)])
def test_for_one_size(name, claim):
    assert proved(name, "fake")[0] == claim
