"""Find the axes of a region that count tokens, and give them size symbols.

Dynamo's first trace has fixed sizes, and it always fixes sizes of 1. The planner tells rows from
columns by their symbols, and one plan serves every token count. So the rows of each GEMM are
followed through the region and made symbolic. At the traced sizes the result is the same program,
and it is never run at others.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
from networkx.utils import UnionFind

from coda_algebra import ir
from coda_algebra.capture.fragments import is_weight_product
from coda_algebra.ir import Node, Shape, Size
from coda_algebra.planner.token_axes import matching_groups

Axis = Any  # a (node, position) pair, or the representative of its class
Group = tuple[Axis, ...]


@dataclass
class General:
    """A region's nodes, rewritten over symbols that are named by position."""

    nodes: dict[Node, Node] = field(default_factory=dict)
    sizes: dict[sympy.Symbol, Size] = field(default_factory=dict)
    """What each symbol stands for in the traced graph."""

    def symbol(self, traced: Size) -> sympy.Symbol:
        """Return a new symbol for a size, or the one that already stands for a traced symbol."""
        for symbol, size in self.sizes.items():
            if size == traced and isinstance(size, sympy.Symbol):
                return symbol
        index = len(self.sizes)
        symbol = ir.symbol("MST"[index] if index < 3 else f"M{index}")
        self.sizes[symbol] = traced
        return symbol

    def renamed(self, value: Any) -> Any:
        """Return a size or a constant in terms of the new symbols."""
        if not isinstance(value, sympy.Expr):
            return value
        return value.xreplace({s: self.symbol(s) for s in sorted(value.free_symbols, key=str)})

    def renamed_shape(self, node: Node) -> Shape:
        return tuple(map(self.renamed, node.shape))


def _shared_axes(node: Node) -> Iterator[tuple[Axis, Axis]]:
    """Yield pairs of axes that have the same size whatever the token count."""
    if node.op == "permute":
        yield from (((node, i), (node.inputs[0], j)) for i, j in enumerate(node.attrs[0]))
        return
    if node.op == "matmul":
        yield (node.inputs[0], node.rank - 1), (node.inputs[1], node.rank - 2)
    for which, x in enumerate(node.inputs):
        changed = None
        if node.op == "matmul":
            changed = node.rank - 1 - which
        elif node.op in ("slice", "cat") or (node.op, which) == ("gather", 0):
            changed = node.attrs[0]
        for i, size in enumerate(x.shape):
            if i != changed and size == node.shape[i]:
                yield (node, i), (x, i)


def _size(axis: Axis) -> Size:
    node, position = axis
    return node.shape[position]


class _Axes:
    """The classes of equal axes in a region, and how reshapes and slices relate them."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.classes = UnionFind()
        self.regrouped: list[tuple[Group, Group]] = []
        self.sliced: list[tuple[Axis, Axis]] = []
        symbolic: dict[Size, Axis] = {}
        for node in nodes:
            self.relate(node)
            for i, size in enumerate(node.shape):
                if not isinstance(size, int):
                    self.classes.union(symbolic.setdefault(size, (node, i)), (node, i))
        self.align_factors()

    def relate(self, node: Node) -> None:
        if node.op != "reshape":
            for pair in _shared_axes(node):
                self.classes.union(*pair)
            if node.op == "slice" and node.attrs[3] == 1 and node.shape[node.attrs[0]] != 1:
                self.sliced.append(((node.inputs[0], node.attrs[0]), (node, node.attrs[0])))
            return
        for left, right in matching_groups(node.inputs[0].shape, node.shape) or ():
            old, new = tuple((node.inputs[0], i) for i in left), tuple((node, i) for i in right)
            if len(old) == len(new) == 1:
                self.classes.union(*old, *new)
            else:
                self.regrouped += [(old, new), (new, old)]

    def find(self, group: Sequence[Axis]) -> Group:
        return tuple(self.classes[axis] for axis in group)

    def align_factors(self) -> None:
        """Join axes that are regrouped alike: unflattening restores the flattened axes."""
        changed = True
        while changed:
            changed = False
            seen: dict[Any, Group] = {}
            for one, other in self.regrouped:
                first = seen.setdefault((self.find(one), tuple(map(_size, other))), other)
                for a, b in zip(self.find(first), self.find(other), strict=True):
                    changed |= a != b
                    self.classes.union(a, b)

    def tokens(self, rows: Sequence[Axis], columns: Sequence[Axis]) -> set[Axis]:
        """Return the classes that are rows, or factors or slices of rows, and not of columns."""
        links = list(self.regrouped)
        for whole, part in self.sliced:
            links += [((whole,), (part,)), ((part,), (whole,))]
        found, count = set(self.find(rows)), 0
        while count != len(found):
            count = len(found)
            for one, other in links:
                if found.issuperset(self.find(one)):
                    found.update(self.find(other))
        fixed = set(self.find(columns))
        factors = (parts for whole, parts in self.regrouped if fixed.issuperset(self.find(whole)))
        return found.difference(fixed, *map(self.find, factors))


def _token_shapes(nodes: Sequence[Node], general: General) -> dict[Node, Shape]:
    """Return each node's shape with its token axes symbolic."""
    axes = _Axes(nodes)
    products = [node for node in nodes if is_weight_product(node)]
    reduced = [node.inputs[0] for node in nodes if node.op in ("sum", "max")]
    matrices = [x for p in products for x in (p, p.inputs[0])] or reduced[:1]
    rows = [(x, i) for x in matrices for i in range(x.rank - 1) if x.shape[i] != 1]
    tokens = axes.tokens(rows, [(x, x.rank - 1) for x in matrices])
    factors = {
        axes.classes[whole[0]]: axes.find(parts)
        for whole, parts in axes.regrouped
        if len(whole) == 1 and tokens.intersection(axes.find(parts))
    }
    longer = {axes.classes[part]: axes.classes[whole] for whole, part in axes.sliced}
    sizes: dict[Axis, Size] = {}

    def size(axis: Axis) -> Size:
        if axis not in sizes:
            if axis in factors:
                sizes[axis] = ir.product(map(size, factors[axis]))
            elif axis not in tokens:
                sizes[axis] = general.renamed(_size(axis))
            elif axis in longer and (cut := _fixed_cut(longer[axis], axis)):
                sizes[axis] = size(longer[axis]) - cut
            else:
                sizes[axis] = general.symbol(_size(axis))
        return sizes[axis]

    return {n: tuple(size(axes.classes[n, i]) for i in range(n.rank)) for n in nodes}


