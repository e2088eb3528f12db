"""Tracing a function with some sizes left open, so that one trace serves many."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, TypeAlias

import torch
from torch import SymInt, Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import LocalSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, DimDynamic, ShapeEnv, StatelessSymbolicContext

#: The place of a leaf, and one of its axes, or None if it is an integer.
Size: TypeAlias = tuple[int, int | None]

_LARGEST = 2**62


def sizes_of(leaves: Sequence[Any]) -> dict[Size, int]:
    sizes: dict[Size, int] = {(place, None): leaf for place, leaf in enumerate(leaves) if type(leaf) is int}
    tensors = ((place, leaf) for place, leaf in enumerate(leaves) if isinstance(leaf, Tensor))
    return sizes | {(place, axis): size for place, leaf in tensors for axis, size in enumerate(leaf.shape)}


def values_of(sizes: Iterable[Size], leaves: Sequence[Any]) -> list[int]:
    return [leaves[place] if axis is None else leaves[place].shape[axis] for place, axis in sizes]


def can_be_open(size: int) -> bool:
    """Torch takes a symbol to be neither 0 nor 1."""
    return 1 < size < _LARGEST


class OpenSizes:
    """Example inputs in which some sizes are symbols. Each tensor starts a storage of its own."""

    def __init__(self, leaves: Sequence[Any], opened: Collection[Size]) -> None:
        self._shapes = ShapeEnv(duck_shape=False)
        self.mode = FakeTensorMode(shape_env=self._shapes)
        self._sources = [LocalSource(str(place)) for place in range(len(leaves))]
        first_places: dict[int, int] = {}
        self.examples: list[Any] = []
        """One for each leaf, or None if it is neither a tensor nor an integer."""
        for place, leaf in enumerate(leaves):
            if not isinstance(leaf, Tensor):
                self.examples.append(self._integer(place, leaf, opened) if type(leaf) is int else None)
            elif (first := first_places.setdefault(id(leaf), place)) < place:
                self.examples.append(self.examples[first])
            else:
                self.examples.append(self._tensor(place, leaf, opened))
        found = {
            (at, axis): self.examples[at] if axis is None else self.examples[at].shape[axis] for at, axis in opened
        }
        self.symbols: dict[Size, SymInt] = {
            size: symbol
            for size, symbol in sorted(found.items(), key=lambda item: (item[0][0], item[0][1] or 0))
            if isinstance(symbol, SymInt) and first_places.get(id(leaves[size[0]]), size[0]) == size[0]
        }
        """The graph takes these first, as it does under Dynamo."""
        self._names = [symbol.node.expr for symbol in self.symbols.values()]

    def _integer(self, place: int, value: int, opened: Collection[Size]) -> Any:
        if (place, None) not in opened:
            return value
        symbol = self._shapes.create_symbol(value, self._sources[place], DimDynamic.DYNAMIC)
        return self._shapes.create_symintnode(symbol, hint=value, source=self._sources[place])

    def _tensor(self, place: int, x: Tensor, opened: Collection[Size]) -> Tensor:
        kinds = [DimDynamic.DYNAMIC if (place, axis) in opened else DimDynamic.STATIC for axis in range(x.ndim)]
        context: Any = StatelessSymbolicContext(dynamic_sizes=kinds)
        sizes, strides, _ = self._shapes.create_symbolic_sizes_strides_storage_offset(
            torch.empty_strided(x.shape, x.stride(), device="meta"), self._sources[place], symbolic_context=context
        )
        with self.mode, enable_python_dispatcher(), torch.inference_mode(x.is_inference()):
            with self._shapes.suppress_guards():
                example = torch.empty_strided(sizes, strides, dtype=x.dtype, device=x.device)
            example.requires_grad_(x.requires_grad)
            if x.requires_grad and not x.is_leaf:  # only such a tensor may be written in place
                functions: Any = torch._C._functions
                example = functions.DelayedError("fuse: an example input has no history", 1)(example)
        return example

    def value_of(self, values: Sequence[int], size: SymInt) -> int:
        """What a size of the trace comes to, if the symbols have these values."""
        return int(size.node.expr.subs(zip(self._names, values, strict=True)))

    def fixed(self) -> list[Size]:
        """The sizes whose values the trace has come to depend on after all."""
        return [size for size, symbol in self.symbols.items() if symbol.node.expr.is_number]

    def test_of_fit(self) -> Callable[[Sequence[Any]], bool]:
        """Once the trace is complete, a function that tells whether it holds for the sizes and strides of leaves."""
        guards = self._shapes.produce_guards(self.examples, self._sources, ignore_static=False)
        # A function that asks where its arguments start is never traced with open sizes.
        codes = [compile(each, "<nvfuser guard>", "eval") for each in guards if "storage_offset" not in each]
        integers = {place: each for place, each in enumerate(self.examples) if type(each) is int}

        def fits(leaves: Sequence[Any]) -> bool:
            scope = {"L": {str(place): leaf for place, leaf in enumerate(leaves)}}
            try:
                is_like = all(leaves[place] == each for place, each in integers.items())
                return is_like and all(eval(code, SYMPY_INTERP, scope) for code in codes)
            except (ArithmeticError, TypeError, ValueError):  # a guard may come before the one that keeps a size over 1
                return False

        return fits
