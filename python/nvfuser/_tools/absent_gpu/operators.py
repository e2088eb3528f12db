"""Torch's ops on the absent GPU.

Fake tensors say what each result would be like. Its values are computed on the CPU if they are integers or booleans, or
if the op is small. All others stay 0, which makes a large model quick to run.
"""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch._subclasses import fake_tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from . import memory

aten = torch.ops.aten

_GPU = torch.device("cuda", 0)
_CPU = torch.device("cpu")
_Key = torch._C.DispatchKey

# These have one kernel for all devices, which calls CUDA directly. The last three are decomposed unless a device has a
# kernel, and a torch that was built for the CPU has none for CUDA.
_ALSO_REPLACED = (
    "copy_",
    "convolution",
    "_convolution",
    "convolution_backward",
    "_fused_rms_norm",
    "mish_backward",
    "silu_backward",
)
_WITHOUT_DATA = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "is_set_to"}
_WITHOUT_DATA |= {"set_.source_Storage", "set_.source_Storage_storage_offset", "set_.source_Tensor"}
_NO_FAKE_RESULT = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    fake_tensor.UnsupportedOperatorException,
)


@functools.cache
def lasting_library(namespace: str) -> Any:
    """A library's kernels last only as long as it does."""
    make: Any = torch.library.Library
    return make(namespace, "IMPL")


def _op_named(name: str) -> Any:
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet), overload or "default")


@functools.cache
def _fake_mode() -> fake_tensor.FakeTensorMode:
    return fake_tensor.FakeTensorMode(allow_fallback_kernels=False)


@contextlib.contextmanager
def _on_its_own() -> Iterator[None]:
    """A kernel may be reached under any mode, or with the key that fake tensors need switched off."""
    with (
        torch._C.DisableTorchFunction(),
        _disable_current_modes(),
        vars(torch._C)["_SetExcludeDispatchKeyGuard"](_Key.Python, False),
        torch._C._DisableAutocast(),
        torch.no_grad(),
    ):
        yield


def _as_fake(x: Tensor) -> Tensor:
    like = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
    return fake_tensor.FakeTensor(_fake_mode(), like, x.device)


def _like(x: Tensor) -> Tensor:
    return memory.zeros(x.shape, x.stride(), x.dtype)


def _host_argument(value: Any) -> Any:
    if isinstance(value, torch.device):
        return _CPU
    return memory.on_host(value) if isinstance(value, Tensor) else value


def _run_on_host(op: Any, args: Any, kwargs: Any) -> Any:
    host_args, host_kwargs = tree_map(_host_argument, (args, kwargs))
    return op(*host_args, **host_kwargs)


def _moved(x: Tensor) -> Tensor:
    made = _like(x)
    memory.on_host(made).copy_(x)
    return made


def _written(op: Any, args: Any, kwargs: Any) -> list[Tensor]:
    given = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
    return _tensors([given.get(each.name) for each in op._schema.arguments if each.is_write])


def _tensors(values: Any) -> list[Tensor]:
    return [each for each in tree_leaves(values) if isinstance(each, Tensor)]


