"""Working out a size that varies from the graph's inputs.

Tracing may read a size off any tensor that has it, and a fusion would then have to store that tensor.
"""

from __future__ import annotations

import sympy  # type: ignore[import-untyped]
import torch
from torch.fx import Graph, Node, Proxy, map_arg
from torch.fx.proxy import GraphAppendingTracer
from torch.utils._sympy.functions import FloorDiv
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from .rewriting import replace
from .tensors import example


def _is_plain(formula: sympy.Expr) -> bool:
    """Whether Python's operators on integers can compute it."""
    kinds = sympy.Symbol, sympy.Integer, sympy.Add, sympy.Mul, sympy.Pow, FloorDiv
    return all(isinstance(part, kinds) and part.is_integer for part in sympy.preorder_traversal(formula))


def _insert_arithmetic(before: Node, formula: sympy.Expr, symbols: dict[sympy.Symbol, Proxy]) -> Node:
    node = before.prev
    with before.graph.inserting_before(before):
        result: Node = sympy_interp(PythonReferenceAnalysis, symbols, formula).node
    while (node := node.next) is not before:
        node.meta["val"] = node.target(*map_arg(node.args, example))  # type: ignore[operator]
    return result


def take_sizes_from_inputs(graph: Graph) -> None:
    tracer = GraphAppendingTracer(graph)
    sizes = (node for node in graph.find_nodes(op="placeholder") if isinstance(example(node), torch.SymInt))
    symbols = {example(node).node.expr: Proxy(node, tracer) for node in sizes}
    for read in graph.find_nodes(op="call_function", target=torch.ops.aten.sym_size.int):
        if read.all_input_nodes[0].op == "placeholder" or not isinstance(size := example(read), torch.SymInt):
            continue
        formula = size.node.expr
        if formula.free_symbols and formula.free_symbols <= symbols.keys() and _is_plain(formula):
            replace(read, _insert_arithmetic(read, formula, symbols))
