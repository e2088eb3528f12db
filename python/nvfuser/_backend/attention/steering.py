"""Catching each call of attention in a trace, and choosing its remedy.

Torch picks a kernel before autograd records anything, so a pass over the finished graph would come too late.
"""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.nn import functional

from ..common.attention import CPU_FLASH, EFFICIENT, FORMULA_REASON, suits_kernels
from ..common.rewriting import traced_node
from ..common.tensors import base_of, example, is_always, laid_out_like, runs_kernels
from ..decompose.intercepts import Intercepting
from .calls import (
    ATTENTION,
    Call,
    Trial,
    fits_the_grid,
    hazard,
    is_under_saving_hooks,
    outside_the_trace,
    try_out,
    why_formula,
)
from .formula import attend_by_formula, is_generated
from .masks import Proved, prove
from .remedies import Remedy
from .stand_in import attend_as_on_a_gpu, has_stand_in

_Function = Callable[..., Any]


class Steering:
    """It serves one trace."""

    def __init__(self) -> None:
        self._proofs: dict[tuple[Node, str], Proved] = {}
        self._scored: set[tuple[Node, Node]] = set()
        self._may_be_replayed = False
        self.intercepts: dict[Any, _Function] = {
            ATTENTION: self._attend,
            torch.ops.aten.scaled_dot_product_attention: self._attend,
            functional.multi_head_attention_forward: self._attend_within,
        }

    def through_backward(self, grad: _Function) -> _Function:
        """`torch.autograd.grad`, such that checkpointing replays each attention as it was steered."""
        return self._reaching(grad, "_engine_run_backward") if self._may_be_replayed else grad

    def _attend_within(self, function: _Function, /, *args: Any, **kwargs: Any) -> Any:
        return self._reaching(function, "scaled_dot_product_attention")(*args, **kwargs)

    def _reaching(self, function: Any, callee: str) -> _Function:
        """A copy of torch's function that calls its global `callee` under our intercepts.

        A mode is off within a function that it was asked about, and would be asked again if it were on.
        """

        def intercepted(*args: Any, **kwargs: Any) -> Any:
            with Intercepting(self.intercepts):
                return function.__globals__[callee](*args, **kwargs)

        names = function.__globals__ | {callee: intercepted}
        copy = types.FunctionType(function.__code__, names, None, function.__defaults__, function.__closure__)
        copy.__kwdefaults__ = function.__kwdefaults__
        names[function.__name__] = copy  # it hands itself to the remaining modes by name
        return copy

    def _attend(self, function: _Function, /, *args: Any, **kwargs: Any) -> Any:
        call = Call(*args, **kwargs)
        if runs_kernels(call.query.device) and has_stand_in(call) and not is_generated(call):
            self._may_be_replayed |= is_under_saving_hooks()
            return attend_as_on_a_gpu(call)
        # AOTAutograd's first run records no graph. It learns the layout of eager's result, which we keep.
        mode = get_proxy_mode()
        if mode is None:
            return function(*args, **kwargs)
        nodes = {name: node for name, x in call.tensors().items() if (node := traced_node(x))}
        is_empty = any(is_always(x.numel(), 0) for x in call.tensors().values())
        if len(nodes) < len(call.tensors()) or is_empty or not runs_kernels(call.query.device):
            return function(*args, **kwargs)
        self._may_be_replayed |= is_under_saving_hooks()
        eager = try_out(Call.run, call, example(nodes["query"]).fake_mode)
        # Equal scores would be merged, and a kernel of ours cannot share its own.
        scored = base_of(nodes["query"]), base_of(nodes["key"])
        if is_generated(call) and scored not in self._scored:
            self._scored.add(scored)
            return laid_out_like(eager.result, attend_by_formula(call))
        remedy, kernel = self._choose(call, nodes, eager, self._proved(call, nodes.get("attn_mask"), mode.tracer))
        result = function(*args, **kwargs) if remedy is None else remedy(call)
        if kernel is None and (node := traced_node(result)):
            base_of(node).meta[FORMULA_REASON] = why_formula(call)
        return result if remedy is None else laid_out_like(eager.result, result)

    def _proved(self, call: Call, mask: Node | None, tracer: Any) -> Proved:
        if mask is None or call.attn_mask is None:
            return Proved()
        lengths = call.query.shape[-2], call.key.shape[-2]
        key = mask, str(lengths)
        if key not in self._proofs:
            with outside_the_trace():
                self._proofs[key] = prove(mask, *lengths, tracer.root)
        proved = self._proofs[key]
        return Proved(repeated_axes=proved.repeated_axes) if call.attn_mask.requires_grad else proved

    def _choose(self, call: Call, nodes: dict[str, Node], eager: Trial, proved: Proved) -> tuple[Remedy | None, Any]:
        """The remedy, if one gains anything, and the kernel that then runs."""

        def kernel_for(remedy: Remedy) -> Any:
            try:
                return try_out(remedy, call, example(nodes["query"]).fake_mode).kernel
            except RuntimeError:  # none of the kernels that are switched on takes it
                return None

        if hazard(call):
            return None, eager.kernel
        if eager.kernel is not None:
            plain = Remedy(proved)
            kernel = kernel_for(plain) if proved != Proved() else None
            # Kernels differ in what they make of a row that is all hidden, so a mask stays with eager's.
            is_gain = kernel is not None and (plain.drops_mask or kernel is eager.kernel)
            return (plain, kernel) if is_gain else (None, eager.kernel)
        if fits_the_grid(call):
            misplaced = [name for name in ("query", "key", "value") if not suits_kernels(nodes[name])]
            for repeats_heads in (False, True) if call.enable_gqa else (False,):
                remedy = Remedy(proved, leaves_formula=True, misplaced=misplaced, repeats_heads=repeats_heads)
                kernel = kernel_for(remedy)
                is_masked = call.attn_mask is not None and not remedy.drops_mask
                if kernel is not None and (kernel in (EFFICIENT, CPU_FLASH) or not is_masked):
                    return remedy, kernel
        return None, None
