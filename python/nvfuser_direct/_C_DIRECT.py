"""Upstream's native module, which programs import from. It holds the names of `nvfuser_direct`."""

from nvfuser import _unavailable

from . import *  # noqa: F403

globals().update(_unavailable.DIRECT)
