"""`torch.cuda` for the absent GPU. It has one stream, takes no time, and captures no graph."""

from __future__ import annotations

import contextlib
import math
import types
from collections.abc import Callable
from typing import Any

import torch

from ... import _C
from .hooks import CUDA

_MEMORY_BYTES = 80 << 30


def _returning(value: Any) -> Callable[..., Any]:
    """Dynamo needs each function to be an object of its own."""
    return lambda *_args, **_kwargs: value


def _idle(*names: str) -> dict[str, Any]:
    return {name: _returning(None) for name in names}


class _Event(torch.Event):
    def __new__(cls, *_args: Any, **_kwargs: Any) -> _Event:
        return super().__new__(cls, "cpu")

    def __init__(self, *_args: Any, **_kwargs: Any) -> None:
        vars(self).update(
            _idle("record", "wait", "synchronize"), query=_returning(True), elapsed_time=_returning(math.nan)
        )


class _Stream(torch.Stream):
    cuda_stream = 0

    def __new__(cls, *_args: Any, **_kwargs: Any) -> _Stream:
        return super().__new__(cls, stream_id=0, device_index=0, device_type=CUDA)

    def __init__(self, *_args: Any, **_kwargs: Any) -> None:
        vars(self).update(
            _idle("wait_stream", "wait_event", "synchronize"), query=_returning(True), record_event=_Event
        )


class _AnyGenerator(type(torch.Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, torch._C.Generator)


class _Generator(torch.Generator, metaclass=_AnyGenerator):
    """It is the CPU's, whatever device is named."""

    def __new__(cls, device: Any = "cpu") -> _Generator:
        return super().__new__(cls)


class _Graph:
    def __init__(self, *_args: Any, **_kwargs: Any) -> None:
        vars(self).update(_idle("capture_begin", "capture_end", "replay", "reset", "pool"))


class _Block(contextlib.nullcontext[None]):
    def __init__(self, *_args: Any, **_kwargs: Any) -> None:
        super().__init__()


def _properties(name: str, target: _C.Target) -> types.SimpleNamespace:
    return types.SimpleNamespace(
        name=name,
        gcnArchName=name,
        major=target.architecture // 10,
        minor=target.architecture % 10,
        multi_processor_count=target.sm_count,
        max_threads_per_multi_processor=target.threads_per_sm,
        regs_per_multiprocessor=65536,
        shared_memory_per_block_optin=target.shared_bytes_per_block,
        warp_size=32,
        total_memory=_MEMORY_BYTES,
    )


def install(name: str, target: _C.Target) -> None:
    properties = _properties(name, target)
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "_exchange_device": 0,
        "_maybe_exchange_device": 0,
        "get_device_properties": properties,
        "get_device_name": name,
        "get_device_capability": (properties.major, properties.minor),
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "current_stream": _Stream(),
        "default_stream": _Stream(),
        "mem_get_info": (_MEMORY_BYTES, _MEMORY_BYTES),
        "get_rng_state": torch.zeros(16, dtype=torch.uint8, device="cpu"),
        "get_rng_state_all": [torch.zeros(16, dtype=torch.uint8, device="cpu")],
        "graph_pool_handle": None,
    }
    vars(torch.cuda).update(
        {each: _returning(answer) for each, answer in answers.items()},
        **_idle("_lazy_init", "init", "set_device", "set_stream", "synchronize", "set_rng_state", "set_rng_state_all"),
        **_idle("reset_peak_memory_stats"),
        Event=_Event,
        Stream=_Stream,
        CUDAGraph=_Graph,
        graph=_Block,
    )
    vars(torch.cuda.nvtx).update(_idle("range_push", "range_pop", "mark"))
    vars(torch.accelerator).update(_idle("synchronize"))
    vars(torch).update(Generator=_Generator)
