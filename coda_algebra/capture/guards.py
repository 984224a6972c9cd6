"""Guards that we add to Dynamo's, so that fewer things vary and more of a graph translates.

Asking a symbolic value for a Python one, with `int`, `float` or `bool`, is what adds a guard.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping

import sympy
import torch
from torch import SymFloat, SymInt, fx

from coda_algebra import ir
from coda_algebra.capture.fragments import Fragment, is_weight_product
from coda_algebra.capture.symbols import Symbols, hint
from coda_algebra.capture.values import example, is_parameter, op_name, operands, tensors


def fix_module_constants(graph: fx.Graph) -> None:
    """`dynamic=True` makes a variable even of a norm's epsilon. Guard on its value instead."""
    if torch._dynamo.config.assume_static_by_default:
        return
    for node in graph.find_nodes(op="call_method", target="item"):
        (source,), value = node.all_input_nodes, example(node)
        if isinstance(value, SymFloat) and value.node.hint is not None and "modules" in source.name:
            _replace_by_constant(node, float(value))


def _replace_by_constant(node: fx.Node, constant: float) -> None:
    for user in list(node.users):
        arguments = user.args, user.kwargs
        user.args, user.kwargs = fx.map_arg(arguments, lambda x: constant if x is node else x)
    node.graph.erase_node(node)


def equate_factors(symbols: Symbols) -> None:
    """Where Dynamo knows only that `a * b == c * d`, as of flattened labels, match the factors."""
    sizes = {symbol.name: example(node) for symbol, node in symbols.nodes.items()}
    if not sizes:
        return

    def factors(side: sympy.Expr) -> list[SymInt]:
        names = {symbol.name for symbol in side.free_symbols}
        return sorted((size for name, size in sizes.items() if name in names), key=hint)

    shape_env = next(iter(sizes.values())).node.shape_env
    equations = [guard.expr for guard in shape_env.guards if isinstance(guard.expr, sympy.Eq)]
    for equation in equations:
        left, right = factors(equation.lhs), factors(equation.rhs)
        if len(left) == len(right) > 1:
            for a, b in zip(left, right, strict=True):
                if hint(a) == hint(b):
                    bool(a == b)


def equate_operands(fragments: Mapping[fx.Node, Fragment]) -> bool:
    """Guard on sizes being equal where a call needs that to translate. Return whether one did.

    An index of `gather` may have fewer rows than its source, so Dynamo keeps the two apart.
    """
    pairs: list[tuple[int | SymInt, int | SymInt]] = []
    for node in (node for node, fragment in fragments.items() if fragment.undecided):
        shapes = [x.shape for source in operands(node) for x in tensors(source)]
        for left, right in itertools.pairwise(shapes):
            sizes = zip(left, right, strict=False)
            pairs += [(a, b) for a, b in sizes if hint(a) == hint(b) and str(a) != str(b)]
    return any([bool(a == b) for a, b in pairs])


def fix_widths(fragments: Mapping[fx.Node, Fragment], symbols: Symbols) -> bool:
    """Guard on the size of each weight that Dynamo made symbolic. Return whether there was one."""
    widths: set[sympy.Symbol] = set()
    rows: set[sympy.Symbol] = set()
    for node, fragment in fragments.items():
        for product in filter(is_weight_product, fragment.products):
            rows |= _symbols_in(product.shape[:-1])
            # In `w @ x.T` the right operand holds tokens. The first operand of `addmm` is its bias.
            if op_name(node) == "addmm" or not is_parameter(operands(node)[0]):
                widths |= _symbols_in(product.inputs[1].shape)
    for symbol in widths - rows:
        int(example(symbols.nodes[symbol]))
    return bool(widths - rows)


def _symbols_in(shape: ir.Shape) -> set[sympy.Symbol]:
    return set(sympy.Tuple(*shape).free_symbols)
