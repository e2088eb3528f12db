"""Compiling one graph of ATen ops."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._inductor.output_code import OutputCode
from torch.fx import GraphModule, Node, map_arg

from ..common.attention import FORMULA_REASON
from ..common.donation import note_saving
from ..common.report import GraphReport, note_run, open_reports
from ..common.switches import Switches
from ..common.tensors import SYMBOLS, example
from ..passes.attention import skip_copies_around_attention
from ..passes.batched_padding import pad_batched_products
from ..passes.channels_last import keep_images_channels_last
from ..passes.chunking import budget_of, chunk_wide_products
from ..passes.complex_pairs import split_complex_values
from ..passes.custom_writes import write_through_custom_ops
from ..passes.few_queries import fuse_attention_of_few_queries
from ..passes.in_place import write_in_place
from ..passes.padding import pad_products
from ..passes.pooling import expand_max_pools
from ..passes.tuples import split_tuples
from ..passes.view_copies import respell_view_copies
from ..passes.views import shorten_chains_of_views
from ..passes.zeros import tangents_that_may_repeat
from .absorbing import absorb_products
from .bodies import compile_bodies, uncompiled_bodies
from .cuda_graphs import Capture
from .flex_attention import hand_over_flex_attention
from .listing import Listing
from .listing_writer import ListingWriter
from .placement import place
from .precompile import Precompiler
from .roles import Roles


class CompiledGraph(OutputCode):
    """What AOTAutograd calls, and what it keeps in its cache."""

    def __init__(self, listing: Listing, report: GraphReport, capture: Capture | None, arity: tuple[int, int]) -> None:
        self._boxed_call = True  # not on the class, since torch's wrappers copy it from the instance
        self.arity = arity
        """How many inputs and outputs it has."""
        self.listing = listing
        self.report = report
        self.capture = capture
        self.inputs_of_any_strides = listing.inputs_of_any_strides
        self.switches = listing.switches
        self._run: Callable[[list[Any]], Any] | None = None

    def __call__(self, inputs: Sequence[Any]) -> Any:
        if open_reports:
            note_run(self.report)
        if self._run is None:
            run = self.listing.load(may_plan=self.capture is None)
            self._run = self.capture.wrap(run, inputs) if self.capture else run
        outputs = self._run(inputs)  # type: ignore[arg-type]
        if self.report.kind == "forward":
            note_saving(outputs)
        return outputs

    @property
    def unreported(self) -> Callable[[list[Any]], Any]:
        """Once the graph has run, a quicker way to run it, which tells no open report."""
        return self._run or self

    def prepare_for_serialization(self) -> None:
        self._run = None

    def post_compile(self, *_: Any) -> None:
        """Nothing is left to do once it is unpickled."""


def _op_name(node: Node) -> str:
    target: Any = node.target
    return str(target.overloadpacket if isinstance(target, torch._ops.OpOverload) else target.__name__)


def _is_free(node: Node) -> bool:
    """Whether the node needs no kernel: it is a view, or arithmetic on sizes."""
    is_size = isinstance(example(node), SYMBOLS) and node.target is not torch.ops.aten._local_scalar_dense.default
    return is_size or node.target is operator.getitem or getattr(node.target, "is_view", False)


def _report_on(
    kind: str, module: GraphModule, roles: Roles, fusions: int, notes: dict[Node, tuple[str, str] | None]
) -> GraphReport:
    """`notes` has the name and reason of the calls that `roles` cannot explain, or None for one that is not left."""
    fused = Counter(_op_name(node) for node in roles.fused if not roles.is_view(node))
    calls = (notes.get(node, (_op_name(node), reason)) for node, reason in roles.left.items() if not _is_free(node))
    left = Counter(filter(None, calls))
    formulas = Counter(node.meta[FORMULA_REASON] for node in module.graph.nodes if FORMULA_REASON in node.meta)
    return GraphReport(kind, fusions, dict(fused), dict(left), formulas=dict(formulas))


def _describe_replayed_draws(graph: torch.fx.Graph) -> None:
    """The partitioner gives no example for a checkpointed draw, and without one its users could not be fused."""
    for node in graph.nodes:
        if getattr(node.target, "__name__", "") == "run_with_rng_state" and example(node) is None:
            state, op, *args = map_arg(node.args, example)
            with state.fake_mode:
                node.meta["val"] = op(*args, **map_arg(node.kwargs, example))


def compile_graph(
    module: GraphModule, kind: str, precompiler: Precompiler, uses_cuda_graphs: bool, switches: Switches
) -> CompiledGraph:
    # Torch keeps the backward graph for compiled autograd, so it must not change.
    graph = torch.fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    _describe_replayed_draws(graph)
    respell_view_copies(graph)
    fuse_attention_of_few_queries(graph)
    if kind in ("inference", "body"):  # a training graph has had these passes before it was split in two
        split_complex_values(graph)
        skip_copies_around_attention(graph)
        pad_batched_products(graph)
        keep_images_channels_last(graph)
    if kind == "backward" and budget_of(graph) < 1:
        chunk_wide_products(graph)
    split_tuples(graph)
    pad_products(graph)
    expand_max_pools(graph)
    write_through_custom_ops(graph)
    write_in_place(graph)
    shorten_chains_of_views(graph)

    def compile_body(body: GraphModule) -> tuple[Listing, GraphReport]:
        compiled = compile_graph(body, "body", precompiler, uses_cuda_graphs=False, switches=switches)
        return compiled.listing, compiled.report

    with_bodies = compile_bodies(module, graph, compile_body)
    notes = dict.fromkeys(with_bodies) | uncompiled_bodies(module, graph) | hand_over_flex_attention(module, graph)
    roles = Roles(graph, switches)
    steps = absorb_products(roles, place(roles))
    written = ListingWriter(module, roles, steps, may_donate=kind == "backward" and not uses_cuda_graphs)
    absent = set() if uses_cuda_graphs else tangents_that_may_repeat(graph)
    for region in written.regions:
        precompiler.start(region)
        if not absent.isdisjoint(region.inputs):
            precompiler.start(region, repeating=absent)
    capture = Capture.of(module, kind) if uses_cuda_graphs else None
    outputs: Any = graph.output_node().args[0]
    arity = len(graph.find_nodes(op="placeholder")), len(outputs)
    report = _report_on(kind, module, roles, len(written.regions), notes)
    for name, bodies in with_bodies.values():
        for body in bodies:
            report = report.including(name, body)
    return CompiledGraph(written.listing, report, capture, arity)
