"""Scaled dot-product attention, which torch runs."""

from __future__ import annotations

import math

from .._C import DataType, TensorView, Val
from .building import (
    apply,
    as_type,
    require,
    require_floating,
    require_same_dtype,
    require_same_size,
    sizes_of,
    value_of,
)
from .library import Result, library_call
from .signatures import ScalarLike, op


def _check(name: str, query: TensorView, key: TensorView, value: TensorView) -> None:
    require_floating(name, query.dtype())
    require_same_dtype(name, query, key, value)
    require(
        query.ndim == key.ndim == value.ndim >= 4,
        f"{name}: expected operands of one rank, 4 or more, but got {query.ndim}, {key.ndim} and {value.ndim}",
    )
    require_same_size(name, "the widths of query and key", sizes_of(query)[-1], sizes_of(key)[-1])
    require_same_size(name, "the lengths of key and value", sizes_of(key)[-2], sizes_of(value)[-2])


def _masked_bias(name: str, query: TensorView, bias: TensorView | None, mask: TensorView | None) -> Val | None:
    for label, given, dtype in (("bias", bias, query.dtype()), ("mask", mask, DataType.Bool)):
        require(
            given is None or (given.dtype() == dtype and given.ndim <= query.ndim),
            f"{name}: {label} must be a {dtype.name} tensor of rank at most {query.ndim}",
        )
    if mask is None:
        return bias
    return as_type(apply("where", mask, 0.0 if bias is None else bias, -math.inf), query.dtype())


@op
def sdpfa_fwd(
    query: TensorView,
    key: TensorView,
    value: TensorView,
    bias: TensorView | None = None,
    mask: TensorView | None = None,
    dropout_p: ScalarLike | None = None,
    is_causal: ScalarLike | None = None,
    scale: ScalarLike | None = None,
) -> tuple[TensorView, ...]:
    """Attention over [..., heads, length, width], as `torch.nn.functional.scaled_dot_product_attention`.

    `bias` is added to the scores, and False in `mask` hides one. Key and value may have fewer heads than the query.
    Returns the output, the Float logsumexp of the scores, and the seed and offset that `sdpfa_bwd` takes.
    """
    _check("sdpfa_fwd", query, key, value)
    rows = sizes_of(query)[:-1]
    results = library_call(
        "sdpfa_fwd",
        [query, key, value, _masked_bias("sdpfa_fwd", query, bias, mask), dropout_p, is_causal, scale],
        Result([*rows, sizes_of(value)[-1]], query.dtype(), like=0),
        Result(rows, DataType.Float),
        Result([value_of(2)], DataType.UInt64),
        Result([], DataType.UInt64),
    )
    return tuple(results)


@op
def sdpfa_bwd(
    grad_output: TensorView,
    query: TensorView,
    key: TensorView,
    value: TensorView,
    output: TensorView,
    logsumexp: TensorView,
    dropout_p: ScalarLike | None,
    is_causal: ScalarLike | None,
    philox_seed: TensorView,
    philox_offset: TensorView,
    scale: ScalarLike | None = None,
    *,
    bias: TensorView | None = None,
    mask: TensorView | None = None,
) -> tuple[TensorView, ...]:
    """The gradients of query, key and value, given the arguments and results of `sdpfa_fwd`."""
    _check("sdpfa_bwd", query, key, value)
    require_same_dtype("sdpfa_bwd", query, grad_output, output)
    forward = [query, key, value, _masked_bias("sdpfa_bwd", query, bias, mask), dropout_p, is_causal, scale]
    gradients = [Result(sizes_of(each), each.dtype(), like) for like, each in enumerate((query, key, value))]
    return tuple(
        library_call("sdpfa_bwd", [*forward, grad_output, output, logsumexp, philox_seed, philox_offset], *gradients)
    )
