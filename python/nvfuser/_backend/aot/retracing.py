"""Compiling a graph that has lost its example tensors to torch's cache, for the inputs that it is given."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import LocalSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, DimDynamic, ShapeEnv, StatelessSymbolicContext

from ..._support.bounded import remember
from ..common.memory import addresses_storage
from .autograd import aot_settings

_NUMBERS = bool, int, float
_MOST_SIGNATURES = 64


def _sizes(value: Any) -> tuple[int, ...]:
    return tuple(value.shape) if isinstance(value, Tensor) else (value,) if type(value) is int else ()


class Retraced:
    """As under Dynamo, a size is a constant until it is seen to change."""

    def __init__(self, module: GraphModule, compile_graph: Callable[[GraphModule], Any]) -> None:
        self._module = module
        self._compile = compile_graph
        self._has_offsets = any(addresses_storage(node.target) for node in module.graph.nodes)
        self._chosen: dict[Hashable, Any] = {}
        self._seen: list[tuple[int | None, ...]] = []
        self._versions: list[tuple[Callable[[Sequence[Any]], bool], Any]] = []

    def compiled_for(self, inputs: list[Any], complete: Callable[[list[Any]], None]) -> Any:
        """`complete` adds the inputs that follow from these to a list. They are made only for a new signature."""
        signature = tuple(map(self._signature, inputs))
        compiled = self._chosen.get(signature)
        if compiled is None:
            complete(inputs := list(inputs))
            compiled = next((each for fits, each in self._versions if fits(inputs)), None) or self._add_version(inputs)
            remember(self._chosen, signature, compiled, _MOST_SIGNATURES)
        return compiled

    def _signature(self, value: Any) -> Hashable:
        if isinstance(value, Tensor):
            return value.shape, value.stride(), self._has_offsets and value.storage_offset()
        return value if type(value) in _NUMBERS else None

    def _example(self, mode: Any, place: int, value: Any) -> Any:
        source = LocalSource(f"t{place}")
        kinds = [DimDynamic.DUCK if size is None else DimDynamic.STATIC for size in self._seen[place]]
        if isinstance(value, Tensor):
            context: Any = StatelessSymbolicContext(dynamic_sizes=kinds)
            offset = value.storage_offset() if self._has_offsets else 0
            alone = torch.empty(0, dtype=value.dtype, device=value.device)
            alone.set_(value.untyped_storage(), offset, value.shape, value.stride())  # a view would bring its base
            return mode.from_tensor(alone, source=source, symbolic_context=context)
        if kinds == [DimDynamic.DUCK] and value > 1:
            symbol = mode.shape_env.create_symbol(value, source, DimDynamic.DUCK)
            return mode.shape_env.create_symintnode(symbol, hint=value, source=source)
        return value

    def _add_version(self, inputs: list[Any]) -> Any:
        now = [_sizes(each) for each in inputs]
        pairs = (zip(*pair, strict=True) for pair in zip(self._seen or now, now, strict=True))
        self._seen = [tuple(old if old == new else None for old, new in sizes) for sizes in pairs]
        shapes = ShapeEnv()
        mode = FakeTensorMode(shape_env=shapes, allow_non_fake_inputs=True)
        with aot_settings({}):
            examples = [self._example(mode, place, each) for place, each in enumerate(inputs)]
            with mode, enable_python_dispatcher():
                traced = make_fx(self._module)(*examples)
        compiled = self._compile(traced)

        checked = [each if isinstance(each, Tensor | torch.SymInt) else None for each in examples]
        sources = [LocalSource(f"t{place}") for place in range(len(inputs))]
        guards = shapes.produce_guards(checked, sources, ignore_static=False)
        guards = [each for each in guards if self._has_offsets or "storage_offset" not in each]
        numbers = {place: each for place, each in enumerate(examples) if type(each) in _NUMBERS}

        def fits(inputs: Sequence[Any]) -> bool:
            scope = {"L": {f"t{place}": each for place, each in enumerate(inputs)}}
            has_numbers = all(inputs[place] == each for place, each in numbers.items())
            return has_numbers and all(eval(each, SYMPY_INTERP, scope) for each in codes)

        codes = [compile(each, "<nvfuser guard>", "eval") for each in guards]
        self._versions.append((fits, compiled))
        return compiled