def _fixed_cut(whole: Axis, part: Axis) -> int:
    """Return how many tokens a slice leaves out, or 0 if that is not a constant."""
    cut = ir.as_size(_size(whole) - _size(part))
    return cut if isinstance(cut, int) else 0


def _resized(node: Node, inputs: list[Node], shape: Shape, general: General) -> Node:
    """Return `node` on new operands. `shape` is its new shape, for the ops that declare one."""
    match node.op:
        case "input":
            return ir.input(node.attrs[0], shape, node.dtype)
        case "const":
            return ir.const(general.renamed(node.attrs[0]), node.dtype)
        case "iota":
            return ir.iota(shape[0])
        case "reshape" | "expand":
            return getattr(ir, node.op)(inputs[0], shape)
        case "slice":
            axis, start, stop, step = map(general.renamed, node.attrs)
            growth = inputs[0].shape[axis] - general.renamed(node.inputs[0].shape[axis])
            if shape[axis] != general.renamed(node.shape[axis]):
                return ir.slice(inputs[0], axis, start, stop + growth, step)
            shift = 0 if start == 0 else growth  # a fixed number of tokens counts from the end
            return ir.slice(inputs[0], axis, start + shift, stop + shift, step)
    return ir.rebuild(node, inputs)


def _resize(shapes: Mapping[Node, Shape], general: General) -> None:
    for node, shape in shapes.items():
        inputs = [general.nodes[x] for x in node.inputs]
        general.nodes[node] = _resized(node, inputs, shape, general)


def _one_token(nodes: Sequence[Node], general: General) -> None:
    """With one token, axis 0 of each activation is taken to count them."""
    tokens = general.symbol(1)
    weights = set(ir.topological(n.inputs[1] for n in nodes if is_weight_product(n)))
    for node in nodes:
        inputs = [general.nodes[x] for x in node.inputs]
        shape = general.renamed_shape(node)
        if node.op == "input":
            has_tokens = node not in weights
        else:
            has_tokens = any(tokens in x.shape for x in inputs)
        if has_tokens and shape[:1] == (1,):
            shape = (tokens, *shape[1:])
        elif has_tokens and node.op == "reshape":  # a sum over one token was traced as a reshape
            inputs = [ir.sum(inputs[0], inputs[0].shape.index(tokens))]
        general.nodes[node] = _resized(node, inputs, shape, general)


def generalize(inputs: Sequence[Node], outputs: Sequence[Node]) -> General:
    """Rewrite a region with symbolic token axes, or as it is if they cannot be told apart."""
    nodes = ir.topological([*inputs, *outputs])
    rows = [ir.product(node.shape[:-1]) for node in nodes if is_weight_product(node)]
    general = General()
    try:
        if rows and all(count == 1 for count in rows):
            _one_token(nodes, general)
        else:
            _resize(_token_shapes(nodes, general), general)
        if all(_traced_shape(general.nodes[n], general) == n.shape for n in nodes):
            return general
    except ir.ShapeError:
        pass
    general = General()
    _resize({node: general.renamed_shape(node) for node in nodes}, general)
    return general


def _traced_shape(node: Node, general: General) -> Shape:
    return tuple(
        size if isinstance(size, int) else ir.as_size(size.xreplace(general.sizes))
        for size in node.shape
    )
