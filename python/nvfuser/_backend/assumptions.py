"""What a graph of torch.compile assumes, and neither Dynamo's guards nor torch's cache key check."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.guards import GuardBuilder, _get_closure_vars, install_guard
from torch._dynamo.source import GlobalStateSource
from torch._guards import Guard, TracingContext
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import GraphModule, Node
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from .. import _C
from .common.dynamo_graphs import written_storages
from .common.memory import addresses_storage, offsets, overlaps, overloads
from .common.settings import MEMORY_BUDGET, settings, users_settings
from .common.tensors import stand_ins

_TORCHS_NAMESPACES = {"aten", "prim", "prims", "profiler", "c10d", "_c10d_functional", "_c10d_functional_autograd"}
_TORCHS_NAMESPACES |= {"c10d_functional", "_dtensor", "device_mesh", "fsdp", "inductor", "streams"}


@cache
def own_digest() -> str:
    package = Path(__file__).parent.parent
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(package.rglob("*.py")))).hexdigest()


def _calls(module: GraphModule) -> Iterator[Any]:
    graphs = (each.graph for each in module.modules() if isinstance(each, GraphModule))
    return (node.target for graph in graphs for node in graph.nodes if node.op in ("call_function", "call_method"))


def has_custom_ops(module: GraphModule) -> bool:
    """Whether the graph calls an op that is not torch's.

    The gradients and result shapes of those are traced from code that no cache key covers.
    """
    return any(op.namespace not in _TORCHS_NAMESPACES for target in _calls(module) for op in overloads(target))


def _dense_parts(value: Any) -> list[Tensor]:
    if is_traceable_wrapper_subclass(value):
        return [part for name in value.__tensor_flatten__()[0] for part in _dense_parts(getattr(value, name))]
    return [value] if isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested else []


def _parts(values: Sequence[Any]) -> list[Tensor]:
    return [part for value in values for part in _dense_parts(value)]


def _example(node: Node) -> Any:
    return node.meta.get("example_value")


def _is_callers_tensor(node: Node) -> bool:
    """A Python float that varies is an input too, as a tensor that Dynamo makes anew for each call."""
    is_tensor = getattr(node.meta.get("grapharg"), "is_tensor", True)
    return bool(is_tensor and getattr(node, "_dynamo_source", None) and _dense_parts(_example(node)))


def cache_key(inputs: Sequence[Any]) -> str:
    tensors = [
        each for each in _parts(inputs) if not isinstance(each, FakeTensor) or not each._has_symbolic_sizes_strides
    ]
    # Which products a graph fuses depends on the GPU that is planned for, and a kernel pack may change that.
    gpus = sorted({each.device.index for each in _parts(inputs) if each.is_cuda and torch.cuda.is_available()})
    figures = [(each.architecture, each.sm_count, each.bytes_per_second) for each in map(_C.target_of, gpus)]
    return repr((settings(), offsets(tensors), overlaps(tensors), figures))


def _add_guard(builder: GuardBuilder, _guard: Guard, *, describe: Any, sources: Sequence[Any], complaint: str) -> None:
    # Dynamo builds guards once it has undone what the traced code did to torch's settings.
    expected = describe([builder.get(source) for source in sources])
    code = f"describe([{', '.join(builder.arg_ref(source.name) for source in sources)}]) == expected"
    # The name of a source may call Dynamo's helpers, as that of a NumPy array does.
    names = {**_get_closure_vars(), "describe": describe, "expected": expected}
    builder.add_python_lambda_leaf_guard_to_root([code], [complaint], names)


def _guard(describe: Callable[[list[Any]], Any], sources: Sequence[Any], complaint: str) -> None:
    create = partial(_add_guard, describe=describe, sources=sources, complaint=f"nvfuser: {complaint}")
    install_guard(GlobalStateSource().make_guard(create))


def _settings(_inputs: list[Any]) -> list[Any]:
    return settings()


def _training_settings(_inputs: list[Any]) -> list[Any]:
    return [settings(), MEMORY_BUDGET()]


def _memory(inputs: list[Any], *, are_plain: bool, written: frozenset[int], has_offsets: bool) -> Hashable:
    tensors = inputs if are_plain else _parts(inputs)
    # A decoder's call has hundreds of inputs, which the core looks through several times as quickly.
    return () if _C.lie_apart(tensors) else overlaps(tensors, written), has_offsets and offsets(tensors)


def _stands_in(_inputs: list[Any], *, types: frozenset[str]) -> Hashable:
    return types.intersection(stand_ins)


def guard_stand_ins(devices: Collection[torch.device]) -> None:
    """A graph with no tensor on a GPU is compiled in one way for an estimate, and in another to be used."""
    types = frozenset(each.type for each in devices)
    if TracingContext.try_get() is not None and "cuda" not in types:
        _guard(partial(_stands_in, types=types), (), "an estimated profile began or ended")


def _classes(roots: list[Any], *, families: tuple[tuple[int, tuple[str, ...]], ...]) -> Hashable:
    """Addresses do not keep a class alive, and Dynamo drops a graph once a class that it guards is gone."""
    return _C.classes_within(roots, families)


def _add_guard_on_classes(builder: GuardBuilder, guard: Guard, *, others: Iterable[Guard]) -> None:
    typed = {each.name: each.originating_source for each in others if each.create_fn_name() == "TYPE_MATCH"}
    modules = {name: value for name in sorted(typed) if isinstance(value := builder.get(typed[name]), torch.nn.Module)}
    # The core goes from parents to children several times as quickly as Python evaluates their sources.
    children = {
        name: {
            key: child for key in vars(module).get("_modules", ()) if (child := f"{name}._modules[{key!r}]") in modules
        }
        for name, module in modules.items()
    }
    inner = {child for each in children.values() for child in each.values()}
    roots = [name for name in modules if name not in inner]
    reached = list(roots)
    for name in reached:
        reached += children[name].values()
    families = tuple((number, tuple(children[name])) for number, name in enumerate(reached) if children[name])
    if roots:
        describe, sources = partial(_classes, families=families), [typed[name] for name in roots]
        _add_guard(builder, guard, describe=describe, sources=sources, complaint="nvfuser: a module changed its class")


def guard_classes_of_modules() -> None:
    """With this setting, the default in torch 2.10 and 2.11, Dynamo checks a class only once an attribute changes."""
    context = TracingContext.try_get()
    if context is not None and getattr(torch._dynamo.config, "use_recursive_dict_tags_for_guards", False):
        create = partial(_add_guard_on_classes, others=context.guards_context.dynamo_guards)
        install_guard(GlobalStateSource().make_guard(create))


def _users_settings(_inputs: list[Any]) -> list[Any]:
    return users_settings()


@dataclass(frozen=True)
class Assumption:
    describe: Callable[[list[Any]], Any]
    places: Sequence[int]
    """Those of the inputs that it describes."""
    complaint: str

    def value_for(self, inputs: Sequence[Any]) -> Any:
        return self.describe([inputs[place] for place in self.places])


def assumptions_of(module: GraphModule, can_recompile: bool) -> Iterator[Assumption]:
    """A graph that cannot be compiled again assumes only the settings that its users change and its results show."""
    made = _parts([_example(node) for node in module.graph.nodes])
    getter = _training_settings if any(each.requires_grad for each in made) else _settings
    complaint = "a setting of torch changed, such as a backend of attention"
    yield Assumption(getter if can_recompile else _users_settings, (), complaint)

    inputs = enumerate(module.graph.find_nodes(op="placeholder"))
    nodes = {x: place for place, x in inputs if _is_callers_tensor(x)}
    tensors = _parts([_example(node) for node in nodes])
    # Dynamo has run the graph on its examples. A write through `.data` counts in another tensor's version.
    storage = torch._C._storage_id  # type: ignore[attr-defined]
    changed = {storage(each) for each in made if each.is_inference() or each._version}
    changed |= written_storages(module.graph)
    written = frozenset(place for place, each in enumerate(tensors) if storage(each) in changed)
    has_offsets = any(map(addresses_storage, _calls(module)))
    if has_offsets or (written and len(tensors) > 1):
        are_plain = not any(is_traceable_wrapper_subclass(_example(node)) for node in nodes)
        describe = partial(_memory, are_plain=are_plain, written=written, has_offsets=has_offsets)
        yield Assumption(
            describe, [*nodes.values()], "the inputs overlap otherwise, or start elsewhere in their storage"
        )


def install_guards(module: GraphModule) -> None:
    """Make Dynamo compile again when a setting changes, or when the inputs lie otherwise in a way that matters."""
    if TracingContext.try_get() is None:
        return
    inputs = module.graph.find_nodes(op="placeholder")
    for each in assumptions_of(module, can_recompile=True):
        _guard(each.describe, [inputs[place]._dynamo_source for place in each.places], each.complaint)
