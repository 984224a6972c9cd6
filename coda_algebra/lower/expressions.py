"""The one emitter: a segment's flat nodes as a CuTeDSL function, for epilogues and row kernels."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import sympy
import torch

from coda_algebra.ir import Node
from coda_algebra.lower.flat import width
from coda_algebra.lower.naming import Namespace

SPELLINGS = {
    "exp": "exp", "log": "log", "tanh": "tanh", "sigmoid": "sigmoid", "erf": "erf", "sin": "sin",
    "cos": "cos", "abs": "absolute", "maximum": "maximum", "minimum": "minimum", "where": "where",
    "lt": "less", "le": "at_most", "eq": "equal", "ne": "differs", "and": "both", "or": "either",
    "not": "negation", "coarse_tanh": "coarse_tanh", "coarse_erf": "coarse_erf",
}  # fmt: skip
"""Each elementwise primitive's function in `device/values.py`."""

VOCABULARY = sorted(
    {*SPELLINGS.values(), "sqrt", "rsqrt", "real", "integer", "inf", "power"}
    | {"pick", "take", "join", "fold", "spread", "widen", "rounded", "put"}
)
_WRITTEN_OUT = ("add", "mul", "neg", "pow", "cast", "detach")
_SUM, _PRODUCT, _SIGN, _POWER, _ATOM = range(5)
_INLINE = 44  # characters of a subexpression that is used once


class _Text(NamedTuple):
    text: str
    precedence: int = _ATOM

    def at(self, precedence: int) -> str:
        return self.text if self.precedence >= precedence else f"({self.text})"


def has_spelling(op: str) -> bool:
    """Whether generated functions can say an elementwise primitive."""
    return op in SPELLINGS or op in _WRITTEN_OUT


def varies(node: Node) -> bool:
    """Whether a constant depends on sizes that are known only at a launch."""
    return node.op == "const" and bool(getattr(node.attrs[0], "free_symbols", None))


def literal(value: Any, dtype: torch.dtype) -> str:
    """A constant as Python source."""
    if not dtype.is_floating_point:
        return repr(bool(value) if dtype == torch.bool else int(value))
    exact = isinstance(value, Fraction | sympy.Rational)
    if exact and abs(value.numerator) == 1 and value.denominator > 2 and value.denominator % 5:
        return f"{value.numerator} / {value.denominator}"
    if math.isnan(float(value)):
        return "inf - inf"
    return repr(float(value))


def function_source(
    name: str,
    parameters: Mapping[Node, str],
    nodes: Sequence[Node],
    results: Sequence[Node],
    wishes: Mapping[Node, str],
    chunk: Callable[[Node], int],
) -> str:
    """`parameters` names the leaves, and `wishes` any other nodes that deserve a line."""
    names = Namespace([*VOCABULARY, *parameters.values()])
    uses = Counter(x for node in nodes if node not in parameters for x in node.inputs)
    texts = {node: _Text(text) for node, text in parameters.items()}
    lines = ["@cute.jit", f"def {name}({', '.join(parameters.values())}):"]
    for node in (node for node in nodes if node not in parameters):
        text = texts[node] = _render(node, texts, chunk)
        shown = node in wishes or node in results or uses[node] > 1 or len(text.text) > _INLINE
        if shown and node.op != "const":
            texts[node] = _Text(names.fresh(wishes.get(node)))
            lines.append(f"    {texts[node].text} = {text.text}")
    return "\n".join([*lines, f"    return [{', '.join(texts[x].text for x in results)}]"])


def _render(node: Node, texts: Mapping[Node, _Text], chunk: Callable[[Node], int]) -> _Text:
    operands = [texts[x] for x in node.inputs]

    def call(function: str, *more: str) -> _Text:
        return _Text(f"{function}({', '.join([*(x.text for x in operands), *more])})")

    match node.op:
        case "const":
            text = literal(node.attrs[0], node.dtype)
            return _Text(text, _SUM if " " in text else _SIGN if text[0] == "-" else _ATOM)
        case "add":
            right = operands[1]
            if right.precedence == _SIGN:
                return _Text(f"{operands[0].at(_SUM)} - {right.text[1:]}", _SUM)
            return _Text(f"{operands[0].at(_SUM)} + {right.at(_PRODUCT)}", _SUM)
        case "mul":
            return _Text(f"{operands[0].at(_PRODUCT)} * {operands[1].at(_SIGN)}", _PRODUCT)
        case "neg":
            return _Text(f"-{operands[0].at(_POWER)}", _SIGN)
        case "pow":
            power = node.attrs[0]
            if abs(power) == Fraction(1, 2):
                return call("sqrt" if power > 0 else "rsqrt")
            exponent = repr(int(power) if power.denominator == 1 else float(power))
            if node.inputs[0].op == "const":
                return call("power", exponent)
            return _Text(f"{operands[0].at(_ATOM)} ** {exponent}", _POWER)
        case "cast":
            return call("real" if node.dtype.is_floating_point else "integer")
        case "rounded":
            return call("rounded", f'"{node.attrs[0]}"')
        case "pick" | "take":
            return call(node.op, *map(str, node.attrs[:2]), f"of={node.attrs[2]}")
        case "join":
            return call("join", f"widths={[width(x) // node.attrs[0] for x in node.inputs]}")
        case "fold":
            return _Text(f'fold("{node.attrs[0]}", {operands[0].text}, of={node.attrs[1]})')
        case "spread":
            return call("spread", f"over={node.attrs[0]}")
        case "put":
            return call("put")
        case "widen":
            return call("widen", str(chunk(node)))
    return call(SPELLINGS[node.op])
