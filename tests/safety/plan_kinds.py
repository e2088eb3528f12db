"""Small cases that between them reach every kind of plan."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from attending import narrowed, up_to_position
from norms import softmax, standardize
from support import DEVICE, HAS_TMA, define, shrunken_target
from test_schedules import bind, output
from tiling import through_a_ring, tma_load, tma_store

import nvfuser_direct
from nvfuser import _C, DataType
from nvfuser_direct import MemoryType, ParallelType, schedule

VECTOR_BYTES = 16


def small_gpu(sm_count, cluster_size=1, **limits):
    return {"sm_count": sm_count, "cluster_size": cluster_size, "threads_per_block": 64, "threads_per_sm": 64, **limits}


def on_device(tensor):
    """A copy that no kernel has written, in whole vectors: a kernel may read all of the one that a tensor ends in."""
    spare = -tensor.numel() % (VECTOR_BYTES // tensor.element_size())
    return torch.cat([tensor.flatten(), tensor.new_zeros(spare)]).to(DEVICE)[: tensor.numel()].view(tensor.shape)


@dataclass
class Case:
    #: A pattern for the description of its plan.
    words: str
    body: Callable
    #: The sizes of a Float tensor, or a function that makes a tensor.
    operands: list
    limits: dict = field(default_factory=dict)

    def inputs(self):
        torch.manual_seed(0)
        return [on_device(each() if callable(each) else torch.randn(each)) for each in self.operands]

    def definition(self, inputs, **options):
        options |= {"target": shrunken_target(**self.limits)} if self.limits else {}
        return define(self.body, inputs, **options)

    def run(self, definition, inputs):
        torch.manual_seed(0)
        return definition.execute(inputs)

    @property
    def fits_the_device(self):
        """A shrunken target is an H100's."""
        return DEVICE == "cpu" or not self.limits or torch.cuda.get_device_capability() >= (9, 0)


@dataclass
class ByHand(Case):
    #: The result in torch.
    formula: Callable | None = None

    def definition(self, inputs):
        with nvfuser_direct.FusionDefinition() as fd:
            self.body(fd, *map(fd.from_pytorch, inputs))
        return fd

    def run(self, definition, inputs):
        return definition.manual_execute(inputs)


class ByTma(ByHand):
    @property
    def fits_the_device(self):
        return HAS_TMA


@dataclass
class LargeProduct(Case):
    #: The planner's best candidate that has these choices is taken.
    choices: dict = field(default_factory=dict)

    def definition(self, inputs, **options):
        options |= {"matmul_expr_eval": False}
        executor = super().definition(inputs, **options)._executor
        candidates = executor.candidates(inputs, shrunken_target(**self.limits))
        constraints = _C.Constraints()
        constraints.fix(
            next(
                each for each in candidates if all(getattr(each, name) == value for name, value in self.choices.items())
            )
        )
        return super().definition(inputs, constraints=constraints, **options)

    @property
    def fits_the_device(self):
        return DEVICE == "cpu" or torch.cuda.get_device_capability() == (9, 0)


class General(Case):
    def definition(self, inputs, **options):
        choices = super().definition(inputs, **options)._executor.candidates(inputs, _C.Target("sm_80"))[0]
        choices.most_threads = 512
        constraints = _C.Constraints()
        constraints.fix(choices)
        return super().definition(inputs, constraints=constraints, **options)


class InPlace(Case):
    def definition(self, inputs):
        with nvfuser_direct.FusionDefinition() as fd:
            x = fd.from_pytorch(inputs[0])
            fd.add_output(self.body(fd.ops, x), x)
        return fd

    def run(self, definition, inputs):
        target = on_device(inputs[0].cpu())
        definition.execute([target])
        return [target]


def norms(axis):
    return lambda ops, x: [softmax(ops, x, axis), standardize(ops, x, [axis])]


def read_back(ops, a, b, x):
    total = ops.add(a, b)
    return [total, ops.sub(ops.mul(total, x), ops.max(ops.mul(total, x), [1], True))]


def rows_and_columns(ops, grad, x):
    along = ops.max(ops.mul(grad, x), [1], True)
    return [ops.sub(grad, along), ops.sum(ops.mul(grad, along), [0])]


