"""Random inputs. Each public function takes a case's shape and makes one tensor."""

from __future__ import annotations

import torch
from torch import Tensor

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def _noise(*shape: int) -> Tensor:
    """Every slice has its own spread and centre, so that the statistics of the wrong row give a wrong result."""
    values = torch.randn(shape, device=DEVICE)
    for axis in range(len(shape)):
        slices = values.movedim(axis, -1)
        slices *= torch.empty(shape[axis], device=DEVICE).uniform_(0.5, 1.5)
        slices += torch.empty(shape[axis], device=DEVICE).normal_(std=0.5)
    return values


def full(*shape: int) -> Tensor:
    return _noise(*shape).bfloat16()


def positive(*shape: int) -> Tensor:
    return _noise(*shape).abs()


def transposed(rows: int, columns: int) -> Tensor:
    return full(columns, rows)


def channels_last(batch: int, channels: int, *image: int) -> Tensor:
    return full(batch, *image, channels).movedim(-1, 1)


def per_channel(*shape: int) -> Tensor:
    return full(shape[1])


def per_position(*shape: int) -> Tensor:
    return full(*shape[-2:])


def row_means(rows: int, _columns: int) -> Tensor:
    return _noise(rows, 1)


def row_scales(rows: int, _columns: int) -> Tensor:
    return positive(rows, 1)


def scores(batch: int, heads: int, length: int) -> Tensor:
    return full(batch, heads, length, length)


def mask(_batch: int, _heads: int, length: int) -> Tensor:
    return _noise(length, length) > 0


def labels(rows: int, columns: int) -> Tensor:
    return torch.randint(columns, (rows,), device=DEVICE)


def tokens(rows: int, _columns: int) -> Tensor:
    return torch.randperm(rows, device=DEVICE)
