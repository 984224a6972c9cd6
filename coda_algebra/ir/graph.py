"""Programs made of nodes, and the ways to rebuild them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from coda_algebra.ir import build
from coda_algebra.ir.constants import exact
from coda_algebra.ir.node import Node, topological
from coda_algebra.ir.printing import format_graph
from coda_algebra.ir.sizes import Shape, Size, as_shape, replaced


@dataclass(frozen=True)
class Conduct:
    """What a traced function did that its nodes do not show."""

    structure: str = ""
    """The containers that it returned its outputs in."""
    path: Mapping[Any, str] = field(default_factory=dict)
    """The steps that it took through the user's code."""
    integers: tuple[Node, ...] = ()
    """The integer tensors that it computed. Other integer nodes only spell out an op's meaning."""
    depends_on_strides: bool = False
    """Whether it may act otherwise where its tensors are not contiguous."""
    dtypes: Mapping[Any, set[Any]] = field(default_factory=dict)
    """The dtypes that each of its PyTorch calls gave."""


@dataclass(frozen=True)
class Graph:
    """A function from `inputs` to `outputs`. The side tables take no part in equality."""

    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    names: Mapping[Node, str] = field(default_factory=dict, compare=False)
    """The user's names for values."""
    origins: Mapping[Node, str] = field(default_factory=dict, compare=False)
    """Where in the user's source each value was computed."""
    conduct: Conduct = field(default_factory=Conduct, compare=False)

    def __str__(self) -> str:
        return format_graph(self.inputs, self.outputs, self.names)


_BUILDER_NAMES = {"and": "logical_and", "or": "logical_or", "not": "logical_not"}


def rebuild(node: Node, inputs: Sequence[Node]) -> Node:
    """Return `node`'s op applied to other operands, through its builder."""
    if tuple(inputs) == node.inputs:
        return node
    match node.op:
        case "opaque":
            return Node(node.op, tuple(inputs), node.attrs, node.shape, node.dtype)
        case "cast":
            return build.cast(inputs[0], node.dtype)
        case "reshape":
            return build.reshape(inputs[0], node.shape)
        case "expand":
            return build.expand(inputs[0], node.shape)
        case "cat":
            return build.cat(inputs, *node.attrs)
        case "max":
            return build.max(inputs[0], node.attrs[0], first="first" in node.attrs)
    rebuilt: Node = getattr(build, _BUILDER_NAMES.get(node.op, node.op))(*inputs, *node.attrs)
    return rebuilt


def like(
    node: Node, inputs: Sequence[Node], shape: Shape | None = None, dtype: torch.dtype | None = None
) -> Node:
    """Like `rebuild`, but nothing is simplified, so it passes over no value that a step stores."""
    shape = node.shape if shape is None else shape
    return build.make(node.op, inputs, node.attrs, shape, dtype or node.dtype)


def substitute(outputs: Iterable[Node], mapping: Mapping[Node, Node]) -> tuple[Node, ...]:
    """Return the outputs with each key of `mapping` replaced by its value, all at once."""
    roots = tuple(outputs)
    new: dict[Node, Node] = {}
    for node in topological(roots, stop=mapping):
        new[node] = mapping.get(node) or rebuild(node, [new[x] for x in node.inputs])
    return tuple(new[node] for node in roots)


def resized(outputs: Iterable[Node], sizes: Mapping[Any, Size]) -> tuple[Node, ...]:
    """Return the outputs with size symbols replaced, by numbers or by other expressions."""
    roots = tuple(outputs)
    new: dict[Node, Node] = {}
    for node in topological(roots):
        shape = as_shape(replaced(size, sizes) for size in node.shape)
        attrs = tuple(replaced(attr, sizes) for attr in node.attrs)
        attrs = (exact(attrs[0]),) if node.op == "const" else attrs
        new[node] = build.make(node.op, [new[x] for x in node.inputs], attrs, shape, node.dtype)
    return tuple(new[node] for node in roots)
