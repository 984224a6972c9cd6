"""Which axes count tokens, as the GEMMs tell, and the pass that flattens them into rows."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping

from coda_algebra import ir
from coda_algebra.ir import Node, Shape
from coda_algebra.ir.sizes import exact_quotient
from coda_algebra.ir.steps import viewed
from coda_algebra.planner.derivation import Derivation
from coda_algebra.rules import Rewrite
from coda_algebra.rules.layout import TOKENS_FIRST
from coda_algebra.rules.row_form import Layout, is_constant, row_form

Axes = tuple[int, ...]

_MATRIX = Layout((0,), (1,))


def in_row_form(program: Derivation) -> Derivation:
    """Rewrite every op that treats tokens alike to act on `[rows, columns...]`."""
    users = program.users

    def flip(node: Node, rebuilt: Node) -> Rewrite | None:
        if node.op != "matmul" or node.rank != 2:
            return None
        fixed = [isinstance(size, int) for size in node.shape]
        transposed = all(user and user.op == "permute" for user in users[node])
        return TOKENS_FIRST(rebuilt) if fixed[0] and (transposed or not fixed[1]) else None

    program = program.sweep(flip)
    layouts = infer_layouts(program)

    def flatten(node: Node, rebuilt: Node) -> Rewrite | None:
        layout = layouts.get(node)
        if layout is None or not rebuilt.inputs or is_constant(node):
            return None
        if node.op in ("sum", "max"):
            layout = _of_reduction(node, layout, layouts.get(node.inputs[0], layout))
        if rebuilt.op != "reshape":
            return None if rebuilt.op in ("matmul", "permute") else row_form(rebuilt, layout)
        # Reshapes cancel by themselves, unless a permutation stands between them.
        x, source = rebuilt.inputs[0], layouts.get(node.inputs[0])
        if x.op != "permute" or x.shape != node.inputs[0].shape or not viewed(x).inputs:
            return None
        if source is None or node.op != "reshape":
            return None
        expected = _through_reshape(source, x.shape, node.shape)
        if expected is None or _essence(expected, node.shape) != _essence(layout, node.shape):
            return None
        return row_form(rebuilt, layout, source)

    return program.sweep(flatten)


def _of_reduction(node: Node, own: Layout, source: Layout) -> Layout:
    """A reduced axis of columns has a size of 1, and so may have been taken for one of rows."""
    axes = set(node.attrs[0])
    follows_rows = all(axis < min(axes) for axis in source.rows)
    return source if follows_rows and not axes.isdisjoint(own.rows) else own


def infer_layouts(program: Derivation) -> Mapping[Node, Layout]:
    """Spread layouts outwards from the GEMMs. A poor guess costs a copy, never a wrong result."""
    layouts: dict[Node, Layout] = {}
    certain = deque(
        (x, _MATRIX)
        for node in program.nodes
        if node.op == "matmul" and node.rank == 2
        for x in (node, node.inputs[0])
    )
    likely: deque[tuple[Node, Layout]] = deque()
    largest_first = sorted(program.nodes, key=_long_axes, reverse=True)
    guesses = deque((node, _last_axis(node)) for node in largest_first)
    while queue := certain or likely or guesses:
        node, layout = queue.popleft()
        if node in layouts or not all(isinstance(node.shape[a], int) for a in layout.columns):
            continue
        layouts[node] = layout
        for other, proposed in _neighbours(node, layout, program):
            grown = [a for a in proposed.rows if _grows(a, node, other)]
            if not grown:
                certain.append((other, proposed))
            elif any(node.shape[a] != 1 for a in layout.rows) or _has_one_token(program):
                likely.append((other, _as_columns(proposed, grown)))
    return layouts


def _long_axes(node: Node) -> int:
    return sum(size != 1 for size in node.shape)


def _has_one_token(program: Derivation) -> bool:
    return any(node.op == "matmul" and node.shape[0] == 1 for node in program.nodes)


def _last_axis(node: Node) -> Layout:
    """Where no GEMM tells, the last axis is taken for the columns."""
    axes = tuple(range(node.rank))
    if node.rank == 1 and not isinstance(node.shape[0], int):
        return Layout(axes, ())
    return Layout(axes[:-1], axes[-1:])


def _grows(axis: int, node: Node, other: Node) -> bool:
    """Whether an axis that counted as rows only for having size 1 is longer in the neighbour."""
    pairs = (node, other), (other, node)
    moved = any(user.op in ("reshape", "permute") and x in user.inputs for user, x in pairs)
    return not moved and node.shape[axis] == 1 and other.shape[axis] != 1


def _as_columns(layout: Layout, axes: list[int]) -> Layout:
    columns = list(layout.columns)
    for axis in sorted(axes):
        earlier = [i for i, other in enumerate(columns) if other < axis]
        columns.insert(max(earlier, default=-1) + 1, axis)
    return Layout(tuple(axis for axis in layout.rows if axis not in axes), tuple(columns))


def _neighbours(node: Node, layout: Layout, program: Derivation) -> Iterator[tuple[Node, Layout]]:
    edges = [(node, x) for x in node.inputs] + [(y, node) for y in program.users[node] if y]
    for user, operand in edges:
        other = operand if user is node else user
        if user.op == "reshape":
            if proposed := _through_reshape(layout, node.shape, other.shape):
                yield other, proposed
        elif user.op == "permute":
            order = user.attrs[0]
            move = order.__getitem__ if user is node else order.index
            yield other, Layout(tuple(map(move, layout.rows)), tuple(map(move, layout.columns)))
        elif user.op != "matmul" and other.rank == node.rank:
            yield other, layout


def _essence(layout: Layout, shape: Shape) -> Layout:
    """A layout without the axes of size 1, whose place makes no difference."""
    return Layout(*(tuple(axis for axis in axes if shape[axis] != 1) for axes in layout))


def _through_reshape(layout: Layout, old: Shape, new: Shape) -> Layout | None:
    """Carry a layout across a reshape, unless that mixes rows with columns."""
    groups = matching_groups(old, new)
    if groups is None:
        return None
    rows, columns = (_regrouped(axes, groups) for axes in _essence(layout, old))
    if rows is None or columns is None:
        return None
    ones = tuple(axis for axis, size in enumerate(new) if size == 1)
    if not columns and new[-1:] == (1,):
        return Layout(_with(rows, ones[:-1]), ones[-1:])
    return Layout(_with(rows, ones), columns)


def _regrouped(axes: Axes, groups: list[tuple[Axes, Axes]]) -> Axes | None:
    """The new axes that hold what these old ones did, if they make up whole groups."""
    result: Axes = ()
    while axes:
        group = next(((old, new) for old, new in groups if axes[: len(old)] == old), None)
        if group is None:
            return None
        result, axes = result + group[1], axes[len(group[0]) :]
    return result


def _with(rows: Axes, ones: Axes) -> Axes:
    """Add axes of size 1 to the rows: in their own places, unless the rows are permuted."""
    return tuple(sorted(rows + ones)) if list(rows) == sorted(rows) else ones + rows


def matching_groups(old: Shape, new: Shape) -> list[tuple[Axes, Axes]] | None:
    """Cut both shapes into the shortest runs of axes that hold the same elements."""
    left, right = (deque(a for a, size in enumerate(shape) if size != 1) for shape in (old, new))
    groups = []
    while left and right:
        olds, news = [left.popleft()], [right.popleft()]
        while (a := ir.product(old[i] for i in olds)) != (b := ir.product(new[i] for i in news)):
            fixed = isinstance(a, int) and isinstance(b, int)
            old_is_shorter = a < b if fixed else exact_quotient(b, a) is not None
            run, pending = (olds, left) if old_is_shorter else (news, right)
            if not pending:
                return None
            run.append(pending.popleft())
        groups.append((tuple(olds), tuple(news)))
    return None if left or right else groups
