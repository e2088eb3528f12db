"""`nvfuser.nvfuser_version`, under this package's name."""

from nvfuser.nvfuser_version import NvfuserVersion, Version, __version__

__all__ = ["NvfuserVersion", "Version", "__version__"]
