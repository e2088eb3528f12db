"""The layout in which tensor cores read block scales: tiles of 128 rows by 4 columns, one after another."""

from __future__ import annotations

import torch
from torch import Tensor

ROWS, COLUMNS = 128, 4


def padded(rows: int, columns: int) -> tuple[int, int]:
    return -(-rows // ROWS) * ROWS, -(-columns // COLUMNS) * COLUMNS


def places(
    rows: int, columns: int, device: torch.device, first_rows: Tensor | None = None, first_padded: Tensor | None = None
) -> Tensor:
    """Where each element of a matrix lies in the storage. With offsets, each group of rows has tiles of its own."""
    pitch = padded(rows, columns)[1]
    i, j = torch.arange(rows, device=device)[:, None], torch.arange(columns, device=device)
    start: Tensor | int = 0
    if first_rows is not None and first_padded is not None and rows:
        group = torch.searchsorted(first_rows.long().contiguous(), i, right=True).clamp(min=1) - 1
        i, start = i - first_rows[group], first_padded[group].long() * pitch
        start = start.where(i >= 0, -(2**62))  # a row ahead of the first group has no place
    in_tile = i % 32 * 16 + i % ROWS // 32 * COLUMNS + j % COLUMNS
    return start + i // ROWS * ROWS * pitch + j // COLUMNS * ROWS * COLUMNS + in_tile


def untiled(storage: Tensor, rows: int, columns: int) -> Tensor:
    """The matrix whose whole tiles a vector holds."""
    height, pitch = padded(rows, columns)
    tiles = storage.view(torch.uint8).view(height // ROWS, pitch // COLUMNS, 32, ROWS // 32, COLUMNS)
    return tiles.permute(0, 3, 2, 1, 4).reshape(height, pitch)[:rows, :columns].view(storage.dtype)


def storage_from(scales: Tensor) -> Tensor:
    """The vector of all that a tensor's storage holds from its first element on."""
    count = scales.untyped_storage().nbytes() // scales.itemsize - int(scales.storage_offset())
    return scales.as_strided([max(count, 0)], [1])
