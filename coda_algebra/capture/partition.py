"""Cut a program into the calls that stay in PyTorch and the groups that become regions.

Calls that stay keep their order. A call with a meaning waits until one of those needs its value, or
has an effect; then it runs together with every waiting call that it is connected to. So a group
reaches from one attention to the next.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch import Tensor, fx

from coda_algebra import ir
from coda_algebra.capture.fragments import Fragment, is_weight_product
from coda_algebra.capture.program import Program
from coda_algebra.capture.symbols import elements, hint
from coda_algebra.capture.values import (
    example,
    is_parameter,
    is_pick,
    is_trained,
    operands,
    storages,
    tensors,
)
from coda_algebra.ir import Node

PREPARATION = "it prepares masks, tables or labels, and reads no activation or weight"
_BATCHED = "both operands change from one batch entry to the next, so neither is a weight"
_SCATTERS = "its gradient scatters several values into each row; picking one of each row fuses"
_FEWEST_OPS = 4  # in a row kernel with no GEMM beside it
_FEWEST_ELEMENTS = 1 << 22  # a shorter pass takes less time than the host needs to call a region


@dataclass(eq=False)
class Group:
    """Connected calls that can run as one, just ahead of the node `before`."""

    members: list[fx.Node] = field(default_factory=list)
    before: fx.Node | None = None


@dataclass
class Partition:
    groups: list[Group]
    reasons: dict[fx.Node, str]
    """Why each of the other calls stays in PyTorch."""


def partition(program: Program) -> Partition:
    """Also marks, in `program.changed`, the private writes that no region takes."""
    while True:
        reasons = _reasons_to_stay(program)
        groups = []
        for group in _connect(program, reasons):
            reason = _reason_not_to_fuse(group, program)
            if reason:
                reasons.update(dict.fromkeys(group.members, reason))
            else:
                groups.append(group)
        # A private write that stays in PyTorch does happen, so no reader may be moved across it.
        late = [
            n for n in reasons if program.fragments[n].writes and not program.is_visible_write(n)
        ]
        if not late:
            return Partition(groups, reasons)
        program.changed |= storages(*(operands(node)[0] for node in late))


def _holds_data(node: fx.Node) -> bool:
    """Whether an input of the graph is an activation or a weight."""
    return is_parameter(node) or any(
        x.is_floating_point() and (x.requires_grad or x.ndim >= 2) for x in tensors(node)
    )


def _reasons_to_stay(program: Program) -> dict[fx.Node, str]:
    reasons: dict[fx.Node, str] = {}
    fusible: set[fx.Node] = set()
    data = {node for node in program.graph.find_nodes(op="placeholder") if _holds_data(node)}
    for node in [node for node in program.graph.nodes if node in program.fragments]:
        fragment, sources = program.fragments[node], operands(node)
        follows_fusible = not fusible.isdisjoint(sources[:1])
        if data.intersection(sources) or _multiplies_by_weight(fragment):
            data.add(node)
        if tensors(node) and node not in data and not fragment.has_effects:
            reasons[node] = PREPARATION
        elif is_pick(node) and follows_fusible:
            fusible.add(node)
        elif fragment.result is None:
            reasons[node] = fragment.reason
        elif program.is_visible_write(node):
            reasons[node] = "it changes in place a tensor that is also seen elsewhere"
        elif program.is_view(node) and program.is_changed(node):
            reasons[node] = "it is a view of a tensor that is changed in place"
        elif not fragment.has_only_weight_products:
            reasons[node] = _BATCHED
        elif _scatters_its_gradient(node, fragment):
            reasons[node] = _SCATTERS
        elif _is_free_slice(node, fragment) and not follows_fusible:
            reasons[node] = PREPARATION
        else:
            fusible.add(node)
    return reasons


def _multiplies_by_weight(fragment: Fragment) -> bool:
    """Whether a call holds a true GEMM, and not just an outer product."""
    return any(is_weight_product(p) and p.inputs[0].shape[-1] != 1 for p in fragment.products)


def _scatters_its_gradient(node: fx.Node, fragment: Fragment) -> bool:
    """A region would compare every index with every position, and store each comparison."""
    picked = set(ir.topological(fragment.spread_picks))
    sources = (x for own, x in zip(fragment.inputs, operands(node), strict=False) if own in picked)
    return is_trained(node) and any(map(is_trained, sources))


def _is_free_slice(node: fx.Node, fragment: Fragment) -> bool:
    """Whether a call takes part of a table. Without a gradient, that costs PyTorch nothing."""
    if not (fragment.only_moves and fragment.uses("slice")):
        return False
    return not is_trained(node) and not is_parameter(operands(node)[0])


def _connect(program: Program, reasons: dict[fx.Node, str]) -> list[Group]:
    done: list[Group] = []
    waiting: dict[fx.Node, Group] = {}  # members, and the activations that they read
    position = {node: i for i, node in enumerate(program.graph.nodes)}

    def run(groups: list[Group], before: fx.Node) -> None:
        for group in dict.fromkeys(groups):
            group.members.sort(key=position.__getitem__)
            group.before = before
            done.append(group)
        for node in [node for node, group in waiting.items() if group.before]:
            del waiting[node]

    def wait(node: fx.Node) -> None:
        """Add a call to the waiting groups that share an activation with it, and merge those."""
        links = [x for x in operands(node) if not is_parameter(x) and reasons.get(x) != PREPARATION]
        linked = dict.fromkeys(waiting[x] for x in links if x in waiting)
        group, *others = linked or [Group()]
        for other in others:
            group.members += other.members
            waiting.update({x: group for x, owner in waiting.items() if owner is other})
        group.members.append(node)
        waiting.update(dict.fromkeys([*links, node], group))

    for node in program.graph.nodes:
        fragment = program.fragments.get(node)
        if fragment and node not in reasons:
            wait(node)
        elif node.op == "output" or (fragment and (fragment.ordered or fragment.writes)):
            run(list(waiting.values()), node)
        else:
            needed = [x for x in node.all_input_nodes if x in waiting]
            run([waiting[x] for x in needed if x in waiting[x].members], node)
    return done


def _reason_not_to_fuse(group: Group, program: Program) -> str:
    fragments = [program.fragments[node] for node in group.members]
    dtypes = {product.dtype for fragment in fragments for product in fragment.products}
    if not dtypes and not _deserves_row_kernel(group, program):
        return "no GEMM is next to it, and it is too little work for a kernel of its own"
    touched = (x for node in group.members for x in (node, *operands(node)))
    dtypes = dtypes or {x.dtype for node in touched for x in tensors(node)}
    on_gpu = tensors(group.members[0])[0].is_cuda
    if on_gpu and not dtypes & {torch.bfloat16, torch.float16}:
        return "the kernels take bfloat16 and float16: use autocast, or convert the model"
    return ""


def _deserves_row_kernel(group: Group, program: Program) -> bool:
    """Whether calls reduce fixed rows and do more, as a norm does, or make several long passes."""
    neighbours = {x for node in group.members for x in (*node.all_input_nodes, *node.users)}
    calls = [program.fragments[x] for x in neighbours if x in program.fragments]
    if not all(call.has_only_weight_products for call in calls):
        return False  # attention written out: its rows are as long as the sequence
    nodes = [x for node in group.members for x in program.fragments[node].nodes]
    work = [x for x in nodes if x.op not in ("const", "reshape", "permute")]
    is_norm = len(work) >= _FEWEST_OPS and any(map(_reduces_fixed_rows, work))
    return is_norm or _passes_saved(group, program) > 0


def _passes_saved(group: Group, program: Program) -> int:
    """Eager's passes over long tensors, less the kernel's own and a copy of each strided input.

    A map that repeats an operand is not vectorised in PyTorch, and takes as long as two.
    """
    working = (x for x in group.members if program.fragments[x].writes or not program.is_view(x))
    passes = [x for x in working if _is_long(x)]
    passes += [x for x in passes if any(map(_is_short_tensor, operands(x)))]
    read = {x for node in group.members for x in (node, *operands(node)) if _is_long(x)}
    if not all(_has_whole_lines(example(x)) for x in read):
        return 0
    return len(passes) - 1 - sum(not _is_in_order(example(x)) for x in read - {*passes})


def _is_long(node: fx.Node) -> bool:
    return isinstance(x := example(node), Tensor) and x.ndim > 1 and elements(x) >= _FEWEST_ELEMENTS


def _is_short_tensor(node: fx.Node) -> bool:
    return not _is_long(node) and any(x.ndim for x in tensors(node))


def _has_whole_lines(x: Tensor) -> bool:
    width = x.shape[-1]
    return isinstance(width, int) and width >= 32 and width % 8 == 0 and hint(x.stride(-1)) == 1


def _is_in_order(x: Tensor) -> bool:
    strides = [hint(x.stride(axis)) for axis in range(x.ndim) if hint(x.shape[axis]) > 1]
    return strides == sorted(strides, reverse=True)


def _reduces_fixed_rows(node: Node) -> bool:
    if node.op not in ("sum", "max") or node.rank < 2:
        return False
    return node.attrs[0] == (node.rank - 1,) and isinstance(node.inputs[0].shape[-1], int)
