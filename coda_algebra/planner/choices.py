"""Where users' rules apply: at each place where they lower the predicted time."""

from __future__ import annotations

from collections.abc import Callable, Collection

from coda_algebra.ir import Node
from coda_algebra.planner.costs import pass_cost
from coda_algebra.planner.derivation import Derivation
from coda_algebra.planner.region import Schedule
from coda_algebra.rules import Declared, Rewrite

Site = tuple[Declared, Node]


def sites(program: Derivation, rules: Collection[Declared]) -> list[Site]:
    """Every place where one of the rules matches."""
    return [(rule, node) for node in program.nodes for rule in rules if rule(node)]


def applied(program: Derivation, chosen: Collection[Site]) -> Derivation:
    rules = {node: rule for rule, node in chosen}

    def rewrite(node: Node, rebuilt: Node) -> Rewrite | None:
        return rules[node](rebuilt) if node in rules else None

    return program.sweep(rewrite)


def cheapest(candidates: list[Site], plan: Callable[[list[Site]], Schedule]) -> Schedule:
    """Try the sites one after another, and keep each that makes the schedule faster."""
    chosen: list[Site] = []
    best = plan(chosen)
    for site in candidates:
        trial = plan([*chosen, site])
        if _seconds(trial) < _seconds(best):
            best, chosen = trial, [*chosen, site]
    return best


def _seconds(schedule: Schedule) -> float:
    passes = schedule.forward, schedule.backward
    return sum(pass_cost(pass_, schedule.region.example_sizes).seconds for pass_ in passes)
