"""The traces of a function under `fuse`, for one signature."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from numbers import Number
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch._functorch._aot_autograd.functional_utils import has_data_mutation
from torch._functorch.aot_autograd import aot_function
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.utils import _pytree as pytree

from ..._messages import logger
from ..._support.bounded import remember
from ..aliasing.traced_views import ViewsApart
from ..aot.autograd import aot_settings
from ..aot.unused import noting_unused_results
from ..common.memory import offsets, overlaps
from ..common.tensors import runs_kernels
from ..lowering.compiled import CompiledGraph
from .arguments import CONSTANTS, flatten_arguments, require_dense
from .floats import NeedsValue, OpenFloat
from .guards import check_of
from .modes import guards_of_modes
from .opaque import Refusal
from .supervision import NOT_AN_ARGUMENT, Supervision
from .versions import Shortcut, Version

_Call: TypeAlias = Callable[[Sequence[Any]], Any]

_MOST_VARIANTS = 64
_MOST_VERSIONS = 64
_VERSIONS_BEFORE_WARNING = 8


def _first_uses(tensors: Sequence[Any]) -> tuple[int, ...]:
    """The position at which each tensor was first given, or nothing if all are distinct."""
    identities = list(map(id, tensors))
    return tuple(map(identities.index, identities)) if len(set(identities)) < len(identities) else ()


@contextmanager
def _compiled_functions_inlined() -> Iterator[None]:
    """A function under `torch.compile` runs as plain PyTorch, so that its ops join the trace."""
    with torch.compiler.set_stance("force_eager"), torch._dynamo.config.patch(error_on_nested_fx_trace=False):
        yield


class _MustSeed(BaseException):
    """AOTAutograd undoes what tracing does to the generators before it runs the graph, so we seed and start over."""


def _seeding(seeds: Sequence[tuple[Callable[[int], Any], int]], run: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def seed_and_run(given: Any) -> Any:
        for seeder, seed in seeds:
            seeder(seed)
        return run(given)

    return seed_and_run if seeds else run


class _Trace:
    """The tensors among the leaves are its inputs, and the other leaves are constants."""

    def __init__(
        self, function: Any, call: _Call, leaves: Sequence[Any], open_floats: Sequence[int], autotunes: bool
    ) -> None:
        self.writes = False
        self.uses_offsets = False
        self.version: Version | None = None
        """Set once it is traced, unless what the function read is not known."""
        self._function = function
        self._call = call
        self._leaves = leaves
        self._open_floats = open_floats
        self._autotunes = autotunes
        self._places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
        self._rebuild: Callable[[Sequence[Tensor]], Any] = list
        self._runs: list[Supervision] = []
        self._seeds: list[tuple[Callable[[int], Any], int]] = []
        self._backward_watch = ExitStack()

    def _run_function(self, leaves: Sequence[Any]) -> tuple[list[Any], pytree.TreeSpec]:
        """AOTAutograd runs it at least twice. The first run may fill a cache; a later one must change nothing."""
        self._backward_watch.close()
        run = Supervision(self._function, self._leaves, leaves, self._runs[-1] if self._runs else None)
        with run.supervising():
            returned = self._call(leaves)
        results, structure = pytree.tree_flatten(returned, is_leaf=lambda each: type(each) is torch.Size)
        if self._open_floats and run.saw_type_of_float:
            raise NeedsValue
        run.note_results(results)
        if self._runs:
            run.require_no_change()
            if run.calls != self._runs[0].calls:
                raise Refusal("does something else each time it runs, with the same arguments; pass what varies")
            if run.has_own_gradients:
                self._backward_watch.enter_context(run.watcher.watching())
        self._runs.append(run)
        if run.seeds and not self._seeds:
            self._seeds = run.seeds
            raise _MustSeed
        self.uses_offsets |= run.saw_offsets_used
        return results, structure

    def _on_tensors(self, *tensors: Tensor) -> list[Tensor]:
        leaves = list(self._leaves)
        for place, tensor in zip(self._places, tensors, strict=True):
            leaves[place] = OpenFloat(tensor) if place in self._open_floats else tensor
        results, structure = self._run_function(leaves)
        self.writes |= any(map(has_data_mutation, tensors))
        if any(type(each) is OpenFloat for each in results):
            raise NeedsValue
        constants = {place: each for place, each in enumerate(results) if not isinstance(each, Tensor)}
        for each in constants.values():
            if type(each) not in CONSTANTS and not isinstance(each, Number):
                kind = type(each).__name__
                raise TypeError(f"fuse: a result must be a tensor, a number, or a list or dict of those, not {kind}")
        count = len(results)

        def rebuild(made: Sequence[Tensor]) -> Any:
            rest = iter(made)
            return structure.unflatten([constants[i] if i in constants else next(rest) for i in range(count)])

        is_plain = structure.type is tuple and not constants and structure.num_nodes == count + 1
        self._rebuild = (
            tuple if is_plain else operator.itemgetter(0) if structure.is_leaf() and not constants else rebuild
        )
        return [each for each in results if isinstance(each, Tensor)]

    def _then(self, stage: Callable[..., Any]) -> Callable[..., Any]:
        """A stage that follows the tracing of the backward graph, in which hooks and custom gradients have run."""

        def watched_no_more(*args: Any, **kwargs: Any) -> Any:
            self._backward_watch.close()
            if self._runs[-1].has_own_gradients and len(self._runs) > 1:
                self._runs[-1].require_no_change()
            return stage(*args, **kwargs)

        return watched_no_more

    def trace_and_run(self) -> Any:
        # Dynamo must not compile the watcher, and lets its stance change only outside its own frames.
        attempt = torch.compiler.disable(self._trace_and_run)  # type: ignore[no-untyped-call]
        try:
            return attempt()
        except _MustSeed:
            return _seeding(self._seeds, lambda _: attempt())(())
        finally:
            self._leaves, self._runs = (), []  # torch's wrapper keeps this object alive

    def _trace_and_run(self) -> Any:
        places = self._places
        tensors = [self._leaves[place] for place in places]
        graphs: list[CompiledGraph] = []
        views = ViewsApart(self._on_tensors, tensors)
        try:
            with (
                aot_settings({"autotune": True} if self._autotunes else {}, made=graphs) as settings,
                self._backward_watch,
                _compiled_functions_inlined(),
            ):
                settings |= {name: self._then(settings[name]) for name in ("partition_fn", "inference_compiler")}
                wrapped = noting_unused_results(aot_function(views.traced, **settings))
                results = views.first_call(lambda given: wrapped(*given), tensors)
        except Refusal as refusal:
            raise RuntimeError(f"fuse: the function {refusal}").with_traceback(refusal.__traceback__) from None
        except (DataDependentOutputException, DynamicOutputShapeException) as error:
            raise RuntimeError(
                f"fuse: the function's Python, or a size, depends on a tensor's elements ({error.func}); "
                "torch.compile can cut a function there"
            ) from error
        except AssertionError as error:
            if "convert all Tensors to FakeTensors" not in str(error):
                raise
            raise RuntimeError(f"fuse: the function {NOT_AN_ARGUMENT}") from error
        if self._runs[-1].watcher.saw_everything:
            self.version = self._version(graphs[0], views, lambda given: wrapped(*given), tensors)
        return self._rebuild(results)

    def _version(self, graph: CompiledGraph, views: ViewsApart, wrapped: _Call, tensors: list[Tensor]) -> Version:
        places, rebuild = self._places, self._rebuild
        records = graph.report.kind != "inference" or (
            torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
        )
        # Torch's wrapper costs more than the launch, and has nothing to do if the graph's ends are the function's.
        has_other_ends = graph.arity != views.arity or (self.writes and views.leaves_views_of_arguments)
        is_wrapped = records or torch._C._is_any_autocast_enabled() or has_other_ends
        run, run_unreported = (
            _seeding(self._seeds, views.around(wrapped if is_wrapped else each))
            for each in (graph.__call__, graph.unreported)
        )
        guards = self._runs[-1].guards([op for op, _ in graph.report.left], trains=graph.report.kind != "inference")
        return Version(
            check_of(guards),
            lambda leaves: rebuild(run([leaves[place] for place in places])),
            Shortcut(check_of(guards_of_modes() + guards), run_unreported, rebuild),
        )


class Variants:
    """What the signature leaves open: floats' values, which tensors are one, where they lie, and Python's state."""

    def __init__(self, function: Any, call: _Call, leaves: Sequence[Any], autotunes: bool) -> None:
        self._function = function
        self._autotunes = autotunes
        self._call = call
        self._floats = [place for place, leaf in enumerate(leaves) if type(leaf) is float]
        self._tensors = [place for place, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
        self._first_values: Hashable = None
        self._traces: dict[Hashable, list[Version]] = {}
        """The newest version comes first."""
        self._floats_can_be_open = True

    def __call__(self, leaves: Sequence[Any]) -> Any:
        values = self._float_values(leaves)
        if values and self._first_values is None:
            self._first_values = values
        if values and values != self._first_values and self._floats_can_be_open:
            general = list(leaves)
            for place in self._floats:
                general[place] = torch.scalar_tensor(leaves[place], dtype=torch.float64, device="cpu")
            if run := self._find(None, general):
                return run(general)
            try:
                return self._trace_and_run(None, general, self._floats)
            except (Exception, NeedsValue):
                # However tracing failed, nothing has run, and the next trace raises any fault of the function's own.
                self._floats_can_be_open = False
        run = self._find(values, leaves)
        return run(leaves) if run else self._trace_and_run(values, leaves)

    def shortcuts(self, leaves: Sequence[Any]) -> list[Shortcut]:
        """Those of the traces for these floats and distinct tensors, wherever those lie."""
        return [each.shortcut for each in self._traces.get((self._float_values(leaves), (), None, None), ())]

    def _float_values(self, leaves: Sequence[Any]) -> tuple[str, ...]:
        return tuple([leaves[place].hex() for place in self._floats]) if self._floats else ()

    def _keys(self, values: Hashable, leaves: Sequence[Any]) -> Iterator[Hashable]:
        """The keys of a trace that serves any memory, of one that writes, and of one that addresses storage."""
        tensors = [leaves[place] for place in self._tensors]
        first_uses = _first_uses(tensors)
        yield values, first_uses, None, None
        yield values, first_uses, (shared := overlaps(tensors)), None
        yield values, first_uses, shared, offsets(tensors)

    def _find(self, values: Hashable, leaves: Sequence[Any]) -> _Call | None:
        for key in self._keys(values, leaves):
            for changed, run, _ in self._traces.get(key, ()):
                if changed(leaves) is None:
                    return run
        return None

    def _trace_and_run(self, values: Hashable, leaves: Sequence[Any], open_floats: Sequence[int] = ()) -> Any:
        keys = list(self._keys(values, leaves))  # the function may change its tensors' strides
        trace = _Trace(self._function, self._call, leaves, open_floats, self._autotunes)
        results = trace.trace_and_run()
        if trace.version is not None:
            versions: list[Version] = remember(
                self._traces, keys[2 if trace.uses_offsets else trace.writes], [], _MOST_VARIANTS
            )
            if len(versions) == _VERSIONS_BEFORE_WARNING:
                logger.warning(
                    "fuse: %s is traced again whenever %s changes, which is slow; pass that as an argument",
                    getattr(self._function, "__name__", "a function"),
                    versions[0].check(leaves),
                )
            versions[:] = [trace.version, *versions[: _MOST_VERSIONS - 1]]
        return results


def trace_for(
    function: Callable[..., Any], leaves: Sequence[Any], structure: pytree.TreeSpec | None, autotunes: bool
) -> Variants | None:
    """A function of leaves like these, or None if no kernel runs on their device.

    Without a `structure`, the leaves are the positional arguments.
    """

    def call(leaves: Sequence[Any]) -> Any:
        if structure is None:
            return function(*leaves)
        args, kwargs = structure.unflatten(leaves)
        result = function(*args, **kwargs)
        after, structure_after = flatten_arguments(args, kwargs)
        if structure_after != structure or any(map(operator.is_not, after, leaves)):
            raise RuntimeError("fuse: the function changes a list or dict that it was given; return the value instead")
        return result

    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    for tensor in tensors:
        require_dense(tensor)
    has_kernels = not tensors or any(runs_kernels(each.device) for each in tensors)
    return Variants(function, call, leaves, autotunes) if has_kernels else None
