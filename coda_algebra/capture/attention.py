"""Give attention back its fast kernels.

Traced model code cannot look at a mask's values, so it spells causality out as a dense mask and
repeats grouped keys and values to match. Here each mask is examined once per call, or once per size
if nothing but sizes goes into it, and is dropped when it is causal or hides nothing.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor, fx
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.weak import WeakIdKeyDictionary

from coda_algebra import ir
from coda_algebra.capture.fragments import BOOKKEEPING, Fragment
from coda_algebra.capture.program import Program
from coda_algebra.capture.values import example, operands, shape_of, storages
from coda_algebra.ir.aten import Unsupported

Mask: TypeAlias = Tensor | bool | None
"""A mask as PyTorch takes it, or True for the causal one."""

_ATTENTION = scaled_dot_product_attention
_examined = WeakIdKeyDictionary()
_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


def is_attention(node: fx.Node) -> bool:
    return node.target in (_ATTENTION, attention)


def attention(query: Tensor, key: Tensor, value: Tensor, mask: Mask, **options: Any) -> Tensor:
    """Attend. Keys and values may have fewer heads than the queries."""
    repeats = query.shape[1] // key.shape[1]
    dense = isinstance(mask, Tensor)
    # Only the half-precision kernels without a mask read grouped heads on a GPU.
    if repeats > 1 and (dense or (query.is_cuda and (query.itemsize > 2 or query.shape[3] > 256))):
        key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
    return scaled_dot_product_attention(
        query,
        key,
        value,
        mask if isinstance(mask, Tensor) else None,
        is_causal=mask is True,
        enable_gqa=key.shape[1] != query.shape[1],
        **options,
    )


def _can_read(mask: Tensor) -> bool:
    return not mask.is_meta and not (mask.is_cuda and torch.cuda.is_current_stream_capturing())


def _examine(mask: Tensor) -> bool | None:
    """Return None for a mask that hides nothing, True for the causal one, and else False."""
    causal = torch.ones(mask.shape[-2:], dtype=torch.bool, device=mask.device).tril_()
    is_open, is_causal = torch.stack([mask.all(), (mask == causal).all()]).tolist()
    return None if is_open else is_causal


def simplified_mask(mask: Tensor) -> Mask:
    """Examine a mask once, even if it enters many graphs, as it does under checkpointing."""
    if not _can_read(mask):
        return mask
    version = object() if mask.is_inference() else mask._version
    if mask not in _examined or _examined[mask][0] != version:
        _examined[mask] = version, _examine(mask)
    verdict = _examined[mask][1]
    return mask if verdict is False else verdict


def _remembering(build: Callable[..., Tensor]) -> Callable[..., Mask]:
    """Wrap a function from sizes to a mask, so that it runs again only if the mask is needed."""
    verdicts: dict[tuple[int, ...], Mask] = {}

    def mask_for_sizes(*sizes: int) -> Mask:
        if sizes in verdicts:
            return build(*sizes) if verdicts[sizes] is False else verdicts[sizes]
        dense = build(*sizes)
        mask = simplified_mask(dense)
        if _can_read(dense):
            verdicts[sizes] = False if mask is dense else mask
        return mask

    return mask_for_sizes


def speed_up_attention(program: Program) -> None:
    simplify = functools.cache(functools.partial(_simplify, program))
    for node in list(program.fragments):
        if node.target is not _ATTENTION or program.fragments[node].ordered:
            continue
        given: dict[str, Any] = dict(zip(_ARGUMENTS, node.args, strict=False)) | dict(node.kwargs)
        query, key, value = (given.pop(name) for name in _ARGUMENTS[:3])
        mask, causal = given.pop("attn_mask", None), given.pop("is_causal", False)
        try:
            q, k, v = (shape_of(example(x)) for x in (query, key, value))
        except Unsupported:
            continue
        given.pop("enable_gqa", None)
        regular = len(q) == len(k) == 4 and k == v and q[0] == k[0] and q[1] != 1
        if not regular or not isinstance(causal, bool) or (mask and causal):
            continue
        before = node.all_input_nodes
        grouped = _before_repeat(key, program), _before_repeat(value, program)
        if len({example(x).shape[1] for x in grouped}) == 1:
            key, value = grouped
        if mask and _may_be_causal(mask, (q[2], k[2]), program):
            mask = simplify(mask)
        with program.graph.inserting_before(node):
            inputs = [_as_computed(x, node, program) for x in (query, key, value)]
        node.target, node.args, node.kwargs = attention, (*inputs, mask or causal or None), given
        for source in before:
            program.remove(source)


def _may_be_causal(mask: fx.Node, lengths: ir.Shape, program: Program) -> bool:
    spelled_out = example(mask).dtype == torch.bool and shape_of(example(mask))[-2:] == lengths
    return spelled_out and not program.changed & storages(mask)


def _as_computed(x: fx.Node, call: fx.Node, program: Program) -> fx.Node:
    """Make autocast's conversion explicit, so that the region before can store the narrow dtype."""
    value, dtype = example(x), example(call).dtype
    if value.dtype == dtype:
        return x
    wide = ir.input("#0", shape_of(value), value.dtype)
    with value.fake_mode:
        narrow = value.to(dtype)
    node = program.graph.call_method("to", (x, dtype))
    return program.add(node, call, narrow, Fragment((wide,), ir.cast(wide, dtype)))


def _before_repeat(repeated: fx.Node, program: Program) -> fx.Node:
    """Return the tensor that has each head of `repeated` once, or `repeated` if there is none."""
    chain, source = [], repeated
    batch, heads, *rest = shape = shape_of(example(repeated))
    while source in program.fragments and program.fragments[source].only_moves:
        chain.append(program.fragments[source])
        source, *others = operands(source)
        if others or program.changed & (storages(source) | storages(repeated)):
            break
        result = grouped = chain[-1].inputs[0]
        if grouped.rank != 4 or grouped.shape[1] == heads:
            continue
        for fragment in reversed(chain):
            result = fragment.apply([result])
        groups = grouped.shape[1]
        if grouped.shape == (batch, groups, *rest) and heads % groups == 0:
            spread = ir.expand(ir.unsqueeze(grouped, 2), (batch, groups, heads // groups, *rest))
            if result is ir.reshape(spread, shape):
                return source
    return repeated


def _simplify(program: Program, mask: fx.Node) -> fx.Node:
    """Return a node whose value is the simplified mask."""
    recipe = _recipe(mask, program)
    first_use = min(mask.users)
    with program.graph.inserting_before(first_use):
        if recipe is None:
            node = program.graph.call_function(simplified_mask, (mask,))
        else:
            node = program.graph.call_function(_remembering(recipe[0]), recipe[1])
    return program.add(node, mask, example(mask), Fragment(reason=BOOKKEEPING.reason))


def _recipe(mask: fx.Node, program: Program) -> tuple[fx.GraphModule, tuple[fx.Node, ...]] | None:
    """Return a function of sizes alone that builds the mask, if any does, and its arguments."""
    needed, stack = set(), [mask]
    while stack:
        node = stack.pop()
        if node not in needed:
            needed.add(node)
            stack += node.all_input_nodes
    sizes = tuple(node for node in program.symbols.nodes.values() if node in needed)
    graph = fx.Graph()
    copies = {node: graph.placeholder(node.name) for node in sizes}
    for node in sorted(needed.difference(sizes)):
        fragment = program.fragments.get(node)
        if fragment is None or fragment.has_effects or program.changed & storages(node):
            return None
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(copies[mask])
    return fx.GraphModule({}, graph), sizes
