"""Translating ATen ops into terms. Importing a module registers its ops."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor
from torch.fx import Node, map_arg

from ..common.rewriting import IS_INLINED, WRITES_IN_PLACE
from ..common.tensors import SYMBOLS, example, memory_order, objection
from . import factories, indexing, movement, pointwise, products, reductions, scatters, strided
from .table import TABLE, Kind, Translator, Unsupported, name_of, require
from .terms import Operand, Term

__all__ = [
    "Kind",
    "Translation",
    "factories",
    "indexing",
    "movement",
    "pointwise",
    "products",
    "reductions",
    "translate",
]

_IN_PLACE: dict[str, Translator] = {
    "aten::slice_scatter": scatters.slice_in_place,
    "aten::as_strided_scatter": strided.as_strided_in_place,
    "aten::as_strided": strided.as_strided_of_written,
}


@dataclass(frozen=True)
class Translation:
    kind: Kind
    term: Term


def translate(node: Node) -> Translation | str:
    """What computes a call, or why it is left to torch."""
    name = name_of(node.target)
    if name not in TABLE:
        return "torch's kernel for it is used" if name.startswith("nvfuser::") else "nvfuser has no such op"
    kind, translator = TABLE[name]
    if WRITES_IN_PLACE in node.meta:
        translator = _IN_PLACE.get(name, translator)
    result, operands = example(node), [example(each) for each in node.all_input_nodes]
    try:
        require(isinstance(result, Tensor), "the type of its result is unknown")
        require(all(isinstance(each, (Tensor, int, float, *SYMBOLS)) for each in operands), "an operand is opaque")
        reason = objection(result, (each for each in operands if isinstance(each, Tensor)))
        require(reason is None, reason or "")
        is_stored = kind != Kind.VIEW and name != "aten::copy_" and IS_INLINED not in node.meta
        require(not is_stored or memory_order(result) is not None, "its result has gaps or repeats in memory")
        args, kwargs = map_arg((node.args, node.kwargs), Operand)  # type: ignore[arg-type]
        return Translation(kind, translator(result, *args, **kwargs))
    except Unsupported as refusal:
        return str(refusal)
