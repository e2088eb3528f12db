"""Checks that the ranks of a mesh have the same signature in every call, before any of them sends data for it.

The ranks have made the same calls so far, so they all predict the same signature for the next one. Ranks that bring
the predicted one agree without a word, which makes the check free in a loop. Any other rank comes to a meeting.

They meet in the process group's store, and not in a collective: a rank that brought the predicted signature does not
come, and a collective of ours would then pair with its first one. So a rank that comes alone sends nothing, and gives
up. A meeting does nothing on the device, so a CUDA graph can be captured across one.
"""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch.distributed as dist

from .._support.bounded import remember
from .._support.meshes import Communicator, DeviceMesh

_RULE = "Every rank must make the same calls, with the same sizes, dtypes and scalars that decide shapes"
_CONTEXTS_KEPT = 65536
#: How many of the latest calls a prediction looks at, in the order that they are tried. The longest tells apart the
#: uses of one fusion in a layer, and the shorter ones carry over to a step whose sizes differ from the last step's.
_CONTEXT_LENGTHS = (16, 1, 0)

#: The outline of the fusion that is called, and the digests of the calls before it, latest first.
_Context: TypeAlias = tuple[bytes, tuple[bytes, ...]]


class Claim:
    """What a rank says of a call: the outline of its fusion, and a line for each input."""

    def __init__(self, outline: str, inputs: Sequence[str]) -> None:
        self.inputs = inputs
        self.outline = hashlib.sha256(outline.encode()).digest()
        self.digest = hashlib.sha256("\n".join([outline, *inputs]).encode()).digest()


def _exchanged(text: str, mesh: DeviceMesh, number: int) -> list[str]:
    """Every rank's text, exchanged through the store.

    The keys are deleted, since a later process group may have the same store.
    """
    store, own = dist.group.WORLD.get_group_store(), dist.get_rank()  # type: ignore[union-attr]
    prefix = f"nvfuser/{hashlib.sha256(repr(mesh).encode()).hexdigest()[:16]}/{number}"
    keys = [f"{prefix}/{rank}" for rank in mesh._ranks]
    store.set(f"{prefix}/{own}", text)
    try:
        store.wait(keys)
    except RuntimeError as error:
        absent = [rank for rank, key in zip(mesh._ranks, keys, strict=True) if not store.check([key])]
        store.delete_key(f"{prefix}/{own}")
        raise RuntimeError(
            f"this rank's inputs are not those that the mesh expected, but ranks {absent} did not report the same "
            f"within the process group's timeout. {_RULE}"
        ) from error
    texts = [each.decode() for each in store.multi_get(keys)]
    # The first rank may host the store, so it is the last to leave.
    receipts = [f"{key}/read" for key in keys]
    store.set(f"{prefix}/{own}/read", "")
    if own == min(mesh._ranks):
        store.wait(receipts)
        for key in keys + receipts:
            store.delete_key(key)
    return texts


def _require_equal(reports: Sequence[str], ranks: Sequence[int]) -> None:
    """A report has the number of calls since the ranks last compared inputs, and then a line for each input."""
    (calls, *first), *others = (each.splitlines() for each in reports)
    for rank, (other_calls, *other) in zip(ranks[1:], others, strict=True):
        if calls != other_calls:
            raise RuntimeError(
                f"the ranks disagreed in an earlier call: since they last compared inputs, rank {ranks[0]} has made "
                f"{calls} calls on this mesh, but rank {rank} has made {other_calls}. {_RULE}"
            )
        for position, (ours, theirs) in enumerate(zip([*first, "nothing"], [*other, "nothing"], strict=False)):
            if ours != theirs:
                raise RuntimeError(
                    f"the ranks disagree on input {position}: rank {ranks[0]} has {ours}, but rank {rank} has {theirs}"
                )


class Agreement:
    """The history of a mesh's calls. It is the same on every rank, whatever each one's cache of plans has forgotten."""

    def __init__(self, mesh: DeviceMesh) -> None:
        self._mesh = mesh
        self._meetings = 0
        self._calls_since_meeting = 0
        self._latest: tuple[bytes, ...] = ()
        self._predictions: dict[_Context, bytes] = {}

    def require(self, claim: Claim) -> None:
        """Returns once no rank can send data for this call with another signature."""
        for length in _CONTEXT_LENGTHS:
            predicted = self._predictions.get((claim.outline, self._latest[:length]))
            if predicted is not None:
                break
        if predicted != claim.digest:
            self._meet(claim)

    def record(self, claim: Claim) -> None:
        """Counts a call that has run. One that failed does not count, so that its rank can make it again."""
        self._calls_since_meeting += 1
        self._latest = (claim.digest, *self._latest[: _CONTEXT_LENGTHS[0] - 1])

    def _meet(self, claim: Claim) -> None:
        # A host runs ahead of its collectives, so without the count it could bring a later call to this meeting.
        report = "\n".join([str(self._calls_since_meeting), *claim.inputs])
        reports = _exchanged(report, self._mesh, self._meetings)
        self._meetings += 1
        self._calls_since_meeting = 0
        try:
            _require_equal(reports, self._mesh._ranks)
        except RuntimeError:
            self._latest = ()  # which may have differed between the ranks
            raise
        for length in _CONTEXT_LENGTHS:
            context = claim.outline, self._latest[:length]
            self._predictions.pop(context, None)
            remember(self._predictions, context, claim.digest, _CONTEXTS_KEPT)


# For each default group, so that one which is made anew starts afresh.
_agreements: weakref.WeakKeyDictionary[Any, dict[DeviceMesh, Agreement | None]] = weakref.WeakKeyDictionary()


def agreement_of(mesh: DeviceMesh) -> Agreement | None:
    """None if this rank has no other to agree with."""
    if mesh.size == 1 or (group := dist.group.WORLD) is None:
        return None
    agreements = _agreements.get(group) or _agreements.setdefault(group, {})
    if mesh not in agreements:
        world = Communicator.instance()
        # Torch's fake group stands in for ranks that do not exist.
        is_alone = world.size() == 1 or world.rank() not in mesh._ranks or dist.get_backend() == "fake"
        agreements[mesh] = None if is_alone else Agreement(mesh)
    return agreements[mesh]
