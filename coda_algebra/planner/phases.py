"""A pass's nodes in three phases: before its loop, inside it, and after it."""

from __future__ import annotations

import enum
from collections.abc import Collection, Iterator, Sequence

from coda_algebra import ir
from coda_algebra.ir import Node
from coda_algebra.ir.steps import is_over_rows
from coda_algebra.planner.dependence import descendants, wide_values
from coda_algebra.planner.placement import Target
from coda_algebra.planner.roles import Role, Roles
from coda_algebra.rules.matching import is_row_vector


class Phase(enum.Enum):
    BEFORE = enum.auto()
    LOOP = enum.auto()
    AFTER = enum.auto()


class Phases:
    """The loop holds the heads' wide values, their users, and whatever lies between those."""

    def __init__(
        self,
        nodes: Sequence[Node],
        looped: Collection[Node],
        roles: Roles,
        results: set[Node],
        unrounded: Collection[Node],
    ) -> None:
        """`results` leave the loop in place of the products that they are made from.

        The products in `unrounded` leave it as they are summed, like those over the rows.
        """
        self.nodes, self.roles = nodes, roles
        self.heads = [node for node in nodes if node in looped]
        self.wide = wide_values(self.heads, nodes)
        self.later = descendants(self.heads, nodes)
        self.body = self._needed_for([x for x in nodes if not self.wide.isdisjoint((x, *x.inputs))])
        products = dict(self._products())
        self.totals = {node for node, over_rows in products.items() if over_rows}
        self.totals.update(x for x in self.body if roles.role[x] is Role.COLUMN_STATISTIC)
        finished = [node for node in nodes if node in results]
        unfinished = self._needed_for(finished)
        self.leaving = [
            Target(x, roles.working if over_rows or x in unrounded else roles.operand_dtype(x))
            for x, over_rows in products.items()
            if x not in unfinished
        ]
        """What the loop hands on as it is, with no further op fused into it."""
        self.leaving += [Target(x, roles.precision[x]) for x in (*finished, *self._losses())]
        self.body |= self._needed_for([target.node for target in self.leaving])

    def of(self, node: Node) -> Phase:
        if node in self.body:
            return Phase.LOOP
        return Phase.AFTER if node in self.later else Phase.BEFORE

    def of_target(self, target: Target) -> Phase:
        """A total over all chunks is rounded only once it is complete."""
        rounds = target.node in self.totals and target.dtype not in (None, self.roles.working)
        return Phase.AFTER if rounds else self.of(target.node)

    def statistics_at_edge(self) -> set[Node]:
        """The row statistics that the loop reads or makes. No partials may cross its edge."""
        touched = {x for node in self.body for x in (node, *self.roles.needs[node].far)}
        return {x for x in touched if self.roles.role[x] is Role.ROW_STATISTIC}

    def _needed_for(self, roots: Sequence[Node]) -> set[Node]:
        return self.later.intersection(ir.topological(roots))

    def _products(self) -> Iterator[tuple[Node, bool]]:
        """The accumulators made from wide values, and whether each multiplies over the rows."""
        for node in self.nodes:
            if self.roles.role[node] is Role.ACCUMULATOR and node not in self.wide:
                uses = [x for x in self.roles.products(node) if not self.wide.isdisjoint(x.inputs)]
                if uses:
                    yield node, is_over_rows(uses[0])

    def _losses(self) -> Iterator[Node]:
        """The per-row values that are summed afterwards. Unlike statistics, they can be masked."""
        role = self.roles.role
        for node in self.nodes:
            if role[node] is Role.COLUMN_STATISTIC and node in self.later and node not in self.body:
                (loss,) = node.inputs
                added = self._needed_for([loss]) - self.body
                if added and is_row_vector(loss) and all(role[x] is Role.LOCAL for x in added):
                    yield loss
