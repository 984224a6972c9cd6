"""Nodes as text: a graph as typed equations, an expression as an infix formula."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

from coda_algebra.ir.constants import format_value
from coda_algebra.ir.node import Node, dtype_name, topological
from coda_algebra.ir.primitives import PRIMITIVES
from coda_algebra.ir.sizes import format_shape

_SUM, _PRODUCT, _POWER, _ATOM = 5, 6, 8, 9
_ROOTS = {Fraction(1, 2): "sqrt", Fraction(-1, 2): "rsqrt"}
_MAX_LENGTH = 2000


class _Text(NamedTuple):
    text: str
    precedence: int = _ATOM

    def at(self, precedence: int) -> str:
        return self.text if self.precedence >= precedence else f"({self.text})"


def formula(
    node: Node,
    names: Mapping[Node, str] | None = None,
    *,
    define: bool = False,
    terse: bool = False,
) -> str:
    """Return `node` as an infix formula, in which the nodes in `names` appear by name.

    With `define`, `node` itself is written out even if it has a name. A subformula of more than
    2,000 characters is shown as `...`. `terse` leaves out `detach` and axes of size 1.
    """
    names = names or {}
    texts: dict[Node, _Text] = {}

    def render(part: Node) -> _Text:
        return texts[part.inputs[0]] if terse and _is_slight(part) else _render(part, texts, names)

    for part in topological(node.inputs, stop=names):
        text = _Text(names[part]) if part in names else render(part)
        texts[part] = text if len(text.text) <= _MAX_LENGTH else _Text("...")
    return names[node] if node in names and not define else render(node).text


def _is_slight(node: Node) -> bool:
    """Whether the node is a `detach`, or only adds or drops axes of size 1."""
    if node.op != "reshape":
        return node.op == "detach"
    after, before = ([size for size in x.shape if size != 1] for x in (node, *node.inputs))
    return after == before


def _render(node: Node, texts: Mapping[Node, _Text], names: Mapping[Node, str]) -> _Text:
    operands = [texts[x] for x in node.inputs]
    if node.op in ("add", "mul") and node.inputs[1] not in names:
        left, right = operands[0], node.inputs[1]
        if node.op == "add" and right.op == "neg":
            return _Text(f"{left.at(_SUM)} - {texts[right.inputs[0]].at(_SUM + 1)}", _SUM)
        if node.op == "mul" and right.op == "pow" and right.attrs[0] == -1:
            divisor = texts[right.inputs[0]].at(_PRODUCT + 1)
            return _Text(f"{left.at(_PRODUCT)} / {divisor}", _PRODUCT)
    if infix := PRIMITIVES[node.op].infix:
        pattern, precedence = infix
        first, *rest = operands  # operators group from the left
        parts = first.at(precedence), *(text.at(precedence + 1) for text in rest)
        return _Text(pattern.format(*parts), precedence)
    match node.op:
        case "input":
            return _Text(node.attrs[0])
        case "const":
            text = format_value(node.attrs[0])
            if " " in text:
                return _Text(text, _SUM)
            return _Text(text, _PRODUCT if "/" in text or "*" in text else _POWER)
        case "pow" if node.attrs[0] not in _ROOTS:
            power = format_value(node.attrs[0])
            power = f"({power})" if "/" in power else power
            return _Text(f"{operands[0].at(_ATOM)} ** {power}", _POWER)
        case "permute" if node.attrs[0] == (1, 0):
            return _Text(f"{operands[0].at(_ATOM)}.T")
        case "slice":
            axis, start, stop, step = node.attrs
            end = "" if stop == node.inputs[0].shape[axis] else stop
            span = f"{start or ''}:{end}" + ("" if step == 1 else f":{step}")
            return _Text(f"{operands[0].at(_ATOM)}[{':, ' * axis}{span}]")
    name, details = _call_parts(node)
    return _Text(f"{name}({', '.join([*(text.text for text in operands), *details])})")


def _call_parts(node: Node) -> tuple[str, list[str]]:
    match node.op:
        case "pow":
            return _ROOTS[node.attrs[0]], []
        case "opaque":
            return str(node.attrs[0]), []
        case "cast":
            return dtype_name(node.dtype), []
        case "iota":
            return node.op, [str(node.shape[0])]
        case "reshape" | "expand":
            return node.op, [format_shape(node.shape)]
        case "sum" | "max" | "permute":
            axes = node.attrs[0]
            return node.op, [str(axes[0] if len(axes) == 1 else list(axes))]
    return node.op, [str(attr) for attr in node.attrs]


def name_nodes(nodes: Sequence[Node], names: Mapping[Node, str]) -> dict[Node, str]:
    """Give every node but the constants a distinct name: the user's if any, else t0, t1, ..."""
    wanted = {n: names.get(n) or n.attrs[0] for n in nodes if n in names or n.op == "input"}
    reserved = set(wanted.values())
    fresh = (name for i in itertools.count() if (name := f"t{i}") not in reserved)
    table: dict[Node, str] = {}
    taken: set[str] = set()
    for node in nodes:
        if node.op != "const" and node not in table:
            name = wanted.get(node) or next(fresh)
            while name in taken:
                name += "_"
            taken.add(name)
            table[node] = name
    return table


def format_graph(
    inputs: Sequence[Node], outputs: Sequence[Node], names: Mapping[Node, str] | None = None
) -> str:
    """Return a program as one typed equation per node, named in order of appearance."""
    given = set(inputs)
    order = topological(outputs, stop=given)
    table = name_nodes([*inputs, *order], names or {})

    def typed(node: Node) -> str:
        return f"{table[node]}: {dtype_name(node.dtype)}{format_shape(node.shape)}"

    body = [node for node in order if node in table and node not in given]
    return "\n".join(
        [
            f"graph({', '.join(map(typed, inputs))}):",
            *(f"    {typed(node)} = {formula(node, table, define=True)}" for node in body),
            f"    return {', '.join(formula(node, table) for node in outputs)}",
        ]
    )
