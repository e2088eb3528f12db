"""The FusionDefinition of `nvfuser`, whose values are handles with indices and operators."""

from __future__ import annotations

from collections.abc import Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any

import torch

from .._C import DataType, TensorView
from .._define import printing, segmentation, steps
from .._define.fusion import Fusion
from .._ops import inputs as declarations
from .._reference.validation import check_inputs, get_val_tolerances
from .._support.devices import Device, device_index
from .._support.meshes import DistributedTensor
from .._upstream.spellings import respelled
from .caches import FusionCache
from .definition import Definition
from .executor_cache import FusionExecutorCache
from .handles import Scalar, Tensor, Vector, handles
from .operators import Operators
from .sched import SchedOperators
from .segmented import SegmentedRunner
from .user_schedules import UserSchedules


class _Distributing(FusionExecutorCache):
    def _run(self, *args: Any, **kwargs: Any) -> list[Any]:
        results = super()._run(*args, **kwargs)
        shardings = self.get_output_shardings()
        return [*map(DistributedTensor, results, shardings)] if shardings else results


class FusionDefinition(Definition):
    """A fusion, defined in a `with` block or by a subclass's `definition` method.

    CUDA tensors run through generated kernels. CPU tensors run on the reference evaluator, or with
    NVFUSER_ENABLE=emulate through those same kernels on the emulator.

    If it has a method `schedule()`, that runs once for each signature of inputs, and calls `self.sched` to
    schedule a copy of the fusion. CPU tensors then always run on the emulator.

    If it has a method `multidevice_schedule()`, that runs once, and calls `self.sched` to shard tensors over a mesh.
    `execute` then takes this rank's shards, and returns DistributedTensors.

    Args:
        id: Start as the definition that has this id in the FusionCache.
        max_length: Refuse a definition of more calls than this.
    """

    _module = "nvfuser"

    def __init__(self, id: int | None = None, max_length: int | None = None) -> None:
        super().__init__()
        self.ops = Operators(self)
        self.sched = SchedOperators(self)
        self._schedules = UserSchedules()
        self._on_mesh: FusionExecutorCache | None = None
        #: In a definition that `segment` made: for each input's and output's index, its index in the original.
        self.original_indices: dict[int, int] = {}
        #: What the latest call of `segment` returned.
        self.segments: list[FusionDefinition] = []
        #: The `original_indices` of each of those.
        self.segment_index_space_maps: dict[FusionDefinition, dict[int, int]] = {}
        #: For an index here, the position of the last segment that reads it.
        self.map_value_to_last_used_segment: dict[int, int] = {}
        self._segmented: SegmentedRunner | None = None
        self._max_length = max_length
        if id is not None:
            self._become(FusionCache.get()._fusion_with_id(id))

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        super().__exit__(kind, error, None)
        if error is None:
            length = len(self._fusion._calls)
            if self._max_length is not None and length > self._max_length:
                self._is_defined = False
                raise RuntimeError(f"this definition has {length} records, but its max_length is {self._max_length}")
            self._ready()

    def definition(self) -> None:
        """Subclasses define the fusion here, in place of a `with` block. It runs at first use."""
        raise NotImplementedError(
            "this FusionDefinition is not defined: complete a `with` block, or override definition()"
        )

    def define_tensor(self, *args: Any, **kwargs: Any) -> Tensor:
        """Declare a tensor input, in one of two forms.

        `(shape, contiguity=False, dtype=Float, is_cpu=False, stride_order=[])`: a size of -1 is known at run
        time and 1 broadcasts. `stride_order[i]` is the rank of axis i in memory, where 0 is the fastest.
        `contiguity` is in memory order, outermost first: True is dense, False any stride, None stride 0.

        `(sizes=, strides=, dtype=Float, static_sizes=False, is_cpu=False)`: any tensor laid out like this one.
        """
        return Tensor(self, self._require_open("define_tensor")._define_tensor(*args, **kwargs))

    def from_pytorch(self, tensor: torch.Tensor, static_sizes: bool = False) -> Tensor:
        """Declare an input with the dtype and layout of `tensor`, and with `static_sizes` its sizes too."""
        return self.define_tensor(**declarations.declaration_of(tensor, static_sizes))

    def define_scalar(self, value: complex | DataType | None = None, dtype: DataType | None = None) -> Scalar:
        """Make a constant or, without a value, declare a scalar input, by default Double."""
        return Scalar(self, self._require_open("define_scalar")._define_scalar(value, dtype))

    define_constant = define_scalar

    def define_vector(
        self,
        values: Sequence[Scalar | int] | int | None = None,
        dtype: DataType = DataType.Int,
        *,
        size: int | None = None,
    ) -> Vector:
        """Group ints and scalars or, given a size, declare that many Int inputs."""
        if (values is None) == (size is None):
            raise TypeError("define_vector: expected either values or a size")
        return Vector(self, self._require_open("define_vector")._define_vector(values if size is None else size, dtype))

    def add_output(
        self,
        output: Tensor | Scalar,
        alias_input: Tensor | Sequence[int] | None = None,
        stride_order: Sequence[int] | None = None,
    ) -> None:
        """Return `output` from `execute`. A scalar comes back as a tensor of rank 0.

        With `alias_input` it is written into that input instead. With `stride_order`, which may also come
        second, it is dense in that order, where 0 marks the fastest axis.
        """
        if isinstance(alias_input, list | tuple) and stride_order is None:
            alias_input, stride_order = None, alias_input
        self._require_open("add_output")._add_output(output, alias_input, stride_order)

    def validate(
        self,
        inputs: Sequence[Any],
        reference_outputs: Sequence[Any] | None = None,
        kwargs: dict[str, Any] | None = None,
    ) -> None:
        """Execute with `kwargs`, and raise RuntimeError unless the outputs are these, or the reference evaluator's."""
        self._validated(inputs, reference_outputs, kwargs or {})

    def getValTolerances(self, inputs: Sequence[Any]) -> list[tuple[float, float]]:
        """The (atol, rtol) that `validate` allows each output."""
        return get_val_tolerances(self._ready()._fusion, inputs)

    def segment(self, inputs: Sequence[Any]) -> list[FusionDefinition]:
        """A definition for each step that these inputs take, in order; none if they take one.

        A segment's `original_indices` say which of this definition's values its inputs and outputs are.
        From now on `execute` runs these in turn, unless this definition has a schedule of its own.
        """
        runner = self._ready()
        segments = []
        for fusion, original_indices in segmentation.segments(self._fusion, self._options, inputs):
            segments.append(FusionDefinition())
            segments[-1]._become(fusion)
            segments[-1].original_indices = original_indices
        self.segments = segments
        self.segment_index_space_maps = {each: each.original_indices for each in segments}
        self.map_value_to_last_used_segment = {
            each.original_indices[index]: position for position, each in enumerate(segments) for index in each.inputs()
        }
        self._segmented = SegmentedRunner(runner, self, segments, inputs) if segments else None
        self._forget_runner()
        return segments

    def id(self) -> int | None:
        """The number that equal definitions share in the FusionCache; None until this one is defined."""
        return None if self._runner is None else self._runner._id

    def inputs(self) -> list[int]:
        """The index of each input. The elements of a vector have the vector's."""
        self._ready()
        return [ref.index for ref in segmentation.input_refs(self._fusion)]

    def outputs(self) -> list[int]:
        """The index of each tensor and scalar that `execute` returns."""
        self._ready()
        calls = [call for call in self._fusion._record() if call.name == "add_output"]
        return [ref.index for call in calls if "alias_input" not in call.kwargs for ref in call.operands()]

    def extents(self) -> list[int]:
        """An index for each axis of each tensor input: -1, -2 and so on, since no call made them."""
        self._ready()
        axes = sum(value.ndim for value in self._fusion.inputs() if isinstance(value, TensorView))
        return list(range(-1, -1 - axes, -1))

    def fusion_ir(self) -> str:
        """The definition's IR, as text."""
        self._ready()
        return str(self._fusion)

    def last_cuda_code(self, intrinsic_code: bool = False, override_user_schedule: bool = False) -> str:
        """The kernels of the latest call; with `intrinsic_code`, the device functions that they use too."""
        return self._latest_runner(override_user_schedule)._last_cuda_code(intrinsic_code)

    def cuda_code_for(
        self, inputs: Sequence[Any], intrinsic_code: bool = False, override_user_schedule: bool = False
    ) -> str:
        """The kernels for these inputs, as `last_cuda_code` gives them."""
        return self._runner_for(inputs, None, override_user_schedule, runs=False).get_cuda_kernel(
            inputs, intrinsic_code
        )

    def last_scheduled_fusion_ir(self, tensor_transforms: bool = False, override_user_schedule: bool = False) -> str:
        """The plan of each kernel of the latest call, in words."""
        return self._latest_runner(override_user_schedule).get_most_recent_scheduled_ir()

    def scheduled_fusion_ir_for(
        self, inputs: Sequence[Any], tensor_transforms: bool = False, override_user_schedule: bool = False
    ) -> str:
        """The plan of each kernel for these inputs, in words."""
        return self._runner_for(inputs, None, override_user_schedule, runs=False).get_scheduled_ir(inputs)

    if not TYPE_CHECKING:  # a type checker that saw this would allow any attribute

        def __setattr__(self, name: str, value: object) -> None:
            super().__setattr__(name, value)
            if name in ("schedule", "multidevice_schedule"):
                self._on_mesh = None
                self._forget_runner()

    def __repr__(self) -> str:
        """A Python function that rebuilds this fusion exactly, with its sharding."""
        can_shard = self._runner is not None and self.sched._draft is None and not hasattr(self, "schedule")
        fusion = (
            self._runner_for_shards()._fusion if can_shard and hasattr(self, "multidevice_schedule") else self._fusion
        )
        calls = steps.whole_record(fusion) if fusion._has_mesh() else fusion._record()
        return printing.source_with_handles(self._function_name(), calls)

    def _function_name(self) -> str:
        return f"nvfuser_fusion_id{self.id()}"

    def _define(self) -> None:
        if not self._is_defined:
            with self:
                self.definition()

    def _runner_for(
        self, inputs: Sequence[Any], device: Device, override_user_schedule: bool, runs: bool = True
    ) -> FusionExecutorCache:
        runner = self._runner_for_shards()
        if not hasattr(self, "schedule"):
            runner = self._only_runner = runner if runner._has_mesh else self._segmented or runner
        elif not override_user_schedule:
            key = self.schedule, runner._executor.signature_of(inputs, device_index(device))
            runner = self._schedules.find(key, lambda: self._runner_to_compile(inputs))
        if runs:
            self._schedules.latest = runner
        return runner

    def _runs_as_defined(self) -> bool:
        return super()._runs_as_defined() and not hasattr(self, "schedule") and self._segmented is None

    def _runner_for_shards(self) -> FusionExecutorCache:
        whole = self._ready()
        if not hasattr(self, "multidevice_schedule"):
            return whole
        if hasattr(self, "schedule"):
            raise RuntimeError("a sharded fusion is planned automatically, so multidevice_schedule excludes schedule")
        with self._schedules.lock:
            if self._on_mesh is None:
                fusion = self.sched._run(self.multidevice_schedule, ())
                self._on_mesh = _Distributing(fusion, whole._id, _settings=self._options)
                self._schedules.latest = self._on_mesh
        return self._on_mesh

    def _runner_to_compile(self, inputs: Sequence[Any]) -> FusionExecutorCache:
        automatic = self._runner_for_shards()
        if not hasattr(self, "schedule"):
            return automatic
        check_inputs(self._fusion, inputs)
        with self._schedules.lock:
            fusion = self.sched._run(self.schedule, inputs)
        return FusionExecutorCache(fusion, automatic._id, auto_schedule=False, _settings=self._options)

    def _latest_runner(self, override_user_schedule: bool) -> FusionExecutorCache:
        latest = self._schedules.latest
        return self._ready() if latest is None or override_user_schedule else latest

    def _become(self, fusion: Fusion) -> None:
        with self:
            self._fusion = Fusion(fusion)

    def _apply(self, op: str, /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = respelled(op, args, kwargs, is_direct=False)
        return handles(self, self._require_open(op)._apply(op, args, kwargs, as_vector=op == "shape"))


def clone(src_fd: FusionDefinition, empty_fd: FusionDefinition) -> None:
    """Define `empty_fd` as a copy of `src_fd`."""
    src_fd._ready()
    empty_fd._become(src_fd._fusion)
