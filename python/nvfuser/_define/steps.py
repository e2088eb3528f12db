"""Records the calls that shard or schedule a fusion among those that made it, so that they are printed and saved too.

Such a call is a step. Its name has a dot, as in `tensor.split`, `axis.parallelize` and `schedule.transform_like`.
"""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from .. import _C
from .._C import CacheOp, Expr, IterDomain, LoadStoreOpType, MemoryType, ParallelType, TensorView, Val
from .._support import active
from .._support.meshes import DeviceMesh
from .._support.values import identity, leaves, mapped
from .fusion import Fusion
from .record import Call, Hop, Named, Place, Ref, literal

ENUMS: dict[str, Any] = {each.__name__: each for each in (CacheOp, LoadStoreOpType, MemoryType, ParallelType)}
_OWNERS = {"tensor": TensorView, "axis": IterDomain, "schedule": _C}
_MAKE_TENSORS = [f"tensor.{name}" for name in ("rfactor", "cache_after", "cache_before", "cache_fork")]
NAMES = (
    *_MAKE_TENSORS,
    *(f"tensor.{name}" for name in ("split", "inner_split", "outer_split", "merge", "reorder", "swizzle", "swizzle1d")),
    *(f"tensor.{name}" for name in ("set_device_mesh", "set_memory_type", "set_allocation_domain")),
    *("tensor.inline_at", "tensor.compute_at", "tensor.circular_buffer", "axis.parallelize"),
    *(f"schedule.{name}" for name in ("transform_like", "parallelize_like", "bounded_transform_backward")),
    *("schedule.inline_most", "schedule.inline_at", "schedule.warp_specialize"),
)
#: Stands for a step whose arguments no calls lead to.
UNRECORDED = "step.unrecorded"


def _located(fusion: Fusion, node: Val | Expr, made: set[Ref]) -> Ref | Place:
    """The way to `node` from a tensor that a call returned, found through the node's uses.

    The node's own name would not do, since it changes whenever an op is built in another way.
    """
    if isinstance(node, Expr):
        return _further(_located(fusion, node.output(0), made), ("definition", node.op_name()))
    waiting: deque[tuple[Val, tuple[Hop, ...]]] = deque([(node, ())])
    seen = {node}
    while waiting:
        value, hops = waiting.popleft()
        if isinstance(value, IterDomain):
            if (loop := value._place()) is not None:
                return _further(_located(fusion, loop[0], made), ("axis", loop[1]), *hops)
        elif (ref := fusion._refs.get(identity(value))) is not None and ref in made:
            return _further(ref, *hops)
        for use in value.uses():
            position = next(i for i, each in enumerate(use.inputs()) if each is value)
            for result in use.outputs():
                if result not in seen and result.is_tensor() == value.is_tensor():
                    seen.add(result)
                    waiting.append((result, (("definition", use.op_name()), ("input", position), *hops)))
    raise LookupError(node)


def _further(start: Ref | Place, *hops: Hop) -> Ref | Place:
    if isinstance(start, Place):
        return Place(start.start, start.hops + hops)
    return Place(start, hops) if hops else start


def _followed(place: Place, known: Mapping[Ref, Named]) -> Any:
    node = known[place.start]._value
    for method, detail in place.hops:
        if method in ("axis", "input"):
            node = getattr(node, method)(detail)
        elif (node := node.definition()) is None or node.op_name() != detail:
            raise ValueError(f"it schedules a `{detail}` inside an op that this version builds in another way")
    return node


def _described(fusion: Fusion, given: Any, made: set[Ref]) -> Any:
    if isinstance(given, Val | Expr):
        return _located(fusion, given, made)
    if isinstance(given, (DeviceMesh, *ENUMS.values())):
        return given
    if isinstance(given, Mapping):
        return {literal(key): literal(each) for key, each in given.items()}
    if isinstance(given, Iterable) and not isinstance(given, str) and getattr(given, "ndim", None) != 0:
        items = [_described(fusion, each, made) for each in given]
        is_set = not isinstance(given, list | tuple) and all(isinstance(each, ParallelType) for each in items)
        return set(items) if is_set and (items or isinstance(given, set | frozenset)) else items
    return literal(given)


def _recording(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = tuple(map(_listed, args)), {key: _listed(each) for key, each in kwargs.items()}
        first = next(leaves([*args, *kwargs.values()], Val), None)
        fusion = active._state.fusion if first is None else first._fusion()
        if not isinstance(fusion, Fusion):
            return function(*args, **kwargs)
        # Before the call, which may move what its arguments are found by.
        made = {ref for each in fusion._calls for ref in each.results()}
        try:
            named = {key: _described(fusion, each, made) for key, each in kwargs.items()}
            step = Call(name, _described(fusion, args, made), named)
        except (LookupError, RuntimeError, TypeError, ValueError):  # the core words the complaint, if there is one
            step = Call(UNRECORDED, [name])
        result = function(*args, **kwargs)
        if name in _MAKE_TENSORS:
            step.result = mapped(lambda each: each._ref, fusion._named(result))
        fusion._calls.append(step)
        return result

    return call


def _listed(given: Any) -> Any:
    return list(given) if isinstance(given, Iterator) else given


def install() -> None:
    """The core's functions record their calls from now on."""
    for name in NAMES:
        owner, _, function = name.partition(".")
        setattr(_OWNERS[owner], function, _recording(name, getattr(_OWNERS[owner], function)))


def whole_record(fusion: Fusion) -> list[Call]:
    """The calls that made the fusion, with its steps."""
    calls = fusion._record(with_steps=True)
    for call in calls:
        if call.name == UNRECORDED:
            raise RuntimeError(f"this fusion's {call.args[0]} got a value that no Python calls lead to")
    return calls


def replay(calls: Iterable[Call]) -> Fusion:
    """The fusion that these calls make."""
    fusion = Fusion()
    known: dict[Ref, Named] = {}

    def resolved(item: Any) -> Any:
        if isinstance(item, Place):
            return _followed(item, known)
        return known[item]._value if isinstance(item, Ref) else item

    for call in calls:
        if call.name not in NAMES:
            fusion._replay([call], known)
            continue
        owner, _, function = call.name.partition(".")
        args, kwargs = mapped(resolved, call.args), {key: mapped(resolved, each) for key, each in call.kwargs.items()}
        with active.Activation(fusion):
            result = getattr(_OWNERS[owner], function)(*args, **kwargs)
        if call.name in _MAKE_TENSORS:
            known[call.result] = Named(fusion._refs[identity(result)], result)
    return fusion
