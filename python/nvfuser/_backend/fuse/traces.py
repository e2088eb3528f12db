"""Making one trace of a function under `fuse`."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from numbers import Number
from typing import Any

import torch
from torch import Tensor
from torch._functorch._aot_autograd.functional_utils import has_data_mutation
from torch._functorch.aot_autograd import aot_function, aot_module_simplified
from torch._guards import TracingContext, tracing
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.utils import _pytree as pytree

from ..aliasing.traced_views import ViewsApart
from ..aot.autograd import aot_settings
from ..aot.unused import noting_unused_results
from ..lowering.compiled import CompiledGraph
from .arguments import CONSTANTS, flatten_arguments
from .floats import NeedsValue, OpenFloat, open_float
from .guards import Guard, check_of
from .holdings import Loan, Path
from .modes import guards_of_modes
from .opaque import Refusal
from .sizes import OpenSizes
from .supervision import NOT_AN_ARGUMENT, Supervision, is_symbolic
from .versions import Shortcut, Version


@dataclass(frozen=True)
class Subject:
    """A function, and how to call it on leaves. The last of those are the tensors at the `paths` from the others."""

    function: Callable[..., Any]
    structure: pytree.TreeSpec | None
    """Without one, the other leaves are the positional arguments."""
    paths: tuple[Path, ...]
    autotunes: bool

    def call(self, leaves: Sequence[Any]) -> Any:
        leaves = leaves[: len(leaves) - len(self.paths)]
        if self.structure is None:
            return self.function(*leaves)
        args, kwargs = self.structure.unflatten(leaves)
        result = self.function(*args, **kwargs)
        after, structure_after = flatten_arguments(args, kwargs)
        if structure_after != self.structure or any(map(operator.is_not, after, leaves)):
            raise RuntimeError("fuse: the function changes a list or dict that it was given; return the value instead")
        return result

    def loan(self, leaves: Sequence[Any]) -> Loan:
        return Loan(leaves, dict(zip(self.paths, leaves[len(leaves) - len(self.paths) :], strict=True)))


@contextmanager
def _compiled_functions_inlined() -> Iterator[None]:
    """A function under `torch.compile` runs as plain PyTorch, so that its ops join the trace."""
    with (
        torch.compiler.set_stance("force_eager"),
        torch._dynamo.config.patch(error_on_nested_fx_trace=False),
        ExitStack() as stack,
    ):
        # Once torch 2.11 has inlined a function that has `fullgraph`, this override would stop all later compiles.
        frames: Any = torch._C._dynamo.eval_frame
        if hasattr(frames, "set_eval_frame_override"):
            before = frames.set_eval_frame_override(frames._EvalFrameOverride.NONE)
            stack.callback(frames.set_eval_frame_override, before)
        yield


def _without_dynamo(function: Callable[[], Any]) -> Any:
    """Dynamo must not compile the watcher, and lets its stance change only outside its own frames."""
    return torch.compiler.disable(function)()  # type: ignore[no-untyped-call]


class _MustSeed(BaseException):
    """AOTAutograd undoes what tracing does to the generators before it runs the graph, so we seed and start over."""


class _Rehearsed(BaseException):
    """Ends a trace that was begun only to watch the function run."""


class _Traced(torch.nn.Module):
    """AOTAutograd compiles without running only if it is given a module."""

    def __init__(self, function: Callable[..., Any], sizes: int) -> None:
        super().__init__()
        self.forward = lambda *inputs: function(*inputs[sizes:])


def _after(sizes: list[int], run: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    return (lambda tensors: run([*sizes, *tensors])) if sizes else run


def _seeding(seeds: Sequence[tuple[Callable[[int], Any], int]], run: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def seed_and_run(given: Any) -> Any:
        for seeder, seed in seeds:
            seeder(seed)
        return run(given)

    return seed_and_run if seeds else run


def _require_like(rehearsal: Supervision, run: Supervision, results: list[Any]) -> None:
    """A symbol is no `int`, so the function may have taken another course with it than with the size itself."""
    is_like = run.calls == rehearsal.calls and run.watcher.route == rehearsal.watcher.route
    if not is_like or run.saw_text_of_size or any(map(is_symbolic, results)):
        raise NeedsValue


class Trace:
    """The tensors among the leaves are its inputs, and the other leaves are constants. Each object is used once."""

    def __init__(self, subject: Subject, leaves: Sequence[Any], open_floats: Sequence[int] = ()) -> None:
        self.writes = False
        self.uses_offsets = False
        self.version_for: Callable[[list[int]], Version] | None = None
        """Set once it is traced, unless what the function read is not known. It takes the sizes that are open."""
        self._subject = subject
        self._leaves = leaves
        self._open_floats = {place: float(leaves[place]) for place in open_floats}
        self._guards_of_floats: list[Guard] = []
        self._open_integers: dict[int, Any] = {}
        self._is_rehearsal = False
        self._rehearsal: Supervision | None = None
        self._places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
        self._rebuild: Callable[[Sequence[Tensor]], Any] = list
        self._runs: list[Supervision] = []
        self._seeds: list[tuple[Callable[[int], Any], int]] = []
        self._backward_watch = ExitStack()

    def _run_function(self, leaves: Sequence[Any]) -> tuple[list[Any], pytree.TreeSpec]:
        """AOTAutograd runs it at least twice. The first run may fill a cache; a later one must change nothing."""
        self._backward_watch.close()
        subject = self._subject
        run = Supervision(
            subject.function, self._leaves, leaves, subject.loan(leaves), self._runs[-1] if self._runs else None
        )
        with run.supervising():
            returned = subject.call(leaves)
        results, structure = pytree.tree_flatten(returned, is_leaf=lambda each: type(each) is torch.Size)
        if self._open_floats and run.saw_type_of_float:
            raise NeedsValue
        run.note_results(results)
        if self._rehearsal and not self._runs:
            _require_like(self._rehearsal, run, results)
        if self._runs:
            run.require_no_change()
            if run.calls != self._runs[0].calls:
                raise Refusal("does something else each time it runs, with the same arguments; pass what varies")
            self._backward_watch.enter_context(run.loan)  # checkpointing runs a module again
            if run.has_own_gradients:
                self._backward_watch.enter_context(run.watcher.watching())
        self._runs.append(run)
        if run.seeds and not self._seeds and not self._is_rehearsal:
            self._seeds = run.seeds
            raise _MustSeed
        self.uses_offsets |= run.saw_offsets_used
        return results, structure

    def _on_tensors(self, *tensors: Tensor) -> list[Tensor]:
        leaves = [self._open_integers.get(place, leaf) for place, leaf in enumerate(self._leaves)]
        for place, tensor in zip(self._places, tensors, strict=True):
            leaves[place] = tensor
        self._guards_of_floats = []
        for place, value in self._open_floats.items():
            leaves[place] = open_float(place, leaves[place], value, self._guards_of_floats)
        results, structure = self._run_function(leaves)
        self.writes |= any(map(has_data_mutation, tensors))
        if any(type(each) is OpenFloat for each in results):
            raise NeedsValue
        constants = {place: each for place, each in enumerate(results) if not isinstance(each, Tensor)}
        for each in constants.values():
            if type(each) not in CONSTANTS and not isinstance(each, Number):
                kind = type(each).__name__
                raise TypeError(f"fuse: a result must be a tensor, a number, or a list or dict of those, not {kind}")
        if self._is_rehearsal:
            raise _Rehearsed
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
            if (self._runs[-1].has_own_gradients or self._subject.paths) and len(self._runs) > 1:
                self._runs[-1].require_no_change()
            return stage(*args, **kwargs)

        return watched_no_more

    @contextmanager
    def _tracing(self, graphs: list[CompiledGraph]) -> Iterator[dict[str, Any]]:
        """Yield the arguments for AOTAutograd."""
        try:
            with (
                aot_settings({"autotune": True} if self._subject.autotunes else {}, made=graphs) as settings,
                self._backward_watch,
                _compiled_functions_inlined(),
            ):
                yield settings | {name: self._then(settings[name]) for name in ("partition_fn", "inference_compiler")}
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

    def _forget_arguments(self) -> None:
        """Torch's wrapper keeps this object alive."""
        self._leaves, self._runs, self._rehearsal = (), [], None

    def rehearse(self, fills_caches: bool = False) -> Supervision:
        """Watch the function run, and compile nothing. A run that changes something is repeated, to compare the two."""
        self._is_rehearsal = True
        for _ in range(2):
            with suppress(_Rehearsed):
                _without_dynamo(self._trace_and_run)
            if not fills_caches and not self._runs[-1].first_change():
                break
        return self._runs[-1]

    def trace_and_run(self) -> Any:
        try:
            return _without_dynamo(self._trace_and_run)
        except _MustSeed:
            return _seeding(self._seeds, lambda _: _without_dynamo(self._trace_and_run))(())
        finally:
            self._forget_arguments()

    def _trace_and_run(self) -> Any:
        tensors = [self._leaves[place] for place in self._places]
        graphs: list[CompiledGraph] = []
        views = ViewsApart(self._on_tensors, tensors)
        with self._tracing(graphs) as settings:
            wrapped = noting_unused_results(aot_function(views.traced, **settings))
            results = views.first_call(lambda given: wrapped(*given), tensors)
        self._finish(graphs[0], views, wrapped)
        return self._rebuild(results)

    def trace_with(self, sizes: OpenSizes, rehearsal: Supervision) -> None:
        """Trace with open sizes, and run nothing. The `rehearsal` had the sizes themselves."""
        self._rehearsal, self._seeds = rehearsal, rehearsal.seeds
        self._open_integers = {place: symbol for (place, axis), symbol in sizes.symbols.items() if axis is None}
        try:
            _without_dynamo(partial(self._trace_with, sizes))
        finally:
            self._forget_arguments()

    def _trace_with(self, sizes: OpenSizes) -> None:
        tensors = [sizes.examples[place] for place in self._places]
        graphs: list[CompiledGraph] = []
        views = ViewsApart(self._on_tensors, tensors)
        inputs = [*sizes.symbols.values(), *{id(each): each for each in tensors}.values()]
        with tracing(TracingContext(sizes.mode)), self._tracing(graphs) as settings:
            # Torch would look in its cache, whose key knows only graphs, for a compiler of its own class.
            settings["fw_compiler"] = partial(settings["fw_compiler"])
            module: Any = _Traced(views.traced, len(sizes.symbols))
            wrapped = noting_unused_results(aot_module_simplified(module, inputs, **settings))
        self._finish(graphs[0], views, wrapped, sizes)

    def _finish(
        self, graph: CompiledGraph, views: ViewsApart, wrapped: Callable[..., Any], sizes: OpenSizes | None = None
    ) -> None:
        if not self._runs[-1].watcher.saw_everything:
            return
        places, rebuild, seeds = self._places, self._rebuild, self._seeds
        trains = graph.report.kind != "inference"
        records = trains or (torch.is_grad_enabled() and any(self._leaves[place].requires_grad for place in places))
        # Torch's wrapper costs more than the launch, and has nothing to do if the graph's ends are the function's.
        has_other_ends = graph.arity != ((len(sizes.symbols) if sizes else 0) + views.arity[0], views.arity[1])
        has_other_ends |= self.writes and views.leaves_views_of_arguments
        is_wrapped = records or torch._C._is_any_autocast_enabled() or has_other_ends
        guards = self._runs[-1].guards([op for op, _ in graph.report.left], trains) + self._guards_of_floats
        check, check_with_modes = check_of(guards), check_of(guards_of_modes() + guards)

        def version_for(values: list[int]) -> Version:
            around = (views.with_numbers(partial(sizes.value_of, values)) if sizes else views).around
            run, run_unreported = (
                _seeding(seeds, around(_after(values, (lambda given: wrapped(*given)) if is_wrapped else each)))
                for each in (graph.__call__, graph.unreported)
            )
            return Version(
                check,
                lambda leaves: rebuild(run([leaves[place] for place in places])),
                Shortcut(check_with_modes, run_unreported, rebuild),
            )

        self.version_for = version_for
