"""`nvfuser.pytorch_utils`, under this package's name."""

from typing import Any

from nvfuser import pytorch_utils as _shared
from nvfuser.pytorch_utils import (
    get_device_properties,
    python_scalar_to_nvfuser_dtype,
    retry_on_oom_or_skip_test,
    torch_dtype_to_nvfuser_dtype,
)

__all__ = [
    "DEVICE_PROPERTIES",
    "get_device_properties",
    "python_scalar_to_nvfuser_dtype",
    "retry_on_oom_or_skip_test",
    "torch_dtype_to_nvfuser_dtype",
]

DEVICE_PROPERTIES: dict[str, Any] | None


def __getattr__(name: str) -> Any:
    if name != "DEVICE_PROPERTIES":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _shared.DEVICE_PROPERTIES
