"""Upstream implements most of its public names natively, so programs import them from `nvfuser._C`."""

from collections.abc import Mapping

from .. import _C


def install(public: Mapping[str, object]) -> None:
    vars(_C).update(public)
