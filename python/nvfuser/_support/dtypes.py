"""Our data types and torch's."""

from __future__ import annotations

import torch

from .._C import DataType, torch_names

TO_TORCH: dict[DataType, torch.dtype] = {dtype: getattr(torch, name) for dtype, name in torch_names().items()}
FROM_TORCH = {torch_dtype: dtype for dtype, torch_dtype in TO_TORCH.items()}
NUMBER_TYPES: dict[type, DataType] = {
    bool: DataType.Bool,
    int: DataType.Int,
    float: DataType.Double,
    complex: DataType.ComplexDouble,
}
