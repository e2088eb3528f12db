"""Random fusions around large products. Values are small whole numbers, so that every order of adding is exact."""

import math

import torch
from support import DEVICE, run_on_reference

from nvfuser.pytorch_utils import torch_dtype_to_nvfuser_dtype

from .exact_graphs import Value

ROWS = [65, 66, 72, 96, 127, 128, 130, 200, 264, 390]
COLUMNS = [1, 2, 7, 8, 16, 24, 48, 64, 64, 72, 96, 100, 128, 128, 131, 136, 192, 256, 264, 272, 384]
DEPTHS = [1, 8, 8, 13, 40, 64, 72, 136, 330]
BATCHES = [[], [], [], [], [1], [2], [3], [2, 1], [2, 2]]
MOST_ELEMENTS = 80_000
#: A sum of that many values of this size is still exact in float32.
LARGEST = 100
SIDE_TYPES = [torch.bfloat16, torch.bfloat16, torch.float16, torch.float32, torch.float32, torch.int32, torch.int8]
OUTPUT_TYPES = [torch.bfloat16, torch.bfloat16, torch.float16, torch.float32, torch.float32, torch.int64, torch.bool]


class MatmulGraph:
    """Defines itself in `fd`. Each value is computed by torch too.

    Afterwards `expected` has each output and whether it is exact, and `updated` the new values of inputs by position.
    """

    def __init__(self, fd, random):
        self.fd, self.ops, self.random = fd, fd.ops, random
        self.inputs, self.declared, self.expected, self.updated = [], [], [], {}
        self.dtype = random.choice([torch.bfloat16, torch.bfloat16, torch.float16])
        shape = [MOST_ELEMENTS + 1]
        while math.prod(shape) > MOST_ELEMENTS:
            shape = [*random.choice(BATCHES), random.choice(ROWS), random.choice(COLUMNS)]
        self.first_matrix = self.matrix([*shape[:-1], random.choice(DEPTHS)])
        self.shape, self.values = shape, []
        self.values.append(self.product(self.first_matrix, shape[-1]))
        steps = {
            self.unary: 3, self.side: 6, self.earlier: 4, self.masked: 1, self.rounded: 1.5, self.stored: 0.5,
            self.dropout: 0.7, self.heads: 2.5, self.reshape: 1, self.permute: 1.5, self.slice: 1, self.gate: 1.5,
            self.roll: 2, self.pad: 0.7, self.spread: 0.5, self.reduce: 4, self.normalize: 3, self.loss: 1.5,
            self.moments: 0.5, self.gather: 1.5, self.scatter: 1, self.scan: 0.3, self.sibling: 2, self.term: 2,
            self.chained: 2.5, self.crossed: 1, self.few_rows: 0.7,
        }  # fmt: skip
        for step in random.choices(list(steps), list(steps.values()), k=random.randint(0, random.choice([4, 7, 14]))):
            usable = [value for value in self.values if value.shape and value.expected.numel() <= MOST_ELEMENTS]
            self.values.append(self.tamed(step(usable[-1] if self.chance(0.75) else random.choice(usable))))
        for value in random.sample(self.values, len(self.values)):
            if value is self.values[-1] or self.chance(0.3):
                self.output(value)
            if value.shape and self.chance(0.08):
                self.update(value)

    def chance(self, probability):
        return self.random.random() < probability

    # ---- Inputs and outputs

    def integers(self, shape, low, high):
        return torch.randint(low, high, shape, generator=torch.Generator().manual_seed(self.random.getrandbits(32)))

    def declare(self, tensor):
        self.inputs.append(tensor)
        self.declared.append(Value(self.fd.from_pytorch(tensor, self.chance(0.3)), tensor.to("cpu", copy=True)))
        return self.declared[-1]

    def laid_out(self, tensor, order, before=0, after=0):
        """What lies between its rows is NaN."""
        stored = tensor.to(DEVICE).permute(order).contiguous()
        if before or after:
            filler = math.nan if tensor.is_floating_point() else 77
            stored = torch.constant_pad_nd(stored, [before, after], filler)[..., before : before + stored.shape[-1]]
        return stored.permute([order.index(axis) for axis in range(tensor.ndim)])

    def matrix(self, shape):
        """TMA can read it, but for a few."""
        order = list(range(len(shape)))
        if self.chance(0.35):
            order[-2:] = order[-1], order[-2]
        if len(shape) == 3 and self.chance(0.15):
            order[:2] = order[1], order[0]
        is_shared = len(shape) > 2 and self.chance(0.1)
        tensor = self.integers([1] * (len(shape) - 2) + shape[-2:] if is_shared else shape, -1, 2).to(self.dtype)
        before = self.random.choices([0, 8, 1], [80, 18, 2])[0]
        return self.declare(self.laid_out(tensor, order, before, -shape[order[-1]] % 8).expand(shape))

    def operand(self, shape, dtype=None):
        tensor = self.integers(shape, -3, 4).to(dtype or self.random.choice(SIDE_TYPES))
        order = self.random.sample(range(len(shape)), len(shape)) if self.chance(0.2) else list(range(len(shape)))
        gaps = self.random.choice([(8, 8), (1, 2)]) if shape and self.chance(0.15) else ()
        return self.declare(self.laid_out(tensor, order, *gaps))

    def output(self, x, is_exact=True):
        if is_exact and self.chance(0.6):
            x = self.cast(x, self.random.choice(OUTPUT_TYPES))
        view, rank = x.view, len(x.shape)
        if rank > 1 and self.chance(0.2):
            view = self.ops.stride_order(view, self.random.sample(range(rank), rank))
        for _ in range(2 if self.chance(0.05) else 1):
            self.fd.add_output(view)
            self.expected.append((x.expected, is_exact))

    def update(self, x):
        """Write over an input, which anything else may read too."""
        if self.chance(0.2):
            self.operand(x.shape)
        fitting = [
            position
            for position, (tensor, value) in enumerate(zip(self.inputs, self.declared, strict=True))
            if value.shape == x.shape and position not in self.updated and 0 not in tensor.stride()
        ]
        if fitting:
            position = self.random.choice(fitting)
            new = self.cast(x, self.inputs[position].dtype)
            self.fd.add_output(new.view, self.declared[position].view)
            self.updated[position] = new.expected

    # ---- Products

    def product(self, a, columns):
        batch, depth = a.shape[:-2], a.shape[-1]
        if self.chance(0.5):
            operands = [a, self.matrix([columns, depth])]
            operands += [self.bias(columns)] if self.chance(0.5) else []
            view = self.ops.linear(*(each.view for each in operands))
            expected = torch.nn.functional.linear(*(each.expected.float() for each in operands))
        else:
            b = self.matrix([*self.random.choice([batch, batch, batch[1:], []]), depth, columns])
            view, expected = self.ops.matmul(a.view, b.view), a.expected.float() @ b.expected.float()
        return Value(view, expected.to(self.dtype))

    def bias(self, columns):
        rows = [each for each in self.values if each.shape == [columns]]
        return self.signs(self.random.choice(rows)) if rows else self.operand([columns], self.dtype)

    def like(self, x, other):
        """The other value in the shape of x, or failing that x."""
        return self.reshaped(other, x.shape) if other.expected.numel() == x.expected.numel() else x

    def sibling(self, x):
        return self.combine(x, self.like(x, self.product(self.first_matrix, self.shape[-1])))

    def term(self, x):
        """A sum of products may share accumulators."""
        other = self.product(self.matrix([*self.shape[:-1], self.random.choice(DEPTHS[:-1])]), self.shape[-1])
        scale = self.random.choice([2.0, -1.0])
        terms = [self.call("mul", self.wide(each), scale) if self.chance(0.3) else each for each in (x, other)]
        total = self.combine(terms[0], self.like(x, terms[1]), "add")
        return self.cast(total, self.dtype) if self.chance(0.5) else total

    def signs(self, x):
        return self.cast(self.call("sign", self.wide(x)), self.dtype)

    def chained(self, x):
        """A product of an earlier result, which often has that shape again."""
        if len(x.shape) < 2 or x.shape[-1] > max(ROWS):
            return self.unary(x)
        columns = x.shape[-1] if self.chance(0.7) else self.random.choice(COLUMNS[:12])
        a = self.signs(x)
        if self.chance(0.5):
            self.first_matrix, self.shape = a, [*x.shape[:-1], columns]
        self.values += [a, self.tamed(self.product(a, columns))]
        return self.earlier(self.values[-1])

    def crossed(self, x):
        """A product of two earlier results, as a weight's gradient is."""
        if len(x.shape) < 2 or x.shape[-2] > max(ROWS) or math.prod(x.shape[:-2]) * x.shape[-1] ** 2 > MOST_ELEMENTS:
            return self.unary(x)
        a, b = self.signs(x), self.signs(self.earlier(x))
        order = [*range(len(x.shape) - 2), len(x.shape) - 1, len(x.shape) - 2]
        expected = a.expected.float().mT @ b.expected.float()
        return Value(self.ops.matmul(self.ops.permute(a.view, order), b.view), expected.to(self.dtype))

    def few_rows(self, x):
        """Such a product has a kernel of another kind, which may come before or after."""
        if len(x.shape) < 2 or x.shape[-1] % 8 != 0 or x.shape[-1] > max(COLUMNS):
            return self.unary(x)
        axes = list(range(len(x.shape) - 1))
        row = self.signs(self.reduced(x, "max", axes)) if self.chance(0.5) else self.operand(x.shape[-1:], self.dtype)
        self.values.append(self.product(self.reshaped(self.signs(row), [1, x.shape[-1]]), x.shape[-1]))
        return self.combine(x, self.reshaped(self.values[-1], [1] * len(axes) + x.shape[-1:]))

    # ---- Pointwise work

    def call(self, name, *operands):
        """An op that torch has by the same name."""
        views = [each.view if isinstance(each, Value) else each for each in operands]
        values = [each.expected if isinstance(each, Value) else each for each in operands]
        return Value(getattr(self.ops, name)(*views), getattr(torch, name)(*values))

    def cast(self, x, dtype):
        if x.expected.dtype == dtype:
            return x
        return Value(self.ops.cast(x.view, torch_dtype_to_nvfuser_dtype(dtype)), x.expected.to(dtype))

    def wide(self, x):
        return self.cast(x, torch.float32)

    def tamed(self, x):
        return self.call("clamp", self.wide(x), -LARGEST, LARGEST) if x.expected.double().abs().max() > LARGEST else x

    def combine(self, a, b, name=None):
        name = name or self.random.choice(["add", "add", "sub", "mul", "maximum"])
        return self.call(name, *self.random.sample([self.wide(a), self.wide(b)], 2))

    def unary(self, x):
        if self.chance(0.4):
            return self.call(self.random.choice(["add", "mul"]), self.wide(x), self.random.choice([2.0, -3.0]))
        return self.call(self.random.choice(["neg", "abs", "sign", "relu"]), self.wide(x))

    def side(self, x):
        if self.chance(0.5):
            return self.combine(x, self.operand(x.shape))
        return self.combine(x, self.operand([self.random.choice([1, size]) for size in x.shape] * self.chance(0.9)))

    def earlier(self, x):
        alike = [each for each in self.values + self.declared if each.expected.numel() == x.expected.numel()]
        return self.combine(x, self.like(x, self.random.choice(alike or [x])))

    def masked(self, x):
        return self.call("where", self.operand(x.shape, torch.bool), self.wide(x), self.random.choice([0.0, -5.0]))

    def rounded(self, x):
        return self.cast(x, self.random.choice([*SIDE_TYPES, torch.float64]))

    def stored(self, x):
        return Value(self.ops.segment_set(x.view), x.expected)

    def dropout(self, x):
        seed = self.random.getrandbits(30)

        def kept(ops):
            return ops.lt(ops.uniform(0.0, 1.0, x.shape, rng_seed=seed, rng_offset=0), 0.7)

        return self.call("where", Value(kept(self.ops), *run_on_reference(kept, [])), self.wide(x), 0.0)

    # ---- Views

    def axis(self, x):
        return len(x.shape) - 1 if self.chance(0.65) else self.random.randrange(len(x.shape))

    def reshaped(self, x, shape):
        return x if shape == x.shape else Value(self.ops.reshape(x.view, shape), x.expected.reshape(shape))

    def sliced(self, x, axis, start, end, step=1):
        def at_axis(value, others):
            return [*others[:axis], value, *others[axis + 1 :]]

        rank = len(x.shape)
        view = self.ops.slice(x.view, at_axis(start, [0] * rank), at_axis(end, x.shape), at_axis(step, [1] * rank))
        return Value(view, x.expected[(slice(None),) * axis + (slice(start, end, step),)])

    def heads(self, x):
        axis = self.axis(x)
        size = x.shape[axis]
        width = self.random.choice([each for each in (2, 3, 4, 8, 16, 24, 32, 64, 128) if size % each == 0] or [1])
        shape = [*x.shape[:axis], size // width, width, *x.shape[axis + 1 :]]
        return self.reshaped(x, shape) if len(shape) < 6 else x

    def reshape(self, x):
        axis = self.random.randrange(len(x.shape))
        joined = [*x.shape[:axis], math.prod(x.shape[axis : axis + 2]), *x.shape[axis + 2 :]]
        return self.reshaped(x, joined if self.chance(0.8) else x.shape[::-1])

    def permute(self, x):
        order = self.random.sample(range(len(x.shape)), len(x.shape))
        return Value(self.ops.permute(x.view, order), x.expected.permute(order))

    def slice(self, x):
        axis = self.axis(x)
        size = x.shape[axis]
        start = self.random.choice([0, 0, size // 2, self.random.randrange(size)])
        end = self.random.choice([size, size - 3, start + size // 2, start + size // 3])
        return self.sliced(x, axis, start, min(max(end, start + 1), size), self.random.choice([1, 1, 1, 2]))

    def gate(self, x):
        axis = self.axis(x)
        size = x.shape[axis]
        count = self.random.choice([each for each in (2, 3, 4) if size % each == 0] or [1])
        part, is_interleaved = size // count, self.chance(0.25)
        first, second = (
            self.sliced(x, axis, i, size, count) if is_interleaved else self.sliced(x, axis, i * part, i * part + part)
            for i in self.random.choices(range(count), k=2)
        )
        return self.combine(first, second)

    def roll(self, x):
        axis = self.axis(x)
        size = x.shape[axis]
        cut = self.random.choice([size // 2, size // 2, 1, 8, size - 8])
        if not 0 < cut < size:
            return self.unary(x)
        low = self.wide(self.sliced(x, axis, 0, cut))
        pieces = [self.unary(self.sliced(x, axis, cut, size)), low if self.chance(0.8) else self.side(low)]
        pieces = pieces if self.chance(0.7) else pieces[::-1]
        view = self.ops.cat([each.view for each in pieces], axis)
        rolled = Value(view, torch.cat([each.expected for each in pieces], axis))
        return self.combine(x, rolled) if self.chance(0.6) else rolled

    def pad(self, x):
        axis, width = self.axis(x), self.random.choice([1, 3, 8])
        widths = self.random.choice([[0, width], [width, 0], [width, -width], [-width, width]])
        widths = [0, 0] * (len(x.shape) - 1 - axis) + (widths if x.shape[axis] > width else [0, width])
        return Value(self.ops.pad(x.view, widths, 1), torch.constant_pad_nd(x.expected, widths, 1))

    def spread(self, x):
        axis = self.axis(x)
        start = self.random.randrange(x.shape[axis])
        return self.combine(x, self.sliced(x, axis, start, start + 1))

    # ---- Reductions and indexing

    def axes(self, x):
        rank = len(x.shape)
        some = sorted(self.random.sample(range(rank), self.random.randint(1, rank)))
        return self.random.choice([[rank - 1], [rank - 1], list(range(max(rank - 1, 1))), list(range(rank)), some])

    def reduced(self, x, name, axes):
        x = self.cast(x, self.random.choice([torch.float32] * 5 + [torch.float64, torch.int64, torch.int32]))
        if name == "prod":
            x = self.cast(self.call("ne", x, self.random.choice([0, 9, 25])), x.expected.dtype)
        elif name == "sum" and self.chance(0.2):
            x = self.call("clamp", x, -9, 9)
            x = self.call("mul", x, x)
        elif name != "sum" and self.chance(0.15):
            x = self.call("gt", x, self.random.choice([-9, 9]))
        if name == "prod":
            expected = (x.expected != 0).all(axes).to(x.expected.dtype)
        else:
            expected = getattr(x.expected, {"max": "amax", "min": "amin"}.get(name, name))(axes)
        view = getattr(self.ops, name)(x.view, axes)
        return self.wide(Value(self.ops.cast(view, torch_dtype_to_nvfuser_dtype(expected.dtype)), expected))

    def reduce(self, x, axes=None):
        return self.reduced(x, self.random.choice(["sum", "sum", "sum", "max", "min", "prod"]), axes or self.axes(x))

    def normalize(self, x):
        axes = self.axes(x)
        self.values.append(self.tamed(self.reduce(x, axes)))
        kept = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        return self.combine(x, self.reshaped(self.values[-1], kept))

    def loss(self, x):
        """It is not exact, so it is only an output. Some logits are masked."""
        axis, ops, logits = self.axis(x), self.ops, self.wide(x)
        if self.chance(0.5):
            logits = self.call("where", self.call("lt", logits, self.random.choice([0.0, 9.0])), -math.inf, logits)
        shifted = ops.sub(logits.view, ops.max(logits.view, [axis], keepdim=True))
        view = ops.sub(shifted, ops.log(ops.sum(ops.exp(shifted), [axis], keepdim=True)))
        logs = Value(view, logits.expected.log_softmax(axis))
        self.output(self.gathered(logs, axis, 1) if self.chance(0.8) else logs, is_exact=False)
        return x

    def moments(self, x):
        axes, wide = self.axes(x), self.wide(x)
        found = zip(
            self.ops.var_mean(wide.view, axes, 0), torch.var_mean(wide.expected, axes, correction=0), strict=True
        )
        for view, expected in found:
            self.output(Value(view, expected), is_exact=False)
        return x

    def gathered(self, x, axis, count):
        index = self.integers([*x.shape[:axis], count, *x.shape[axis + 1 :]], 0, x.shape[axis]).to(DEVICE)
        return Value(self.ops.gather(x.view, self.index(index), axis), x.expected.gather(axis, index.cpu()))

    def index(self, tensor):
        """No other op takes it, and nothing writes it."""
        self.inputs.append(tensor)
        self.declared.append(Value(None, torch.empty(0)))
        return self.fd.from_pytorch(tensor)

    def gather(self, x):
        axis = self.axis(x)
        if self.chance(0.3):
            return self.combine(x, self.gathered(self.operand(x.shape), axis, x.shape[axis]))
        return self.gathered(x, axis, self.random.choice([1, 1, 1, 3]))

    def scatter(self, x):
        """The product is its base, its source, or only its neighbour."""
        axis = self.axis(x)
        base, source = (self.wide(x if self.chance(0.5) else self.earlier(self.operand(x.shape))) for _ in range(2))
        base = self.operand(x.shape, torch.float32) if self.chance(0.3) else base
        source = self.sliced(self.tamed(source), axis, 0, 1)
        index = self.integers(source.shape, 0, x.shape[axis])
        name = self.random.choice(["scatter", "scatter_add"])
        view = getattr(self.ops, name)(base.view, self.index(index.to(DEVICE)), source.view, axis)
        return Value(view, getattr(torch, name)(base.expected, axis, index, source.expected))

    def scan(self, x):
        axis, x = self.axis(x), self.wide(x)
        return Value(self.ops.cumsum(x.view, axis), x.expected.cumsum(axis))
