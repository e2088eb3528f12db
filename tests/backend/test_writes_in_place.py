"""Writes into part of an input cost what they write, and scatter-adds are generated."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, assert_equal, counting, sample

import nvfuser

from .comparing import assert_like_eager, compiled, leaf, left_to_torch


def indices(*values):
    return torch.tensor(values, device=DEVICE)


def cost(function, inputs, **options):
    """Compare with eager, and return the bytes that the kernels moved and the ops that torch ran."""
    ours, theirs = ([each.clone() if torch.is_tensor(each) else each for each in inputs] for _ in range(2))
    fast = compiled(function, fullgraph=True, **options)
    fast(*[each.clone() if torch.is_tensor(each) else each for each in inputs])
    version = ours[0]._version
    with nvfuser.report() as report, nvfuser.PythonProfiler() as profiler:
        results = fast(*ours)
    expected = function(*theirs)
    torch.testing.assert_close((results, ours), (expected, theirs))
    assert (ours[0]._version > version) == (theirs[0]._version > 0)
    return sum(each.input_bytes + each.output_bytes for each in profiler.profile.kernel_profiles), left_to_torch(report)


WRITES = [
    "cache.index_copy_(2, at, new * 2)",
    "cache[:, :, at] = new",
    "cache[:, :, at] += new",
    "cache.index_put_((at - 5, at - 7, at), new[0, 0], accumulate=True)",
    "cache.index_add_(2, at, new, alpha=2)",
    "cache.index_fill_(2, -at, 3)",
    "cache.scatter_(2, at[:, None].expand_as(new), new)",
    "cache[:, :, 7] = new[:, :, 0]",
    "cache[:1, :, 4:6] = new[:1]",
    "cache[:, 1:, 4:6] += new[:, :2]",
    "cache[1].index_copy_(1, at, new[0])",
    "cache.view(-1, 8)[at] = new[0, 0]",
    "cache.transpose(0, 2)[9].mul_(2)",
    "cache[:, :, 1:4] = cache[:, :, :3].clone()",
    "cache[0, 0].fill_diagonal_(2)",
    "cache[1, 2, :36].fill_diagonal_(2, wrap=True)",
    "cache[:, :2, 4:6, 0].fill_diagonal_(2)",
    "cache.diagonal(0, 2, 3).add_(1)",
    "cache.diagonal(-3, -1, 1)[:, 7:9].mul_(2)",
    "cache.diagonal(2, 1, 2)[..., :2] = new[:, 0].mT",
    "cache.as_strided((4, 3), (130, 2), 5).mul_(2).add_(1)",
    "cache[:, :, 4:6][new > 0] = 3",
]


@pytest.mark.parametrize("statement", WRITES)
def test_a_write_costs_what_it_writes(statement):
    scope = {}
    exec(f"def write(cache, at, new): {statement}", scope)
    cache, new = (sample(2, 3, length, 8, dtype=torch.int8).bfloat16() for length in (200, 2))
    moved, left = cost(scope["write"], [cache, indices(5, 4), new])
    assert moved <= 8 * new.nbytes
    assert not left


def test_a_write_with_dynamic_sizes_and_a_channels_last_input():
    def write(cache, at, new, start):
        cache.index_copy_(2, at, new)
        cache[:, :, start : start + 2] = new * 2

    cache, new = sample(2, 3, 200, 8).contiguous(memory_format=torch.channels_last), sample(2, 3, 2, 8)
    moved, left = cost(write, [cache, indices(5, 4), new, 17], dynamic=True)
    assert moved <= 5 * new.nbytes
    assert not left


def test_a_write_to_a_diagonal_serves_every_size():
    def write(x):
        x.diagonal(2).add_(1)
        x.diagonal(-3).mul_(2)

    assert cost(write, [sample(50, 60)], dynamic=True)[0] <= 4 * 50 * 4
    for shape in (40, 9), (9, 40), (6, 7):
        assert not cost(write, [sample(*shape)], dynamic=True)[1]


def test_a_diagonal_is_filled_wherever_the_input_starts():
    fast, ours = compiled(lambda x: x.fill_diagonal_(2) * 3), sample(3, 4, 4)
    theirs = ours.clone()
    for place in 0, 2, 1:
        assert_equal([fast(ours[place]), ours], [theirs[place].fill_diagonal_(2) * 3, theirs])


@pytest.mark.parametrize(
    "statement",
    [
        "x[mask] = 2",
        "x[mask] = row[0]",
        "x[mask[:, :, 0]] = row",
        "x[:, mask[0]] = x.new_ones(2, 1)",
        "x[:, mask[0, :, 0]] = row * 2",
        "x.index_put_((mask,), row[:1], accumulate=True)",
        "x.masked_fill_(mask[0], row[1])",
    ],
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_write_under_a_mask_is_one_pass(statement, dynamic):
    scope = {}
    exec(f"def write(x, mask, row): {statement}", scope)
    x, mask = sample(2, 30, 8), sample(2, 30, 8, dtype=torch.bool)
    moved, left = cost(scope["write"], [x, mask, sample(8)], dynamic=dynamic)
    assert moved <= 2 * x.nbytes + mask.nbytes + 64
    assert not left


def test_values_for_each_place_of_a_mask_keep_their_order():
    def write(x, mask, values):
        x.t().masked_scatter_(mask, values.t() * 2)

    def assign(x, mask, values):
        x[mask] = values

    mask = torch.arange(6, device=DEVICE) % 3 > 0
    assert not cost(write, [sample(6, 5), mask, sample(3, 7)])[1]
    assert_like_eager(assign, [sample(6, 5), mask, sample(4, 5)])
    assert_like_eager(lambda x, values: x.masked_scatter(mask, values).sin(), [leaf(5, 6), leaf(20)])


def test_a_mask_of_the_wrong_shape_is_refused():
    with pytest.raises((IndexError, RuntimeError), match="shape of the mask"):
        compiled(torch.index_put)(sample(4, 3), (sample(4, 1, dtype=torch.bool),), sample())


def test_torch_reads_a_cache_where_it_is():
    def layers(cache, at, x):
        for layer in range(3):
            keys = cache[layer].index_copy_(0, at, x + 1)
            x = (x @ keys.t()) @ keys / 1000
        return x

    moved, left = cost(layers, [sample(3, 100, 8), indices(5), sample(1, 8)])
    assert moved < 1000
    assert left == {"aten.mm"}


def test_keys_and_values_in_one_allocation_are_each_written_in_place():
    def attend(keys, values, at, x):
        keys.index_copy_(0, at, x + 1)
        values.index_copy_(0, at, x @ keys.t() @ values)
        return x @ keys.t() @ values

    ours, at, x = sample(2, 100, 8, dtype=torch.int8).float(), indices(5), sample(1, 8).sign()
    theirs = ours.clone()
    with nvfuser.report() as report:
        result = compiled(attend)(*ours, at, x)
    torch.testing.assert_close([result, ours], [attend(*theirs, at, x), theirs])
    assert left_to_torch(report) == {"aten.mm"}


@pytest.mark.parametrize("is_input", [True, False])
def test_a_loop_over_rows_makes_few_passes(is_input):
    def update(x):
        x = x if is_input else x.clone()
        for row in range(len(x)):
            x[row].add_(row)
        return None if is_input else x

    x = sample(20, 64)
    assert cost(update, [x], dynamic=False)[0] <= (2 if is_input else 4) * x.nbytes


def reads_the_old_value_late(x, at, new):
    updated = x.index_copy(0, at, new)
    product = updated @ x.t()
    x.copy_(updated)
    return product


def returns_its_own_copy(x, at, new):
    updated = x.index_copy(0, at, new)
    x.copy_(updated)
    x[0] = 1
    return updated


def reads_an_earlier_stage_late(x, at, new):
    first = x.index_copy(0, at, new)
    second = first.index_fill(0, at, 2)
    product = second @ first.t()
    x.copy_(second)
    return product


def writes_two_inputs_from_each_other(x, at, new):
    x[0] = new[1]
    new[1] = x[2]
    x[1:3] = (new @ x.t())[:, :4]
    new[0] = x[1]


@pytest.mark.parametrize(
    "function",
    [reads_the_old_value_late, returns_its_own_copy, reads_an_earlier_stage_late, writes_two_inputs_from_each_other],
)
def test_a_value_is_not_overwritten_while_it_is_needed(function):
    assert_like_eager(function, [sample(6, 4), indices(5, 0), sample(2, 4)])


def test_a_static_cache_of_a_language_model_is_written_in_place():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=1, vocab_size=16, **sizes)
    model = transformers.LlamaForCausalLM(config).to(DEVICE).eval()

    @torch.no_grad()
    def decode(step):
        cache = transformers.StaticCache(config=config, max_cache_len=2048)
        model(indices(1, 2, 3)[None], past_key_values=cache, cache_position=indices(0, 1, 2))
        with nvfuser.report() as report, nvfuser.PythonProfiler() as profiler:
            logits = step(indices(4)[None], past_key_values=cache, cache_position=indices(3)).logits
        return [logits, cache.layers[0].keys, cache.layers[0].values], report, profiler

    (ours, report, profiler), (theirs, *_) = decode(compiled(model, fullgraph=True)), decode(model)
    torch.testing.assert_close(ours, theirs)
    assert sum(each.output_bytes for each in profiler.profile.kernel_profiles) < ours[1].nbytes / 4
    assert not any("index" in op or "copy" in op for op in left_to_torch(report))


addresses = []


@torch.library.custom_op("writes_in_place::bump", mutates_args=["x"])
def bump(x: torch.Tensor) -> torch.Tensor:
    addresses.append(x.data_ptr())
    return x.add_(1).sum()


@bump.register_fake
def _(x):
    return x.new_empty(())


def test_a_custom_op_gets_the_input_that_it_writes():
    def twice(x):
        before = x * 2
        return before, bump(x), x * 3, bump(x), x.t() * 4

    x = sample(5, 3)
    expected = twice(theirs := x.clone())
    addresses.clear()
    torch.testing.assert_close([*compiled(twice)(x), x], [*expected, theirs])
    assert addresses == [x.data_ptr()] * 2
    assert x._version > 0


@torch.library.custom_op("writes_in_place::bump_both", mutates_args=["x", "y"])
def bump_both(x: torch.Tensor, y: torch.Tensor) -> None:
    addresses.extend([(x.data_ptr(), x.stride()), (y.data_ptr(), y.stride())])
    x.add_(1)
    y.mul_(2)


@pytest.mark.parametrize(
    "statement",
    [
        "bump(x[3]); bump(x[:, 1:3])",
        "x[0] = 1; bump(x.t()); bump(x.diagonal()[1:]); x[1] += x[2]",
        "bump(x.view(-1)[5:9])",
        "bump_both(x[1], y[:, 2])",
        "bump_both(x[1], x[:, 2])",
        "bump_both(x[:2], x[2:])",
    ],
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_custom_op_gets_the_views_that_it_writes(statement, dynamic):
    scope = {"bump": bump, "bump_both": bump_both}
    exec(f"def write(x, y): before = x * 2; {statement}; return before, x + y", scope)
    inputs, outcomes = [sample(4, 4), sample(4, 4)], []
    for function in scope["write"], compiled(scope["write"], dynamic=dynamic):
        originals = [each.clone() for each in inputs]
        addresses.clear()
        outcomes.append(([*function(*inputs), *(each.clone() for each in inputs)], list(addresses)))
        torch._foreach_copy_(inputs, originals)
    assert_equal(outcomes[1][0], outcomes[0][0])
    assert outcomes[1][1] == outcomes[0][1]


def test_a_custom_op_gets_the_copy_that_the_program_made():
    def function(x):
        column = x[:, 1].clone()
        bump(column)
        x[:, 1] = column

    x = sample(4, 4)
    addresses.clear()
    compiled(function)(x)
    assert addresses != [x[:, 1].data_ptr()]


def test_a_custom_op_spares_a_view_whose_old_value_is_needed():
    def function(x, weight):
        y = x * 2
        old = y.clone()
        bump(y[1])
        return (old @ weight) + y

    assert_like_eager(function, [sample(4, 4), leaf(4, 4)])


@pytest.mark.parametrize("shape", [(), (5, 3)])
def test_a_custom_op_that_writes_a_new_tensor_changes_no_other(shape):
    def function(x):
        copy, first, second = x.clone(), torch.zeros_like(x), torch.zeros_like(x)
        return bump(copy), bump(first), copy + first + second, first

    assert_like_eager(function, [sample(*shape)])


GRADIENTS = {
    "embedding": lambda table, at: F.embedding(at, table, padding_idx=2) * 2,
    "embedding_by_frequency": lambda table, at: F.embedding(at, table, scale_grad_by_freq=True),
    "index": lambda table, at: table[at.flatten() - 3].exp(),
    "gather": lambda table, at: table.gather(0, at),
    "index_select": lambda table, at: table.index_select(0, at[0]),
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_the_gradient_of_a_lookup_is_generated(name):
    at = torch.randint(7, (6, 4), device=DEVICE)
    assert not left_to_torch(assert_like_eager(GRADIENTS[name], [leaf(7, 4), at]))


@pytest.mark.parametrize("rows", [3000, 9000])
@pytest.mark.parametrize("look_up", [lambda table, at: F.embedding(at, table), lambda table, at: table[at]])
def test_gradients_that_torch_sorts_for_are_reproducible(look_up, rows):
    table, at, weights = leaf(rows, 2), torch.randint(5, (4000,), device=DEVICE), sample(4000, 2)
    fast, order = compiled(look_up), torch.randperm(4000, device=DEVICE)
    first, second = (
        torch.autograd.grad(fast(table, at[each]), table, weights[each]) for each in (order, order.flip(0))
    )
    assert_equal(first, second)
    expected = torch.zeros_like(table).double().index_add(0, at, weights.double())
    torch.testing.assert_close(first[0], expected.float())


def test_the_gradient_of_a_small_table_is_a_reduction_of_few_launches():
    table = leaf(169, 3)
    result = compiled(lambda table, at: table[at] * 2)(table, torch.randint(169, (2401,), device=DEVICE))
    with counting() as counts:
        result.backward(torch.ones_like(result))
    assert counts["kernel_launches"] <= 3


def test_deterministic_mode_keeps_the_last_of_repeated_indices():
    def spread(base, at, values):
        return base.index_put((at,), values * 2), base.scatter(0, at[:, None].expand_as(values), values)

    inputs = sample(8, 16), torch.randint(8, (600,), device=DEVICE), sample(600, 16)
    fast = compiled(spread)
    fast(*inputs)
    torch.use_deterministic_algorithms(True)
    try:
        assert_equal(fast(*inputs), spread(*(each.cpu() for each in inputs)))
    finally:
        torch.use_deterministic_algorithms(False)
