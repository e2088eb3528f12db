"""Reductions and scans."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from .pointwise import converted
from .table import Kind, require, translates
from .terms import Operand, Term, ops

once = functools.partial(translates, Kind.ONCE)


def _axes(x: Operand, dim: int | list[int] | None) -> list[int]:
    axes = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    return sorted(axis % x.ndim for axis in axes) if x.ndim else []


def _operand(result: Tensor, x: Operand) -> Term:
    return x if x.example.dtype == result.dtype else converted(result.dtype, x)


def _reduce(op: str, result: Tensor, x: Operand, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Term:
    return Term(op, (_operand(result, x), _axes(x, dim), keepdim)).to(result.dtype)


once("sum sum.dim_IntList prims::sum")(functools.partial(_reduce, "sum"))
once("prod prod.dim_int")(functools.partial(_reduce, "prod"))
once("amax max")(functools.partial(_reduce, "max"))
once("amin min")(functools.partial(_reduce, "min"))


def _quantify(op: str, result: Tensor, x: Operand, dim: Any = None, keepdim: bool = False) -> Term:
    truth = converted(torch.bool, x)
    return (truth if dim == [] else Term(op, (truth, _axes(x, dim), keepdim))).to(result.dtype)


once("any any.dim any.dims")(functools.partial(_quantify, "max"))
once("all all.dim all.dims")(functools.partial(_quantify, "min"))


@once("mean mean.dim")
def _mean(result: Tensor, x: Operand, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Term:
    if all(user.target is not torch.ops.aten.var.correction for user in x.node.users):
        return ops.mean(_operand(result, x), _axes(x, dim), keepdim)
    # Beside a variance it is the mean that the variance is about, which is exact for a constant row.
    return Term("var_mean", (_operand(result, x), _axes(x, dim), 0, keepdim), result_count=2, result=1)


@once("var.correction")
def _var(_result: Tensor, x: Operand, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Term:
    correction = 1 if correction is None else correction
    require(isinstance(correction, int | float) and correction >= 0 == correction % 1, "its correction is no count")
    return ops.var(x, _axes(x, dim), int(correction), keepdim)


def _first_extreme(op: str, _result: Tensor, x: Operand, dim: int | None = None, keepdim: bool = False) -> Term:
    require(x.ndim > 0, "its operand has no axes")
    values, axis, rank = (ops.reshape(x.exact(), [-1]), 0, 1) if dim is None else (x.exact(), dim % x.ndim, x.ndim)
    length = ops.size(values, axis)
    places = ops.broadcast(ops.iota(length), [other != axis for other in range(rank)])
    is_extreme = ops.eq(values, Term(op, (values, [axis], True))) | ops.isnan(values)
    first = ops.min(ops.where(is_extreme, places, length), [axis], keepdim)
    return ops.reshape(first, [1] * x.ndim) if dim is None and keepdim else first


once("argmax")(functools.partial(_first_extreme, "max"))
once("argmin")(functools.partial(_first_extreme, "min"))


def _scan(op: str, result: Tensor, x: Operand, dim: int, dtype: Any = None) -> Term:
    return Term(op, (_operand(result, x), dim)) if x.ndim else _operand(result, x)


once("cumsum")(functools.partial(_scan, "cumsum"))
once("cumprod")(functools.partial(_scan, "cumprod"))
