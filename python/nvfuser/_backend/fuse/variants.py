"""Choosing among the traces of a function under `fuse`, and deciding what a new one leaves open."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._messages import logger
from ..._support.bounded import remember
from ..common.memory import offsets, overlaps
from ..common.tensors import really_runs_kernels, runs_kernels
from .arguments import require_dense
from .floats import NeedsValue
from .guards import Check
from .holdings import Path
from .sizes import OpenSizes, Size, can_be_open, sizes_of, values_of
from .traces import Subject, Trace
from .versions import Shortcut, Version

_MOST_VARIANTS = 64
_MOST_VERSIONS = 64
_VERSIONS_BEFORE_WARNING = 8
# One size may be special, as in `if n == 64`. So only a second setback shows that leaving it open is of no use.
_MOST_SETBACKS = 2
# Floats that differ from one size to the next are constants for this many values.
_MOST_CONSTANT_FLOATS = 2


def _tensors(leaves: Sequence[Any]) -> list[Tensor]:
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def _first_uses(tensors: Sequence[Any]) -> tuple[int, ...]:
    """The position at which each tensor was first given, or nothing if all are distinct."""
    identities = list(map(id, tensors))
    return tuple(map(identities.index, identities)) if len(set(identities)) < len(identities) else ()


def _some_overlap(leaves: Sequence[Any]) -> bool:
    return bool(overlaps(list({id(each): each for each in _tensors(leaves)}.values())))


def has_kernels(leaves: Sequence[Any]) -> bool:
    """Whether any kernel runs on the tensors' devices."""
    tensors = _tensors(leaves)
    for tensor in tensors:
        require_dense(tensor)
    return not tensors or any(runs_kernels(each.device) for each in tensors)


def paths_in_use(subject: Subject, leaves: Sequence[Any], held: dict[Path, Tensor]) -> tuple[Path, ...]:
    """An object may hold tensors that are nothing to the function, and whose changes must not cost a trace."""
    if not held:
        return ()
    run = Trace(replace(subject, paths=tuple(held)), [*leaves, *held.values()]).rehearse()
    return tuple([path for path, tensor in held.items() if run.may_use(tensor)])


class _General(NamedTuple):
    """A trace with open sizes."""

    fits: Callable[[Sequence[Any]], bool]
    sizes: list[Size]
    writes: bool
    check: Check
    version_for: Callable[[list[int]], Version]


class Family:
    """The signatures that differ only in sizes, strides and integers. A size is a constant until it has changed."""

    def __init__(self, subject: Subject, opens_sizes: bool) -> None:
        self.subject = subject
        self.floats_can_be_open = True
        self._constant_floats: set[Hashable] = set()
        self._first_sizes: dict[Size, int] | None = None
        self._changed: set[Size] = set()
        self._times_fixed: Counter[Size] = Counter()
        self._tries_left = _MOST_SETBACKS if opens_sizes else 0
        self._traces: dict[Hashable, list[_General]] = {}
        """The newest comes first."""

    def keeps_constant(self, floats: Hashable) -> bool:
        if len(self._constant_floats) < _MOST_CONSTANT_FLOATS:
            self._constant_floats.add(floats)
        return floats in self._constant_floats

    def find(self, key: Hashable, leaves: Sequence[Any]) -> _General | None:
        for each in self._traces.get(key, ()):
            if each.check(leaves) is None and each.fits(leaves) and not (each.writes and _some_overlap(leaves)):
                return each
        return None

    def _sizes_to_open(self, leaves: Sequence[Any]) -> set[Size]:
        sizes = sizes_of(leaves)
        first = self._first_sizes = sizes if self._first_sizes is None else self._first_sizes
        self._changed |= {size for size, value in sizes.items() if value != first[size]}
        if self._tries_left <= 0 or any(each.is_conj() or each.is_neg() for each in _tensors(leaves)):
            return set()
        return {size for size in self._changed if can_be_open(sizes[size]) and self._times_fixed[size] < _MOST_SETBACKS}

    def trace(self, key: Hashable, leaves: Sequence[Any], open_floats: Sequence[int]) -> _General | None:
        """A new trace with open sizes, unless these leaves need one for themselves. Nothing is run."""
        if not (opened := self._sizes_to_open(leaves)):
            return None
        concrete = Trace(self.subject, leaves, open_floats)
        rehearsal = concrete.rehearse(fills_caches=True)  # this raises any fault of the function's own
        if concrete.writes and _some_overlap(leaves):
            return None
        trace = Trace(self.subject, leaves, open_floats)
        try:
            if concrete.uses_offsets:
                raise NeedsValue
            sizes = OpenSizes(leaves, opened)
            trace.trace_with(sizes, rehearsal)
            fits = sizes.test_of_fit()
            if trace.version_for is None or not fits(leaves):
                raise NeedsValue
            check = trace.version_for(values_of(sizes.symbols, leaves)).check
        except (Exception, NeedsValue):
            logger.debug("fuse: %s cannot be traced with open sizes", _name_of(self.subject), exc_info=True)
            self._tries_left -= 1
            return None
        self._times_fixed.update(sizes.fixed())
        general = _General(fits, list(sizes.symbols), trace.writes, check, trace.version_for)
        traces: list[_General] = remember(self._traces, key, [], _MOST_VARIANTS)
        traces[:] = [general, *traces[: _MOST_VERSIONS - 1]]
        return general


