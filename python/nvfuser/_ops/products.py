"""Matrix products, which torch runs."""

from __future__ import annotations

from typing import TypeAlias

from .. import _C
from .._C import DataType, TensorView, Val
from .building import (
    apply,
    apply_to_tensor,
    as_type,
    is_integer,
    require,
    require_floating,
    require_same_dtype,
    require_same_size,
    sizes_of,
)
from .library import Result, library_call
from .signatures import Operand, op

_Scaled: TypeAlias = tuple[TensorView, None, None]


@op
def matmul(arg1: TensorView, arg2: TensorView) -> TensorView:
    """As `torch.matmul`, for operands of one dtype, which is kept."""
    return _C.ops.matmul(arg1, arg2)


@op
def linear(arg1: TensorView, arg2: TensorView, bias: TensorView | None = None) -> TensorView:
    """As `torch.nn.functional.linear`, for operands of one dtype, which is kept."""
    return _C.ops.linear(arg1, arg2, bias)


def _packed_along(x: TensorView, axis: int) -> TensorView:
    """Torch gets Float4 in pairs, which must lie along the summed axis."""
    if x.dtype() != DataType.Float4_e2m1fn or x._packed_axis() == axis:
        return x
    outer = iter(range(x.ndim - 1, 0, -1))
    return _C.ops.stride_order(x, [0 if each == axis else next(outer) for each in range(x.ndim)])


def _refuse_float4(name: str, *operands: TensorView) -> None:
    require(
        all(each.dtype() != DataType.Float4_e2m1fn for each in operands),
        f"{name}: only the matrices of scaled_mm and cutlass_nvfp4_grouped_mm can be Float4; cast first",
    )


def _scaled(
    name: str,
    operands: list[TensorView],
    sizes: list[Val],
    epilogue: tuple[Operand | None, TensorView | None, Operand | None],
    dtype: DataType,
    scales_output: bool,
) -> _Scaled:
    require(not scales_output, f"{name}: scaling the output is not supported")
    require_floating(name, dtype)
    alpha, bias, beta = epilogue
    require(beta is None or bias is not None, f"{name}: beta scales the bias, but there is none")
    is_final = alpha is None and bias is None and dtype in (DataType.BFloat16, DataType.Half)
    (product,) = library_call(name, operands, Result(sizes, dtype if is_final else DataType.Float))
    if alpha is not None:
        product = apply_to_tensor("mul", product, alpha)
    if bias is not None:
        product = apply_to_tensor("add", product, bias if beta is None else apply("mul", bias, beta))
    return as_type(product, dtype), None, None


@op
def scaled_mm(
    mat1: TensorView,
    mat2: TensorView,
    scale1: TensorView,
    scale2: TensorView,
    alpha: Operand | None = None,
    bias: TensorView | None = None,
    beta: Operand | None = None,
    dtype: DataType = DataType.BFloat16,
    output_block_scale_size: int = 0,
    output_block_scale_dtype: DataType = DataType.BFloat16,
    output_gamma: bool = False,
) -> _Scaled:
    """`alpha * (mat1 * scale1) @ (mat2 * scale2) + beta * bias`, with scales as `torch._scaled_mm` takes them.

    The matrices may be Float4, and scales of an 8-bit float are those of blocks, stored in tiles.
    Returns (output, None, None): the output has no scales of its own.
    """
    require(mat1.ndim == mat2.ndim == 2, f"scaled_mm: expected matrices, but got ranks {mat1.ndim} and {mat2.ndim}")
    (rows, inner), (other_inner, columns) = sizes_of(mat1), sizes_of(mat2)
    require_same_size("scaled_mm", "the inner sizes", inner, other_inner)
    scales_output = output_block_scale_size != 0 or output_gamma
    _refuse_float4("scaled_mm", scale1, scale2)
    operands = [_packed_along(mat1, 1), _packed_along(mat2, 0), scale1, scale2]
    return _scaled("scaled_mm", operands, [rows, columns], (alpha, bias, beta), dtype, scales_output)


