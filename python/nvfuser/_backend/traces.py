"""The traces of a function under `fuse`, for one signature."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence
from numbers import Number
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch._functorch._aot_autograd.functional_utils import has_data_mutation
from torch._functorch.aot_autograd import aot_function
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from .._bounded import remember
from .._fuse import CONSTANTS, flatten_arguments, require_dense
from .autograd import aot_settings
from .compiled import CompiledGraph
from .floats import NeedsValue, OpenFloat
from .tensors import runs_kernels

_Call: TypeAlias = Callable[[Sequence[Any]], Any]

_MOST_VARIANTS = 64


_GRAD, _DATA, _REQUIRES_GRAD = (vars(torch._C.TensorBase)[name] for name in ("grad", "data", "requires_grad"))
_UNTRACEABLE = {_GRAD.__get__: "reads .grad", _GRAD.__set__: "sets .grad", _DATA.__set__: "sets .data"}


class _Supervision(TorchFunctionMode):
    """Watches for what a trace would pass over in silence, or fail on obscurely."""

    def __init__(self, arguments: Sequence[Tensor]) -> None:
        super().__init__()
        self.arguments = arguments
        self.saw_offsets_used = False

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_on_argument = bool(args) and any(args[0] is each for each in self.arguments)
        if function in _UNTRACEABLE and is_on_argument:
            raise RuntimeError(f"fuse: the function {_UNTRACEABLE[function]} of an argument; pass that tensor instead")
        if function in (Tensor.requires_grad_, _REQUIRES_GRAD.__set__) and is_on_argument:
            wanted = [*args[1:], *kwargs.values(), True][0]
            if wanted != args[0].requires_grad:
                raise RuntimeError("fuse: the function changes requires_grad of an argument; detach it first")
        if kwargs.get("generator") is not None:
            raise RuntimeError("fuse: the function draws from a Generator; only the device's default one can be traced")
        self.saw_offsets_used |= getattr(function, "__name__", "").startswith(("as_strided", "storage_offset"))
        return function(*args, **kwargs)


def _offsets(leaves: Sequence[Any]) -> tuple[int, ...]:
    return tuple(int(leaf.storage_offset()) for leaf in leaves if isinstance(leaf, Tensor))


def _has_view_of(results: Sequence[Tensor], tensors: Sequence[Tensor]) -> bool:
    storages = {each.untyped_storage()._cdata for each in tensors}
    others = (result for result in results if all(result is not each for each in tensors))
    return any(result.layout == torch.strided and result.untyped_storage()._cdata in storages for result in others)


def _first_uses(tensors: Sequence[Any]) -> tuple[int, ...]:
    """Where each was first given; nothing if all are distinct."""
    identities = list(map(id, tensors))
    return tuple(map(identities.index, identities)) if len(set(identities)) < len(identities) else ()


class _Trace:
    """Traces at its first call. The tensors among the leaves are its inputs, and the other leaves are constants."""

    def __init__(self, call: _Call, leaves: Sequence[Any], open_floats: Sequence[int] = ()) -> None:
        self._open_floats = open_floats
        self.is_traced = False
        self.writes = False
        self.offsets: tuple[int, ...] | None = None
        """Where in their storages its tensors must start, if that matters."""
        self.run: _Call = self._trace_and_run
        self._call = call
        self._places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
        self._first_uses = _first_uses([leaves[place] for place in self._places])
        self._constants = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        self._rebuild: Callable[[Sequence[Tensor]], Any] = list
        self._result_count = 0

    def serves_any_memory(self) -> bool:
        """Whether it makes no difference where its tensors lie, and which of them share memory."""
        return self.is_traced and not self.writes and self.offsets is None

    def _on_tensors(self, *tensors: Tensor) -> list[Tensor]:
        leaves = list(self._constants)
        distinct = [tensors[first] for first in self._first_uses] or tensors
        for place, tensor in zip(self._places, distinct, strict=True):
            leaves[place] = OpenFloat(tensor) if place in self._open_floats else tensor
        with _Supervision(tensors) as supervision:
            results, structure = pytree.tree_flatten(self._call(leaves), is_leaf=lambda each: type(each) is torch.Size)
        self.writes |= any(map(has_data_mutation, tensors))
        self.offsets = _offsets(tensors) if supervision.saw_offsets_used else None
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
        self._result_count = count - len(constants)
        return [each for each in results if isinstance(each, Tensor)]

    def _trace_and_run(self, leaves: Sequence[Any]) -> Any:
        places = self._places
        tensors = [leaves[place] for place in places]
        graphs: list[CompiledGraph] = []
        try:
            with aot_settings(made=graphs) as settings:
                wrapped = aot_function(self._on_tensors, **settings)
                results = wrapped(*tensors)
        except (DataDependentOutputException, DynamicOutputShapeException) as error:
            raise RuntimeError(
                f"fuse: the function's Python, or a size, depends on a tensor's elements ({error.func}); "
                "torch.compile can cut a function there"
            ) from error
        except AssertionError as error:
            if "convert all Tensors to FakeTensors" not in str(error):
                raise
            raise RuntimeError("fuse: the function uses a tensor that is not one of its arguments") from error
        rebuild = self._rebuild
        graph = graphs[0]
        records = graph.report.kind != "inference" or (
            torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
        )
        # Torch's wrapper costs more than the launch, and has nothing to do if the graph's ends are the function's.
        has_other_ends = graph.arity != (len(tensors), self._result_count) or (
            self.writes and _has_view_of(results, tensors)
        )
        if records or torch._C._is_any_autocast_enabled() or has_other_ends:
            self.run = lambda leaves: rebuild(wrapped(*[leaves[place] for place in places]))
        else:
            call = graph.__call__  # quicker than through its type
            select = list if len(places) == len(leaves) else lambda leaves: [leaves[place] for place in places]
            self.run = lambda leaves: rebuild(call(select(leaves)))
        self.is_traced = True
        return rebuild(results)


def _sharing(leaves: Sequence[Any]) -> Hashable:
    """Which tensors are in one storage, and where."""
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    storages = [tensor.untyped_storage()._cdata for tensor in tensors]
    shared = (i for i, storage in enumerate(storages) if storages.count(storage) > 1)
    return tuple((i, storages.index(storages[i]), tensors[i].storage_offset()) for i in shared)


class Variants:
    """What the signature leaves open: the values of floats, which tensors are one, and where they lie."""

    def __init__(self, call: _Call, leaves: Sequence[Any]) -> None:
        self._call = call
        self._floats = [place for place, leaf in enumerate(leaves) if type(leaf) is float]
        self._tensors = [place for place, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
        self._first_values: Hashable = None
        self._traces: dict[Hashable, _Trace] = {}
        self._floats_can_be_open = True

    def __call__(self, leaves: Sequence[Any]) -> Any:
        values = self._float_values(leaves)
        if values and self._first_values is None:
            self._first_values = values
        if values and values != self._first_values and self._floats_can_be_open:
            general = list(leaves)
            for place in self._floats:
                general[place] = torch.scalar_tensor(leaves[place], dtype=torch.float64, device="cpu")
            trace = self._trace(None, general, self._floats)
            try:
                return trace.run(general)
            except (Exception, NeedsValue):
                # However tracing failed, nothing has run, and the next trace raises any fault of the function's own.
                if trace.is_traced:
                    raise
                self._floats_can_be_open = False
        return self._trace(values, leaves).run(leaves)

    def only_trace(self, leaves: Sequence[Any]) -> _Call | None:
        """What every call of these floats and distinct tensors comes to, wherever they lie."""
        trace = self._traces.get(((self._float_values(leaves), ()), ()))
        return trace.run if trace is not None and trace.serves_any_memory() else None

    def _float_values(self, leaves: Sequence[Any]) -> tuple[str, ...]:
        return tuple([leaves[place].hex() for place in self._floats]) if self._floats else ()

    def _trace(self, values: Hashable, leaves: Sequence[Any], open_floats: Sequence[int] = ()) -> _Trace:
        values = values, _first_uses([leaves[place] for place in self._tensors])
        trace = self._traces.get((values, ()))
        if trace is not None and trace.serves_any_memory():
            return trace
        key: tuple[Hashable, ...] = values, _sharing(leaves)
        trace = self._traces.get(key)
        if trace is not None and trace.offsets is not None and trace.offsets != _offsets(leaves):
            key += (_offsets(leaves),)
            trace = self._traces.get(key)
        return trace or remember(self._traces, key, _Trace(self._call, leaves, open_floats), _MOST_VARIANTS)


def trace_for(
    function: Callable[..., Any], leaves: Sequence[Any], structure: pytree.TreeSpec | None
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
    return Variants(call, leaves) if not tensors or any(runs_kernels(each.device) for each in tensors) else None