def _name_of(subject: Subject) -> str:
    return getattr(subject.function, "__name__", "a function")


class Variants:
    """What the signature leaves open: floats' values, which tensors are one, where they lie, and Python's state."""

    def __init__(self, family: Family, leaves: Sequence[Any]) -> None:
        self._family = family
        self._floats = [place for place, leaf in enumerate(leaves) if type(leaf) is float]
        self._tensors = [place for place, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
        values = self._float_values(leaves)
        self._constant_values = values if family.keeps_constant(values) else None
        self._traces: dict[Hashable, list[Version]] = {}
        """The newest version comes first."""
        devices = {each.device for each in _tensors(leaves)}
        self._stand_ins = [each for each in devices if runs_kernels(each) and not really_runs_kernels(each)]

    @property
    def can_run(self) -> bool:
        """A device stands in for a GPU only while a profile is estimated."""
        return all(map(runs_kernels, self._stand_ins))

    def find(self, leaves: Sequence[Any]) -> Callable[[], Any] | None:
        """The call, if some trace serves it."""
        values, leaves = self._with_open_floats(leaves)
        for key in self._keys(values, leaves):
            for changed, run, _ in self._traces.get(key, ()):
                if changed(leaves) is None:
                    return partial(run, leaves)
        keys = list(self._keys(values, leaves))
        if general := self._family.find(keys[0], leaves):
            version = general.version_for(values_of(general.sizes, leaves))
            self._keep(keys[general.writes], version, leaves)
            return partial(version.run, leaves)
        return None

    def trace_and_run(self, leaves: Sequence[Any]) -> Any:
        values, general = self._with_open_floats(leaves)
        if values is not None:
            return self._trace_and_run(values, leaves)
        # However tracing fails, nothing has run, and the next trace raises any fault of the function's own.
        with suppress(Exception, NeedsValue):
            return self._trace_and_run(None, general, self._floats)
        results = self._trace_and_run(self._float_values(leaves), leaves)
        self._family.floats_can_be_open = False
        return results

    def shortcuts(self, leaves: Sequence[Any]) -> list[Shortcut]:
        """Those of the traces for these floats and distinct tensors, wherever those lie."""
        if self._stand_ins:
            return []
        return [each.shortcut for each in self._traces.get((self._float_values(leaves), (), None, None), ())]

    def _float_values(self, leaves: Sequence[Any]) -> tuple[str, ...]:
        return tuple([leaves[place].hex() for place in self._floats]) if self._floats else ()

    def _with_open_floats(self, leaves: Sequence[Any]) -> tuple[Hashable, Sequence[Any]]:
        """The floats' values and the leaves or, once the floats have changed, None and leaves with tensors for them."""
        values = self._float_values(leaves)
        if values == self._constant_values or not self._family.floats_can_be_open:
            return values, leaves
        general = list(leaves)
        for place in self._floats:
            general[place] = torch.scalar_tensor(leaves[place], dtype=torch.float64, device="cpu")
        return None, general

    def _keys(self, values: Hashable, leaves: Sequence[Any]) -> Iterator[Hashable]:
        """The keys of a trace that serves any memory, of one that writes, and of one that addresses storage."""
        tensors = [leaves[place] for place in self._tensors]
        first_uses = _first_uses(tensors)
        yield values, first_uses, None, None
        yield values, first_uses, (shared := overlaps(tensors)), None
        yield values, first_uses, shared, offsets(tensors)

    def _trace_and_run(self, values: Hashable, leaves: Sequence[Any], open_floats: Sequence[int] = ()) -> Any:
        keys = list(self._keys(values, leaves))  # the function may change its tensors' strides
        if general := self._family.trace(keys[0], leaves, open_floats):
            sizes = values_of(general.sizes, leaves)
            results = general.version_for(sizes).run(leaves)
            self._keep(keys[general.writes], general.version_for(sizes), leaves)  # a graph that has run is quicker
            return results
        trace = Trace(self._family.subject, leaves, open_floats)
        results = trace.trace_and_run()
        if trace.version_for is not None:
            self._keep(keys[2 if trace.uses_offsets else trace.writes], trace.version_for([]), leaves)
        return results

    def _keep(self, key: Hashable, version: Version, leaves: Sequence[Any]) -> None:
        versions: list[Version] = remember(self._traces, key, [], _MOST_VARIANTS)
        if len(versions) == _VERSIONS_BEFORE_WARNING:
            logger.warning(
                "fuse: %s is traced again whenever %s changes, which is slow; pass that as an argument",
                _name_of(self._family.subject),
                versions[0].check(leaves),
            )
        versions[:] = [version, *versions[: _MOST_VERSIONS - 1]]