def _run(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    operands = _tensors((args, kwargs))
    fakes = {id(x): _as_fake(x) for x in operands}
    fake_args, fake_kwargs = tree_map_only(Tensor, lambda x: fakes[id(x)], (args, kwargs))
    try:
        with _fake_mode():
            described = op(*fake_args, **fake_kwargs)
    except _NO_FAKE_RESULT:
        return tree_map_only(Tensor, _moved, _run_on_host(op, args, kwargs))
    written = _written(op, args, kwargs)
    for x in written:
        if x.shape != (now := fakes[id(x)]).shape:  # it is an `out` that the op has resized
            memory.place(x, _like(now), 0, now.shape, now.stride())
    originals = {id(fakes[id(x)]): x for x in written}

    def real(x: Tensor) -> Tensor:
        if id(x) in originals:
            return originals[id(x)]
        return _like(x) if x.is_cuda else torch.zeros(x.shape, dtype=x.dtype, device=_CPU)

    results = tree_map_only(Tensor, real, described)
    made = [*_tensors(results), *written]
    if all(not x.is_cuda or memory.may_steer(x) for x in made) or all(map(memory.is_small, (*made, *operands))):
        # The CPU may lack this op, or refuse the zeros that stand for real values.
        with contextlib.suppress(RuntimeError, IndexError):
            for x, values in zip(_tensors(results), _tensors(_run_on_host(op, args, kwargs)), strict=False):
                memory.on_host(x).copy_(values)
    return results


def _empty(sizes: Any, *, dtype: Any = None, memory_format: Any = None, **_: Any) -> Tensor:
    return _like(torch.empty(sizes, dtype=dtype, device="meta", memory_format=memory_format))


def _empty_strided(sizes: Any, strides: Any, *, dtype: Any = None, **_: Any) -> Tensor:
    return memory.zeros(sizes, strides, dtype or torch.get_default_dtype())


def _resize(x: Tensor, sizes: Any, *, memory_format: Any = None) -> Tensor:
    like = torch.empty(sizes, device="meta", memory_format=memory_format)
    if (x.storage_offset() + like.numel()) * x.itemsize > x.untyped_storage().nbytes():
        memory.place(x, memory.zeros(like.shape, like.stride(), x.dtype), 0, like.shape, like.stride())
    elif x.shape != like.shape or memory_format is not None:
        memory.place(x, x, int(x.storage_offset()), like.shape, like.stride())
    return x


def _copy(x: Tensor, source: Tensor, _non_blocking: bool = False) -> Tensor:
    if not x.is_cuda or memory.may_steer(x) or memory.is_small(x):
        memory.on_host(x).copy_(memory.on_host(source) if isinstance(source, Tensor) else source)
    return x


def _item(x: Tensor) -> Any:
    return memory.on_host(x).item()


_OWN_KERNELS: dict[str, Callable[..., Any]] = {
    "empty.memory_format": _empty,
    "empty_strided": _empty_strided,
    "resize_": _resize,
    "copy_": _copy,
    "_local_scalar_dense": _item,
    "_cudnn_rnn_flatten_weight": lambda weights, *_: memory.zeros([0], [1], weights[0].dtype),
    "record_stream": lambda *_: None,
}


def _call(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    name = op if isinstance(op, str) else op.name().removeprefix("aten::")
    op = _op_named(op) if isinstance(op, str) else op
    if name in _WITHOUT_DATA:
        return op.redispatch(memory.CPU_KEYS, *args, **kwargs)
    with _on_its_own():
        return _OWN_KERNELS[name](*args, **kwargs) if name in _OWN_KERNELS else _run(op, *args, **kwargs)


def _pretend_cudnn_convolutions() -> None:
    """Fake tensors ask these two how a convolution's result is laid out. cuDNN follows either operand."""
    select, determine = torch._C._select_conv_backend, torch._C._conv_determine_backend_memory_format

    def select_backend(*args: Any, **kwargs: Any) -> Any:
        return None if (args[0] if args else kwargs["input"]).is_cuda else select(*args, **kwargs)

    def determine_format(x: Tensor, weight: Tensor, backend: Any) -> torch.memory_format:
        if not x.is_cuda:
            return determine(x, weight, backend)
        if torch._C._get_cudnn_enabled() and x.dtype != torch.float64:
            for each in x, weight:
                if (layout := suggest_memory_format(each)) != torch.contiguous_format:
                    return layout
        return torch.contiguous_format

    vars(torch._C).update(_select_conv_backend=select_backend, _conv_determine_backend_memory_format=determine_format)


def install() -> None:
    call = torch.compiler.disable(_call)  # type: ignore[no-untyped-call]
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]
    names = [name.removeprefix("aten::") for name in names if has_kernel(name, "CUDA") or has_kernel(name, "CPU")]
    ops, others = lasting_library("aten"), lasting_library("_")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that its kernels are replaced
        for name in {*names, *_ALSO_REPLACED}:
            ops.impl(name, functools.partial(call, name), "CUDA")
    others.fallback(call, "CUDA")
    _pretend_cudnn_convolutions()
