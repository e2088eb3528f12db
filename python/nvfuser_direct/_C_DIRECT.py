"""Upstream's native module, which programs import from. It holds the names of `nvfuser_direct`."""

from . import *  # noqa: F403
