"""A factor that is constant along each row moves through everything linear, GEMMs included."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace

from coda_algebra import ir
from coda_algebra.ir import Node
from coda_algebra.rules.kinds import Identity, Rewrite, law, variable
from coda_algebra.rules.matching import is_row_vector, row_sum


def _times(r: Node | None, x: Node) -> Node:
    return r * x if r else x


ROW_SCALE = Identity(
    name="row-scale commutation",
    effect="a norm's scale moves into the next GEMM's epilogue",
    before=lambda r, x, w: (r * x) @ w,
    after=lambda r, x, w: r * (x @ w),
    shapes={"r": "M 1", "x": "M K", "w": "K N"},
    needs_range=True,
)

STATISTIC_TRANSFER = Identity(
    name="statistic transfer",
    effect="a scale's gradient is read off the scaled result, which is stored anyway",
    before=lambda r, x, d: row_sum(d * x),
    after=lambda r, x, d: row_sum(d * (r * x)) / r,
    shapes={"r": "M 1", "x": "M N", "d": "M N"},
)

SCALE_TO_THE_RIGHT = Identity(
    name="row scale to the right operand",
    effect="in a sum over rows, a row scale may sit on either operand",
    before=lambda r, x, y: ir.transpose(r * x) @ y,
    after=lambda r, x, y: ir.transpose(x) @ (r * y),
    shapes={"r": "M 1", "x": "M N", "y": "M K"},
    needs_range=True,
)

SCALE_TO_THE_LEFT = replace(
    SCALE_TO_THE_RIGHT,
    name="row scale to the left operand",
    before=lambda r, x, y: ir.transpose(y) @ (r * x),
    after=lambda r, x, y: ir.transpose(r * y) @ x,
)

STATISTIC_PAST_A_GEMM = Identity(
    name="statistic past a GEMM",
    effect="a row's product with its gradient is the same on both sides of a GEMM",
    before=lambda x, n, w, r=None: row_sum(_times(r, x * (n @ w))),
    after=lambda x, n, w, r=None: _times(r, row_sum((x @ ir.transpose(w)) * n)),
    shapes={"r": "M 1", "x": "M N", "n": "M K", "w": "K N"},
    forms=("r x n w", "x n w"),
    needs_range=True,
)

COLUMN_SCALE = Identity(
    name="column-scale commutation",
    effect="a gain moves into the weight gradient's epilogue, so its product need not be saved",
    before=lambda g, x, d: d @ (x * g),
    after=lambda g, x, d: (d @ x) * g,
    shapes={"g": "1 K", "x": "M K", "d": "N M"},
)

SCALE_OF_PRODUCT = Identity(
    name="scale of a product",
    effect="a row scale is applied last",
    before=lambda r, x, y: (r * x) * y,
    after=lambda r, x, y: r * (x * y),
    needs_range=True,
)

SCALE_OF_SUM = Identity(
    name="scale of a sum",
    effect="terms with the same row scale share it",
    before=lambda r, x, y: r * x + r * y,
    after=lambda r, x, y: r * (x + y),
    needs_range=True,
)

MERGE_SCALES = Identity(
    name="merged scales",
    effect="two row scales become one",
    before=lambda r, x, q: (r * x) * q,
    after=lambda r, x, q: (r * q) * x,
)

OPERAND_SCALAR = Identity(
    name="scalar on an operand",
    effect="a constant factor moves before a GEMM, which can then add to another's accumulator",
    before=lambda c, x, w: (x @ w) * c,
    after=lambda c, x, w: (x * c) @ w,
    shapes={"c": "", "x": "M K", "w": "K N"},
    needs_range=True,
)


def past_gemms(node: Node, gradients: Container[Node]) -> Rewrite | None:
    """The gradients go into their GEMMs as they lie, and their row scales meet the other side."""
    rules = ROW_SCALE, SCALE_TO_THE_RIGHT, SCALE_TO_THE_LEFT, STATISTIC_PAST_A_GEMM
    return next(filter(None, (rule(node, lambda x, **_: x in gradients) for rule in rules)), None)


def scaled(node: Node) -> tuple[Node, Node] | None:
    """Return `(r, x)` if the node is `r * x`, with one `r` for each row of a wider `x`."""
    if node.op == "mul" and not is_row_vector(node):
        for r, x in (node.inputs, node.inputs[::-1]):
            if is_row_vector(r) and r.shape[0] == node.shape[0]:
                return r, x
    return None


def is_divisor(r: Node) -> bool:
    """Whether a scale is a negative power, and so is never zero."""
    r = r.inputs[0] if r.op == "reshape" else r
    return r.op == "pow" and r.attrs[0] < 0


def _column_moves() -> list[Node]:
    r, x, y = variable("r", "M 1"), variable("x", "M 2*H*D"), variable("y", "M N")
    heads = ir.reshape(r * x, ("M", "H", 2 * ir.symbol("D")))
    halves = ir.reshape(r, ("M", 1, 1)) * variable("z", "M H 2*D")
    sliced = [ir.slice(halves, 2, 0, "D"), ir.slice(r * x, 1, 1, x.shape[1], 2)]
    return [-(r * x), heads, *sliced, ir.cat([r * x, r * y], 1)]


@law("scale of a column move", _column_moves, needs_range=True)
def scale_of_move(node: Node) -> Node | None:
    """A row scale passes through negation, and through what only moves columns."""
    if node.op not in ("neg", "reshape", "slice", "cat") or node.rank < 2 or is_row_vector(node):
        return None
    parts = [part for part in map(scaled, node.inputs) if part]
    if len(parts) != len(node.inputs) or len({r for r, _ in parts}) != 1:
        return None
    if any(x.shape != whole.shape for (_, x), whole in zip(parts, node.inputs, strict=True)):
        return None
    r = parts[0][0]
    if node.shape[0] != r.shape[0] or node.attrs[:1] == (0,):
        return None
    column = ir.reshape(r, (r.shape[0],) + (1,) * (node.rank - 1))
    return column * ir.rebuild(node, [x for _, x in parts])
