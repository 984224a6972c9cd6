"""The rewrites that the planner may apply. Each is data, and is proved before its first use."""

from coda_algebra.rules import layout, reductions, row_form, row_scale, row_shift, softmax
from coda_algebra.rules.declared import Declared, RuleError, declared_rules, rule
from coda_algebra.rules.kinds import Identity, Law, Rewrite, Rule

RULES: tuple[Rule, ...] = tuple(
    dict.fromkeys(
        value
        for module in (row_scale, reductions, row_shift, softmax, layout, row_form)
        for value in vars(module).values()
        if isinstance(value, Rule)
    )
)

ROUTINE = frozenset(
    [
        row_form.row_form,
        layout.broadcast_last,
        layout.slice_through_map,
        layout.transposed_operands,
        layout.value_of_detach,
        row_scale.scale_of_move,
        row_scale.SCALE_OF_PRODUCT,
        row_scale.SCALE_OF_SUM,
        row_shift.CANCELLATION,
        reductions.rows_after_columns,
        reductions.SHIFT_CANCELS_FIRST,
        reductions.SHIFT_CANCELS_FIRST_IN_LOSS,
    ]
)
"""Rules so common that a printed plan does not list them."""

__all__ = [
    "ROUTINE", "RULES", "Declared", "Identity", "Law", "Rewrite", "Rule", "RuleError",
    "declared_rules", "rule",
]  # fmt: skip
