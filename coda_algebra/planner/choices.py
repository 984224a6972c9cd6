"""Where users' rules apply: at each place where they lower the predicted time."""

from __future__ import annotations

from collections.abc import Callable, Collection

from coda_algebra.ir import Node
from coda_algebra.planner.costs import pass_cost
from coda_algebra.planner.derivation import Derivation
from coda_algebra.planner.schedule import Schedule
from coda_algebra.planner.token_axes import in_row_form
from coda_algebra.rules import Declared, Rewrite

Site = tuple[Declared, Node]


def cheapest(
    program: Derivation, rules: Collection[Declared], plan: Callable[[Derivation], Schedule]
) -> Schedule:
    """Try the rules' matches one after another, and keep each that makes the schedule faster."""
    sites = [(rule, node) for node in program.nodes for rule in rules if rule(node)]
    chosen: list[Site] = []
    best = plan(program)
    for site in sites:
        trial = plan(in_row_form(_applied(program, [*chosen, site])))
        if _seconds(trial) < _seconds(best):
            best, chosen = trial, [*chosen, site]
    return best


def _applied(program: Derivation, sites: Collection[Site]) -> Derivation:
    rules = {node: rule for rule, node in sites}

    def rewrite(node: Node, rebuilt: Node) -> Rewrite | None:
        return rules[node](rebuilt) if node in rules else None

    return program.sweep(rewrite)


def _seconds(schedule: Schedule) -> float:
    sizes = schedule.region.example_sizes
    return sum(pass_cost(work, sizes).seconds for work in schedule.passes)
