"""Every rule is proved, has a wrong twin that is refuted, and cannot be applied unproved."""

from dataclasses import replace

import pytest
import torch

from coda_algebra import ir
from coda_algebra.rules import RULES, Identity, layout, reductions, row_scale, row_shift, softmax
from coda_algebra.rules.instances import prove_instance
from coda_algebra.rules.kinds import variable
from coda_algebra.rules.matching import row_sum, width
from coda_algebra.rules.reductions import _max, _per_tile, _sum, _sum_exp

T, B = ir.symbol("T"), ir.symbol("B")

# The mistakes that a person would make.
TWINS = {
    row_scale.ROW_SCALE: lambda r, x, w: r**2 * (x @ w),
    row_scale.STATISTIC_TRANSFER: lambda r, x, d: row_sum(d * (r * x)),
    row_scale.SCALE_TO_THE_RIGHT: lambda r, x, y: ir.transpose(r * x) @ (r * y),
    row_scale.SCALE_TO_THE_LEFT: lambda r, x, y: ir.transpose(y) @ x,
    row_scale.STATISTIC_PAST_A_GEMM: lambda x, n, w, r=1: r * row_sum(x @ ir.transpose(w)),
    row_scale.COLUMN_SCALE: lambda g, x, d: (d @ x) * g**2,
    softmax.ESTIMATED_SHIFT: lambda x, m, c: m + ir.log(row_sum(ir.exp(x - c))),
    row_scale.SCALE_OF_PRODUCT: lambda r, x, y: r * (x * (r * y)),
    row_scale.SCALE_OF_SUM: lambda r, x, y: r * x + y,
    row_scale.MERGE_SCALES: lambda r, x, q: (r + q) * x,
    row_scale.OPERAND_SCALAR: lambda c, x, w: (x * c) @ (w * c),
    reductions.PARTIAL_SUMS: lambda x: _sum(ir.slice(x, 1, 0, T * B)),
    reductions.PARTIAL_MAXIMA: lambda x: _sum(_per_tile(_max, x)),
    reductions.BLOCK_LOGSUMEXP: lambda x: _sum(_per_tile(_sum_exp, x)),
    reductions.JOINED_SUMS: lambda x, y: row_sum(x + y) / 2,
    reductions.STEADY_LOGSUMEXP: lambda x, m: ir.detach(m) + ir.log(row_sum(ir.exp(x - m))),
    reductions.STEADY_LOG_SOFTMAX: lambda x, m: x - ir.detach(ir.logsumexp(x, 1)),
    reductions.SHIFT_CANCELS_FIRST: lambda x, m, t: (x - m) + t,
    reductions.SHIFT_CANCELS_FIRST_IN_LOSS: lambda x, m, t: (m - x) - t,
    row_shift.ROW_SHIFT: lambda x, w, t=0, g=1, r=1, b=0: r * ((x * g + t + b) @ w),
    row_shift.SHIFT_BEFORE_SCALE: lambda r, x, t: r * (x + t),
    row_shift.CANCELLATION: lambda x, y: x + y,
    row_shift.SHIFTED_SUM: lambda x, t: row_sum(x) + t,
    row_shift.SHIFTED_SQUARES: lambda x, t: row_sum(x**2) - t**2 * width(x),
    row_shift.NONNEGATIVE_SQUARES: lambda x: ir.maximum(row_sum(x**2), 1e-6),
    layout.TOKENS_FIRST: lambda w, x: ir.reshape(ir.transpose(x) @ ir.transpose(w), ("N", "M")),
}


def name(rule):
    return rule.name


@pytest.mark.parametrize("rule", RULES, ids=name)
def test_proved(rule):
    assert rule.verdict.status == "proved", rule.verdict
    assert rule.name in str(rule)


@pytest.mark.parametrize("rule", RULES, ids=name)
def test_wrong_twin_is_refuted_and_does_not_apply(rule):
    given = {}
    if isinstance(rule, Identity):
        twin, call = replace(rule, after=TWINS[rule]), [rule.statements[0][0]]
        given = rule.variables
    else:
        twin = replace(rule, rewrite=lambda *call: _columns_rolled(rule.rewrite(*call)))
        case = rule.cases()[0]
        call = case if isinstance(case, tuple) else [case]
    assert twin.verdict.status == "refuted", twin.verdict
    if "T*B" not in str(getattr(rule, "shapes", "")):  # the executors cut tiles, by no pattern
        assert rule(*call, **given) is not None and twin(*call, **given) is None


def _columns_rolled(x):
    """The first column in place of every other, or twice the value if there is just one."""
    return ir.expand(ir.slice(x, -1, 0, 1), x.shape) if x.shape[-1] != 1 else x * 2


def test_a_pattern_matches_either_order_but_only_its_shapes():
    r, x, w = variable("r", "M 1"), variable("x", "M 8"), variable("w", "8 4")
    assert row_scale.ROW_SCALE((x * r) @ w).result is r * (x @ w)
    assert row_scale.ROW_SCALE((x * variable("g", "1 8")) @ w) is None
    assert row_shift.SHIFTED_SUM(ir.sum(x + r, 0)) is None


def test_a_sum_over_heads_and_columns_matches_a_row_sum_but_one_over_a_head_does_not():
    x, t = variable("x", "M 4 8"), variable("t", "M 1 1")
    assert row_shift.SHIFTED_SUM(ir.sum(x + t, (1, 2))).result is row_sum(x) + t * 32
    assert row_shift.SHIFTED_SUM(ir.sum(x + t, 2)) is None


def test_a_use_reports_a_division_that_it_adds():
    x, d = variable("x", "M N"), variable("d", "M N")
    for r, safe in [(variable("r", "M 1"), False), (ir.rsqrt(row_sum(x**2) + 1), True)]:
        before = row_sum(d * x)
        after = row_scale.STATISTIC_TRANSFER(before, x=x, r=r).result
        verdict = prove_instance(before, after, set(ir.topological([r])), gradients=False)
        assert verdict and (not verdict.conditions) == safe


def test_picking_by_comparison_equals_gather():
    x, y = variable("x", "M N"), variable("y", "M 1", torch.int64)
    values = {"x": torch.randn(3, 5).double(), "y": torch.tensor([[4], [0], [2]])}
    node = ir.gather(x, y, 1)
    before, after = ir.evaluate([node, reductions.pick_by_comparison(node).result], values)
    assert torch.equal(before, after)


@pytest.mark.parametrize("rows", [ir.symbol("M") - 300, ir.symbol("B") * (ir.symbol("S") - 1)])
def test_a_use_is_proved_on_the_rows_that_a_slice_leaves(rows):
    x = ir.input("x", (rows, 1), torch.float64)
    before = ir.sum(ir.reshape(x, x.shape[:1]), 0)
    assert prove_instance(before, ir.reshape(ir.sum(x, 0), (1,)), (), gradients=False)
    assert not prove_instance(before, ir.reshape(ir.max(x, 0), (1,)), (), gradients=False)
