"""Reads what `set_device_mesh`, `split` and `parallelize` have said of a fusion's tensors."""

from __future__ import annotations

from .._C import IterDomain, ParallelType, TensorView, Val
from .._define.fusion import Fusion
from .._support.meshes import MESH_TYPES, DeviceMesh
from .layouts import Layout, Shard


def _cut_axis(tensor: TensorView, loop: IterDomain, mesh: DeviceMesh) -> int:
    """The logical axis that a loop on the mesh cuts."""
    names = [axis.name() for axis in tensor.dims()]
    dim = mesh._dim_of(loop.get_parallel_type())
    axis: Val = loop
    while axis.name() not in names:
        split = axis.definition()
        if split is None or split.op_name() != "split":
            raise RuntimeError(f"{tensor}: only a logical axis, or the outer part of its split, can be on the mesh")
        outer = split.outer()
        if axis is loop:
            if outer.name() != loop.name() or loop.extent().value() != mesh.shape[dim]:
                raise RuntimeError(
                    f"{tensor}: a loop on {loop.get_parallel_type().name} must be the outer part of a split into "
                    f"{mesh.shape[dim]}, as split(axis, {mesh.shape[dim]}, inner_split=False) makes it"
                )
        elif outer.get_parallel_type() == ParallelType.stream and mesh.shape[dim] == 1:
            pass  # one rank holds all of every chunk
        elif outer.get_parallel_type() not in MESH_TYPES[len(mesh.shape) - dim :]:
            raise RuntimeError(f"{tensor}: an axis is split twice only for mesh_z, mesh_y and mesh_x, in that order")
        axis = split.input(0)
    return names.index(axis.name())


def layout_of(tensor: TensorView, mesh: DeviceMesh) -> Layout:
    layout: list[Shard | None] = [None] * len(mesh.shape)
    for loop in tensor.get_loop_domain():
        kind = loop.get_parallel_type()
        if kind in (ParallelType.serial, ParallelType.stream):  # a shard is not cut into chunks
            continue
        if kind not in MESH_TYPES:
            raise RuntimeError(
                f"{tensor}: a sharded fusion is planned automatically, but a loop is bound to {kind.name}"
            )
        if loop.is_reduction():  # the operand's shards decide who reduces what
            continue
        dim, axis = mesh._dim_of(kind), _cut_axis(tensor, loop, mesh)
        if layout[dim] is not None:
            raise RuntimeError(f"{tensor}: two of its loops are bound to {kind.name}")
        # `parallelize_like` reaches the axes that broadcasts add, which every rank needs.
        is_added = tensor.definition() is not None and tensor.dims()[axis].extent().value() == 1 < mesh.shape[dim]
        layout[dim] = None if is_added else Shard(axis)
    return tuple(layout)


def _is_on_mesh(tensor: TensorView) -> bool:
    return any(loop.get_parallel_type() in MESH_TYPES and not loop.is_reduction() for loop in tensor.get_loop_domain())


def read_pins(fusion: Fusion) -> tuple[DeviceMesh | None, dict[int, Layout]]:
    """Its mesh, and by name the layout of each tensor that has one."""
    tensors = [each for each in fusion.all_tvs() if not each._is_factored()]
    meshes = list(dict.fromkeys(fusion._meshes.values()))
    if len(meshes) > 1:
        raise RuntimeError(f"a fusion runs on one mesh, but its tensors are on {meshes[0]} and {meshes[1]}")
    if not meshes:
        if (unplaced := next(filter(_is_on_mesh, tensors), None)) is not None:
            raise RuntimeError(f"{unplaced} has a loop on the mesh, but no tensor has been given a DeviceMesh")
        return None, {}
    layouts = {each: layout_of(each, meshes[0]) for each in tensors}
    pinned = (each for each in tensors if each.name() in fusion._meshes or _is_on_mesh(each))
    return meshes[0], {each.name(): layouts[each] for each in pinned}


def without_mesh(fusion: Fusion) -> Fusion:
    """A copy that the core takes."""
    whole = Fusion(fusion)
    for tensor in whole.vals():
        for loop in tensor.get_loop_domain() if isinstance(tensor, TensorView) else ():
            if loop.get_parallel_type() != ParallelType.serial:
                loop.parallelize(ParallelType.serial)
    return whole
