"""Following one step op by op, to learn what each kernel and torch call moves and where it came from.

The host is slow while it does so, so no time is taken from this run. On a GPU each piece of work runs in a range of
torch's profiler, which tells what kernels it launched.
"""

from __future__ import annotations

import bisect
import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch._C._profiler import _RecordFunctionFast
from torch._subclasses.fake_tensor import FakeTensor

from .. import _C
from .._backend.common.onlookers import Onlooker
from .._backend.common.origins import Origin
from .._backend.common.traffic import Moved, distinct_bytes, traffic_of
from .._backend.running.following import followers
from .._backend.running.steps import Place
from .._reference import evaluator
from .._runtime.watching import Call, Proceed, watchers
from .._support.devices import target_for
from .._support.values import leaves
from .callers import Callers, within
from .floors import arithmetic_of, flops_of
from .memory import Buffer, Memory
from .records import Kind, Row

RANGE_PREFIX = "nvfuser work "

_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
_WITHOUT_KERNEL = {*_ALLOCATIONS, "_unsafe_view", "lift_fresh", "record_stream"}
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


@dataclass(eq=False)
class Work:
    """A row, with what only the search for losses needs."""

    row: Row
    device_type: str = ""
    arithmetic: str = "float16"
    read: dict[Buffer, int] = field(default_factory=dict)
    written: dict[Buffer, int] = field(default_factory=dict)
    makes_host_wait: bool = False
    position: int = 0


def _has_kernel(op: Any, key: Any) -> bool:
    return torch._C._dispatch_has_kernel(op.name()) and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


def _is_composite(op: Any) -> bool:
    """Only in inference mode does such an op come whole."""
    return isinstance(op, torch._ops.OpOverload) and _has_kernel(op, _COMPOSITE) and not _has_kernel(op, "CUDA")


def _launches_nothing(op: Any) -> bool:
    if not isinstance(op, torch._ops.OpOverload):
        return False
    return op.is_view or torch.Tag.inplace_view in op.tags or op._opname in _WITHOUT_KERNEL


def _makes_host_wait(op: Any, read: Moved, written: Moved, kwargs: dict[str, Any]) -> bool:
    tags = getattr(op, "tags", ())
    is_masked = any(each.dtype == torch.bool for each, _ in read[1:])
    if torch.Tag.data_dependent_output in tags or torch.Tag.dynamic_output_shape in tags:
        return op is not torch.ops.aten.index.Tensor or is_masked
    is_download = any(each.is_cuda for each, _ in read) and any(each.is_cpu for each, _ in written)
    return is_download and op is torch.ops.aten._to_copy.default and not kwargs.get("non_blocking")


def _device_type(tensors: Sequence[Tensor]) -> str:
    return next((each.device.type for each in tensors if not each.is_cpu), "cpu")


def _whole(values: Any) -> Moved:
    return [(each, distinct_bytes(each)) for each in leaves(values, Tensor)]


class StandIn:
    """While it is entered, fusions of tensors that are on no GPU run on the reference evaluator."""

    def __init__(self) -> None:
        self.place: Place | None = None

    def __enter__(self) -> StandIn:
        followers.append(self._follow)
        watchers.append(self._watch)
        return self

    def __exit__(self, *_: object) -> None:
        followers.remove(self._follow)
        watchers.remove(self._watch)

    @contextlib.contextmanager
    def _follow(self, place: Place) -> Iterator[None]:
        outer, self.place = self.place, place
        try:
            yield
        finally:
            self.place = outer

    def _is_on_gpu(self, call: Call) -> bool:
        return any(each.is_cuda for each in leaves(call.inputs, Tensor)) or call._place().type == "cuda"

    def _evaluate(self, call: Call, observe: evaluator.Observer | None = None) -> list[Tensor]:
        return evaluator.evaluate(call.fusion, call.inputs, self.place.device if self.place else None, observe)

    def _watch(self, call: Call, proceed: Proceed) -> list[Tensor]:
        return proceed() if self._is_on_gpu(call) else self._evaluate(call)


class _Launches:
    """The core tells it of each step of a fusion. The dispatch mode hears of the library calls by itself."""

    def __init__(self, trace: Trace, planned: list[dict[str, Any]]) -> None:
        self._trace, self._planned = trace, planned
        self.range = contextlib.ExitStack()
        self._steps: Iterator[dict[str, Any]] = iter(())

    def begin(self, program: dict[str, Any]) -> None:
        # What runs may have been tuned, or made for any length, but it is cut into the same steps.
        self._steps = iter(self._planned if len(self._planned) == program["kernels"] + program["calls"] else ())

    def before(self, step: dict[str, Any]) -> None:
        step = next(self._steps, {}) | step
        if "grid" in step:
            self.range.enter_context(self._trace.running(self._trace.kernel_work(step, "cuda")))

    def after(self) -> None:
        self.range.close()


class _Ops(Onlooker):
    def __init__(self, trace: Trace) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._trace = trace

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._trace.is_muted or FakeTensor in types or _launches_nothing(op):
            return op(*args, **kwargs)
        if any(each is not Tensor for each in types):
            return NotImplemented  # the subclass, such as DTensor, goes first, and we then see the ops that it calls
        if _is_composite(op):
            is_on_meta = _has_kernel(op, "AutogradMeta") and _device_type([*leaves(args, Tensor)]) == "meta"
            with self:
                return op._op_dk(torch._C.DispatchKey.AutogradMeta if is_on_meta else _COMPOSITE, *args, **kwargs)
        return self._trace.call(op, args, kwargs)