def moved(ops, x, y):
    return ops.pad(ops.cat([ops.slice(x, [0, 1], [9, 612]), y], 1), [3, 2])


def sum_through_shared_memory(fd, x):
    total = fd.ops.sum(x, [1])
    fd.add_output(total)
    x.cache_after().set_memory_type(MemoryType.shared)
    partial = total.split(1, 96).rfactor([1])
    partial.axis(0).parallelize(ParallelType.grid_x)
    partial.axis(2).parallelize(ParallelType.block_x)
    schedule.parallelize_like(partial)


def swizzled_tiles(fd, x):
    """The load's swizzle is 128 bytes wide and the store's 64, and the threads read by ldmatrix."""
    out = output(fd, fd.ops.cast(fd.ops.neg(x), DataType.BFloat16))
    load, result = tma_load(x), tma_store(out)
    fragments = load.cache_after(nvfuser_direct.LoadStoreOpType.load_matrix)
    schedule.transform_like(out.split(1, 64).split(0, 8).reorder({1: 2}))
    bind(load.split(3, 8).swizzle(2, 3), "grid_x", "serial", "tma", "tma", "tma")
    bind(out.split(3, 32).reorder({3: 2}), "grid_x", "serial", "serial", "tma", "tma")
    result.split(3, 32).reorder({3: 2}).split(4, 8).split(3, 2).swizzle(3, 5)
    bind(result, "grid_x", "serial", "block_y", "serial", "serial", "serial", "block_x")
    (negated,) = result.definition().inputs()
    negated.set_memory_type(MemoryType.shared)
    for tensor in fragments, negated.definition().input(0), negated:
        tensor.split(3, 2).split(3, 4).split(3, 4).reorder({3: 2, 2: 3, 5: 4}).merge(5).merge(3)
        bind(tensor, "grid_x", "serial", "block_y", "block_x", "vectorize" if tensor is fragments else "serial")
    schedule.inline_at(out, 2)


def strided_boxes(fd, x):
    out = output(fd, fd.ops.neg(x))
    load, result = tma_load(x), tma_store(out)
    out.split(2, 32).split(1, 8).split(2, 2).split(0, 2).reorder({0: 0, 2: 1, 5: 2, 4: 3})
    schedule.transform_like(out)
    for tensor in load, out:
        bind(tensor, "grid_x", "serial", "serial", "block_y", "tma", "tma", "tma")
    bind(result, "grid_x", "serial", "serial", "block_y", "serial", "serial", "block_x")
    schedule.inline_most()


def ragged_end(fd, x):
    out = output(fd, fd.ops.neg(x))
    load, result = tma_load(x), tma_store(out)
    for tensor in load, result, out:
        bind(tensor.split(0, 128), "grid_x", "block_x" if tensor is result else "tma")


def ring(words, add_ring, threads):
    return ByTma(words, through_a_ring(add_ring, threads), [(3, 2500)] * 2, formula=torch.add)


def halves(*sizes):
    return lambda: torch.randn(sizes).bfloat16()


def permutation():
    return torch.randperm(300)


def each_and_its_sum(ops, *tensors):
    return [ops.neg(x) for x in tensors[:3]] + [ops.sum(x) for x in tensors[3:]]


def normed_product(ops, x, weight):
    return ops.linear(ops.cast(standardize(ops, x, [1]), DataType.BFloat16), weight)


def whole(*sizes):
    """Sums of products of such numbers are exact."""
    return lambda: torch.randint(-2, 3, sizes).bfloat16()


def with_residual(ops, residual, x, weight, bias):
    return ops.cast(ops.add(ops.relu(ops.linear(x, weight, bias)), residual), DataType.BFloat16)


def with_totals(ops, scale, a, b):
    y = ops.mul(ops.matmul(a, b), scale)
    return [ops.cast(y, DataType.BFloat16), ops.sum(y, [0]), ops.max(y, [1])]


def quantized_norm(ops, x):
    """It dequantises in a second kernel, since torch computes nothing of Float4."""
    values, scales = ops.nv_block_quantize(ops.rms_norm(x, [x.size(1)]))
    return [ops.cast(ops.segment_set(each), DataType.Float) for each in (values, scales)]


