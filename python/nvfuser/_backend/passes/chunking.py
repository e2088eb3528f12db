"""Under a memory budget, making a wide product again in the backward graph, a chunk of its columns at a time.

So a language model holds neither its logits nor their gradient. Each chunk's gradient is the epilogue of its product,
and goes at once into the gradients of the input, the weight and the bias.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from operator import getitem
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg
from torch.utils.checkpoint import CheckpointPolicy

from ..common.rewriting import SAVES_MEMORY, call_like, erase_unused, forbid_recomputing, insert_traced, replace_storage
from ..common.settings import MEMORY_BUDGET
from ..common.tensors import estimate, example, is_always, written_by
from .columns import PRODUCTS, SIZES_AT, Columns, axis_after_sum, carriers
from .zeros import is_tangent

aten = torch.ops.aten

_WIDTH = 8192
_TILE = 256
_MOST_CHUNKS = 32
# With fewer rows the product is small beside its weight, which chunks would read once more.
_LEAST_ROWS = 128
# The elements in 16 bytes. Tensor cores are quick only on rows that start at a multiple of that.
_GRAIN = 8


def _has_mixed_product(a: Tensor) -> bool:
    """Whether torch can multiply these 16-bit matrices into float32."""
    if not a.is_cuda:
        return False
    if a.dtype == torch.float16:
        return not torch._C._get_cublas_allow_fp16_accumulation()
    return torch.cuda.get_device_capability(a.device) >= (8, 0)


def _mm_into(result: Tensor, a: Tensor, b: Tensor, adds: bool) -> None:
    if result.dtype != a.dtype and _has_mixed_product(a):
        aten.addmm.dtype_out(result, a, b, result.dtype, beta=int(adds), out=result)
    elif adds or result.stride(0) % _GRAIN == 0:
        result.addmm_(a.to(result.dtype), b.to(result.dtype), beta=int(adds))
    else:
        result.copy_(a.to(result.dtype) @ b.to(result.dtype))


# Fused adds or slices would all be gathered into one late fusion, and every chunk's result would live until then.
_LIBRARY = torch.library.Library("nvfuser", "FRAGMENT")  # type: ignore[no-untyped-call]
_LIBRARY.define("mm_into(Tensor(a!) result, Tensor a, Tensor b, bool adds) -> ()")  # type: ignore[no-untyped-call]
_LIBRARY.impl("mm_into", _mm_into, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
_MM_INTO = torch.ops.nvfuser.mm_into.default


def budget_of(graph: Graph) -> float:
    """Newer versions of torch also take a budget for a region of the program, which must cover a graph."""
    annotation_of = getattr(torch.fx.traceback, "_get_memory_budget_annotation", None)
    annotations = map(annotation_of, graph.nodes) if annotation_of else ()
    return float(next((each for each in annotations if each is not None), MEMORY_BUDGET()))


def _is_wide(product: Node) -> bool:
    result = example(product)
    if result is None or result.dtype not in (torch.float16, torch.bfloat16):
        return False
    (rows, count), depth = result.shape, example(product.all_input_nodes[-1]).shape[0]
    if not isinstance(count, int) or (isinstance(rows, int) and rows < _LEAST_ROWS):
        return False
    # A chunk and the float32 sums must take less than the whole.
    return count >= 2 * _WIDTH and count > _WIDTH + 2 * estimate(depth)


def _wide_products(graph: Graph) -> Iterator[Columns]:
    seen: set[Node] = set()
    for product in [each for op in PRODUCTS for each in graph.find_nodes(op="call_function", target=op)]:
        if product not in seen and _is_wide(product) and (columns := Columns.of(product)):
            seen.update(columns.axes, columns.ends)
            yield columns


def _with_dependents(nodes: Iterable[Node]) -> set[Node]:
    found = set(waiting := list(nodes))
    while waiting:
        fresh = waiting.pop().users.keys() - found
        found |= fresh
        waiting += fresh
    return found


def recompute_wide_products(joint: Graph) -> None:
    """Save the totals of a product that the forward graph only reduces, and never its columns.

    Torch would spend a budget near 1 on other tensors, and under a low one it would compute the totals again too.
    """
    for columns in _wide_products(joint):
        backward = _with_dependents(each for each in joint.find_nodes(op="placeholder") if is_tangent(each))
        if backward.issuperset(columns.ends):
            for node in columns.axes.keys() - backward:
                node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
                node.meta.pop("ac_graph_id", None)  # torch saves what passes from one checkpoint to the next
            for node in columns.totals - backward:
                forbid_recomputing(node)
            for node in columns.totals:
                node.meta[SAVES_MEMORY] = True


def _ranges(count: int) -> list[tuple[int, int]]:
    """The start and width of each chunk. An odd count ends in a tiny chunk, so that no other needs padding."""
    even = count - (count % _GRAIN and count % _GRAIN + _GRAIN)
    chunks = min(math.ceil(even / _WIDTH), _MOST_CHUNKS)
    width = math.ceil(even / chunks / _TILE) * _TILE
    edges = sorted({*range(0, even, width), even, count})
    return [(start, end - start) for start, end in itertools.pairwise(edges)]


def _gather_ends(graph: Graph, columns: Columns) -> Node | None:
    """Return the last end, with every reader of an end moved behind it, unless that would change a result."""
    nodes = list(graph.nodes)
    places = [place for place, node in enumerate(nodes) if node in columns.axes or node in columns.ends]
    last = max(columns.ends)
    span = nodes[places[0] : nodes.index(last)]
    readers = _with_dependents(user for end in columns.ends for user in end.users)
    moved = [node for node in span if node in readers]
    if any(written_by(node) and node.target is not _MM_INTO for node in span):
        return None
    if not readers.isdisjoint([*columns.axes, *columns.ends]):
        return None
    for node in moved:
        if node.is_impure() or not (node.target is getitem or getattr(node.target, "namespace", None) == "aten"):
            return None
    for node in reversed(moved):
        last.append(node)
    return last


class _Chunker:
    """Operands reach the chunks as views that torch takes. So no offset is in a fusion, and all can share a kernel."""

    def __init__(self, columns: Columns, last: Node) -> None:
        self._columns = columns
        self._last = last
        self._shared: dict[Node, Node] = {}
        self._results: dict[Node, Node] = {}
        self._sums: dict[Node, list[Node]] = defaultdict(list)
        self._range = 0, 0
        self._pieces: dict[tuple[Node, int], Node] = {}

    def _call(self, op: Any, *args: Any, **kwargs: Any) -> Node:
        return call_like(self._last, op, *args, before=self._last, **kwargs)

    def _whole(self, node: Node) -> Node:
        """Otherwise the first chunk's fusion would compute the operand for the rest, and so differ from them."""
        if not isinstance(example(node), Tensor) or not node.all_input_nodes:
            return node
        if node not in self._shared:
            self._shared[node] = self._call(aten.view_as.default, node, node)
        return self._shared[node]

    def _narrowed(self, node: Node, axis: int) -> Node:
        return self._call(aten.narrow.default, node, axis, *self._range)

    def _piece(self, node: Node, axis: int) -> Node:
        if (node, axis) not in self._pieces:
            is_computed = self._columns.axes.get(node) == axis
            self._pieces[node, axis] = (self._computed if is_computed else self._narrowed)(node, axis)
        return self._pieces[node, axis]

    def _factor(self, matrix: Node, axis: int) -> Node:
        """The piece of a product's operand, copied if its rows would not be aligned."""
        piece = self._piece(matrix, axis)
        value = example(piece)
        is_along_rows = value.ndim == 2 and is_always(value.stride(axis), 1)
        is_misaligned = is_along_rows and max(map(estimate, value.stride())) % _GRAIN != 0
        return self._call(aten.clone.default, piece) if is_misaligned and self._range[1] % _GRAIN == 0 else piece

    def _computed(self, node: Node, axis: int) -> Node:
        cut = self._factor if node.target in PRODUCTS else self._piece
        pieces = {each: cut(each, own) for each, own in (carriers(node, axis) or {}).items()}
        given: Any = map_arg((node.args, node.kwargs), lambda each: pieces.get(each) or self._whole(each))
        args, kwargs = list(given[0]), given[1]
        if node.target in SIZES_AT:
            sizes = args[SIZES_AT[node.target]] = list(args[SIZES_AT[node.target]])
            sizes[axis] = self._range[1]
        return self._call(node.target, *args, **kwargs)

    def _multiply(self, end: Node, value: Node) -> None:
        """Add this chunk's share to a product that contracts the columns, or write its part of one that keeps them."""
        axis = self._columns.axes[value]
        is_left = end.args[0] is value
        other: Any = end.args[is_left]
        contracts = is_left == (axis == -1)
        factors = self._piece(value, axis), self._factor(other, -2 if is_left else -1) if contracts else other
        a, b = factors if is_left else factors[::-1]

        def empty(a: Tensor, b: Tensor) -> Tensor:
            sizes = [a.size(0), b.size(1)]
            if not contracts:
                sizes[axis] = self._columns.count
            return a.new_empty(sizes, dtype=torch.float32 if contracts else a.dtype)

        is_first = end not in self._results
        if is_first:
            self._results[end] = insert_traced(self._last, empty, a, b)
        result = self._results[end] if contracts else self._narrowed(self._results[end], axis)
        with end.graph.inserting_before(self._last):
            end.graph.call_function(_MM_INTO, (result, a, b, contracts and not is_first))

    def _finished(self, end: Node, value: Node) -> Node:
        if end in self._sums:
            return self._call(aten.cat.default, self._sums[end], axis_after_sum(end, self._columns.axes[value]))
        result, dtype = self._results[end], example(end).dtype
        return result if example(result).dtype == dtype else self._call(aten._to_copy.default, result, dtype=dtype)

    def run(self) -> None:
        # The sums come first, so that they join the fusion which makes their operand.
        ends = sorted(self._columns.ends.items(), key=lambda each: (each[0].target in PRODUCTS, each[0]))
        for each in _ranges(self._columns.count):
            self._range, self._pieces = each, {}
            for end, value in ends:
                if end.target in PRODUCTS:
                    self._multiply(end, value)
                else:
                    piece = self._piece(value, self._columns.axes[value])
                    self._sums[end].append(self._call(end.target, piece, *end.args[1:], **end.kwargs))
        for end, result in [(end, self._finished(end, value)) for end, value in ends]:
            operands = end.all_input_nodes
            replace_storage(end, result)
            for operand in operands:
                erase_unused(operand)


def chunk_wide_products(backward: Graph) -> None:
    for columns in _wide_products(backward):
        if last := _gather_ends(backward, columns):
            _Chunker(columns, last).run()