@op
def grouped_mm(
    mat1: TensorView,
    mat2: TensorView,
    offsets: TensorView,
    scale1: TensorView | None = None,
    scale2: TensorView | None = None,
    alpha: Operand | None = None,
    bias: TensorView | None = None,
    beta: Operand | None = None,
    dtype: DataType = DataType.BFloat16,
    output_block_scale_size: int = 0,
    output_block_scale_dtype: DataType = DataType.BFloat16,
    output_gamma: bool = False,
) -> TensorView | _Scaled:
    """One product for each group, as `torch._grouped_mm`; `offsets` holds where each group ends.

    [m,k] by [g,k,n] splits m, and [g,m,k] by [k,n] splits n, giving [m,n]; [m,k] by [k,n] splits k, giving [g,m,n].
    With scales, for each row and column as `torch._scaled_grouped_mm` takes them, the rest is as in `scaled_mm`.
    """
    require(
        (mat1.ndim, mat2.ndim) in ((2, 3), (3, 2), (2, 2)),
        f"grouped_mm: expected ranks 2 and 3, 3 and 2, or 2 and 2, but got {mat1.ndim} and {mat2.ndim}",
    )
    require(offsets.ndim == 1 and is_integer(offsets.dtype()), "grouped_mm: offsets must be integers, of rank 1")
    _refuse_float4("grouped_mm", mat1, mat2, *(each for each in (scale1, scale2) if each is not None))
    left, right = sizes_of(mat1), sizes_of(mat2)
    require_same_size("grouped_mm", "the inner sizes", left[-1], right[-2])
    sizes = [*(sizes_of(offsets) if mat1.ndim == mat2.ndim else []), left[-2], right[-1]]
    operands = [mat1, mat2, as_type(offsets, DataType.Int32)]
    if scale1 is not None and scale2 is not None:
        scales_output = output_block_scale_size != 0 or output_gamma
        return _scaled("grouped_mm", [*operands, scale1, scale2], sizes, (alpha, bias, beta), dtype, scales_output)
    require(
        all(each is None for each in (scale1, scale2, alpha, bias, beta)),
        "grouped_mm: expected both scale1 and scale2, or nothing after offsets",
    )
    require_same_dtype("grouped_mm", mat1, mat2)
    return library_call("grouped_mm", operands, Result(sizes, mat1.dtype()))[0]


@op
def cutlass_nvfp4_grouped_mm(
    mat1: TensorView,
    mat2: TensorView,
    scale1: TensorView,
    scale2: TensorView,
    alpha: TensorView,
    problem_sizes: TensorView,
    expert_offsets: TensorView,
    sf_offsets: TensorView,
    dtype: DataType = DataType.BFloat16,
) -> TensorView:
    """Multiplies each group of rows of [m,k] by its matrix of [g,k,n] and its `alpha`.

    Both are Float4, with tiled scales. `problem_sizes` holds each group's (rows, n, k), and the offsets its first row
    in `mat1` and in `scale1`.
    """
    name = "cutlass_nvfp4_grouped_mm"
    expected = {
        "mat1": (mat1, DataType.Float4_e2m1fn, 2),
        "mat2": (mat2, DataType.Float4_e2m1fn, 3),
        "scale1": (scale1, DataType.Float8_e4m3fn, 2),
        "scale2": (scale2, DataType.Float8_e4m3fn, 3),
        "alpha": (alpha, DataType.Float, 1),
        "problem_sizes": (problem_sizes, DataType.Int32, 2),
        "expert_offsets": (expert_offsets, DataType.Int32, 1),
        "sf_offsets": (sf_offsets, DataType.Int32, 1),
    }
    for argument, (given, wanted, rank) in expected.items():
        require(
            (given.dtype(), given.ndim) == (wanted, rank),
            f"{name}: {argument} must be {wanted.name} of rank {rank}, "
            f"but got {given.dtype().name} of rank {given.ndim}",
        )
    require_floating(name, dtype)
    (rows, inner), (_, other_inner, columns) = sizes_of(mat1), sizes_of(mat2)
    require_same_size(name, "the inner sizes", inner, other_inner)
    matrices = [_packed_along(mat1, 1), _packed_along(mat2, 1)]
    operands = [*matrices, scale1, scale2, alpha, problem_sizes, expert_offsets, sf_offsets]
    result = Result([rows, columns], dtype if dtype in (DataType.BFloat16, DataType.Half) else DataType.Float)
    return as_type(library_call(name, operands, result)[0], dtype)