class Trace(StandIn):
    """While it is entered, it lists all the work on every device."""

    def __init__(self, target: _C.Target) -> None:
        super().__init__()
        self.works: list[Work] = []
        self.memory = Memory()
        self.is_muted = False
        self._target = target
        self._callers = Callers()
        self._mode = _Ops(self)
        self._is_in_fusion = False
        self._planned: dict[tuple[_C.Executor, str], list[dict[str, Any]]] = {}

    def __enter__(self) -> Trace:
        super().__enter__()
        self._mode.__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *_: object) -> None:
        self._mode.__exit__(None, None, None)  # type: ignore[no-untyped-call]
        super().__exit__()

    def _add(self, work: Work) -> None:
        work.position = len(self.works)
        self.works.append(work)
        self.memory.position = len(self.works)

    @contextlib.contextmanager
    def running(self, work: Work) -> Iterator[None]:
        self._add(work)
        with _RecordFunctionFast(f"{RANGE_PREFIX}{work.position}"):
            yield

    def call(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = str(getattr(op, "overloadpacket", None) or op.__name__)
        work = Work(self._row(name, "library" if self.place or self._is_in_fusion else "eager"))
        with self.running(work):
            result = op(*args, **kwargs)
        read, written = traffic_of(op, args, kwargs, result)
        work.device_type = _device_type([each for each, _ in (*read, *written)])
        work.makes_host_wait = _makes_host_wait(op, read, written, kwargs)
        if written:
            work.row.bytes = sum(size for _, size in (*read, *written))
            work.row.flops = flops_of(op, args, kwargs, result)
        if work.row.flops:
            work.arithmetic = arithmetic_of(name, read[0][0].dtype)
        self.memory.note(_whole([*args, *kwargs.values()]), is_result=False)
        work.read, work.written = self.memory.note(read, is_result=False), self.memory.note(written, is_result=True)
        return result

    def kernel_work(self, step: dict[str, Any], device_type: str) -> Work:
        row = self._row(step["name"], "generated", step.get("tensor_names", ()))
        row.bytes, row.flops = step["bytes_read"] + step["bytes_written"], step.get("flops", 0)
        return Work(row, device_type)

    def _row(self, name: str, kind: Kind, tensor_names: Sequence[int] = ()) -> Row:
        caller, phase = self._callers.now()
        origins = self.place.origins if self.place else []
        if self.place and self.place.tensor_names and tensor_names:
            calls = (bisect.bisect_left(self.place.tensor_names, each) for each in tensor_names)
            origins = [origins[each] for each in calls if each < len(origins)]
        main, *others = [within(caller, each) for each, _ in Counter(origins or [Origin()]).most_common()]
        described = (" at ".join(filter(None, (each.module, each.source))) for each in others)
        reason = self.place.reason if self.place else ""
        return Row(name, kind, phase, main.module, main.file, main.line, [*described], reason=reason)

    @contextlib.contextmanager
    def _follow(self, place: Place) -> Iterator[None]:
        # This takes the kernels that a step launches by no op, as Inductor's for flex attention are.
        with super()._follow(place), self.running(Work(self._row(place.name, "library"))):
            yield

    @contextlib.contextmanager
    def _with(self, is_muted: bool) -> Iterator[None]:
        outer = self.is_muted, self._is_in_fusion
        self.is_muted, self._is_in_fusion = is_muted, True
        try:
            yield
        finally:
            self.is_muted, self._is_in_fusion = outer

    def _steps_of(self, call: Call, target: _C.Target) -> list[dict[str, Any]]:
        key = call.executor, repr([_layout(each) for each in call.inputs])
        if key not in self._planned:
            with self._with(is_muted=True):
                self._planned[key] = call.executor.compile_for(call.inputs, target)._steps
        return self._planned[key]

    def _watch(self, call: Call, proceed: Proceed) -> list[Tensor]:
        self.memory.note(_whole(call.inputs), is_result=False)
        if self._is_on_gpu(call):
            launches = call.recorder = _Launches(self, self._steps_of(call, target_for(call.inputs)))
            with self._with(is_muted=False), launches.range:
                outputs = proceed()
        else:
            outputs = self._estimate(call)
        self.memory.note(_whole(outputs), is_result=True)
        return outputs

    def _estimate(self, call: Call) -> list[Tensor]:
        steps = self._steps_of(call, self._target)
        for_library = {name for step in steps if "grid" not in step for name in step["tensor_names"]}

        def observe(expr: _C.Expr, operands: list[Tensor], apply: Any) -> Any:
            is_call = any(each.is_tensor() and each.name() in for_library for each in expr.outputs())
            with self._with(is_muted=not is_call):
                return apply(operands)

        with self._with(is_muted=True):
            outputs = self._evaluate(call, observe)
        device_type = _device_type([*outputs, *leaves(call.inputs, Tensor)])
        for step in steps:
            if "grid" in step:
                self._add(self.kernel_work(step, device_type))
        return outputs


def _layout(given: Any) -> Any:
    return (given.shape, given.stride(), given.storage_offset() % 16) if isinstance(given, Tensor) else given
