"""Random numbers: Philox itself, the distributions, and the link to torch's generators."""

import pytest
import torch
from support import DATA_TYPES, assert_close, assert_equal, define, dtype_name, execute, run, run_on_reference, sample

from nvfuser import DataType, _random
from nvfuser._support import philox

# Random123's known answers for Philox4x32-10: counter, key, output.
KNOWN_ANSWERS = [
    ([0] * 4, [0] * 2, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
    ([0xFFFFFFFF] * 4, [0xFFFFFFFF] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    (
        [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
        [0xA4093822, 0x299F31D0],
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ),
]


@pytest.mark.parametrize(("counter", "key", "expected"), KNOWN_ANSWERS)
def test_philox_gives_the_known_answers(counter, key, expected):
    seed, offset, position = torch.tensor([*key, *counter]).to(torch.int32).view(torch.int64)
    assert philox.words(seed, offset, position).tolist() == expected


def test_a_kernel_gives_the_known_answer():
    outputs = run(lambda ops: ops.uniform(0.0, 1.0, [4], rng_seed=0, rng_offset=0), [])
    assert_close(outputs, (torch.tensor(KNOWN_ANSWERS[0][2]) + 0.5) / 2**32, rtol=2e-7, atol=0)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=dtype_name)
def test_kernels_and_the_reference_draw_the_same_distributions(dtype):
    def body(ops, rows, seed, offset):
        state = {"rng_seed": seed, "rng_offset": offset, "dtype": DATA_TYPES[dtype]}
        shape = [rows, 211]
        return ops.uniform(0, 1, shape, **state), ops.uniform(-2, 6, shape, **state), ops.normal(3, 2, shape, **state)

    inputs = [101, -(2**62) - 5, 2**40 + 3]
    (unit, wide, normal), expected = run(body, inputs), run_on_reference(body, inputs)
    assert_equal(unit, expected[0])
    assert_close([wide, normal], expected[1:])
    assert 0 <= unit.min() <= unit.max() < 1
    assert -2 <= wide.min() <= wide.max() < 6
    for values, mean, deviation in ((wide, 2, 8 / 12**0.5), (normal, 3, 2)):
        assert [each.item() for each in torch.std_mean(values.double())] == pytest.approx([deviation, mean], abs=0.08)


@pytest.mark.parametrize("evaluate", [run, run_on_reference])
def test_implicit_draws_count_from_0_after_seeding(evaluate):
    def explicit(ops, x):
        return [(ops.randn_like if n % 2 else ops.rand_like)(x, rng_seed=77, rng_offset=n) for n in range(4)]

    x = sample(5, 3)
    expected = evaluate(explicit, [x])
    for _ in range(2):
        torch.manual_seed(77)
        drawn = [each for _ in range(2) for each in evaluate(lambda ops, x: [ops.rand_like(x), ops.randn_like(x)], [x])]
        assert_equal(drawn, expected)


def test_restoring_the_cpu_generator_repeats_its_offsets():
    saved = torch.get_rng_state()
    states = [_random.next_state(-1, 3) for _ in range(500)]
    assert len({offset + draw for _, offset in states for draw in range(3)}) == 1500
    torch.set_rng_state(saved)
    assert [_random.next_state(-1, 3) for _ in range(500)] == states


def test_a_seed_above_the_signed_range():
    torch.manual_seed(2**64 - 1)
    assert _random.next_state(-1, 1) == (-1, 0)


@pytest.mark.gpu
def test_each_draw_advances_torchs_offset_by_4():
    x = sample(8)
    generator = torch.cuda.default_generators[x.device.index]
    before = generator.get_offset()
    run(lambda ops, x: [ops.rand_like(x), ops.randn_like(x)], [x])
    assert generator.get_offset() == before + 8


@pytest.mark.gpu
def test_a_draw_leaves_cudnns_dropout_state_alone():
    layer, x = torch.nn.LSTM(8, 8, 2, dropout=0.3).cuda(), sample(4, 2, 8)
    generator = torch.cuda.default_generators[x.device.index]
    layer(x)
    run(lambda ops, x: ops.rand_like(x), [x])
    before = generator.get_offset()
    layer(x)
    assert generator.get_offset() == before  # a new state would draw its seed


@pytest.mark.gpu
def test_each_replay_of_a_graph_draws_afresh():
    x = sample(64)
    fd, graph = define(lambda ops, x: ops.rand_like(x), [x]), torch.cuda.CUDAGraph()
    execute(fd, [x])
    with torch.cuda.graph(graph):
        (output,) = fd.execute([x])
    graph.replay()
    first = output.clone()
    graph.replay()
    assert not torch.equal(first, output)


def test_mistakes_are_named():
    with pytest.raises(RuntimeError, match="uniform: expected a floating dtype, but got Int"):
        define(lambda ops: ops.uniform(0, 1, [2], dtype=DataType.Int), [])
    with pytest.raises(RuntimeError, match="normal: expected both rng_seed and rng_offset"):
        define(lambda ops: ops.normal(0, 1, [2], rng_seed=1), [])


def test_nvrtc_accepts_every_distribution():
    inputs = [torch.empty(9, 64, dtype=dtype) for dtype in (torch.float64, torch.float32, torch.float16)]
    fd = define(lambda ops, *xs: [draw(x) for x in xs for draw in (ops.rand_like, ops.randn_like)], inputs)
    assert all(kernel.cubin for kernel in fd.compile_for(inputs).kernels)


# With the seed 0, the fourth word at this offset is so large that it rounds up to 1, and so gives 0.
WRAPPING_OFFSET = 11031643


@pytest.mark.parametrize("name", ["lt", "le", "gt", "ge"])
def test_a_draw_that_is_only_compared_gives_the_same_answers(name):
    def draw(ops):
        return ops.uniform(0, 1, [12], rng_seed=0, rng_offset=WRAPPING_OFFSET)

    (values,) = run_on_reference(draw, [])
    assert values[3] == 0
    near = torch.stack([values[:2].nextafter(torch.tensor(side)) for side in (0.0, 1.0)]).flatten()
    for bound in *values[:2].tolist(), *near.tolist(), 0.0, 1e-30, 0.1, 1.0, -1.0, float("nan"):
        fd = define(lambda ops, bound=bound: getattr(ops, name)(draw(ops), bound), [])
        assert_equal(execute(fd, []), getattr(values, name)(bound))
        assert not 0 < bound < 1 or "uniform_float" not in fd.compile_for([]).kernels[0]._text
