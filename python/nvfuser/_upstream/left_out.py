"""Classes of upstream's that are not implemented. They can be imported, and say so when they are used."""

from __future__ import annotations


class MatmulParams:
    def __init__(self, *args: object, **kwargs: object) -> None:
        raise NotImplementedError("MatmulParams: the matmul scheduler is left out; matrix products are library calls")
