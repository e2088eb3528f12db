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


_GRAD, _DATA = (vars(torch._C.TensorBase)[name] for name in ("grad", "data"))
_UNTRACEABLE = {_GRAD.__get__: "reads .grad", _GRAD.__set__: "sets .grad", _DATA.__set__: "sets .data"}


class _RefusingUntraceable(TorchFunctionMode):
    """A trace would pass over these in silence, or fail obscurely."""

    def __init__(self, arguments: Sequence[Tensor]) -> None:
        super().__init__()
        self.arguments = arguments

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _UNTRACEABLE and any(args[0] is each for each in self.arguments):
            raise RuntimeError(f"fuse: the function {_UNTRACEABLE[function]} of an argument; pass that tensor instead")
        if kwargs and kwargs.get("generator") is not None:
            raise RuntimeError("fuse: the function draws from a Generator; only the device's default one can be traced")
        return function(*args, **(kwargs or {}))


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
        self.run: _Call = self._trace_and_run
        self._call = call
        self._places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
        self._first_uses = _first_uses([leaves[place] for place in self._places])
        self._constants = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        self._rebuild: Callable[[Sequence[Tensor]], Any] = list
        self._result_count = 0

    def _on_tensors(self, *tensors: Tensor) -> list[Tensor]:
        leaves = list(self._constants)
        distinct = [tensors[first] for first in self._first_uses] or tensors
        for place, tensor in zip(self._places, distinct, strict=True):
            leaves[place] = OpenFloat(tensor) if place in self._open_floats else tensor
        with _RefusingUntraceable(tensors):
            results, structure = pytree.tree_flatten(self._call(leaves), is_leaf=lambda each: type(each) is torch.Size)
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
        if records or torch._C._is_any_autocast_enabled() or graph.arity != (len(tensors), self._result_count):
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
    """What the signature leaves open: the values of floats, and which tensors are one or share memory."""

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
        """What every call of these floats and distinct tensors comes to, if it does not matter which share memory."""
        trace = self._traces.get(((self._float_values(leaves), ()), ()))
        return trace.run if trace is not None and trace.is_traced and not trace.writes else None

    def _float_values(self, leaves: Sequence[Any]) -> tuple[str, ...]:
        return tuple([leaves[place].hex() for place in self._floats]) if self._floats else ()

    def _trace(self, values: Hashable, leaves: Sequence[Any], open_floats: Sequence[int] = ()) -> _Trace:
        values = values, _first_uses([leaves[place] for place in self._tensors])
        # A trace of separate tensors serves those that share memory too, unless it writes.
        trace = self._traces.get((values, ()))
        if trace is not None and trace.is_traced and not trace.writes:
            return trace
        key = values, _sharing(leaves)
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
