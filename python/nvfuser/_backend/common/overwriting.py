"""When a value of a traced graph may be overwritten, and moving a value into another's memory."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterator

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.fx import Graph, Node, map_arg
from torch.multiprocessing.reductions import StorageWeakRef

from .memory import span
from .tensors import SYMBOLS, example, storage_of

aten = torch.ops.aten


def _reads_elements(node: Node) -> bool:
    return not isinstance(example(node), SYMBOLS) or node.target is aten._local_scalar_dense.default


def shares_storage(first: Node, second: Node) -> bool:
    ours, theirs = storage_of(first), storage_of(second)
    return ours is not None and theirs is not None and ours == theirs


def views_of(node: Node) -> Iterator[Node]:
    """The nodes that share its memory by way of it. Each follows the one that it views."""
    for user in node.users:
        if shares_storage(user, node) and user.target is not aten.copy_.default:
            yield from (user, *views_of(user))


def can_follow(view: Node) -> bool:
    """Whether a call that shares its operand's memory means the same wherever that starts in its storage."""
    is_view = getattr(view.target, "is_view", False) or view.target is aten._unsafe_view.default
    return is_view and view.target is not aten.as_strided.default


def _is_elsewhere(alias: Node, value: Node) -> bool:
    """Whether it is part of another input in the same storage, as keys and values may be. A guard keeps those apart."""
    while can_follow(alias):
        alias = alias.all_input_nodes[0]
    if alias.op != "placeholder" or value.op != "placeholder":
        return False
    tensors = example(alias), example(value)
    if not all(type(number) is int for x in tensors for number in (*x.shape, *x.stride(), x.storage_offset())):
        return False
    first, second = sorted(map(span, tensors))
    return first[1] <= second[0]


class Lifetimes:
    """Positions are those that the nodes had when this was made."""

    def __init__(self, graph: Graph) -> None:
        self.position: dict[Node, float] = {node: number for number, node in enumerate(graph.nodes)}
        self._holders: dict[StorageWeakRef | None, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            self._holders[storage_of(node)].append(node)

    def add(self, node: Node, at: Node) -> None:
        self.position[node] = self.position[at]
        self._holders[storage_of(node)].append(node)

    def is_given(self, value: Node) -> bool:
        """Whether its memory is that of an input or a constant."""
        return any(each.op != "call_function" for each in self._holders[storage_of(value)])

    def join(self, value: Node, holder: Node) -> None:
        """Note that `value` and its views are about to move into the memory of `holder`."""
        self._holders[storage_of(holder)] += views_of(value)

    def last_read(self, value: Node, but: Collection[Node]) -> float:
        """The position of the last call that reads the memory of `value`, by any alias.

        An input that the graph returns is not read by that, since the caller sees it only after every write.
        """
        holders, is_input = self._holders[storage_of(value)], self.is_given(value)
        holders = [each for each in holders if not _is_elsewhere(each, value)]
        users = (user for each in holders for user in each.users if not (is_input and user.op == "output"))
        return self._last(users, but)

    def last_read_through(self, value: Node, but: Collection[Node]) -> float:
        """As `last_read`, but only of `value` and its views. It is infinite if those cannot move to other memory."""
        aliases = [value, *views_of(value)]
        users = [user for each in aliases for user in each.users]
        # An op such as `split` returns views in a list, whose examples could not be renewed one by one.
        is_pinned = any(getattr(user.target, "is_view", False) and user not in aliases for user in users)
        is_pinned |= any(user.target is aten.as_strided_scatter.default for user in users)
        return math.inf if is_pinned or not all(map(can_follow, aliases[1:])) else self._last(iter(users), but)

    def _last(self, users: Iterator[Node], but: Collection[Node]) -> float:
        return max((self.position[user] for user in users if user not in but and _reads_elements(user)), default=-1)


def move_into(value: Node, holder: Node) -> None:
    """Have the users of `value` take `holder`, which has the same elements and strides in other memory."""
    views = list(views_of(value))
    value.replace_all_uses_with(holder, lambda user: user is not holder)
    with example(holder).fake_mode, enable_python_dispatcher(), torch.no_grad():
        for view in views:
            assert callable(view.target)
            view.meta["val"] = view.target(*map_arg(view.args, example), **map_arg(view.kwargs, example))
