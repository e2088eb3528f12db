"""What the backend returns to `torch.compile(...).aot_compile`: a compiled graph that is saved with its kernels."""

from __future__ import annotations

import hashlib
import io
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.aot_compile_types import BundledAOTAutogradSerializableCallable, SerializableCallable
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import GraphModule
from torch.fx._graph_pickler import GraphPickler, Options

from .._runtime.kernel_packs import Pack
from .aot.unused import noting_unused_results
from .assumptions import Assumption, own_digest

_Run = Callable[..., Any]

_DIGEST_BYTES = hashlib.sha256().digest_size


def is_for_saving() -> bool:
    """Torch tells a backend in no other way that `aot_compile` is calling."""
    config = torch._functorch.config
    return bool(config.strict_autograd_cache and config.force_non_lazy_backward_lowering)


class Traced:
    """What AOTAutograd has made, in a form that can be pickled."""

    def __init__(self, function: _Run) -> None:
        self._function = function

    def __call__(self, *inputs: Any) -> Any:
        return self._function(*inputs)

    def __getstate__(self) -> bytes:
        torchs = BundledAOTAutogradSerializableCallable
        return torchs.serialize_compile_artifacts(torchs(self._function))

    def __setstate__(self, state: bytes) -> None:
        self._function = BundledAOTAutogradSerializableCallable.deserialize_compile_artifacts(state).compiled_fn


def _unpickle_graph(state: bytes) -> GraphModule:
    module = GraphPickler.loads(state, FakeTensorMode())
    assert isinstance(module, GraphModule)
    module.recompile()
    return module


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """A GraphModule would pickle its code and trace that again, which drops its changes of the gradient mode."""
        if isinstance(value, GraphModule):
            return _unpickle_graph, (GraphPickler.dumps(value, Options(ops_filter=None)),)
        return NotImplemented


class Saveable(SerializableCallable):
    """Torch does not save the guards that a backend adds, so this checks them at each call."""

    def __init__(
        self, run: _Run, with_views: Callable[[_Run], _Run], expected: Sequence[tuple[Assumption, Any]]
    ) -> None:
        self._parts = run, with_views, expected
        self._run, self._expected = with_views(noting_unused_results(run)), expected

    def __call__(self, *inputs: Any) -> Any:
        for assumption, value in self._expected:
            if assumption.value_for(inputs) != value:
                raise RuntimeError(f"nvfuser: aot_compile cannot serve this call, because {assumption.complaint}")
        return self._run(*inputs)

    @classmethod
    def serialize_compile_artifacts(cls, fn: Saveable) -> bytes:
        parts = io.BytesIO()
        _Pickler(parts).dump(fn._parts)
        content = pickle.dumps((own_digest(), parts.getvalue(), Pack.of_this_process().to_bytes()))
        return hashlib.sha256(content).digest() + content

    @classmethod
    def deserialize_compile_artifacts(cls, data: bytes) -> Saveable:
        checksum, content = data[:_DIGEST_BYTES], data[_DIGEST_BYTES:]
        if hashlib.sha256(content).digest() != checksum:
            raise RuntimeError("nvfuser: this function from aot_compile is damaged; copy it or compile it again")
        digest, parts, pack = pickle.loads(content)
        if digest != own_digest():
            raise RuntimeError("nvfuser: another version of nvfuser saved this function; run aot_compile again")
        Pack.from_bytes(pack).install(f"in the function {checksum.hex()[:8]} from aot_compile")
        return cls(*pickle.loads(parts))
