"""Tracing a fusion's writes, where torch's treatment of a custom op would send them to the wrong elements.

Torch finds a written view by its offset in the storage, which is wrong unless its base starts that storage. Inductor
also misplaces its copy of a written tensor that comes from an input with an offset.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode

from .. import _C
from .._support.float4 import copyable
from .results import as_it_is_now

storage_of = torch._C._storage_id  # type: ignore[attr-defined]


@torch.library.custom_op("nvfuser::copy", mutates_args=())
def _copy(x: Tensor) -> Tensor:
    """Inductor would drop a `clone`, and then make its own."""
    return copyable(x).clone().view(x.dtype)


_copy.register_fake(lambda x: torch.empty_like(x))


def _inductor_has_offsets() -> bool:
    # These come late, since only tracing needs them.
    from torch._inductor.virtualized import V
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    if not isinstance(V.fake_mode, FakeTensorMode):
        return False
    inputs = V.fake_mode.fake_tensor_converter.tensor_memo.values()
    return any(x.layout == torch.strided and not statically_known_true(x.storage_offset() == 0) for x in inputs)


def _require_apart(written: dict[int, Tensor]) -> None:
    """As `execute` does, which cannot tell that copies stand for tensors that overlap."""
    for (first, a), (second, b) in itertools.combinations(written.items(), 2):
        if storage_of(a) == storage_of(b) and _C.views_overlap(as_it_is_now(a), as_it_is_now(b)):
            raise RuntimeError(f"inputs {first} and {second} are both written in place, but they overlap")


def functionalize(written: Sequence[int], mode: Any, op: Any, types: Any, given: Sequence[Any], _: Any) -> Any:
    """The op writes copies of the inputs that are at risk, which torch's own ops then put back."""
    moved = [place for place in written if not given[place].is_base_tensor() or _inductor_has_offsets()]
    if moved:
        _require_apart({place: given[place] for place in written})
    with mode, torch.no_grad():
        operands = [_copy(each) if place in moved else each for place, each in enumerate(given)]
    results = mode.__torch_dispatch__(op, types, tuple(operands), {})
    with mode, torch.no_grad():
        for place in moved:
            given[place].copy_(operands[place])
    return results
