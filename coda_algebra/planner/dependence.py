"""What a value waits for: how many GEMMs, and which other values."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import NamedTuple

from coda_algebra import ir
from coda_algebra.ir import Node
from coda_algebra.ir.steps import is_column_statistic, is_over_rows, is_row_statistic


class Level(NamedTuple):
    gemms: int  # on the longest path to the value
    late: bool  # it also waits for a statistic of whole rows, so the last of them cannot hold it


AT_ONCE = Level(0, False)


class Levels(dict[Node, Level]):
    """The level of any node, worked out on demand."""

    def __missing__(self, root: Node) -> Level:
        for node in ir.topological([root], stop=self):
            if node not in self:
                level = max((self[x] for x in node.inputs), default=AT_ONCE)
                if node.op == "matmul":
                    level = Level(level.gemms + 1, False)
                self[node] = Level(level.gemms, level.late or is_row_statistic(node))
        return self[root]


def has_many_tokens(nodes: Iterable[Node]) -> bool:
    """Whether a value of one row is a vector that all tokens share, rather than the only token."""
    products = (node for node in nodes if node.op == "matmul" and not is_over_rows(node))
    return any(node.shape[0] != 1 for node in products)


def since_last_gemms(node: Node) -> list[Node]:
    """What a value is computed from, back to the nearest GEMMs and including them."""
    return ir.topological([node], stop=ir.Where(lambda x: x.op == "matmul"))


def descendants(sources: Collection[Node], nodes: Iterable[Node]) -> set[Node]:
    """The sources, and those of the (ordered) nodes that are computed from any of them."""
    found = set(sources)
    for node in nodes:
        if not found.isdisjoint(node.inputs):
            found.add(node)
    return found


def wide_values(heads: Collection[Node], nodes: Iterable[Node]) -> set[Node]:
    """The heads, and what is made of them with no reduction or product in between."""
    return descendants(heads, (node for node in nodes if not _narrows(node)))


def _narrows(node: Node) -> bool:
    return node.op in ("matmul", "gather") or is_row_statistic(node) or is_column_statistic(node)