def quantized_groups(ops, x, offsets):
    """The groups are whole tiles, so their scales have no padding."""
    return ops.cast(ops.nv_grouped_block_quantize(x, offsets, offsets)[1], DataType.Float)


def attending(words, dtype, heads, keys, depth, limits):
    """Three queries share each head, and the last keys are hidden."""
    sizes = (3 * heads, 1), (heads, keys), (heads, keys)
    operands = [lambda each=each: torch.randn(1, *each, depth).to(dtype) for each in sizes]
    return Case(words, narrowed(up_to_position, dtype), [*operands, lambda: torch.tensor([keys - 22])], limits)


IN_REGISTERS, STREAMED = "rows stay in registers", "rows are streamed"
CLUSTER, GRID = r", each shared by \d+ blocks of a cluster", r", each shared by \d+ blocks of the grid"
NO_ROOM = {"shared_bytes_per_block": 2 << 10}

CASES = {
    "flat": Case("elements, in tiles", lambda ops, x: ops.cast(ops.silu(x), DataType.BFloat16), [halves(5003)]),
    "broadcast": Case("nothing is reduced", lambda ops, x, b: ops.add(x, b), [(9, 1001), (1001,)], small_gpu(2)),
    "moved": Case("nothing is reduced|in tiles", moved, [(9, 613), (9, 131)]),
    "long_cat": Case("in tiles", lambda ops, *each: ops.cat(list(each), 0), [(41 + 7 * i,) for i in range(6)]),
    "transposed": Case("transposed", lambda ops, a, b: ops.add(a, ops.permute(b, [1, 0])), [(67, 131), (131, 67)]),
    "gather": Case("in tiles", lambda ops, x, i: ops.gather(x, i, 0), [(300,), permutation]),
    "scatter": Case("2 kernels", lambda ops, x, i: ops.scatter(x, i, ops.neg(x), 0), [(300,), permutation]),
    "scatter_add": Case("2 kernels", lambda ops, x, i: ops.scatter_add(x, i, x, 0), [(300,), permutation]),
    "random": Case("in tiles", lambda ops, x: ops.add(ops.rand_like(x), ops.randn_like(x)), [(1001,)]),
    "scan": Case("3 rows of 5000", lambda ops, x: ops.cumsum(ops.abs(x), 1), [(3, 5000)]),
    "write_back": InPlace("written back", lambda ops, x: ops.permute(x, [1, 0]), [(36, 36)]),
    "rows_in_a_warp": Case(IN_REGISTERS, norms(1), [(37, 24)], small_gpu(1)),
    "rows_in_a_block": Case(IN_REGISTERS, norms(1), [(3, 1000)], small_gpu(1)),
    "general_rows": General("the kernel is general", norms(1), [(3, 400)]),
    "peeled_rows": Case("peeled", lambda ops, x, w: ops.layer_norm(x, [x.size(1)], w), [(9, 1023), (1023,)]),
    "rows_as_one_run": Case(
        "one run", lambda ops, x: ops.cast(softmax(ops, x), DataType.BFloat16), [halves(331, 13)], {"sm_count": 1}
    ),
    "transposed_rows": Case(
        IN_REGISTERS + ".* transposed",
        lambda ops, a, b: softmax(ops, ops.add(a, ops.permute(b, [1, 0]))),
        [(35, 131), (131, 35)],
        {"sm_count": 1},
    ),
    "rows_in_a_cluster": Case(IN_REGISTERS + CLUSTER, norms(1), [(3, 5000)], small_gpu(8, 8)),
    "streamed_rows": Case(STREAMED + "; chained .* online", norms(1), [(3, 5000)], small_gpu(1, **NO_ROOM)),
    "rows_streamed_by_a_cluster": Case(STREAMED + CLUSTER, norms(1), [(3, 10500)], small_gpu(6, 2)),
    "rows_streamed_by_a_grid": Case(STREAMED + GRID, norms(1), [(3, 5000)], small_gpu(9)),
    "staged_rows": Case("tiles wait", softmax, [(3, 20003)], small_gpu(2, shared_bytes_per_block=40 << 10)),
    "read_back": Case("read back", read_back, [(3, 20000)] * 3, small_gpu(2)),
    "columns_in_a_block": Case(IN_REGISTERS, norms(0), [(30, 40)], small_gpu(1)),
    "streamed_columns": Case(STREAMED, norms(0), [(1000, 39)], small_gpu(1)),
    "columns_streamed_by_a_cluster": Case(STREAMED + CLUSTER, norms(0), [(1000, 40)], small_gpu(6, 2)),
    "columns_streamed_by_a_grid": Case(STREAMED + GRID, norms(0), [(1000, 40)], small_gpu(9)),
    "regrouped": Case("16 rows of 3000", lambda ops, x: softmax(ops, x, 0), [halves(3000, 16)], {"sm_count": 8}),
    "two_steps": Case("3 kernels", lambda ops, x: standardize(ops, x, [0, 2, 3]), [(80, 16, 7, 7)], small_gpu(2, 8)),
    "column_totals": Case("partial sums of the columns", rows_and_columns, [(150, 72)] * 2, small_gpu(4)),
    "bundles": Case(
        "3 independent tasks", each_and_its_sum, [(5,), (7, 9), (1001,), (3,), (9001,), (77,)], small_gpu(1)
    ),
    "product": Case("reduces the input for itself", normed_product, [halves(3, 200), halves(37, 200)]),
    "product_in_a_cluster": Case(
        "a cluster of 2 shares",
        lambda ops, x, w: ops.linear(x, w),
        [halves(9, 2056), halves(12, 2056)],
        small_gpu(4, 2, shared_bytes_per_block=64 << 10),
    ),
    "matmul_in_a_cluster": LargeProduct(
        "3 tiles .* take turns .* a cluster of 2",
        with_residual,
        [whole(600, 136), whole(600, 200), whole(136, 200), whole(136)],
        {"sm_count": 4},
        {"epilogue_warps": 0, "cluster_down": 2, "bands": 2, "columns": 128},
    ),
    "matmul_with_reductions": LargeProduct(
        "3 tiles .* 8 warps run the epilogue",
        with_totals,
        [whole(600, 72), whole(600, 200), whole(200, 72)],
        {"sm_count": 2},
        {"epilogue_warps": 8, "cluster_down": 1, "cluster_across": 1, "bands": 1},
    ),
    "attention": attending("lanes each; keys that", torch.float32, 2, 75, 13, {}),
    "attention_in_a_cluster": attending("tensor cores; .* of a cluster", torch.bfloat16, 2, 203, 40, small_gpu(4, 4)),
    "attention_in_a_grid": attending("tensor cores; .* of the grid", torch.float16, 1, 1003, 72, small_gpu(3)),
    "quantized_norm": Case("block_amax", quantized_norm, [halves(48, 272)], small_gpu(2)),
    "quantized_groups": Case("block_amax", quantized_groups, [halves(256, 64), lambda: torch.tensor([0, 128]).int()]),
    "by_hand": ByHand("scheduled by hand", sum_through_shared_memory, [(5, 1000)], formula=lambda x: x.sum(1)),
    "tma_swizzles": ByTma("by hand", swizzled_tiles, [halves(24, 192)], formula=torch.neg),
    "tma_element_strides": ByTma("by hand", strided_boxes, [(3, 21, 40)], formula=torch.neg),
    "tma_ragged_end": ByTma("by hand", ragged_end, [(1001,)], formula=torch.neg),
    "pipelined_ring": ring("by hand", lambda load: load.circular_buffer(3), 64),
    "specialised_ring": ring(
        "by hand", lambda load: schedule.warp_specialize(load, 3, 1, ParallelType.block_x, (40, 232)), 256
    ),
}


def launch_each():
    for name, case in CASES.items():
        if case.fits_the_device:
            inputs = case.inputs()
            outputs = case.run(case.definition(inputs), inputs)
            if isinstance(case, ByTma):  # initcheck does not see TMA's stores, and would take them for missing
                torch.cuda.synchronize()
            else:
                assert all(each.cpu().isfinite().all() for each in outputs), name
            print(f"ran {name}", flush=True)


def launch_a_stray_read():
    memory = torch.ones(2048).to(DEVICE)
    # A storage that claims twice the memory that lies behind it.
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), memory.device, 2 * memory.nbytes)
    x = memory.new_empty(0).set_(storage)
    define(lambda ops, x: ops.neg(x), [x]).execute([x])[0].cpu()
