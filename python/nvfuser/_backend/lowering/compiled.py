"""Compiling one graph of ATen ops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._inductor.output_code import OutputCode
from torch.fx import GraphModule, map_arg

from ..common.donation import note_saving
from ..common.origins import Origin, being_compiled
from ..common.report import GraphReport, note_run, open_reports
from ..common.switches import Switches
from ..common.tensors import example
from ..passes.attention import skip_copies_around_attention
from ..passes.batched_padding import pad_batched_products
from ..passes.channels_last import keep_images_channels_last
from ..passes.chunking import budget_of, chunk_wide_products
from ..passes.complex_pairs import split_complex_values
from ..passes.custom_writes import write_through_custom_ops
from ..passes.few_queries import fuse_attention_of_few_queries
from ..passes.in_place import write_in_place
from ..passes.padding import pad_products
from ..passes.patches import multiply_patches
from ..passes.pooling import expand_max_pools
from ..passes.tuples import split_tuples
from ..passes.view_copies import respell_view_copies
from ..passes.views import shorten_chains_of_views
from ..passes.zeros import tangents_that_may_repeat
from ..running.following import is_followed
from .absorbing import absorb_products
from .bodies import compile_bodies, uncompiled_bodies
from .cuda_graphs import Capture
from .flex_attention import hand_over_flex_attention
from .listing import Listing
from .listing_writer import ListingWriter
from .placement import place
from .precompile import Precompiler
from .reporting import report_on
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
        self._run_followed: Callable[[list[Any]], Any] | None = None
        self._origins = being_compiled.get()
        self._moved: dict[Origin, Origin] = {}

    def __call__(self, inputs: Sequence[Any]) -> Any:
        if open_reports:
            note_run(self.report)
        if is_followed():
            run = self._run_followed = self._run_followed or self.listing.load(False, self._moved, is_followed=True)
        else:
            run = self._run = self._run or self._loaded(inputs)
        outputs = run(inputs)  # type: ignore[arg-type]
        if self.report.kind == "forward":
            note_saving(outputs)
        return outputs

    def _loaded(self, inputs: Sequence[Any]) -> Callable[[list[Any]], Any]:
        run = self.listing.load(self.capture is None, self._moved)
        return self.capture.wrap(run, inputs) if self.capture else run

    @property
    def unreported(self) -> Callable[[list[Any]], Any]:
        """Once the graph has run, a quicker way to run it, which tells no open report."""
        return self._run or self

    def prepare_for_serialization(self) -> None:
        self._run = self._run_followed = None

    def post_compile(self, *_: Any) -> None:
        """Torch calls this once it has taken the graph from its cache."""
        present = being_compiled.get()
        if len(present) == len(self._origins):
            pairs = zip(reversed(self._origins), reversed(present), strict=True)
            self._moved = {old: new for old, new in dict(pairs).items() if old != new}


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
        multiply_patches(graph)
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
    report = report_on(kind, module, roles, written.regions, notes)
    for name, bodies in with_bodies.values():
        for body in bodies:
            report = report.including(name, body)
    return CompiledGraph(written.listing, report, capture, arity)
