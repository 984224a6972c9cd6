"""Dynamo's graph with the meaning and the effects of every call."""

from __future__ import annotations

import contextlib
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
from torch import SymInt, fx
from torch.amp import autocast_mode

from coda_algebra.capture.fragments import Fragment, Translator
from coda_algebra.capture.guards import equate_factors, fix_module_constants, fix_widths
from coda_algebra.capture.values import (
    Symbols,
    example,
    op_name,
    operands,
    size_of,
    storages,
    tensors,
)
from coda_algebra.ir.aten import Unsupported

BOOKKEEPING = Fragment(reason="it computes no tensor")
_SWITCH = Fragment(reason="it changes how later calls run", ordered=True)


@dataclass
class Program:
    graph: fx.Graph
    symbols: Symbols
    fragments: dict[fx.Node, Fragment] = field(default_factory=dict)
    changed: set[int] = field(default_factory=set)
    """Storages that are changed in place where another alias, or the caller, can see it."""
    untracked: set[fx.Node] = field(default_factory=set)
    """The calls that run while autograd is off."""

    def is_visible_write(self, node: fx.Node) -> bool:
        written = (operands(node)[i] for i in self.fragments[node].writes)
        return any(self.changed & storages(target) for target in written)

    def is_view(self, node: fx.Node) -> bool:
        """Whether a node's value shares memory with one of its operands."""
        return any(storages(node) & storages(source) for source in operands(node))

    def add(self, node: fx.Node, like: fx.Node, value: object, fragment: Fragment) -> fx.Node:
        """Describe a new node, which comes from the same line of the source as `like`."""
        node.meta.update(example_value=value, stack_trace=like.meta.get("stack_trace"))
        self.fragments[node] = fragment
        return node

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
    program = _translate(graph, translate, visit)
    if fix_widths(program.fragments, program.symbols):
        program = _translate(graph, translate, lambda node: None)
    _free_sizes_from_tensors(program)
    _find_changed_storages(program)
    for node, fragment in reversed(list(program.fragments.items())):
        if fragment.result is not None:
            program.remove(node)
    return program


def _calls_in_state(graph: fx.Graph) -> Iterator[tuple[fx.Node, Fragment | None]]:
    """Yield each call with the global state it runs in. Switches come with their fragment."""
    transforms = 0
    with contextlib.ExitStack() as restore:
        restore.enter_context(torch.set_grad_enabled(torch.is_grad_enabled()))
        autocasts: list[contextlib.ExitStack] = []
        for node in list(graph.nodes):
            if not node.op.startswith("call"):
                continue
            name = op_name(node)
            if node.target is autocast_mode._enter_autocast:
                autocasts.append(restore.enter_context(contextlib.ExitStack()))
                autocasts[-1].enter_context(torch.autocast(*node.args))
                yield node, BOOKKEEPING
            elif node.target is autocast_mode._exit_autocast:
                autocasts.pop().close()
                yield node, BOOKKEEPING
            elif node.target is torch._C._set_grad_enabled or name.startswith("set_autocast_"):
                _switch(node, restore)
                yield node, _SWITCH
            elif name == "_log_api_usage_once":
                yield node, BOOKKEEPING
            else:
                if name.endswith("crement_nesting") and "autocast" not in name:  # `torch.func`
                    transforms += 1 if name.endswith("increment_nesting") else -1
                yield node, _SWITCH if transforms else None


def _switch(node: fx.Node, restore: contextlib.ExitStack) -> None:
    assert callable(node.target)
    getter = {
        "set_autocast_enabled": "is_autocast_enabled",
        "set_autocast_dtype": "get_autocast_dtype",
    }
    if op_name(node) in getter:
        device = node.args[:-1]
        restore.callback(node.target, *device, getattr(torch, getter[op_name(node)])(*device))
    if op_name(node) in getter or node.target is torch._C._set_grad_enabled:
        node.target(*node.args)


def _translate(graph: fx.Graph, translate: Translator, visit: Callable[[fx.Node], None]) -> Program:
    program = Program(graph, Symbols(graph))
    for node, fragment in _calls_in_state(graph):
        visit(node)
        if node.target is torch.cat:
            _drop_empty_parts(node, program)
        program.fragments[node] = fragment or _fragment(node, program, translate)
        if not torch.is_grad_enabled():
            program.untracked.add(node)
    return program


def _drop_empty_parts(node: fx.Node, program: Program) -> None:
    """The IR has no empty tensors, and joining one (an unfilled cache, say) adds nothing."""
    parts = node.args[0] if node.args else None
    if isinstance(parts, list | tuple) and all(
        example(x).dtype == example(node).dtype for x in parts
    ):
        empty = [
            x for x in parts if any(type(size) is int and not size for size in example(x).shape)
        ]
        if 0 < len(empty) < len(parts):
            node.update_arg(0, [x for x in parts if x not in empty])
            for x in empty:
                program.remove(x)


def _fragment(node: fx.Node, program: Program, translate: Translator) -> Fragment:
    sources = operands(node)
    if _is_size(node) and (not sources or op_name(node) in ("size", "numel", "sym_size", "stride")):
        return BOOKKEEPING
    if node.target is operator.getitem and isinstance(example(node.args[0]), tuple | list):  # type: ignore[arg-type]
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


def _find_changed_storages(program: Program) -> None:
    """Tell visible writes from private ones such as `x += y`, which only make a new value."""
    position = {node: i for i, node in enumerate(program.graph.nodes)}
    aliases: dict[int, list[fx.Node]] = defaultdict(list)
    private: Counter[int] = Counter()
    for node in program.graph.nodes:
        fragment = program.fragments.get(node)
        for target in (operands(node)[i] for i in fragment.writes) if fragment else ():
            later = [user for user in target.users if position[user] > position[node]]
            others = {x for storage in storages(target) for x in aliases[storage]}
            visible = any(
                x not in program.fragments
                or program.fragments[x].ordered
                or (x is not target and any(position.get(u, 0) > position[node] for u in x.users))
                or any(program.fragments[u].ordered for u in x.users if u in program.fragments)
                for x in others
            )
            keeps_history = node in program.untracked and example(target).requires_grad
            if visible or keeps_history or not fragment or fragment.result is None:
                program.changed |= storages(target)
                continue
            private.update(storages(target))
            for user in later:
                user.replace_input_with(target, node)
        for storage in storages(node):
            aliases[storage].append(node)
    # A call that could not be followed still leaves its writes in the fakes' version counters.
    for storage, nodes in aliases.items():
        versions = (x._version for node in nodes for x in tensors(node) if not x.is_inference())
        if max(versions, default=0) > private[storage]:
            program.changed.add(storage)
