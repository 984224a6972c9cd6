"""Give attention back its fast kernels.

They take no dense mask, and read grouped keys and values without their being repeated. Traced model
code builds the mask, and repeats the heads to match it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn.functional import scaled_dot_product_attention

from coda_algebra import ir
from coda_algebra.capture.fragments import Fragment
from coda_algebra.capture.masks import Mask, simplify
from coda_algebra.capture.program import Program
from coda_algebra.capture.symbols import shape_of
from coda_algebra.capture.values import by_name, example, insert_call, operands, storages
from coda_algebra.ir.aten import Unsupported

_ATTENTION = scaled_dot_product_attention
_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


def is_attention(node: fx.Node) -> bool:
    return node.target in (_ATTENTION, attention)


def attention(query: Tensor, key: Tensor, value: Tensor, mask: Mask, **options: Any) -> Tensor:
    """Attend. Keys and values may have fewer heads than the queries."""
    repeats = query.shape[1] // key.shape[1]
    if repeats > 1 and not _reads_grouped_heads(query, value, mask):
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


def _reads_grouped_heads(query: Tensor, value: Tensor, mask: Mask) -> bool:
    """Whether a fused kernel does. On a GPU, only those for narrow heads in half precision do."""
    width = query.shape[3]
    if isinstance(mask, Tensor) or value.shape[3] != width:
        return False
    return not query.is_cuda or (query.itemsize == 2 and width <= 256)


def speed_up_attention(program: Program) -> None:
    simplified = functools.cache(functools.partial(simplify, program))  # layers share their masks
    for node, fragment in list(program.fragments.items()):
        if node.target is _ATTENTION and not fragment.ordered:
            _speed_up(node, simplified, program)


def _speed_up(node: fx.Node, simplified: Callable[[fx.Node], fx.Node], program: Program) -> None:
    options = by_name(_ARGUMENTS, node.args, node.kwargs)
    query, key, value = (options.pop(name) for name in ("query", "key", "value"))
    mask, causal = options.pop("attn_mask", None), options.pop("is_causal", False)
    options.pop("enable_gqa", None)
    if not _is_regular(query, key, value) or not isinstance(causal, bool) or (mask and causal):
        return
    grouped = _before_repeat(key, program), _before_repeat(value, program)
    if len({example(x).shape[1] for x in grouped}) == 1:
        key, value = grouped
    if mask and _may_be_causal(mask, query, key, program):
        mask = simplified(mask)
    inputs = [_as_computed(x, node, program) for x in (query, key, value)]
    replaced = node.all_input_nodes
    node.target, node.args, node.kwargs = attention, (*inputs, mask or causal or None), options
    for source in replaced:
        program.remove(source)


def _is_regular(query: fx.Node, key: fx.Node, value: fx.Node) -> bool:
    """Whether each is batch x heads x tokens x width, with at most the keys' heads broadcast."""
    try:
        q, k, v = (shape_of(example(x)) for x in (query, key, value))
    except Unsupported:
        return False
    return len(q) == len(k) == len(v) == 4 and k[:3] == v[:3] and q[0] == k[0] and q[1] != 1


def _may_be_causal(mask: fx.Node, query: fx.Node, key: fx.Node, program: Program) -> bool:
    if example(mask).dtype != torch.bool or program.is_changed(mask):
        return False
    lengths = tuple(shape_of(example(x))[2] for x in (query, key))
    return shape_of(example(mask))[-2:] == lengths


def _as_computed(x: fx.Node, call: fx.Node, program: Program) -> fx.Node:
    """Make autocast's conversion explicit, so that the region before can store the narrow dtype.

    A value that the caller receives too, as in a cache, has to be stored as it is.
    """
    value, dtype = example(x), example(call).dtype
    if value.dtype == dtype or storages(x) & program.returned():
        return x
    node = insert_call(call, "to", x, dtype)
    wide = ir.input("#0", shape_of(value), value.dtype)
    program.fragments[node] = Fragment((wide,), ir.cast(wide, dtype))
    return node


def _before_repeat(repeated: fx.Node, program: Program) -> fx.Node:
    """Return the tensor that has each head of `repeated` once, or `repeated` if there is none."""
    chain, source = [], repeated
    batch, heads, *rest = shape = shape_of(example(repeated))
    while source in program.fragments and program.fragments[source].only_moves:
        chain.append(program.fragments[source])
        source, *others = operands(source)
        if others or program.is_changed(source, repeated):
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
