"""`execute` computes no gradients. This makes sure that a backward pass which would need them raises an error."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .. import _C
from .._define.fusion import Fusion
from .._support.values import flattened

_Result = TypeVar("_Result", bound=Tensor)

_REMEDY = "To train, use nvfuser.fuse or torch.compile; if no gradient is wanted, call execute under torch.no_grad()"
NO_BACKWARD = f"this gradient passes through a fusion's execute, which has no backward pass. {_REMEDY}"


class _Execute(torch.autograd.Function):
    """Links a tensor that `execute` made or wrote to its sources in autograd's graph. The backward pass raises."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, is_written: bool, *sources: Tensor) -> Tensor:
        if not is_written:
            return tensor.detach()
        context.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> None:
        raise RuntimeError(NO_BACKWARD)


def _is_leaf_parameter(tensor: Tensor) -> bool:
    base = tensor if tensor._base is None else tensor._base
    return base.is_leaf and base.requires_grad


def _require_writable(position: int, tensor: Tensor) -> None:
    """Autograd would refuse these a new history, but only after they had been written."""
    autograd: Any = torch._C._autograd
    if tensor.is_inference():
        raise RuntimeError(
            f"input {position} was made in inference mode, so a write to it cannot be recorded. {_REMEDY}"
        )
    if tensor._is_view() and autograd._get_creation_meta(tensor) != autograd.CreationMeta.DEFAULT:
        raise RuntimeError(
            f"input {position} is written and needs a gradient, but is a view that autograd does not let change: one "
            "of several, as from unbind or split, or one made without gradients or by an autograd.Function. Take it "
            "by indexing, or call execute under torch.no_grad()"
        )


def _with_history(tensor: Tensor, is_written: bool, sources: Iterable[Tensor]) -> Any:
    return _Execute.apply(tensor, is_written, *sources)  # type: ignore[no-untyped-call]


class GradientGuard:
    """Knows which inputs each result of a fusion is a differentiable function of."""

    def __init__(self, fusion: Fusion, link: Callable[[Tensor, bool, Iterable[Tensor]], Any] = _with_history) -> None:
        self._link = link
        outputs, writes = _C.gradient_sources(fusion)
        self._input_count = len(fusion.inputs())
        self._outputs = [frozenset(sources) for sources in outputs]
        self._writes = {position: frozenset(sources) for position, sources in writes}

    def run(self, inputs: Sequence[Any], call: Callable[[], list[_Result]]) -> list[_Result]:
        arguments = flattened(inputs)
        tensors = {position: each for position, each in enumerate(arguments) if isinstance(each, Tensor)}
        for position, tensor in tensors.items():
            if forward_ad.unpack_dual(tensor).tangent is not None:  # type: ignore[no-untyped-call]
                raise RuntimeError(f"input {position} has a forward-mode tangent, which execute cannot carry")
        needy = {position for position, each in tensors.items() if each.requires_grad and torch.is_grad_enabled()}
        if not needy or len(arguments) != self._input_count:
            with torch.no_grad():
                return call()

        # An optimiser may write a parameter, but a leaf cannot be given a history that leads to another.
        written = {position: sources & needy for position, sources in self._writes.items() if position in tensors}
        for position in [each for each in written if _is_leaf_parameter(tensors[each])]:
            if others := written.pop(position) - {position}:
                raise RuntimeError(
                    f"input {position} is a leaf that requires grad, and is written from input {min(others)}, which "
                    f"does too. {_REMEDY}"
                )
        written = {position: sources for position, sources in written.items() if sources or position in needy}
        for position in written:
            _require_writable(position, tensors[position])
        # After a write to its base, autograd may refuse to tell a view's history. So an empty tensor takes that first.
        before = dict(tensors)
        for position in [each for each in needy if self._writes and tensors[each]._is_view()]:
            before[position] = self._link(torch.empty(0, device="cpu"), False, [tensors[position]])
        with torch.no_grad():
            outputs = call()

        def with_history(tensor: Tensor, is_written: bool, sources: frozenset[int]) -> Any:
            return self._link(tensor, is_written, [before[each] for each in sources])

        # Outputs come first, so that theirs leads to what the inputs were before the call.
        replaced: dict[int, Any] = {id(each): each for each in tensors.values()}
        for output, sources in zip(outputs, self._outputs, strict=True):
            if id(output) not in replaced:
                replaced[id(output)] = with_history(output, False, sources & needy) if sources & needy else output
        for position, sources in written.items():
            with_history(tensors[position], True, sources)
        return [replaced[id(output)] for output in outputs]
