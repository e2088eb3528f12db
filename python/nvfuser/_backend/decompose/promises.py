"""Holding a decomposition to what its op promises: the shapes, dtypes and strides of the op's own fake results."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.utils._pytree import tree_leaves

from ..common.tensors import estimate, laid_out_like, objection


def _has_shape_of(promised: Any, result: Any) -> bool:
    """Whether a result has the promised shape.

    It goes by the sizes of this trace, so it adds no guard. A gradient that nobody asked for may be None.
    """
    if not isinstance(promised, Tensor) or not isinstance(result, Tensor):
        return True
    return list(map(estimate, promised.shape)) == list(map(estimate, result.shape))


def _conformed(promised: Any, result: Any) -> Any:
    if isinstance(promised, Tensor) and isinstance(result, Tensor) and result.dtype != promised.dtype:
        result = result.to(promised.dtype)
    return laid_out_like(promised, result)


def faithful(op: Any, decomposition: Callable[..., Any]) -> Callable[..., Any]:
    """Gives the results the op's dtypes and strides. The op stays whole if they have other shapes or would not fuse."""

    def decompose(*args: Any, **kwargs: Any) -> Any:
        with disable_proxy_modes_tracing():
            promised = op(*args, **kwargs)
        operands = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        if any(objection(each, operands) for each in tree_leaves(promised) if isinstance(each, Tensor)):
            return NotImplemented
        result = decomposition(*args, **kwargs)
        if result is NotImplemented:
            return result
        promises, results = ([each] if isinstance(each, Tensor) else each for each in (promised, result))
        if len(promises) != len(results) or not all(map(_has_shape_of, promises, results)):
            return NotImplemented
        if op.is_view:
            return result
        return _conformed(promised, result) if isinstance(result, Tensor) else tuple(map(_conformed, promises, results))

    return decompose
