"""A program being rewritten, with the record of how it came to be."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from coda_algebra import ir
from coda_algebra.ir import Graph, Node
from coda_algebra.ir.steps import rearranged
from coda_algebra.rules import Rewrite, Rule
from coda_algebra.rules.matching import by_distance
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

    @functools.cached_property
    def nodes(self) -> list[Node]:
        return ir.topological(self.outputs)

    @functools.cached_property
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
        note = notes[before]
        for node in (x for x in made if x.inputs):
            if node.op == "matmul":
                product = notes[next(x for x, _ in by_distance(before) if x.op == "matmul")]
                notes.add(node, Note(dtype=product.dtype, rules=product.rules))
            notes.add(node, Note(origin=note.origin, rules=(*note.rules, rewrite.rule)))
        notes.add(rewrite.result, note)
        if (core := rearranged(rewrite.result)) in made:
            notes.add(core, note)


def over_the_reals(graph: Graph) -> Derivation:
    """Start a derivation. The dtypes that the casts stood for go into the notes."""
    real, notes = without_casts(graph.inputs + graph.outputs), Notes()
    users = Derivation(graph.outputs, notes).users
    for node, value in real.items():
        name = graph.names.get(node, node.attrs[0] if node.op == "input" else "")
        notes.add(value, Note(name, graph.origins.get(node, ""), _held_dtype(node, users[node])))
    for value in reversed(real.values()):
        notes.add(rearranged(value), Note(name=notes[value].name))
    return Derivation(tuple(real[node] for node in graph.outputs), notes)


def _held_dtype(node: Node, users: Sequence[Node | None]) -> torch.dtype:
    """What is only ever used after rounding need not be kept more exactly."""
    if not node.inputs or node.op == "matmul" or not node.dtype.is_floating_point:
        return node.dtype
    casts = [x.dtype for x in users if x and x.op == "cast" and x.dtype.is_floating_point]
    if not casts or len(casts) != len(users):
        return node.dtype
    return min(node.dtype, widest(casts), key=lambda x: x.itemsize)


def widest(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    """A dtype that can hold values of all the given ones."""
    return functools.reduce(torch.promote_types, dtypes)
