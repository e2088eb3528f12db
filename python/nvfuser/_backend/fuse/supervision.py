"""One run of a function under `fuse`, on example inputs: what it depended on, and what a trace of it would lose."""

from __future__ import annotations

import functools
import inspect
import logging
import random
import re
import sys
import types
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx._symbolic_trace import _orig_module_getattr
from torch.nn import Module, Parameter
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from ..common.memory import addresses_storage
from ..common.settings import GETTERS, MATMUL_PRECISION, MEMORY_BUDGET, precision, users_settings
from ..common.tensors import SYMBOLS, estimate
from .bytecode import Watcher
from .floats import OpenFloat
from .guards import Guard, is_constant
from .holdings import Loan
from .objects import is_object
from .opaque import DRAWS_ENTROPY, READS_A_CLOCK, Refusal, why_it_varies, why_not_made, why_not_used
from .reads import UNKNOWN, Reads

_GRAD, _DATA, _REQUIRES_GRAD = (vars(torch._C.TensorBase)[name] for name in ("grad", "data", "requires_grad"))
_LOST_ON_ARGUMENTS = {
    _GRAD.__get__: "reads .grad of an argument; pass that tensor instead",
    _GRAD.__set__: "sets .grad of an argument; pass that tensor instead",
    _DATA.__set__: "sets .data of an argument; pass that tensor instead",
    Tensor.register_hook: "registers a hook on an argument; do that outside",
    Tensor.retain_grad: "calls retain_grad on an argument; do that outside",
}
_SEEDERS = {
    inspect.unwrap(each).__code__: each
    for each in (torch.random.manual_seed, torch.cuda.manual_seed, torch.cuda.manual_seed_all)
}
# An example input would answer these for itself, and the signature does not settle them.
_ASKED_OF_THE_ORIGINAL = {"is_leaf", "retains_grad", "is_inference", "is_pinned", "is_shared", "_is_view", "_version"}
_READS_ELEMENTS = {"item", "tolist", "numpy", "__array__", "__bool__", "__int__", "__float__", "__index__", "data_ptr"}
_COPIES_ELEMENTS = {"tensor", "as_tensor", "asarray", "new_tensor"}
_IS_QUESTION = re.compile(r"_?(get|is|are|current)_.*|.*_enabled|device_count").fullmatch
_IS_PRODUCT = re.compile(r"(.*mm|.*matmul_*|.*linear|conv.*d|convolution|einsum|tensordot|.*attention.*)").fullmatch

_MODULES_OF_SYMBOLS = "torch", "torch.fx.experimental.sym_node"
_GATHER_BACKWARD_HOOKS = Module._get_backward_hooks.__code__, Module._get_backward_pre_hooks.__code__
_ASK_A_LOGGER = logging.Logger.isEnabledFor.__code__, logging.Logger.getEffectiveLevel.__code__

_STORES = "stores a tensor outside itself; return it instead"
_ENLARGES = "enlarges an argument by out= or resize_, and a trace cannot replace its memory; give it its final size"
NOT_AN_ARGUMENT = (
    "uses a tensor that is not one of its arguments, nor a plain, dense one that an argument holds; "
    "pass it, or the module that has it"
)


def _name(function: Any) -> str:
    name = getattr(function, "__name__", "")
    return str(function.__self__.__name__ if name == "__get__" else name)


def _is_example(value: Any) -> bool:
    return issubclass(type(value), FunctionalTensor | FakeTensor | OpenFloat)


def _holds_example(value: Any) -> bool:
    if issubclass(type(value), dict):
        value = list(dict.values(value))
    leaves = tree_leaves(list(value) if issubclass(type(value), list | set) else value)
    return any(_is_example(each) or is_symbolic(each) for each in leaves)


def is_symbolic(value: Any) -> bool:
    return any(map(is_symbolic, value)) if type(value) is torch.Size else type(value) in SYMBOLS


def _fingerprint(value: Any) -> Any:
    if type(value).__name__ == "ndarray":
        return value.tobytes()
    if type(value) in (torch.Size, slice):
        return [*map(_fingerprint, value if type(value) is torch.Size else (value.start, value.stop, value.step))]
    return repr(estimate(value)) if is_constant(value) or is_symbolic(value) else None


def _settle(result: list[Any]) -> None:
    """A trace holds only while a comparison of sizes comes out the same, even if Python never asks for its truth."""
    if type(result[0]) is torch.SymBool:
        bool(result[0])


def _is_some_gpu(value: Any) -> bool:
    return type(value) in (str, torch.device) and str(value) == "cuda"


