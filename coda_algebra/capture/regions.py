"""Turn the calls of a cut into a region for the planner."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
from torch import fx

from coda_algebra import ir
from coda_algebra.capture.boundary import Cut
from coda_algebra.capture.origins import origin, user_name
from coda_algebra.capture.program import Program
from coda_algebra.capture.symbols import shape_of
from coda_algebra.capture.tokens import generalize
from coda_algebra.capture.values import example, is_pick, operands
from coda_algebra.capture.zero_gradients import eager_links
from coda_algebra.ir import Node, Size
from coda_algebra.planner import Region


@dataclass(frozen=True, eq=False)
class Traced:
    """A region, and how it fits into the traced graph."""

    region: Region
    positions: tuple[int, ...]
    """For each output of the cut, its place among the region's. Equal values share one."""
    sizes: dict[sympy.Symbol, Size]
    """The region's symbols that no input shows as the size of an axis, in the graph's terms."""
    links: tuple[frozenset[int], ...]
    """For each output of the region, the inputs that eager's backward reaches from it."""


class Regions:
    """Builds the regions of one program. Cuts that make the same calls are built once."""

    def __init__(
        self, program: Program, arguments: Sequence[str], known: dict[Hashable, Traced]
    ) -> None:
        self.program, self.arguments, self.known = program, arguments, known

    def __call__(self, cut: Cut) -> Traced:
        index = {node: i for i, node in enumerate([*cut.inputs, *cut.members])}

        def wired(node: fx.Node) -> tuple[Any, ...]:
            meaning = node.args[1] if is_pick(node) else self.program.fragments[node]
            return meaning, *(index[source] for source in operands(node))

        calls = tuple(map(wired, cut.members))
        key = calls, tuple(map(index.get, cut.outputs)), self.requires_grad(cut)
        if key not in self.known:
            self.known[key] = self.build(cut)
        return self.known[key]

    def requires_grad(self, cut: Cut) -> tuple[bool, ...]:
        recorded = self.program.untracked.isdisjoint(cut.members)
        return tuple(recorded and example(node).requires_grad for node in cut.inputs)

    def build(self, cut: Cut) -> Traced:
        values: dict[fx.Node, Any] = {
            node: ir.input(f"x{i}", shape_of(example(node)), example(node).dtype)
            for i, node in enumerate(cut.inputs)
        }
        origins: dict[Node, str] = {}
        for node in cut.members:
            sources = [values[x] for x in operands(node)]
            if is_pick(node):
                values[node] = sources[0][node.args[1]]
                continue
            value = values[node] = self.program.fragments[node].apply(sources)
            for made in ir.topological(value if isinstance(value, tuple) else [value], sources):
                if made not in sources and made.op != "const":
                    origins.setdefault(made, origin(node))
        inputs = [values[node] for node in cut.inputs]
        outputs = list(dict.fromkeys(values[node] for node in cut.outputs))
        general = generalize(inputs, outputs)
        new = general.nodes
        graph = ir.Graph(
            tuple(new[node] for node in inputs),
            tuple(new[node] for node in outputs),
            {new[node]: name for node, name in self.names(values).items() if node in new},
            {new[node]: line for node, line in origins.items() if node in new and line},
        )
        examples = {
            s: self.program.symbols.traced_value([size]) for s, size in general.sizes.items()
        }
        shown = {size for node in graph.inputs for size in node.shape}
        links = dict.fromkeys(outputs, frozenset[int]())
        for node, reached in zip(cut.outputs, eager_links(cut, self.program), strict=True):
            links[values[node]] |= reached
        return Traced(
            Region(graph, self.requires_grad(cut), examples),
            tuple(outputs.index(values[node]) for node in cut.outputs),
            {symbol: size for symbol, size in general.sizes.items() if symbol not in shown},
            tuple(links.values()),
        )

    def names(self, values: dict[fx.Node, Any]) -> dict[Node, str]:
        """Give values the user's names, numbered where one is used again."""
        names: dict[Node, str] = {}
        for node, value in values.items():
            name = user_name(node, self.arguments)
            if name and isinstance(value, Node) and value not in names:
                names[value] = _unused(name, names.values())
        return names


def _unused(name: str, taken: Collection[str]) -> str:
    choice, count = name, 1
    while choice in taken:
        count += 1
        choice = f"{name}_{count}"
    return choice
