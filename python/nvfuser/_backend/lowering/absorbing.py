"""Moving each large matrix product into the fusion that reads it first, where the core would generate their kernel.

The regions are placed as if every product were a call. So a product that the core declines leaves them as they were.
"""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from ... import _C
from ..aten import Kind, Translation
from ..aten.terms import Stored, Term, ops
from ..common.tensors import estimate, example, objection, runs_kernels, storage_of
from .definitions import RegionWriter
from .examples import example_input, signature_of
from .liveness import Region, nodes_of
from .roles import Roles

aten = torch.ops.aten

_PRODUCTS = aten.mm.default, aten.addmm.default, aten.bmm.default
# Products of fewer rows have a kernel of their own, and `aten.products` has given the reason where they do not get it.
_LEAST_ROWS = 65


def _term_of(product: Node) -> Term | None:
    """The call of `fd.ops` for a product of large 16-bit matrices."""
    if product.target not in _PRODUCTS or product.kwargs:
        return None
    result, operands = example(product), [example(each) for each in product.all_input_nodes]
    if result.dtype not in (torch.float16, torch.bfloat16) or not runs_kernels(result.device):
        return None
    if objection(result, operands) or has_free_unbacked_symbols(operands) or estimate(result.shape[-2]) < _LEAST_ROWS:
        return None
    arguments: Any = product.args
    *bias, a, b = map(Stored, arguments)
    if not bias:
        return ops.matmul(a, b)
    return ops.linear(a, ops.permute(b, [1, 0]), *bias) if example(bias[0].node).ndim == 1 else None


def _translation(product: Node, term: Term) -> Translation:
    return Translation(Kind.ONCE, term.to(example(product).dtype))


class _Absorber:
    def __init__(self, roles: Roles, steps: list[Node | Region]) -> None:
        self._roles = roles
        self._steps = steps
        self._position = {node: number for number, node in enumerate(roles.nodes)}
        self._terms = {node: term for node in roles.left if (term := _term_of(node))}
        self._readers: dict[Node, list[int]] = defaultdict(list)
        for place, step in enumerate(steps if self._terms else ()):
            for source in {source for node in nodes_of(step) for source in roles.sources(node)}.difference(
                nodes_of(step)
            ):
                self._readers[source].append(place)
        self._verdicts: dict[Hashable, list[str]] = {}

    def run(self) -> list[Node | Region]:
        offered: dict[int, list[Node]] = defaultdict(list)
        for product in self._terms:
            first = min(self._readers[product], default=None)
            if first is None or not isinstance(self._steps[first], list):
                self._roles.left[product] = "no fusion reads it first, and the library is as quick alone"
            elif any(storage_of(each) in self._roles.written for each in (product, *product.all_input_nodes)):
                self._roles.left[product] = "the graph writes to an operand of it, or to its result"
            else:
                offered[first].append(product)
        steps = list(self._steps)
        for place, products in offered.items():
            for product, reason in zip(products, self._reasons_against(place, products), strict=True):
                if reason:
                    self._roles.left[product] = reason
                else:
                    self._roles.absorb(product, _translation(product, self._terms[product]))
            steps[place] = self._joined(place, [each for each in products if each in self._roles.absorbed])
        return [step for step in steps if isinstance(step, list) or step not in self._roles.absorbed]

    def _joined(self, place: int, products: list[Node]) -> Region:
        return sorted([*nodes_of(self._steps[place]), *products], key=self._position.__getitem__)

    def _reasons_against(self, place: int, products: list[Node]) -> list[str]:
        """Write the region with all these products, and ask the core about each."""
        trial = copy.copy(self._roles)
        trial.fused = trial.fused | {each: _translation(each, self._terms[each]) for each in products}
        trial.absorbed = {*products}
        nodes = self._joined(place, products)
        needed = {node for node in nodes if node in trial.for_torch or set(self._readers[node]) - {place}}
        needed.update(filter(trial.is_needed_by_torch, products))
        region = RegionWriter(trial, nodes, needed, ())
        signatures = tuple(signature_of(example(node)) for node in region.inputs)
        if (region.key, signatures) not in self._verdicts:
            values: dict[Any, Any] = {}
            has_gpu = region.device.type == "cuda" and torch.cuda.is_available()
            target = _C.target_of(region.device.index if has_gpu else -1)
            reasons = region.recipe.build(values)._executor.library_products([*map(example_input, signatures)], target)
            names = (values[region.ref_of(self._terms[each])]._value.name() for each in products)
            self._verdicts[region.key, signatures] = [reasons.get(name, "") for name in names]
        return self._verdicts[region.key, signatures]


def absorb_products(roles: Roles, steps: list[Node | Region]) -> list[Node | Region]:
    """Return the steps without the products that have moved. The others get their reasons in `roles`."""
    return _Absorber(roles, steps).run()
