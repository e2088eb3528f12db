"""Growing a program by a statement at a time, beside eager runs of all its calls on the CPU."""

import random
import warnings
from dataclasses import replace

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .arguments import INDEX, random_calls
from .program import MODES, Program, addresses, new_scope, observe
from .steps import WEIGHTS

FUSE = "nvfuser.fuse(function)"
COMPILE = "torch.compile(function, backend=BACKEND)"
COMPILE_DYNAMIC = "torch.compile(function, backend=BACKEND, dynamic=True)"

_MOST_ELEMENTS = 250
_EAGER_ERRORS = (RuntimeError, IndexError, ValueError, TypeError, UserWarning)


class _Exactness(TorchDispatchMode):
    """Raises unless every op gives small whole numbers, which no dtype rounds, in whatever order they are added."""

    def __torch_dispatch__(self, op, _types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        for x in () if op.is_view or "empty" in str(op) else tree_leaves(result):
            if isinstance(x, Tensor) and x.dtype != torch.bool and x.numel():
                limit = 64 if x.dtype.itemsize == 2 else 250
                if not x.abs().max() <= limit or not torch.equal(x, x.round()):
                    raise ValueError(f"{op} might round")
        return result


def _broadcasts_to(x, model):
    pairs = zip(reversed(x.shape), reversed(model.shape), strict=False)
    return x.ndim <= model.ndim and all(size in (1, other) for size, other in pairs)


class Draft:
    """What a step sees. A condition on a variable must hold in every call."""

    def __init__(self, rng):
        self.rng = rng
        route = rng.choice([FUSE] * 9 + [COMPILE] * 10 + [COMPILE_DYNAMIC])
        self.uses_dynamo = route != FUSE
        self.names, calls = random_calls(rng, can_reset=self.uses_dynamo)
        self.program = Program(route, list(self.names), calls)
        self._start_over()

    def _start_over(self):
        self._scopes = [new_scope("cpu") for _ in self.program.calls]
        for call, scope in zip(self.program.calls, self._scopes, strict=True):
            with MODES[call.mode]():
                exec("\n".join([*call.setup, *self.program.body]), scope)

    def _holds(self, condition, *names):
        return all(condition(*(scope[name] for name in names)) for scope in self._scopes)

    def _recent(self, names):
        if not names:
            raise ValueError("no variable fits")
        return self.rng.choices(names, range(2, len(names) + 2))[0]

    def example(self, name):
        return self._scopes[0][name]

    def pick(self, condition=torch.is_tensor):
        return self._recent([name for name in self.names if self._holds(condition, name)])

    def pick_target(self):
        """Eager's result is undefined if two of the elements that it writes are one."""
        return self.pick(lambda x: len(set(addresses(x))) == x.numel())

    def partner(self, x):
        fitting = [name for name in self.names if name != x and self._holds(_broadcasts_to, name, x)]
        return self._recent(fitting or [x])

    def source_for(self, target):
        """Eager's result is undefined too if it reads what it is writing."""
        source = self.partner(target)
        is_apart = self._holds(lambda a, b: a.untyped_storage() is not b.untyped_storage(), source, target)
        return source if is_apart else f"{source}.clone()"

    def assign(self, *expressions):
        return f"v{len(self.program.body)} = {self.rng.choice(expressions)}"

    def try_step(self, step):
        name = f"v{len(self.program.body)}"
        try:
            if (statement := step(self)) is None:
                return
            for call, scope in zip(self.program.calls, self._scopes, strict=True):
                with MODES[call.mode]():
                    exec(statement, scope)
                if name in scope and (scope[name].numel() > _MOST_ELEMENTS or scope[name].ndim > 4):
                    raise ValueError("too large")
        except _EAGER_ERRORS:
            self._start_over()
            return
        self.program.body.append(statement)
        self.names += [name] * (name in self._scopes[0])

    def finish(self):
        program, rng = self.program, self.rng
        unread = [name for name in self.names if sum(name in line for line in program.body) == 1 and name[0] == "v"]
        program.results = [*unread[-3:], *rng.choices(self.names, k=rng.choice([0, 1, 1]) if unread else 1)]
        rng.shuffle(program.results)
        program.unused = rng.randrange(4 * len(program.results))
        if any(INDEX in line.replace(f"{INDEX}_", "") for line in program.body):
            program.parameters.append(INDEX)
        else:
            for call in program.calls:
                call.setup.pop()
        return program


def random_program(seed):
    """One that eager accepts, with its gradients, and computes exactly."""
    rng = random.Random(seed)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)  # such as that an `out` tensor was resized
        while True:
            draft, length = Draft(rng), rng.choice([2, 3, 3, 4, 4, 5, 6, 8])
            for step in rng.choices(list(WEIGHTS), list(WEIGHTS.values()), k=4 * length):
                if len(draft.program.body) < length:
                    draft.try_step(step)
            program = draft.finish()
            try:
                for call in program.calls:
                    observe(program.function(), replace(program, unused=None), call, "cpu")
                    with _Exactness():
                        observe(program.function(), program, call, "cpu")
            except _EAGER_ERRORS:
                continue
            return program
