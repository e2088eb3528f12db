"""The traces of a function under `fuse`, for one signature."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch._functorch._aot_autograd.functional_utils import has_data_mutation
from torch._functorch.aot_autograd import aot_function
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.utils import _pytree as pytree

from .autograd import aot_settings
from .compiled import CompiledGraph
from .tensors import runs_kernels

_Call: TypeAlias = Callable[[Sequence[Any]], Any]

_MOST_VARIANTS = 64


class _Misfit(Exception):
    """With tensors for its floats, the function gives results of another form."""


class _Trace:
    """Traces at its first call. The tensors among the leaves are its inputs, and the other leaves are constants."""

    def __init__(self, call: _Call, leaves: Sequence[Any], form: Any = None) -> None:
        self.form = form
        """The structure and constants of the result, and the dtypes and sizes of its tensors."""
        self.writes = False
        self.run: _Call = self._trace_and_run
        self._call = call
        self._places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
        self._constants = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        self._rebuild: Callable[[Sequence[Tensor]], Any] = list
        self._result_count = 0

    @property
    def is_traced(self) -> bool:
        return self.run != self._trace_and_run

    def _on_tensors(self, *tensors: Tensor) -> list[Tensor]:
        leaves = list(self._constants)
        for place, tensor in zip(self._places, tensors, strict=True):
            leaves[place] = tensor
        results, structure = pytree.tree_flatten(self._call(leaves))
        self.writes |= any(map(has_data_mutation, tensors))
        form = structure, [(each.dtype, each.shape) if isinstance(each, Tensor) else each for each in results]
        if self.form not in (None, form):
            raise _Misfit
        self.form = form
        constants = {place: each for place, each in enumerate(results) if not isinstance(each, Tensor)}
        count = len(results)

        def rebuild(made: Sequence[Tensor]) -> Any:
            rest = iter(made)
            return structure.unflatten([constants[i] if i in constants else next(rest) for i in range(count)])

        is_plain = structure.type is tuple and not constants and structure.num_nodes == count + 1
        self._rebuild = (
            tuple if is_plain else (lambda made: made[0]) if structure.is_leaf() and not constants else rebuild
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
        is_recorded = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        graph = graphs[0]
        # Torch's wrapper costs more than the launch, and has nothing to do if the graph's ends are the function's.
        if is_recorded or torch._C._is_any_autocast_enabled() or graph.arity != (len(tensors), self._result_count):
            self.run = lambda leaves: rebuild(wrapped(*[leaves[place] for place in places]))
        else:
            self.run = lambda leaves: rebuild(graph([leaves[place] for place in places]))
        return rebuild(results)


def _sharing(leaves: Sequence[Any]) -> Hashable:
    """Which tensors are in one storage, and where."""
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    storages = [tensor.untyped_storage()._cdata for tensor in tensors]
    shared = (i for i, storage in enumerate(storages) if storages.count(storage) > 1)
    return tuple((i, storages.index(storages[i]), tensors[i].storage_offset()) for i in shared)


class _Variants:
    """What the signature leaves open: the values of floats, and for a function that writes, which tensors overlap."""

    def __init__(self, call: _Call, leaves: Sequence[Any]) -> None:
        self._call = call
        self._floats = [place for place, leaf in enumerate(leaves) if type(leaf) is float]
        self._first: _Trace | None = None
        self._traces: dict[Hashable, _Trace] = {}
        self._floats_can_be_tensors = True

    def __call__(self, leaves: Sequence[Any]) -> Any:
        first = self._first
        if first is not None and not first.writes and not self._floats:
            return first.run(leaves)
        values = tuple(leaves[place].hex() for place in self._floats)
        if first is None:
            trace = _Trace(self._call, leaves)
            result = trace.run(leaves)
            self._first = self._traces[values, _sharing(leaves) if trace.writes else ()] = trace
            return result
        sharing = _sharing(leaves) if first.writes else ()
        if (values, sharing) not in self._traces and self._floats and self._floats_can_be_tensors:
            general = [
                torch.scalar_tensor(x, dtype=torch.float64, device="cpu") if type(x) is float else x for x in leaves
            ]
            trace = self._trace((None, sharing), general, first.form)
            try:
                return trace.run(general)
            except Exception:
                # Any use of a float that a tensor does not allow ends here, before anything has run.
                if trace.is_traced:
                    raise
                self._floats_can_be_tensors = False
        return self._trace((values, sharing), leaves).run(leaves)

    def _trace(self, key: Hashable, leaves: Sequence[Any], form: Any = None) -> _Trace:
        if key not in self._traces:
            if len(self._traces) >= _MOST_VARIANTS:
                self._traces.pop(next(iter(self._traces)), None)
            self._traces[key] = _Trace(self._call, leaves, form)
        return self._traces[key]


def trace_for(function: Callable[..., Any], leaves: Sequence[Any], structure: pytree.TreeSpec | None) -> _Call:
    """A function of leaves like these. Without a `structure`, they are the positional arguments."""

    def call(leaves: Sequence[Any]) -> Any:
        args, kwargs = (leaves, {}) if structure is None else structure.unflatten(leaves)
        return function(*args, **kwargs)

    devices = [leaf.device for leaf in leaves if isinstance(leaf, Tensor)]
    return _Variants(call, leaves) if not devices or any(map(runs_kernels, devices)) else call
