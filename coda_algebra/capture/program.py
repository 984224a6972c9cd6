"""Dynamo's graph with the meaning and the effects of every call."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import SymInt, fx

from coda_algebra.capture.fragments import BOOKKEEPING, Fragment
from coda_algebra.capture.guards import (
    equate_factors,
    equate_operands,
    fix_module_constants,
    fix_widths,
)
from coda_algebra.capture.modes import calls_in_mode
from coda_algebra.capture.respelling import respell
from coda_algebra.capture.symbols import Symbols, size_of
from coda_algebra.capture.translation import Translator
from coda_algebra.capture.values import describe_as, example, is_pick, op_name, operands, storages
from coda_algebra.capture.writes import resolve_writes
from coda_algebra.ir.aten import Unsupported


@dataclass
class Program:
    graph: fx.Graph
    symbols: Symbols
    fragments: dict[fx.Node, Fragment] = field(default_factory=dict)
    changed: set[int] = field(default_factory=set)
    """Storages that are changed in place where another alias, or the caller, can see it."""
    settled: set[fx.Node] = field(default_factory=set)
    """Values that nothing writes to once they exist, such as a buffer that has been filled."""
    untracked: set[fx.Node] = field(default_factory=set)
    """The calls that run while autograd is off."""

    def returned(self) -> set[int]:
        """Return the storages that the graph hands to its caller."""
        return storages(*self.graph.output_node().all_input_nodes)

    def is_changed(self, *nodes: fx.Node) -> bool:
        """Whether any of these values is written in place where that can be seen."""
        return not self.changed.isdisjoint(storages(*nodes))

    def may_change(self, *nodes: fx.Node) -> bool:
        """Whether such a write can come after one of these values is read."""
        return self.is_changed(*(node for node in nodes if node not in self.settled))

    def is_visible_write(self, node: fx.Node) -> bool:
        return self.is_changed(*(operands(node)[i] for i in self.fragments[node].writes))

    def is_view(self, node: fx.Node) -> bool:
        """Whether a node's value shares memory with one of its operands."""
        return not storages(node).isdisjoint(storages(*node.all_input_nodes))

    def add(self, node: fx.Node, like: fx.Node, value: object, fragment: Fragment) -> fx.Node:
        """Describe a new node, which comes from the same line of the source as `like`."""
        self.fragments[node] = fragment
        return describe_as(node, value, like)

    def remove(self, node: fx.Node) -> None:
        """Erase a call if it is unused and has no effects, and then those that only it used."""
        stack = [node]
        while stack:
            node = stack.pop()
            fragment = self.fragments.get(node)
            if fragment and not node.users and not fragment.has_effects:
                stack += node.all_input_nodes
                del self.fragments[node]
                self.graph.erase_node(node)


def read(graph: fx.Graph, translate: Translator, visit: Callable[[fx.Node], None]) -> Program:
    """Translate every call. `visit` sees each one under the autocast and grad state it runs in."""
    fix_module_constants(graph)
    equate_factors(Symbols(graph))
    dropped = respell(graph)
    program = _translate(graph, translate, visit)
    if equate_operands(program.fragments):
        equate_factors(program.symbols)
        program = _translate(graph, translate, lambda node: None)
    if fix_widths(program.fragments, program.symbols):
        program = _translate(graph, translate, lambda node: None)
    _free_sizes_from_tensors(program)
    program.changed, program.settled = resolve_writes(graph, program.fragments, program.untracked)
    translated = [node for node, call in program.fragments.items() if call.result is not None]
    for node in reversed(dropped + translated):
        program.remove(node)
    return program


def _translate(graph: fx.Graph, translate: Translator, visit: Callable[[fx.Node], None]) -> Program:
    program = Program(graph, Symbols(graph))
    for node, fragment in calls_in_mode(graph):
        visit(node)
        program.fragments[node] = fragment or _fragment(node, program, translate)
        if not torch.is_grad_enabled():
            program.untracked.add(node)
    return program


def _fragment(node: fx.Node, program: Program, translate: Translator) -> Fragment:
    sources = operands(node)
    if _is_size(node) and (not sources or op_name(node) in ("size", "numel", "sym_size", "stride")):
        return BOOKKEEPING
    if is_pick(node):
        return Fragment(reason="it picks one result of a call")
    fragment = translate(node)
    sizes = [size for x in (*fragment.inputs, *fragment.nodes) for size in x.shape]
    if not program.symbols.know(sizes):
        return Fragment(reason="a size depends on the data", writes=fragment.writes)
    return fragment


def _is_size(node: fx.Node) -> bool:
    kinds = (int, float, SymInt, torch.SymFloat, torch.SymBool, torch.Size)
    return isinstance(example(node), kinds)


def _free_sizes_from_tensors(program: Program) -> None:
    """Compute `x.size()` from the symbols, so that `x` itself need not exist."""
    for node, fragment in list(program.fragments.items()):
        if fragment is not BOOKKEEPING or not operands(node):
            continue
        value = example(node)
        try:
            sizes = [size_of(s) for s in (value if isinstance(value, torch.Size) else [value])]
        except Unsupported:
            continue
        if program.symbols.know(sizes):
            with program.graph.inserting_before(node):
                arguments = [program.symbols.argument(size) for size in sizes]
            node.op, node.kwargs = "call_function", {}
            if isinstance(value, torch.Size):
                node.target, node.args = torch.Size, (arguments,)
            else:
                node.target, node.args = int, tuple(arguments)
