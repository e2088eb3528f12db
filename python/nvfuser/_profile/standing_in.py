"""Letting the meta device, or the CPU, stand in for a GPU while a step is compiled."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator

import torch
from torch._C import DispatchKey
from torch._decomp import global_decomposition_table
from torch._subclasses.fake_tensor import fake_tensor_tls

from .._backend.common.tensors import stand_ins
from .._messages import logger
from .callers import Callers

_KEY = DispatchKey.AutogradMeta


@contextlib.contextmanager
def _differentiating_composites() -> Iterator[None]:
    """Torch gives composite ops such as `nll_loss` a meta kernel, which hides their gradients from a trace on meta."""
    hidden = {
        op
        for table in global_decomposition_table.values()
        for op in table
        if isinstance(op, torch._ops.OpOverload)
        and DispatchKey.Meta in op.py_kernels
        and op.has_kernel_for_dispatch_key(DispatchKey.CompositeImplicitAutograd)
        and not op.has_kernel_for_dispatch_key(_KEY)
        and not op.has_kernel_for_dispatch_key(DispatchKey.Autograd)
    }
    for op in hidden:
        op.py_impl(_KEY)(op.decompose)
    try:
        yield
    finally:
        for op in hidden:
            del op.py_kernels[_KEY]
            op._dispatch_cache.clear()


@contextlib.contextmanager
def _reading_zeros() -> Iterator[None]:
    """Steps log their loss, and models look at their masks, which would otherwise be an error on the meta device."""
    warned: set[str] = set()

    def read(x: torch.Tensor) -> bool | int | float | complex:
        if (source := Callers().now().origin.source) not in warned:
            warned.add(source)
            logger.warning("profile: %s reads a value on the meta device, which the estimate takes to be 0", source)
        return torch.zeros((), dtype=x.dtype, device="cpu").item()

    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            library.impl("_local_scalar_dense", read, "Meta", allow_override=True)
        yield


@contextlib.contextmanager
def standing_in() -> Iterator[None]:
    """Have graphs on the meta device compiled as for a GPU, and without a GPU those on the CPU too."""
    added = ["meta"] if torch.cuda.is_available() else ["meta", "cpu"]
    stand_ins.extend(added)
    # While Dynamo traces, `torch.tensor` makes a real tensor on the meta device, which its fake mode would refuse.
    allowed, fake_tensor_tls.allow_non_fake_inputs_override = fake_tensor_tls.allow_non_fake_inputs_override, True
    try:
        with _differentiating_composites(), _reading_zeros():
            yield
    finally:
        fake_tensor_tls.allow_non_fake_inputs_override = allowed
        for each in added:
            stand_ins.remove(each)
