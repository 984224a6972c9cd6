"""A successful proof as steps that a person can follow."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

from coda_algebra import ir
from coda_algebra.ir import Graph, Node
from coda_algebra.proofs.algebra.display import show
from coda_algebra.proofs.algebra.elements import Elements
from coda_algebra.proofs.algebra.factoring import reduced
from coda_algebra.proofs.algebra.indices import Region
from coda_algebra.proofs.algebra.terms import Poly
from coda_algebra.proofs.algebra.vanishing import numerator
from coda_algebra.proofs.algebra.walk import Index
from coda_algebra.proofs.verdict import Step

_MAX_REGIONS = 2
_MAX_INTERMEDIATES = 4
_MAX_LENGTH = 200


def brief(node: Node, names: Mapping[Node, str]) -> str:
    """A node as a formula of one line, in the user's names."""
    text = ir.formula(node, names, terse=True)
    return text if len(text) <= _MAX_LENGTH else text[: _MAX_LENGTH - 3] + "..."


def distinct_names(graphs: Sequence[Graph]) -> dict[Node, str]:
    """The user's names that stand for one value only, in all the graphs."""
    named = {item for graph in graphs for item in graph.names.items()}
    uses = Counter([*(name for _, name in named), *(x.attrs[0] for x in graphs[0].inputs)])
    return {node: name for graph in graphs for node, name in graph.names.items() if uses[name] == 1}


def _equation(words: str, index: Index, value: Poly) -> Step:
    at = f" at [{', '.join(map(show, index))}]" if index else ""
    return Step(f"{words}{at} is", show(value), show(value, latex=True))


def _why_equal(left: Poly, right: Poly) -> str:
    rest = reduced(left - right)
    if not rest:
        return "so the difference is 0"
    if not numerator(rest):
        return "so the difference is 0 over a common denominator"
    tests = sorted(show(part.poly) for part in rest.parts if part.is_indicator and part.is_open)
    by_cases = f" and each case of {', '.join(tests[:3])} is taken in turn" if tests else ""
    return f"so the difference is 0 once sums over the same axis are gathered{by_cases}"


def steps(
    pair: tuple[Node, Node],
    pieces: Sequence[tuple[Region, tuple[Poly, Poly]]],
    elements: Elements,
    names: Mapping[Node, str],
) -> list[Step]:
    """The sums and named values on the way, both sides in normal form, and why they agree."""
    lines = [
        Step(f"let {name} stand for", brief(node, {}))
        for node, name in elements.unknowns.items()
        if node.inputs and node not in names
    ][:_MAX_INTERMEDIATES]
    labels = {**names, **elements.unknowns}
    on_the_way = {
        node: (index, value)
        for (node, index), value in elements.memo.items()
        if (node in names or node.op in ("matmul", "sum", "max"))
        and node not in (*pair, *elements.unknowns)
        and any(factor.bound for factor in value.parts)
    }
    for node in list(on_the_way)[-_MAX_INTERMEDIATES:]:
        lines.append(_equation(brief(node, labels), *on_the_way[node]))
    for region, (left, right) in pieces[:_MAX_REGIONS]:
        lines.append(_equation("the left side", region.position, left))
        if left == right:
            lines.append(Step("the right side has the same normal form"))
        else:
            lines.append(_equation("the right side", region.position, right))
            lines.append(Step(_why_equal(left, right)))
    if len(pieces) > _MAX_REGIONS:
        lines.append(Step(f"and likewise on {len(pieces) - _MAX_REGIONS} more ranges of indices"))
    return lines
