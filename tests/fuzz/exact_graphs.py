"""Small random fusions of integer arithmetic, whose results are the same in any order of evaluation."""

import math
from dataclasses import dataclass

import torch
from support import DEVICE

from nvfuser.pytorch_utils import torch_dtype_to_nvfuser_dtype

SIZES = [1, 2, 3, 4, 4, 5, 7, 8, 8, 12, 16, 16, 24, 32, 33, 64, 100]
MOST_ELEMENTS = 6000


@dataclass(eq=False)
class Value:
    view: object
    expected: torch.Tensor

    @property
    def shape(self):
        return list(self.expected.shape)


class ExactGraph:
    """Defines itself in `fd`. Afterwards `expected` holds the outputs, and `updated` the inputs that it writes."""

    stored_types = (torch.int8, torch.float16, torch.int32, torch.int32, torch.float32, torch.int64)
    output_types = (torch.int64, torch.int64, torch.int32, torch.int16, torch.int8)

    def __init__(self, fd, random):
        self.fd, self.ops, self.random = fd, fd.ops, random
        self.inputs, self.expected, self.updated = [], [], []
        self.values = [self.operand(self.first_shape())]
        steps = self.steps()
        for step in random.choices(list(steps), list(steps.values()), k=random.randint(1, 5)):
            x = self.values[-1] if random.random() < 0.85 else random.choice(self.values)
            self.values.append(step(x) if x.shape else self.unary(x))
        for value in self.values[1:]:
            if value is self.values[-1] or random.random() < 0.15:
                self.output(value)
        if random.random() < 0.05:
            self.update(random.choice([value for value in self.values if value.shape]))

    def first_shape(self):
        while True:
            shape = self.random.choices(SIZES, k=self.random.choice([1, 2, 2, 2, 3]))
            if math.prod(shape) <= MOST_ELEMENTS:
                return shape

    def steps(self):
        return {
            self.unary: 4, self.binary: 5, self.stretched: 4, self.reduce: 4, self.normalize: 3, self.permute: 2,
            self.reshape: 2, self.slice: 0.7, self.pad: 0.7, self.cat: 0.5, self.gather: 0.5,
        }  # fmt: skip

    def declare(self, tensor):
        self.inputs.append(tensor)
        return self.fd.from_pytorch(tensor, static_sizes=self.random.random() < 0.3)

    def integers(self, shape, low, high):
        return torch.randint(low, high, shape, generator=torch.Generator().manual_seed(self.random.getrandbits(32)))

    def laid_out(self, tensor):
        layout = self.random.random()
        if layout < 0.06 and tensor.ndim > 1:
            return tensor.mT.contiguous().mT
        if layout < 0.12:
            return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)
        return tensor

    def operand(self, shape):
        tensor = self.laid_out(self.integers(shape, -9, 10).to(DEVICE, self.random.choice(self.stored_types)))
        return self.cast(Value(self.declare(tensor), tensor.cpu()), torch.int64)

    def cast(self, x, dtype):
        if x.expected.dtype == dtype:
            return x
        return Value(self.ops.cast(x.view, torch_dtype_to_nvfuser_dtype(dtype)), x.expected.to(dtype))

    def output(self, x):
        x = self.cast(x, self.random.choice(self.output_types))
        self.fd.add_output(x.view)
        self.expected.append(x.expected)

    def update(self, x):
        old = self.integers(x.shape, -9, 10)
        target = Value(self.declare(old.to(DEVICE, copy=True)), old)
        new = self.combine(x, target)
        self.fd.add_output(new.view, target.view)
        self.updated.append((self.inputs[-1], new.expected))

    def axis(self, x):
        return self.random.randrange(len(x.shape))

    def combine(self, a, b):
        name = self.random.choice(["add", "sub", "mul", "bitwise_xor", "maximum"])
        return Value(getattr(self.ops, name)(a.view, b.view), getattr(torch, name)(a.expected, b.expected))

    def broadcast(self, x, is_new):
        sizes = iter(x.shape)
        shape = [1 if flag else next(sizes) for flag in is_new]
        return Value(self.ops.broadcast(x.view, is_new), x.expected.reshape(shape))

    def unary(self, x):
        name = self.random.choice(["neg", "abs", "bitwise_not"])
        return Value(getattr(self.ops, name)(x.view), getattr(torch, name)(x.expected))

    def binary(self, x):
        alike = [value for value in self.values if value.shape == x.shape and value is not x]
        return self.combine(
            x, self.random.choice(alike) if alike and self.random.random() < 0.6 else self.operand(x.shape)
        )

    def stretched(self, x):
        is_new = [self.random.random() < 0.5 for _ in x.shape]
        if self.random.random() < 0.3:
            return self.combine(
                x, self.operand([1 if flag else size for flag, size in zip(is_new, x.shape, strict=True)])
            )
        smaller = self.operand([size for flag, size in zip(is_new, x.shape, strict=True) if not flag])
        return self.combine(x, self.broadcast(smaller, is_new))

    def reduce(self, x, axes=None):
        axes = axes or sorted({self.axis(x), self.random.choice([len(x.shape) - 1, self.axis(x)])})
        if self.random.random() < 0.7:
            return Value(self.ops.sum(x.view, axes), x.expected.sum(axes))
        return Value(self.ops.max(x.view, axes), x.expected.amax(axes))

    def normalize(self, x):
        axis = self.axis(x)
        return self.combine(x, self.broadcast(self.reduce(x, [axis]), [each == axis for each in range(len(x.shape))]))

    def permute(self, x):
        order = self.random.sample(range(len(x.shape)), len(x.shape))
        return Value(self.ops.permute(x.view, order), x.expected.permute(order))

    def reshape(self, x):
        *front, last = x.shape
        shape = [*front, last // 2, 2] if last % 2 == 0 and len(front) < 2 else [*front[:-1], math.prod(x.shape[-2:])]
        return Value(self.ops.reshape(x.view, shape), x.expected.reshape(shape))

    def slice(self, x):
        axis = self.axis(x)
        start = self.random.randrange(x.shape[axis])
        starts = [start if each == axis else 0 for each in range(len(x.shape))]
        return Value(self.ops.slice(x.view, starts, x.shape), x.expected.narrow(axis, start, x.shape[axis] - start))

    def pad(self, x):
        widths = self.random.choices([0, 1, 4], k=2)
        return Value(self.ops.pad(x.view, widths, 7), torch.nn.functional.pad(x.expected, widths, value=7))

    def cat(self, x):
        axis, other = self.axis(x), self.unary(x)
        return Value(self.ops.cat([x.view, other.view], axis), torch.cat([x.expected, other.expected], axis))

    def gather(self, x):
        axis = self.axis(x)
        index = self.integers(x.shape, 0, x.shape[axis])
        return Value(self.ops.gather(x.view, self.declare(index.to(DEVICE)), axis), x.expected.gather(axis, index))


class ReshapedGraph(ExactGraph):
    """Half of its steps are reshapes of any kind, and most of its sizes are constants."""

    def steps(self):
        return {**super().steps(), self.reshape: 20}

    def declare(self, tensor):
        self.inputs.append(tensor)
        return self.fd.from_pytorch(tensor, static_sizes=self.random.random() < 0.8)

    def factors(self, size, count):
        sizes = []
        for _ in range(count - 1):
            sizes.append(self.random.choice([each for each in range(1, size + 1) if size % each == 0]))
            size //= sizes[-1]
        return [*sizes, size]

    def reshape(self, x):
        first, last = sorted([self.axis(x), self.axis(x)])
        kept = len(x.shape) - (last + 1 - first)
        middle = self.factors(math.prod(x.shape[first : last + 1]), self.random.randint(1, min(3, 4 - kept) or 1))
        shape = [*x.shape[:first], *middle, *x.shape[last + 1 :]]
        sizes = [*x.view.shape()[:first], *middle, *x.view.shape()[last + 1 :]]
        if self.random.random() < 0.3:
            sizes[self.random.randrange(len(sizes))] = -1
        return Value(self.ops.reshape(x.view, sizes), x.expected.reshape(shape))
