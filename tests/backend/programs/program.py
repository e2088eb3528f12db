"""A program as source text, and all that can be observed of one call of it."""

import contextlib
import functools
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional

MODES = {"grad": contextlib.nullcontext, "no_grad": torch.no_grad, "inference_mode": torch.inference_mode}


@torch.library.custom_op("nvfuser_programs::twice", mutates_args=())
def twice(x: Tensor) -> Tensor:
    return (x + x).contiguous()


twice.register_fake(lambda x: x.new_empty(x.shape))
twice.register_autograd(lambda _, grad: grad * 2)


@torch.library.custom_op("nvfuser_programs::add_one_", mutates_args=["x"])
def add_one_(x: Tensor) -> None:
    x.add_(1)


def values(shape, dtype, seed, device="cpu"):
    """Whole numbers from -3 to 3, the same on every device."""
    drawn = torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(seed))
    return (drawn > 0 if dtype == torch.bool else drawn.to(dtype)).to(device)


def places(seed, device="cpu"):
    """Two distinct indices, which fit any axis of at least two elements."""
    return torch.tensor([[0, 1], [1, 0]][seed % 2], device=device)


def new_scope(device):
    makers = {each.__name__: functools.partial(each, device=device) for each in (values, places)}
    return {"__name__": __name__, "torch": torch, "F": functional, "twice": twice, "add_one_": add_one_, **makers}


@dataclass
class Call:
    setup: list[str]
    """Lines that make the arguments, out of memories named `m0`, `m1`... and leaves named `leaf0`, `leaf1`..."""
    mode: str
    resets: bool
    """Whether Dynamo first forgets its traces, as in a new process, so that only the cache on disk has them."""


@dataclass
class Program:
    route: str
    """The expression that wraps `function`."""
    parameters: list[str]
    calls: list[Call]
    body: list[str] = field(default_factory=list)
    results: list[str] = field(default_factory=list)
    unused: int | None = None
    """A result that gets no gradient."""

    def definition(self):
        lines = "".join(f"    {line}\n" for line in [*self.body, f"return ({', '.join(self.results)},)"])
        return f"def function({', '.join(self.parameters)}):\n{lines}"

    def function(self):
        scope = new_scope("cpu")
        exec(compile(self.definition(), "<program>", "exec"), scope)
        return scope["function"]

    def __str__(self):
        lines = [self.definition(), f"fast = {self.route}"]
        for number, call in enumerate(self.calls):
            block = [*call.setup, f"fast({', '.join(self.parameters)})"]
            lines += [f"# call {number}", *["torch.compiler.reset()"] * call.resets]
            lines += block if call.mode == "grad" else [f"with torch.{call.mode}():", *(f"    {x}" for x in block)]
        return "\n".join(lines)


def addresses(x):
    """The place in its storage of each element."""
    places = torch.full((), x.storage_offset())
    for size, stride in zip(x.shape, x.stride(), strict=True):
        places = places[..., None] + torch.arange(size) * stride
    return places.flatten().tolist()


def sharing(tensors):
    """Numbers the elements in order of first appearance, so that two get one number if they are one in memory."""
    numbers = {}
    return {
        name: [numbers.setdefault((x.untyped_storage()._cdata, place), len(numbers)) for place in addresses(x)]
        for name, x in tensors.items()
    }


def observe(function, program, call, device):
    """Call `function` on fresh arguments. Return each fact that must be as in eager, by its description."""
    scope = new_scope(device)
    with MODES[call.mode]():
        exec("\n".join(call.setup), scope)
        results = function(*(scope[name] for name in program.parameters))
    memories = {name: x for name, x in scope.items() if name[0] == "m" and name[1:].isdigit()}
    tensors = memories | {name: scope[name] for name in program.parameters}
    tensors |= {f"result {place}": x for place, x in enumerate(results)}

    facts = {}
    for name, x in tensors.items():
        facts |= {f"shape of {name}": tuple(x.shape), f"dtype of {name}": x.dtype, f"values of {name}": x.tolist()}
        facts[f"requires_grad of {name}"] = x.requires_grad
    facts |= {f"aliasing of {name}": numbers for name, numbers in sharing(tensors).items()}

    # A memory that was written carries the history of the write.
    used = [*(x for place, x in enumerate(results) if place != program.unused), *memories.values()]
    roots = [x for x in used if x.grad_fn is not None]
    leaves = {name: x for name, x in scope.items() if name.startswith("leaf")}
    if roots and leaves and call.mode == "grad":
        weights = [values(x.shape, x.dtype, seed, device) for seed, x in enumerate(roots)]
        gradients = torch.autograd.grad(roots, list(leaves.values()), weights, materialize_grads=True)
        facts |= {f"gradient of {name}": x.tolist() for name, x in zip(leaves, gradients, strict=True)}
    return facts
