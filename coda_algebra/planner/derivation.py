"""A program being rewritten, with the record of how it came to be."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch

from coda_algebra import ir
from coda_algebra.ir import Graph, Node
from coda_algebra.ir.steps import rearranged
from coda_algebra.rules import Rewrite, Rule
from coda_algebra.rules.reals import without_casts

Stage = Mapping[Node, Rewrite]
"""One sweep: for some nodes of the program before it, what took their place."""

Rewriter = Callable[[Node, Node], Rewrite | None]
"""(a node of the program, the same op on its operands' replacements) -> its replacement."""


class Note(NamedTuple):
    """What the algebra leaves out about a value."""

    name: str = ""
    origin: str = ""
    dtype: torch.dtype | None = None  # what the user's program holds it in; a GEMM's operands'
    rules: tuple[Rule, ...] = ()  # that brought it about

    def filled(self, other: Note) -> Note:
        """This note, with its gaps filled from another."""
        rules = tuple(dict.fromkeys(self.rules + other.rules))
        return Note(
            self.name or other.name, self.origin or other.origin, self.dtype or other.dtype, rules
        )


class Notes(dict[Node, Note]):
    def __missing__(self, node: Node) -> Note:
        return Note()

    def add(self, node: Node, note: Note) -> None:
        self[node] = self[node].filled(note)


@dataclass(frozen=True)
class Derivation:
    """Values over the reals: every float is `REAL`, and casts between floats are gone."""

    outputs: tuple[Node, ...]
    notes: Notes
    excluded: frozenset[Rule] = frozenset()
    stages: tuple[Stage, ...] = ()

    @cached_property
    def nodes(self) -> list[Node]:
        return ir.topological(self.outputs)

    @cached_property
    def users(self) -> Mapping[Node, list[Node | None]]:
        """Each node's users, once per use. None stands for being an output."""
        users: dict[Node, list[Node | None]] = defaultdict(list)
        for node in self.nodes:
            for operand in node.inputs:
                users[operand].append(node)
        for node in self.outputs:
            users[node].append(None)
        return users

    def sweep(self, rewriter: Rewriter) -> Derivation:
        """Offer every node to the rewriter once, operands first."""
        new: dict[Node, Node] = {}
        stage: dict[Node, Rewrite] = {}
        notes = Notes()
        for node in self.nodes:
            result = rebuilt = ir.rebuild(node, [new[x] for x in node.inputs])
            note = self.notes[node]
            notes.add(rebuilt, note if rebuilt.op != "const" else Note())
            rewrite = rewriter(node, rebuilt)
            if rewrite is not None and rewrite.rule not in self.excluded:
                stage[node], result = rewrite, rewrite.result
                self._annotate(notes, rebuilt, rewrite)
            new[node] = result
        if not stage:
            return self
        outputs = tuple(new[node] for node in self.outputs)
        return replace(self, outputs=outputs, notes=notes, stages=(*self.stages, stage))

    def exhaust(self, strategy: Callable[[Derivation], Rewriter]) -> Derivation:
        """Sweep until nothing changes."""
        current = self
        for _ in range(len(self.nodes) + 1):  # a sweep moves each op by at least one place
            swept = current.sweep(strategy(current))
            if swept.outputs == current.outputs:
                return current
            current = swept
        raise RuntimeError("its rewrites do not come to an end")

    def _annotate(self, notes: Notes, before: Node, rewrite: Rewrite) -> None:
        """Hand a replaced node's note on to the nodes that the rule made."""
        made = [x for x in ir.topological([rewrite.result], stop=notes) if x not in notes]
        note, product = notes[before], None
        for node in (x for x in made if x.inputs):
            if node.op == "matmul":
                product = product or next(x for x in _breadth_first(before) if x.op == "matmul")
                notes.add(node, Note(dtype=notes[product].dtype, rules=notes[product].rules))
            notes.add(node, Note(origin=note.origin, rules=(*note.rules, rewrite.rule)))
        notes.add(rewrite.result, note)
        if (core := rearranged(rewrite.result)) in made:
            notes.add(core, note)


def _breadth_first(node: Node) -> Iterable[Node]:
    queue, seen = [node], {node}
    for current in queue:
        yield current
        queue += [x for x in current.inputs if x not in seen]
        seen.update(current.inputs)


def over_the_reals(graph: Graph) -> Derivation:
    """Start a derivation. The dtypes that the casts stood for go into the notes."""
    real, notes = without_casts(graph.inputs + graph.outputs), Notes()
    users = Derivation(graph.outputs, notes).users
    for node, value in real.items():
        dtype = node.dtype
        casts = [x.dtype for x in users[node] if x and x.op == "cast" and x.dtype.is_floating_point]
        if node.inputs and node.op != "matmul" and casts and len(casts) == len(users[node]):
            # What is only ever used after rounding need not be kept more exactly.
            dtype = min(dtype, widest(casts), key=lambda x: x.itemsize)
        dtype = dtype if node.dtype.is_floating_point else node.dtype
        name = graph.names.get(node, node.attrs[0] if node.op == "input" else "")
        notes.add(value, Note(name, graph.origins.get(node, ""), dtype))
    for value in reversed(real.values()):
        notes.add(rearranged(value), Note(name=notes[value].name))
    return Derivation(tuple(real[node] for node in graph.outputs), notes)


def widest(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    """A dtype that can hold values of all the given ones."""
    first, *rest = dtypes
    for dtype in rest:
        first = torch.promote_types(first, dtype)
    return first
