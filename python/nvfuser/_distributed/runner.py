"""A fusion's plans for recent signatures, and running it on the shards that its annotations describe."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable, Mapping, Sequence
from numbers import Number
from typing import Any

import torch
from torch import Tensor

from .. import _C
from .._define.fusion import Fusion
from .._define.record import literal
from .._support.devices import Device, device_of_run
from .._support.meshes import DeviceMesh, Sharding
from .._support.values import flattened, identity
from .agreement import Claim, agreement_of
from .collectives import gather_numbers
from .graph import cpu_scalars, deciding_inputs
from .groups import place_in, require_ascending
from .layouts import Grid, Layout, Shard, chunks
from .pins import read_pins, without_mesh
from .plans import Execute, Plan, Whole, make_plan

_PLANS_KEPT = 256


def _in_words(item: Any, is_deciding: bool) -> str:
    """An item of a signature. Ranks may give one scalar as an int and as a float."""
    if isinstance(item, Whole):
        placements = [each or "Replicate" for each in item.layout]
        return f"{item.dtype} of whole sizes {list(item.shape)}, placed as {placements}"
    _, number = item
    is_whole = isinstance(number, float | bool) and number % 1 == 0
    return f"the number {int(number) if is_whole else number}" if is_deciding else "a number"


class _Prepared:
    """What is kept for one signature. Its plan is made later, since the ranks must agree before any can refuse it."""

    def __init__(
        self, fusion: Fusion, pins: Mapping[int, Layout], options: _C.Options, grid: Grid, signature: Sequence[Any]
    ) -> None:
        deciding = deciding_inputs(fusion)
        inputs = [_in_words(each, position in deciding) for position, each in enumerate(signature)]
        # Without its constants, which may differ between ranks, and so make two fusions equal on only some of them.
        outline = repr([(expr.op_name(), expr.attributes()) for expr in fusion.exprs()])
        self.claim = Claim(outline, inputs)
        self._make_plan = functools.partial(make_plan, fusion, pins, options, grid, signature)

    @functools.cached_property
    def plan(self) -> Plan:
        return self._make_plan()


class ShardedRunner:
    def __init__(self, fusion: Fusion, options: _C.Options) -> None:
        self.mesh, pins = read_pins(fusion)
        whole = without_mesh(fusion)
        self._prepared = functools.lru_cache(_PLANS_KEPT)(functools.partial(_Prepared, whole, pins, options))
        self.latest: Plan | None = None
        if self.mesh is not None:
            require_ascending(self.mesh)
        self._deciding = deciding_inputs(whole)
        positions = {identity(each): position for position, each in enumerate(whole.inputs())}
        self.written = {positions[identity(target)] for _, target in whole.updates()}
        self._cpu_scalars = cpu_scalars(whole)
        #: By position, the layout of each input that has one, and its declared sizes.
        self._sharded = {
            position: (pins[each.name()], [axis.extent().value() for axis in each.dims()])
            for position, each in enumerate(whole.inputs())
            if isinstance(each, _C.TensorView) and each.name() in pins
        }

    def number_key(self, position: int, given: Any) -> tuple[type, Any]:
        if not isinstance(given, Number) and type(given).__module__ != "numpy":
            raise TypeError(f"input {position}: expected a tensor or a number, but got {type(given).__name__}")
        number = literal(given)
        return type(number), number if position in self._deciding else type(number)()

    def run_on_shards(self, inputs: Sequence[Any], device: Device, execute: Execute) -> list[Tensor]:
        """Each tensor is this rank's part, if it has been annotated, and otherwise whole."""
        assert self.mesh is not None
        arguments = flattened(inputs)
        coordinate, groups = place_in(self.mesh)
        grid = Grid(tuple(self.mesh.shape), coordinate or (0,) * len(self.mesh.shape))
        place = self._device(arguments, device)
        shapes = self._whole_shapes(arguments, grid, place, groups if coordinate else None)
        signature = tuple(
            Whole(tuple(shapes.get(position, each.shape)), each.dtype, self._layout(position, grid))
            if isinstance(each, Tensor)
            else self.number_key(position, each)
            for position, each in enumerate(arguments)
        )

        def run(plan: Plan) -> list[Tensor]:
            return plan.absent_outputs(place) if coordinate is None else plan.run(arguments, place, groups, execute)

        return self.run_agreed(self.mesh, grid, signature, run)[1]

    def run_agreed(
        self, mesh: DeviceMesh, grid: Grid, signature: tuple[Any, ...], run: Callable[[Plan], list[Tensor]]
    ) -> tuple[Plan, list[Tensor]]:
        """Runs the plan for a signature, unless another rank of the mesh has another."""
        prepared, agreement = self._prepared(grid, signature), agreement_of(mesh)
        if agreement:
            agreement.require(prepared.claim)
        results = run(prepared.plan)
        if agreement:
            agreement.record(prepared.claim)
        self.latest = prepared.plan
        return prepared.plan, results

    def output_shardings(self) -> list[Sharding]:
        if self.mesh is None:
            return []
        if self.latest is None:
            raise RuntimeError("get_output_shardings: they depend on the inputs' sizes, so run the fusion first")
        axes = (
            [each.axis if isinstance(each, Shard) else -1 for each in output.layout] for output in self.latest.outputs
        )
        return [Sharding(self.mesh, tuple(each)) for each in axes]

    def _layout(self, position: int, grid: Grid) -> Layout:
        return self._sharded[position][0] if position in self._sharded else grid.replicated

    def _device(self, arguments: Sequence[Any], device: Device) -> torch.device:
        placed = (each for position, each in enumerate(arguments) if position not in self._cpu_scalars)
        found = next((each for each in placed if isinstance(each, Tensor)), None)
        if device is None and found is not None:
            return found.device
        return device_of_run(Fusion(), [], "cuda" if device is None and torch.cuda.is_available() else device)

    def _whole_shapes(
        self, arguments: Sequence[Any], grid: Grid, device: torch.device, groups: Any
    ) -> dict[int, list[int]]:
        """A sharded axis has its declared size, or else the ranks add theirs up."""
        shapes = {}
        unknown: list[list[tuple[int, int]]] = [[] for _ in grid.sizes]
        for position, (layout, declared) in self._sharded.items():
            given = arguments[position] if position < len(arguments) else None
            if not isinstance(given, Tensor) or given.ndim != len(declared):
                continue  # the plan refuses it
            shapes[position] = list(given.shape)
            for dim, shard in enumerate(layout):
                if isinstance(shard, Shard) and (size := declared[shard.axis]) is not None:
                    shapes[position][shard.axis] = int(size.real)
                elif isinstance(shard, Shard) and not grid.is_idle(dim):
                    unknown[dim].append((position, shard.axis))
        for dim, axes in reversed(list(enumerate(unknown))):
            own = [shapes[position][axis] for position, axis in axes]
            everyones = self._exchanged(own, arguments, dim, device, groups) if axes and groups else None
            for (position, axis), *sizes in zip(axes, *everyones or [own] * grid.sizes[dim], strict=True):
                shapes[position][axis] = sum(sizes)
                if sizes != (expected := [len(each) for each in chunks(sum(sizes), len(sizes))]):
                    raise RuntimeError(
                        f"input {position}: the ranks hold {sizes} of axis {axis}, not {expected} as torch.chunk cuts"
                    )
        return shapes

    def _exchanged(
        self, sizes: list[int], arguments: Sequence[Any], dim: int, device: torch.device, groups: Any
    ) -> list[list[int]]:
        """The sizes of each rank along a dimension of the mesh, once it is seen that they agree on all else."""

        def shared(position: int, given: Any) -> object:
            if not isinstance(given, Tensor):
                return _in_words(self.number_key(position, given), position in self._deciding)
            placement = self._sharded[position][0][dim] if position in self._sharded else None
            cut = placement.axis if isinstance(placement, Shard) else None
            return given.dtype, [None if axis == cut else size for axis, size in enumerate(given.shape)]

        rest = [shared(*each) for each in enumerate(arguments)]
        rows = gather_numbers([zlib.crc32(repr(rest).encode()), *sizes], device, groups(dim))
        if len({row[0] for row in rows}) > 1:
            raise RuntimeError(
                f"the ranks' inputs differ in a dtype, an unsharded size or a scalar that decides one; here: {rest}"
            )
        return [row[1:] for row in rows]
