"""Rules that do not always pay: the planner tries with and without, and predicts both times."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace

from coda_algebra import lower
from coda_algebra.ir import Node, Sizes
from coda_algebra.planner.costs import pass_cost, steps_with_loops
from coda_algebra.planner.derivation import Derivation
from coda_algebra.planner.schedule import Schedule
from coda_algebra.planner.token_axes import in_row_form
from coda_algebra.rules import Declared, Rewrite, layout

Site = tuple[Declared, Node]
Plan = Callable[[Derivation], Schedule]

_MANY = 16384  # along each axis of tokens, so that all counts get the same kernels
_CLEARLY = 0.98  # a smaller difference is within the error of a prediction


def fastest(usual: Schedule, other: Schedule | None = None) -> Schedule:
    """The usual one, unless the other is clearly faster."""
    sizes = dict.fromkeys(usual.region.example_sizes, _MANY)
    return other if other and _seconds(other, sizes) < _CLEARLY * _seconds(usual, sizes) else usual


def stacked_if_faster(program: Derivation, plan: Plan) -> Schedule:
    """Stacked gradients cost a copy where several kernels make the pieces of their operand."""
    stacked, rule = plan(program), layout.stacked_gemms
    steps = (step for step, _ in steps_with_loops(stacked.backward) if rule.name in step.rules)
    if not any(x and x.division for x in map(lower.refusal, steps)):
        return stacked
    return fastest(stacked, plan(replace(program, excluded=program.excluded | {rule})))


def cheapest(program: Derivation, rules: Collection[Declared], plan: Plan) -> Schedule:
    """Try users' rules' matches one after another, and keep each that makes the schedule faster."""
    sites = [(rule, node) for node in program.nodes for rule in rules if rule(node)]
    chosen: list[Site] = []
    best = plan(program)
    sizes = best.region.example_sizes
    for site in sites:
        trial = plan(in_row_form(_applied(program, [*chosen, site])))
        if _seconds(trial, sizes) < _seconds(best, sizes):
            best, chosen = trial, [*chosen, site]
    return best


def _applied(program: Derivation, sites: Collection[Site]) -> Derivation:
    rules = {node: rule for rule, node in sites}

    def rewrite(node: Node, rebuilt: Node) -> Rewrite | None:
        return rules[node](rebuilt) if node in rules else None

    return program.sweep(rewrite)


def _seconds(schedule: Schedule, sizes: Sizes) -> float:
    return sum(pass_cost(work, sizes).seconds for work in schedule.passes)
