"""Guards that we add to Dynamo's, so that fewer things vary and more of a graph translates.

Asking a symbolic value for a Python one, with `int`, `float` or `bool`, is what adds a guard.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping

import sympy
import torch
from torch import SymFloat, fx

from coda_algebra import ir
from coda_algebra.capture.fragments import Fragment
from coda_algebra.capture.tokens import is_weight_product
from coda_algebra.capture.values import Symbols, example, hint, is_parameter, op_name, operands


def fix_module_constants(graph: fx.Graph) -> None:
    """`dynamic=True` makes a variable even of a norm's epsilon. Guard on its value instead."""
    if torch._dynamo.config.assume_static_by_default:
        return
    for node in graph.find_nodes(op="call_method", target="item"):
        (source,), value = node.all_input_nodes, example(node)
        if isinstance(value, SymFloat) and value.node.hint is not None and "modules" in source.name:
            replace = functools.partial(_replaced, node, float(value))
            for user in list(node.users):
                user.args, user.kwargs = fx.map_arg((user.args, user.kwargs), replace)
            graph.erase_node(node)


def _replaced(old: fx.Node, constant: float, node: fx.Node) -> fx.Node | float:
    return constant if node is old else node


def equate_factors(symbols: Symbols) -> None:
    """Where Dynamo knows only that `a * b == c * d`, as of flattened labels, match the factors."""
    sizes = {symbol: example(node) for symbol, node in symbols.nodes.items()}
    guards = next(iter(sizes.values())).node.shape_env.guards if sizes else ()
    for equation in [guard.expr for guard in guards if isinstance(guard.expr, sympy.Eq)]:
        sides = ({ir.symbol(s.name) for s in side.free_symbols} for side in equation.args)
        left, right = ([sizes[symbol] for symbol in sizes if symbol in side] for side in sides)
        if len(left) == len(right) > 1:
            for a, b in zip(sorted(left, key=hint), sorted(right, key=hint), strict=True):
                if hint(a) == hint(b):
                    bool(a == b)


def fix_widths(fragments: Mapping[fx.Node, Fragment], symbols: Symbols) -> bool:
    """Guard on the size of each weight that Dynamo made symbolic. Return whether there was one."""
    widths: set[sympy.Symbol] = set()
    rows: set[sympy.Symbol] = set()
    for node, fragment in fragments.items():
        for product in filter(is_weight_product, fragment.products):
            rows |= _symbols_in(product.shape[:-1])
            if op_name(node) == "addmm" or not is_parameter(operands(node)[0]):  # unless `w @ x.T`
                widths |= _symbols_in(product.inputs[1].shape)
    for symbol in widths - rows:
        int(example(symbols.nodes[symbol]))
    return bool(widths - rows)


def _symbols_in(shape: ir.Shape) -> set[sympy.Symbol]:
    return set(sympy.Tuple(*shape).free_symbols)
