"""A graph under construction: the Python that defines it, beside what each value must be on each call.

A `dim` is a tuple of one axis's sizes, one for each call.
"""

import math
import re
from dataclasses import dataclass

import torch
from support import DATA_TYPES

from . import bounds

MOST_ELEMENTS = 20_000
MOST_AXES = 5
TYPE_NAMES = {dtype: f"DataType.{each.name}" for dtype, each in DATA_TYPES.items()} | {
    torch.int16: "DataType.Short",
    torch.int8: "DataType.Char",
    torch.uint8: "DataType.Byte",
}
NUMBER_TYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


@dataclass(eq=False)
class Value:
    code: str
    dtype: torch.dtype
    calls: list[bounds.Bounded]
    is_tensor: bool = True
    # For an input, its number or `inputs.View` on each call.
    arguments: list | None = None

    def __repr__(self):
        return self.code

    @property
    def dims(self):
        return list(zip(*(call.value.shape for call in self.calls), strict=True))

    @property
    def rank(self):
        return self.calls[0].value.ndim


class Code(str):
    """Prints without quotes inside a list."""

    __repr__ = str.__str__


def product(dims, calls):
    return tuple(math.prod(dim[call] for dim in dims) for call in range(calls))


def shapes(dims, calls):
    return [[dim[call] for dim in dims] for call in range(calls)]


def names_in(code):
    return re.findall(r"\b[ts]\d+\b", code)


class Graph:
    def __init__(self, random, calls):
        self.random = random
        self.generator = torch.Generator().manual_seed(random.getrandbits(32))
        self.calls = calls
        self.one = (1,) * calls
        self.axes = []  # the dims of the first input
        self.reduced = []  # the dims of the first reduction
        self.float_type = torch.float32
        self.has_special_values = False
        self.settings = []
        self.definitions = []  # (value, the expression that makes it)
        self.outputs = []  # (value, the input that it overwrites or None)

    def chance(self, probability):
        return self.random.random() < probability

    @property
    def tensors(self):
        return [value for value, _ in self.definitions if value.is_tensor]

    @property
    def op_count(self):
        return sum(value.arguments is None for value, _ in self.definitions)

    def unused(self):
        used = set(names_in(" ".join(code for _, code in self.definitions)))
        return [value for value in self.tensors if value.code not in used]

    def require_small(self, dims):
        bounds.require(len(dims) <= MOST_AXES and max(product(dims, self.calls)) <= MOST_ELEMENTS)
        bounds.require(all(max(dim) <= MOST_ELEMENTS for dim in dims))

    def add(self, code, dtype, calls, *, is_tensor=True, arguments=None):
        value = Value(f"{'t' if is_tensor else 's'}{len(self.definitions)}", dtype, calls, is_tensor, arguments)
        self.require_small(value.dims)
        self.definitions.append((value, code))
        return value

    def computed(self, code, dtype, calls, *, is_tensor=True):
        return self.add(f"ops.{code}", dtype, [bounds.checked(call, dtype) for call in calls], is_tensor=is_tensor)

    def moved(self, code, move, *operands):
        """Add an op that only moves elements, as `move(call, *tensors)` does. Their bounds move with them."""
        calls = [
            bounds.Bounded(*(move(call, *parts) for parts in zip(*(x.calls[call] for x in operands), strict=True)))
            for call in range(self.calls)
        ]
        return self.add(f"ops.{code}", operands[0].dtype, calls)

    def constant(self, number):
        return Value(repr(number), NUMBER_TYPES[type(number)], [_number(number)] * self.calls, is_tensor=False)

    def scalar_input(self, numbers):
        dtype = NUMBER_TYPES[type(numbers[0])]
        code = f"fd.define_scalar({TYPE_NAMES[dtype]})"
        return self.add(code, dtype, [_number(each) for each in numbers], is_tensor=False, arguments=list(numbers))

    def integer(self, numbers):
        """Code for an integer with these values: a literal, the size of some tensor, or a new input."""
        numbers = tuple(numbers)
        if len(set(numbers)) == 1 and (numbers[0] <= 1 or self.chance(0.6)):
            return Code(numbers[0])
        for tensor in self.tensors:
            if numbers in tensor.dims:
                return Code(f"ops.size({tensor}, {tensor.dims.index(numbers)})")
        return Code(self.scalar_input(numbers).code)

    def sizes(self, dims):
        return [self.integer(dim) for dim in dims]

    def needed_for(self, outputs):
        needed = {value.code for output in outputs for value in output if value is not None}
        for value, code in reversed(self.definitions):
            if value.code in needed:
                needed.update(names_in(code))
        return [(value, code) for value, code in self.definitions if value.code in needed]

    def source(self, outputs):
        lines = [f"fd._options.{setting}" for setting in self.settings] + ["ops = fd.ops"]
        lines += [f"{value} = {code}" for value, code in self.needed_for(outputs)]
        lines += [f"fd.add_output({x}{f', alias_input={target}' if target else ''})" for x, target in outputs]
        return "\n    ".join(["with FusionDefinition() as fd:", *lines])


def _number(number):
    return bounds.rounded(bounds.exact(number), torch.float64)
