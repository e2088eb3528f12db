"""`fd.sched` of `nvfuser`: what a subclass's `schedule` method calls."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

from .. import _C
from .._C import CacheOp, LoadStoreOpType, MemoryType, ParallelType, SchedulerType, TensorView
from .._define.fusion import Fusion
from .._define.record import Named
from .._runtime.schedulers import schedulers_for
from .._support import active
from .._support.meshes import DeviceMesh
from .._support.values import identity
from .handles import Owner, Tensor

_REDUCING = (
    SchedulerType.reduction,
    SchedulerType.inner_persistent,
    SchedulerType.outer_persistent,
    SchedulerType.inner_outer_persistent,
)


@dataclass(slots=True)
class SchedulerHyperParameters:
    """Settings for whichever built-in scheduler `sched.schedule` applies. 0 leaves one to the planner."""

    vectorize_factor: int = 0
    unroll_factor: int = 0
    threads_per_block_min: int = 0
    threads_per_block_max: int = 0

    def _applied_to(self, original: _C.HeuristicParams) -> _C.HeuristicParams:
        params = copy.copy(original)
        if isinstance(params, _C.PointwiseParams):
            params.unroll_factor_inner = self.unroll_factor or params.unroll_factor_inner
            params.lparams.bdimx = self._clamped(params.lparams.bdimx * params.lparams.bdimy) // params.lparams.bdimy
        elif isinstance(params, _C.ReductionParams):
            params.unroll_factor = self.unroll_factor or params.unroll_factor
            params.threads_per_block = self._clamped(params.threads_per_block)
        elif self != SchedulerHyperParameters():
            raise RuntimeError(f"schedule_hyperparameters: the {params.scheduler_type.name} scheduler takes none")
        else:
            return params
        params.vectorization_factor = self.vectorize_factor or params.vectorization_factor
        return params

    def _clamped(self, threads: int) -> int:
        if 0 < self.threads_per_block_max < self.threads_per_block_min:
            raise RuntimeError("schedule_hyperparameters: threads_per_block_min is above threads_per_block_max")
        return max(min(threads, self.threads_per_block_max or threads), self.threads_per_block_min)


@dataclass
class _Draft:
    """One run of `schedule`, which works on a copy of the definition."""

    fusion: Fusion
    inputs: Sequence[Any]
    #: The tensors of `fusion`, by name.
    views: dict[int, TensorView]
    params: _C.HeuristicParams | None = None
    hyperparameters: SchedulerHyperParameters = field(default_factory=SchedulerHyperParameters)


class SchedOperators:
    """Each method is described by that of the same name in `nvfuser_direct`."""

    def __init__(self, definition: Owner) -> None:
        self._definition = definition
        self._draft: _Draft | None = None

    def split(self, arg: Tensor, dim: int, factor: int, inner_split: bool = True) -> None:
        self._view("split", arg).split(dim, factor, inner_split)

    def merge(self, arg: Tensor, dim: int) -> None:
        self._view("merge", arg).merge(dim)

    def reorder(self, arg: Tensor, old2new: Mapping[int, int]) -> None:
        self._view("reorder", arg).reorder(old2new)

    def swizzle(self, tensor: Tensor, x: int, y: int) -> None:
        self._view("swizzle", tensor).swizzle(x, y)

    def parallelize(self, tensor: Tensor, axis: int, parallel_type: ParallelType) -> None:
        self._view("parallelize", tensor).axis(axis).parallelize(parallel_type)

    def rfactor(self, arg: Tensor, dims: Sequence[int]) -> Tensor:
        return self._handle(self._view("rfactor", arg).rfactor(dims))

    reduction_factor = rfactor

    def cache_after(
        self, tensor: Tensor, op_type: LoadStoreOpType = LoadStoreOpType.set, cache_op: CacheOp = CacheOp.unspecified
    ) -> Tensor:
        return self._handle(self._view("cache_after", tensor).cache_after(op_type, cache_op))

    def cache_before(self, tensor: Tensor, op_type: LoadStoreOpType = LoadStoreOpType.set) -> Tensor:
        return self._handle(self._view("cache_before", tensor).cache_before(op_type))

    def cache_fork(self, tensor: Tensor) -> Tensor:
        return self._handle(self._view("cache_fork", tensor).cache_fork())

    def set_memory_type(self, tensor: Tensor, memory_type: MemoryType) -> None:
        self._view("set_memory_type", tensor).set_memory_type(memory_type)

    def set_allocation_as_loop(self, arg: Tensor) -> None:
        """Store it densely, in the order of its loops."""
        view = self._view("set_allocation_as_loop", arg)
        view.set_allocation_domain(view.get_loop_domain(), True)

    def transform_like(self, tensor: Tensor, selected_tensors: Iterable[Tensor] = ()) -> None:
        _C.transform_like(self._view("transform_like", tensor), self._views("transform_like", selected_tensors))

    def parallelize_like(
        self,
        tensor: Tensor,
        pos: int = -1,
        selected_tensors: Iterable[Tensor] = (),
        selected_parallel_types: Iterable[ParallelType] = (),
        propagate_padding: bool = True,
    ) -> None:
        reference, *selected = self._views("parallelize_like", [tensor, *selected_tensors])
        _C.parallelize_like(reference, pos, selected, set(selected_parallel_types), propagate_padding)

    def inline_most(self, selected_tensors: Iterable[Tensor] = ()) -> None:
        _C.inline_most(self._views("inline_most", selected_tensors))

    def inline_at(
        self, tensor: Tensor, pos: int = -1, best_effort: bool = False, selected_tensors: Iterable[Tensor] = ()
    ) -> None:
        _C.inline_at(self._view("inline_at", tensor), pos, best_effort, self._views("inline_at", selected_tensors))

    def compute_at(self, tensor: Tensor, consumer: Tensor, position: int) -> None:
        self._view("compute_at", tensor).compute_at(self._view("compute_at", consumer), position)

    def tensors(self) -> list[Tensor]:
        """The inputs and the tensors that the results need, producers first."""
        return [self._handle(view) for view in self._open("tensors").fusion.all_tvs()]

    def tensor_view(self, tensor: Tensor) -> TensorView:
        """The tensor in this run's copy of the fusion, with the methods that it has in `nvfuser_direct`."""
        return self._view("tensor_view", tensor)

    def is_reduction(self, tensor: Tensor) -> bool:
        return any(axis.is_reduction() for axis in self._view("is_reduction", tensor).get_logical_domain())

    def to_string(self, tensor: Tensor) -> str:
        """The tensor with its loops."""
        return repr(self._view("to_string", tensor))

    def user_schedule_ir(self) -> str:
        """The IR as it has been scheduled so far."""
        fusion = self._open("user_schedule_ir").fusion
        return f"{fusion}{fusion.print_transforms()}"

    def can_schedule(self, scheduler_type: SchedulerType) -> tuple[bool, str]:
        return self._schedulers("can_schedule").can_schedule(scheduler_type)

    def find_compatible_schedulers(self) -> list[SchedulerType]:
        return self._schedulers("find_compatible_schedulers").compatible()

    def compute_pointwise_heuristics(self) -> _C.PointwiseParams:
        """The planner's choices, to edit before `schedule()`."""
        return cast(_C.PointwiseParams, self._propose("compute_pointwise_heuristics", [SchedulerType.pointwise]))

    def compute_reduction_heuristics(self) -> _C.ReductionParams:
        """The planner's choices for a reduction or a persistent kernel, to edit before `schedule()`."""
        return cast(_C.ReductionParams, self._propose("compute_reduction_heuristics", _REDUCING))

    def compute_matmul_heuristics(self) -> _C.MatmulParams:
        """The planner's choices for a product and its epilogue, to edit before `schedule()`."""
        return cast(_C.MatmulParams, self._propose("compute_matmul_heuristics", [SchedulerType.matmul]))

    def schedule_hyperparameters(self) -> SchedulerHyperParameters:
        """Settings to edit before `schedule`."""
        return self._open("schedule_hyperparameters").hyperparameters

    def schedule(self, heuristic: SchedulerType | None = None) -> None:
        """Apply this built-in scheduler, or that of the parameters that were computed last, as they are now."""
        draft = self._open("schedule")
        if heuristic is not None and (draft.params is None or draft.params.scheduler_type != heuristic):
            self._propose("schedule", [heuristic])
        if draft.params is None:
            raise RuntimeError("sched.schedule: name a scheduler, or compute its heuristics first")
        _C.apply_scheduler(draft.fusion, draft.hyperparameters._applied_to(draft.params))

    def _set_device_mesh(self, tensor: Tensor, mesh: DeviceMesh) -> None:
        self._view("_set_device_mesh", tensor).set_device_mesh(mesh)

    def _run(self, schedule: Callable[[], object], inputs: Sequence[Any]) -> Fusion:
        """A copy of the definition, as `schedule` leaves it."""
        if self._draft is not None:
            raise RuntimeError("a FusionDefinition cannot be run from inside its own schedule()")
        fusion = Fusion(self._definition._fusion)
        self._draft = _Draft(
            fusion, inputs, {each.name(): each for each in fusion.vals() if isinstance(each, TensorView)}
        )
        try:
            with active.Activation(fusion):
                schedule()
            if self._draft.params is not None and not _C.is_scheduled(fusion):
                raise RuntimeError("schedule() computed a scheduler's parameters, but never called sched.schedule()")
        finally:
            self._draft = None
        return fusion

    def _open(self, action: str) -> _Draft:
        if self._draft is None:
            raise RuntimeError(f"sched.{action}: it can be called only inside a FusionDefinition's schedule()")
        return self._draft

    def _schedulers(self, action: str) -> _C.Schedulers:
        draft = self._open(action)
        return schedulers_for(draft.fusion, draft.inputs, self._definition._options)

    def _propose(self, action: str, types: Sequence[SchedulerType]) -> _C.HeuristicParams:
        schedulers = self._schedulers(action)
        params = schedulers.propose(next((each for each in types if each in schedulers.compatible()), types[0]))
        self._open(action).params = params
        return params

    def _view(self, action: str, tensor: Tensor) -> TensorView:
        views = self._open(action).views
        if not isinstance(tensor, Tensor):
            raise TypeError(f"sched.{action}: expected a Tensor, but got {type(tensor).__name__}")
        if tensor._definition is not self._definition:
            raise RuntimeError(f"sched.{action}: {tensor} belongs to another FusionDefinition")
        view = views.get(tensor._value.name())
        if view is None or not (view is tensor._value or identity(view) in self._definition._fusion._refs):
            raise RuntimeError(f"sched.{action}: {tensor} was made by an earlier run of schedule()")
        return view

    def _views(self, action: str, tensors: Iterable[Tensor]) -> list[TensorView]:
        self._open(action)
        return [self._view(action, tensor) for tensor in tensors]

    def _handle(self, view: TensorView) -> Tensor:
        draft = self._open("tensors")
        draft.views[view.name()] = view
        if identity(view) not in draft.fusion._refs:
            draft.fusion._named(view)
        return Tensor(self._definition, Named(draft.fusion._refs[identity(view)], view))