def _require_discarded(entropy: list[Any]) -> None:
    """NumPy's `RandomState` draws entropy even if it has a seed, but then keeps no reference to it."""
    entropy.append(object())
    if sys.getrefcount(entropy[0]) > sys.getrefcount(entropy[1]):
        raise Refusal(DRAWS_ENTROPY)


class _TypeOfExample:
    """What `type` gives for an example input, which no comparison with a class of tensors would get right."""


class Supervision(TorchFunctionMode):
    def __init__(
        self,
        function: Callable[..., Any],
        originals: Sequence[Any],
        examples: Sequence[Any],
        loan: Loan,
        last: Supervision | None,
    ) -> None:
        super().__init__()
        self.calls: list[Any] = []
        """Each torch call that made a tensor, with its constants."""
        self.seeds: list[tuple[Callable[[int], Any], int]] = []
        """The calls of `manual_seed`, which come before all of those."""
        self.saw_offsets_used = False
        self.saw_type_of_float = False
        self.saw_text_of_size = False
        self.needs_all_settings = False
        self.loan = loan
        self._operands: set[int] = set()
        """The ids of the arguments whose examples were computed with or returned."""
        self._saw_hook = False
        self._makes_random_state = False
        self._is_first = last is None
        with loan:
            self._reads: Reads = Reads(last._reads.contents() if last else {}, self._is_first)
        self.watcher = Watcher(self._reads, self)
        self._originals = originals
        self._tensors = {
            id(example): (example, originals[place])
            for place, example in enumerate(examples)
            if type(example) is not OpenFloat and isinstance(example, Tensor)
        }
        self._reads.originals = {key: original for key, (_, original) in self._tensors.items()}
        for place, original in enumerate(originals):
            read = self._reads.read("argument", place)
            if isinstance(original, Tensor):
                self._reads.root(original, f"argument {place}", read)
            elif is_object(type(original)):
                self._reads.note(read, original, (original if isinstance(original, type) else type(original)).__name__)
        self._questions: list[tuple[Any, list[Any]]] = []
        self._precision = precision()
        self._reads.root(function, getattr(function, "__name__", "function"), function)
        with loan:
            self._reads.escape(function)
            for each in originals:  # the function may hand it on before any of its instructions has named it
                self._reads.escape(None if isinstance(each, Tensor) else each)
        # FX puts a wrapper of its own in the place of a module's `__getattr__` while it traces.
        self._reads.codes.update({id(code): [] for code in (*_SEEDERS, _orig_module_getattr.__code__)})

    @contextmanager
    def supervising(self) -> Iterator[None]:
        lent = []
        for example, original in self._tensors.values():
            own = dict(vars(example))
            vars(example).update({"_is_param": type(original) is Parameter, **vars(original), **own})
            lent.append((vars(example), own, dict(vars(example))))
        before = users_settings()
        try:
            with self.loan, self, self.watcher.watching():
                yield
        finally:
            stores = self._take_out_examples()
            sets = [name for now, _, then in lent for name in {*now, *then} if now.get(name) is not then.get(name)]
            for now, own, _ in lent:
                now.clear()
                now.update(own)
        self._refuse_stores(stores)
        if sets:
            raise Refusal(f"sets the attribute {sets[0]} of an argument; do that outside")
        if users_settings() != before:
            raise Refusal("leaves a setting of torch changed; change it outside, or in a with block")

    def _take_out_examples(self) -> bool:
        """They would break whatever met them later."""
        stores = self._reads.undo_where(_holds_example)
        if stores:
            with self.loan:  # what has been put back may be what was lent
                pass
        return stores

    def _refuse_stores(self, stores: bool) -> None:
        if self.loan.replaced:
            raise Refusal(f"replaces the tensor {self.loan.replaced} of an argument; write it in place, as by copy_")
        if stores:
            raise Refusal(_STORES)

    def may_use(self, original: Tensor) -> bool:
        """Whether the function, or its gradient, may need one of the tensors that its arguments hold."""
        return self._reads.was_noted(original) or id(original) in self._operands or self.has_own_gradients

    @property
    def has_own_gradients(self) -> bool:
        """Whether Python of the function's own may run while the backward graph is traced."""
        classes = (each.value for each in self._reads.known.values() if issubclass(type(each.value), type))
        return self._saw_hook or any(issubclass(each, torch.autograd.Function) for each in classes)

    def note_results(self, results: list[Any]) -> None:
        self._operands.update(id(self.original(each)) for each in results if id(each) in self._tensors)
        self.calls += [self.seeds, [_fingerprint(each) for each in results]]

    def first_change(self) -> str | None:
        return self._reads.first_change(self._originals)

    def require_no_change(self) -> None:
        self._refuse_stores(self._take_out_examples())
        if changed := self.first_change():
            raise Refusal(f"changes {changed} each time it runs, which a trace would not repeat; do that outside")

    def guards(self, torch_calls: Collection[str], trains: bool) -> list[Guard]:
        """To be called outside the trace, where torch's settings are the caller's."""
        reads = self._reads
        if id(Parameter) in reads.known:
            for _, original in self._tensors.values():
                reads.require(reads.source(original), "type_is", type(original), "the class of an argument")
        # Asking for all would cost a small function a tenth of its time, and few settings reach fused ops or products.
        few: list[Any] = [torch._C._get_deterministic_algorithms, *([MATMUL_PRECISION] if torch_calls else [])]
        needs_all = self.needs_all_settings or not all(each.endswith("mm") for each in torch_calls)
        for getter in (*(GETTERS if needs_all else few), *([MEMORY_BUDGET] if trains else [])):
            reads.require(reads.read("call", getter), "same", getter(), "a setting of torch")
        for function, arguments in self._questions:
            with suppress(Exception):  # the function may have handled that
                if is_constant(answer := function(*arguments)):
                    call = reads.read("call", function, *map(reads.source, arguments))
                    reads.note(call, answer, f"{function.__name__}()")
        return reads.guards

    def original(self, value: Any) -> Any:
        return self._tensors[id(value)][1] if id(value) in self._tensors else value

    def on_use(self, values: list[Any]) -> None:
        reads = self._reads
        for value, following in zip(values, [*values[1:], object], strict=False):
            self.saw_type_of_float |= value is type
            reads.needs_identities |= value is id or value is hash
            known = reads.known.get(id(value))
            if reason := why_it_varies(value, known.label if known else None):
                raise Refusal(reason)
            if known is None:  # `reads` judges the others when they escape
                reads.refuse(why_not_used(value, None))
            # A class that is only compared comes last, or before another.
            if issubclass(type(value), type) and not issubclass(type(following), type):
                self._on_construction(value, following)
        if any(value is _TypeOfExample for value in values):
            classes = [each for value in values for each in (value if type(value) is tuple else [value])]
            if any(each is Tensor or each is Parameter for each in classes):
                raise Refusal("compares the type of a tensor, which is another while it is traced; use isinstance")

    def _on_construction(self, kind: type, argument: Any) -> None:
        self._reads.refuse(why_not_made(kind))
        self._makes_random_state |= kind.__name__ == "RandomState"
        if kind.__name__ == "datetime64" and type(argument) is str and argument in ("now", "today"):
            raise Refusal(READS_A_CLOCK)

    def on_call(self, function: Any, arguments: list[Any]) -> Any:
        if function is type and len(arguments) == 1 and arguments[0] is not UNKNOWN:
            self.saw_type_of_float |= type(arguments[0]) is OpenFloat
            return _TypeOfExample if _is_example(arguments[0]) else type(arguments[0])
        if issubclass(type(function), type):
            self._reads.refuse(why_not_made(function))
        if type(function) is functools._lru_cache_wrapper and not self._is_first:
            return self._reads.cached_result(function, arguments)
        if type(function) in (types.FunctionType, types.BuiltinFunctionType):
            is_torchs = str(function.__module__).partition(".")[0] == "torch"
            can_be_repeated = all(is_constant(each) or id(each) in self._reads.known for each in arguments)
            if is_torchs and can_be_repeated and _IS_QUESTION(function.__name__):
                self._questions.append((function, arguments))
        return UNKNOWN

    def on_attribute(self, owner: Any, name: str) -> None:
        # Flags such as `cudnn.benchmark` are properties, which the check must evaluate.
        if issubclass(type(owner), types.ModuleType) and owner.__name__.startswith("torch.backends."):
            self._questions.append((getattr, [owner, name]))

    def on_library(self, frame: types.FrameType) -> Callable[[list[Any]], None] | None:
        module = frame.f_globals["__name__"]
        if module in _MODULES_OF_SYMBOLS and type(frame.f_locals.get("self")) in SYMBOLS:
            self.saw_text_of_size |= frame.f_code.co_name in ("__repr__", "__str__", "__format__")
            return _settle
        if frame.f_code in _SEEDERS and (frame.f_back is None or frame.f_back.f_globals is not vars(torch.random)):
            if self.calls:
                raise Refusal("calls manual_seed after it has begun to compute; seed first, or outside")
            seed = frame.f_locals["seed"]
            self.seeds.append((_SEEDERS[frame.f_code], int(seed) if is_symbolic(seed) else seed))
        self.needs_all_settings |= module.startswith(("torch.backends", "torch.amp", "torch.nn.attention"))
        if frame.f_code in _ASK_A_LOGGER:
            logger = frame.f_locals["self"]
            self._questions += [(logging.Logger.getEffectiveLevel, [logger]), (getattr, [logger, "disabled"])]
            self._questions.append((getattr, [logger.manager, "disable"]))
        return None

    def on_enter(self, frame: types.FrameType) -> Callable[[list[Any]], None] | None:
        self._saw_hook |= frame.f_code in _GATHER_BACKWARD_HOOKS
        if frame.f_code is random.Random.seed.__code__ and frame.f_locals["a"] is None:
            self._reads.refuse(DRAWS_ENTROPY)
        if frame.f_code is random.SystemRandom.getrandbits.__code__ and self._makes_random_state:
            self._makes_random_state = False
            return _require_discarded
        return None

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, _name(function)
        first: Any = args[0] if args else None
        if id(first) in self._tensors:
            self._check_use_of_argument(function, first, [*args[1:], *kwargs.values()])
            if name in _ASKED_OF_THE_ORIGINAL or name == "grad_fn":
                return self._ask(self.original(first), name)
        elif isinstance(first, Tensor) and id(first) in self._reads.known:
            self._read_outside_tensor(first, name)
        if kwargs.get("generator") is not None:
            raise Refusal("draws from a Generator; only the device's default one can be traced")
        if name == "backward" and any(each.requires_grad for each, _ in self._tensors.values()):
            raise Refusal("calls backward, whose gradients would be lost; use torch.autograd.grad")
        if _IS_PRODUCT(name) and precision() != self._precision:
            raise Refusal(f"changes the precision of {name}, which is read as the trace runs; do that outside")
        operands = tree_leaves((args, kwargs))
        self._operands.update(id(self.original(each)) for each in operands if id(each) in self._tensors)
        if name in _COPIES_ELEMENTS and any(
            isinstance(each, Tensor) and id(each) in self._reads.known for each in operands[name == "new_tensor" :]
        ):
            raise Refusal(NOT_AN_ARGUMENT)
        self.saw_offsets_used |= addresses_storage(function)
        self.needs_all_settings |= name == "cuda" or "attention" in name or any(map(_is_some_gpu, operands))
        self._saw_hook |= name == "register_hook"
        resized = [first] if name.startswith("resize") else tree_leaves(kwargs.get("out"))
        with self._refusing_growth(resized), self.watcher.in_torch_op():
            result = function(*args, **kwargs)
        if name == "__setitem__" or any(isinstance(each, Tensor) for each in tree_leaves(result)):
            self.calls.append((name, *map(_fingerprint, operands)))
        return result

    @contextmanager
    def _refusing_growth(self, resized: list[Any]) -> Iterator[None]:
        sizes = [(each, each.numel()) for each in resized if id(each) in self._tensors]
        try:
            yield
        except RuntimeError as error:
            if sizes and "not allowed in the functionalization pass" in str(error):  # older versions of torch say so
                raise Refusal(_ENLARGES) from None
            raise
        if any(each.numel() > size for each, size in sizes):
            raise Refusal(_ENLARGES)

    def _check_use_of_argument(self, function: Any, argument: Tensor, others: list[Any]) -> None:
        if function in _LOST_ON_ARGUMENTS:
            raise Refusal(_LOST_ON_ARGUMENTS[function])
        if function in (Tensor.requires_grad_, _REQUIRES_GRAD.__set__) and [*others, True][0] != argument.requires_grad:
            raise Refusal("changes requires_grad of an argument; detach it first")

    def _ask(self, original: Tensor, name: str) -> Any:
        reads, answer = self._reads, getattr(original, name)
        read, label = reads.read("attribute", reads.source(original), name), f"{name} of an argument"
        if name == "grad_fn":
            reads.require(read, "type_is", type(answer), label)
            return answer
        if callable(answer):
            return reads.note(reads.read("call", read), answer(), label)
        return reads.note(read, answer, label)

    def _read_outside_tensor(self, tensor: Tensor, name: str) -> None:
        if name in _READS_ELEMENTS:
            raise Refusal(NOT_AN_ARGUMENT)
        for part in "shape", "dtype", "device", "requires_grad":
            self._reads.note_attribute(tensor, part)
