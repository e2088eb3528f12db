"""Our data types and torch's."""

from __future__ import annotations

import torch

from ._C import DataType, torch_name

TO_TORCH: dict[DataType, torch.dtype] = {
    dtype: getattr(torch, torch_name(dtype)) for dtype in DataType.__members__.values() if dtype != DataType.Null
}
FROM_TORCH = {torch_dtype: dtype for dtype, torch_dtype in TO_TORCH.items()}
