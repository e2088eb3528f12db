"""Torch modules whose forward and backward passes are fusions."""

from .normalization import InstanceNorm1dNVFuser, InstanceNorm2dNVFuser, InstanceNorm3dNVFuser

__all__ = ["InstanceNorm1dNVFuser", "InstanceNorm2dNVFuser", "InstanceNorm3dNVFuser"]
