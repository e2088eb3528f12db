"""A stand-in for a name of upstream's whose feature is left out, so that a program which only imports it runs."""

from __future__ import annotations


class MatmulParams:
    def __init__(self, *args: object, **kwargs: object) -> None:
        raise NotImplementedError("MatmulParams: the matmul scheduler is left out; matrix products are library calls")
