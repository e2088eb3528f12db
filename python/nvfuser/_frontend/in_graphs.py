"""What Dynamo traces in place of `execute`. Importing this does not import Dynamo."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from .. import _C
from .._define.fusion import Fusion
from .._support.values import flattened

_Function = TypeVar("_Function", bound=Callable[..., Any])

#: By its key, each definition that a graph calls, and whether it is planned automatically and as a whole.
#: It is kept for good, since a backward pass may outlive its owner.
traced_definitions: dict[str, tuple[Fusion, Callable[..., list[torch.Tensor]], bool]] = {}


def run_while_tracing(function: _Function) -> _Function:
    """As `torch.compiler.assume_constant_result`, which would import Dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


@run_while_tracing
def _decides_shapes(key: str) -> tuple[bool, ...]:
    return tuple(_C.decides_shapes(traced_definitions[key][0], []))


@run_while_tracing
def _op_for(
    key: str, kinds: tuple[str, ...], options: tuple[tuple[str, Any], ...]
) -> tuple[str, bool, tuple[str, ...], tuple[int, ...]]:
    from .torch_ops import op_for  # late, to keep `import nvfuser` quick

    op = op_for(key, *traced_definitions[key], kinds, dict(options))
    return op.name, op.draws, tuple(op.views), tuple(op.places)


def execute_in_graph(key: str, inputs: Sequence[Any], **options: Any) -> list[torch.Tensor]:
    """Dynamo guards on `key`, since it is an argument of a function that is run while tracing."""
    given, kinds = flattened(inputs), []
    deciding = _decides_shapes(key)
    for place, each in enumerate(given):
        if isinstance(each, torch.Tensor):
            kinds.append("tensor")
        elif isinstance(each, float) and True not in deciding[place : place + 1] and _varies(each):
            # Torch would compile again for each value of a float that is given to a custom op.
            given[place] = torch.ones((), dtype=torch.float64, device="cpu") * each
            kinds.append("float")
        else:
            kinds.append("number")
    name, draws, views, places = _op_for(key, tuple(kinds), tuple(options.items()))
    viewed = [getattr(torch.ops.nvfuser, each).default(*given) for each in views]
    op = getattr(torch.ops.nvfuser, name).default
    if draws:
        devices = [each.device for each in given if isinstance(each, torch.Tensor) and each.ndim]
        results = op(*given, torch.empty(0, device=devices[0] if devices else "cpu"))
    else:
        results = op(*given)
    own = [] if results is None else [results] if isinstance(results, torch.Tensor) else results
    tensors = [*given, *own, *viewed]
    return [tensors[place] for place in places]


def _varies(number: float) -> bool:
    return not torch.fx.experimental.symbolic_shapes.has_static_value(number)
