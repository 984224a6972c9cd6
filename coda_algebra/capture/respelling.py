"""Respell calls that the IR cannot take as they are written, as equal ones that it can."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor, fx

from coda_algebra.capture.values import example, insert_call, is_plain


def respell(graph: fx.Graph) -> list[fx.Node]:
    """Edit the graph in place. Return the nodes that lost a user, and may now have none."""
    for node in graph.find_nodes(op="call_function", target=operator.getitem):
        _list_as_slice(node)
    joins = graph.find_nodes(op="call_function", target=torch.cat)
    return [part for node in joins for part in _drop_empty_parts(node)]


def _drop_empty_parts(node: fx.Node) -> list[fx.Node]:
    """The IR has no empty tensors, and joining one (an unfilled cache, say) can only promote."""
    parts: Any = node.args[0] if node.args else None
    if not isinstance(parts, list | tuple) or "out" in node.kwargs:
        return []
    empty = [x for x in parts if _is_empty(example(x))]
    kept = [x for x in parts if x not in empty]
    if not empty or not kept or not all(is_plain(example(x)) for x in parts):
        return []
    dtype = example(node).dtype
    promoted = [x if example(x).dtype == dtype else insert_call(node, "to", x, dtype) for x in kept]
    node.update_arg(0, promoted)
    return empty


def _is_empty(x: Tensor) -> bool:
    return any(isinstance(size, int) and size == 0 for size in x.shape)


def _list_as_slice(node: fx.Node) -> None:
    """`x[..., [2, 3], :]` is a copy of `x[..., 2:4, :]`."""
    source: Any = node.args[0]
    index = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
    lists = [item for item in index if not _keeps_axes(item)]
    if len(lists) != 1 or not _is_run(lists[0]) or not is_plain(example(source)):
        return
    run: Any = lists[0]
    as_slice = slice(run[0], run[-1] + 1 or None)
    sliced = tuple(as_slice if item is run else item for item in index)
    view = insert_call(node, "__getitem__", source, sliced)
    # A slice is cut short at the end of its axis, where a list is an error.
    if repr(example(view).shape) == repr(example(node).shape):
        node.target, node.args = torch.clone, (view,)
    else:
        node.graph.erase_node(view)


def _keeps_axes(item: Any) -> bool:
    return item is Ellipsis or item == slice(None)


def _is_run(item: Any) -> bool:
    """Whether an index is a list of consecutive integers."""
    if not isinstance(item, list) or not item or any(type(i) is not int for i in item):
        return False
    return list(item) == list(range(item[0], item[-1] + 1))
