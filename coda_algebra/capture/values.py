"""What Dynamo knows about each node in its graph: its call, its fake value and its memory."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils import _pytree as pytree


def example(node: fx.Node) -> Any:
    """Return the node's fake value, or None if it has none."""
    return node.meta.get("example_value")


def tensors(node: fx.Node) -> list[Tensor]:
    """Return the fake tensors in the node's value."""
    value = example(node)
    if isinstance(value, Tensor):
        return [value]
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, Tensor)]


def operands(node: fx.Node) -> list[fx.Node]:
    """Return the distinct arguments of a node that hold tensors."""
    return [argument for argument in node.all_input_nodes if tensors(argument)]


def storages(*nodes: fx.Node) -> set[int]:
    """Identify the memory of the nodes' tensors. Two values alias if they have some in common."""
    found = set()
    for tensor in (tensor for node in nodes for tensor in tensors(node)):
        try:
            found.add(tensor.untyped_storage()._cdata)
        except (RuntimeError, NotImplementedError):  # sparse and batched tensors have none
            found.add(id(tensor))
    return found


def is_plain(value: Any) -> bool:
    """Whether a fake value stands for a dense tensor that is of no subclass."""
    return type(value) is FakeTensor and value.layout == torch.strided


def is_trained(node: fx.Node) -> bool:
    """Whether any of the node's tensors requires a gradient."""
    return any(x.requires_grad for x in tensors(node))


def is_parameter(node: fx.Node) -> bool:
    value = example(node)
    return isinstance(value, torch.nn.Parameter) or getattr(value, "_is_param", False)


def is_pick(node: fx.Node) -> bool:
    """Whether a node takes one tensor out of another's tuple."""
    if node.target is not operator.getitem:
        return False
    return isinstance(example(node.all_input_nodes[0]), tuple | list)


def op_name(node: fx.Node) -> str:
    """Return the name of the function or method that a node calls."""
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "call")


def by_name(names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return a call's arguments by name, given the names of the positional ones."""
    return {**dict(zip(names, args, strict=False)), **kwargs}


def describe_as(node: fx.Node, value: Any, like: fx.Node) -> fx.Node:
    """Give a new node its fake value, and the line of the source that `like` comes from."""
    node.meta.update(example_value=value, stack_trace=like.meta.get("stack_trace"))
    return node


def insert_call(user: fx.Node, method: str, source: fx.Node, *constants: Any) -> fx.Node:
    """Call a method of the tensor `source` just ahead of `user`."""
    with user.graph.inserting_before(user):
        node = user.graph.call_method(method, (source, *constants))
    with example(source).fake_mode:
        value = getattr(example(source), method)(*constants)
    return describe_as(node, value, user)
