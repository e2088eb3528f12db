"""Running across several GPUs is not available yet. Clients import these names whether or not they use them."""

from typing import Any, NoReturn

__all__ = ["DeviceMesh", "execute_with_dtensors"]


def _refuse(name: str) -> NoReturn:
    raise NotImplementedError(f"{name}: this nvfuser runs a fusion on one GPU; pass each rank's local tensors instead")


class DeviceMesh:
    def __init__(self, devices: Any) -> None:
        _refuse("DeviceMesh")


def execute_with_dtensors(fd: Any, in_dtensors: Any) -> NoReturn:
    _refuse("execute_with_dtensors")
