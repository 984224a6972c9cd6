"""The one node type of the IR."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import torch

from coda_algebra.ir.sizes import Shape, format_shape

type Operand = Any
"""A node, or what `const` accepts: a Python number or a sympy expression of sizes."""

_INTERNED: weakref.WeakValueDictionary[tuple[Any, ...], Node] = weakref.WeakValueDictionary()
_INTERN_LOCK = threading.RLock()


class Node:
    """A tensor-valued expression. Immutable and interned: equal graphs are the same object.

    Make nodes with the builder functions of `coda_algebra.ir`, which check shapes. `attrs` is
    `(name,)` for `input`, `(value,)` for `const`, `(exponent,)` for `pow`, `(axes,)` for `sum`
    and `max`, `(order,)` for `permute`, `(axis, start, stop, step)` for `slice`, and `(axis,)`
    for `cat` and `gather`. It is empty for `iota`, `reshape`, `expand` and `cast`, which their
    `shape` or `dtype` describes.
    """

    __slots__ = ("__weakref__", "attrs", "dtype", "inputs", "op", "shape")
    _op_priority = 100.0  # sympy defers `size * node` to the node

    op: str
    inputs: tuple[Node, ...]
    attrs: tuple[Any, ...]
    shape: Shape
    dtype: torch.dtype

    def __new__(
        cls,
        op: str,
        inputs: tuple[Node, ...],
        attrs: tuple[Any, ...],
        shape: Shape,
        dtype: torch.dtype,
    ) -> Node:
        # A live node keeps its inputs alive, so their ids identify them for as long as needed.
        key = (op, tuple(map(id, inputs)), attrs, shape, dtype)
        with _INTERN_LOCK:
            node = _INTERNED.get(key)
            if node is None:
                node = _INTERNED[key] = super().__new__(cls)
                for field, value in zip(_FIELDS, (op, inputs, attrs, shape, dtype), strict=True):
                    object.__setattr__(node, field, value)
        return node

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("nodes are immutable")

    def __reduce__(self) -> tuple[Any, ...]:
        position = {node: i for i, node in enumerate(topological([self]))}
        return _last_of_rows, ([as_row(node, position) for node in position],)

    def __deepcopy__(self, memo: object) -> Node:
        return self

    def __repr__(self) -> str:
        detail = "".join(f" {attr}" for attr in self.attrs)
        return f"<{self.op}{detail}: {dtype_name(self.dtype)}{format_shape(self.shape)}>"

    @property
    def rank(self) -> int:
        """The number of axes."""
        return len(self.shape)

    def __add__(self, other: Operand) -> Node:
        return _call("add", self, other)

    def __radd__(self, other: Operand) -> Node:
        return _call("add", other, self)

    def __sub__(self, other: Operand) -> Node:
        return _call("sub", self, other)

    def __rsub__(self, other: Operand) -> Node:
        return _call("sub", other, self)

    def __mul__(self, other: Operand) -> Node:
        return _call("mul", self, other)

    def __rmul__(self, other: Operand) -> Node:
        return _call("mul", other, self)

    def __truediv__(self, other: Operand) -> Node:
        return _call("div", self, other)

    def __rtruediv__(self, other: Operand) -> Node:
        return _call("div", other, self)

    def __pow__(self, exponent: float | Fraction) -> Node:
        return _call("pow", self, exponent)

    def __matmul__(self, other: Node) -> Node:
        return _call("matmul", self, other)

    def __neg__(self) -> Node:
        return _call("neg", self)


_FIELDS = ("op", "inputs", "attrs", "shape", "dtype")


def _call(builder: str, *operands: Operand) -> Node:
    from coda_algebra.ir import build  # the builders are written in terms of Node

    node: Node = getattr(build, builder)(*operands)
    return node


def as_row(node: Node, position: Mapping[Node, int]) -> tuple[Any, ...]:
    """The node as plain data, with the positions of its operands in their place."""
    return node.op, [position[x] for x in node.inputs], node.attrs, node.shape, node.dtype


def from_rows(rows: Iterable[tuple[Any, ...]]) -> list[Node]:
    """Undo `as_row`, where positions count these rows."""
    nodes: list[Node] = []
    for op, inputs, attrs, shape, dtype in rows:
        nodes.append(Node(op, tuple(nodes[i] for i in inputs), attrs, shape, dtype))
    return nodes


def _last_of_rows(rows: Iterable[tuple[Any, ...]]) -> Node:
    return from_rows(rows)[-1]


@dataclass(frozen=True)
class Where:
    """The nodes that pass a test, as a container at which a walk can stop."""

    test: Callable[[Any], bool]

    def __contains__(self, node: object) -> bool:
        return self.test(node)


def topological(outputs: Iterable[Node], stop: Container[Node] = ()) -> list[Node]:
    """Return every node that the `outputs` need, operands first, in a deterministic order.

    Nodes in the container `stop` are listed, but what they are computed from is not.
    """
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(node, False) for node in reversed(list(outputs))]
    while stack:
        node, ready = stack.pop()
        if ready:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            if node not in stop:
                stack.extend((operand, False) for operand in reversed(node.inputs))
    return order


def dtype_name(dtype: torch.dtype) -> str:
    """Return a short name such as `bf16`."""
    name = str(dtype).removeprefix("torch.")
    return name.replace("bfloat", "bf").replace("float", "f").replace("int", "i")
