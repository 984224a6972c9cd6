"""A user's Python function as one side of a claim: how it is traced, and how it is run."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from coda_algebra.ir import Graph, Node, ShapeError, topological, tracing
from coda_algebra.ir.aten import Unsupported
from coda_algebra.ir.sizes import Size, UndecidedSize, always_at_most
from coda_algebra.ir.tracing.source import failure_position, quoted
from coda_algebra.proofs import signs
from coda_algebra.proofs.definedness import infer_signs
from coda_algebra.proofs.errors import ClaimError, at_users_line, explained
from coda_algebra.proofs.infinities import has_infinity
from coda_algebra.proofs.sampling import Sample
from coda_algebra.proofs.specs import Domain, Signature, parse_inputs


class Program(Protocol):
    """One side of a claim."""

    def trace(self, signature: Signature) -> Graph: ...

    def run(self, sample: Sample) -> Sequence[Tensor]: ...


class Function:
    """A Python function that takes the inputs by name or, failing that, in order."""

    def __init__(self, function: Callable[..., Any], names: Sequence[str]) -> None:
        if not callable(function):
            raise ClaimError(at_users_line(f"expected a function, got {function!r}"))
        self.function, self.names = function, list(names)
        self.by_name = _takes_names(function, self.names)

    def __call__(self, *tensors: Tensor) -> Any:
        if self.by_name:
            return self.function(**dict(zip(self.names, tensors, strict=True)))
        return self.function(*tensors)

    def trace(self, signature: Signature) -> Graph:
        """Errors get the user's line as a note."""
        try:
            return tracing.trace(self, signature.nodes, _Facts(signature))
        except Exception as error:
            error.add_note(f"  at {quoted(failure_position(error))}")
            raise

    def run(self, sample: Sample) -> Sequence[Tensor]:
        """Run in float64, on copies, since the function may write to its arguments."""
        with tracing.default_dtype(torch.float64), torch.enable_grad():
            result = self(*(sample.values[name].clone() for name in self.names))
            return [torch.as_tensor(leaf).detach() for leaf in tracing.returned(result)]


class _Facts(tracing.Facts):
    """What follows from the input specs."""

    def __init__(self, signature: Signature) -> None:
        self.signature = signature

    def is_positive(self, node: Node) -> bool:
        order = topological([node])
        if has_infinity(order):
            return False
        return infer_signs(order, self.signature.domains)[node] == signs.POSITIVE

    def is_index(self, node: Node, size: Size) -> bool:
        while node.op in ("reshape", "permute", "slice", "expand", "gather"):
            node = node.inputs[0]
        domain = self.signature.domain(node.attrs[0]) if node.op == "input" else Domain()
        return (
            domain.limit is not None and not domain.ignorable and always_at_most(domain.limit, size)
        )


def _takes_names(function: Callable[..., Any], names: list[str]) -> bool:
    """Names are used if they fit. Where only some do, taking the order would hide a typo."""
    try:
        signature = inspect.signature(getattr(function, "forward", function))
    except (TypeError, ValueError):
        return False
    try:
        signature.bind(**dict.fromkeys(names))
    except TypeError as error:
        parameters = list(signature.parameters)
        misplaced = any(n in parameters and parameters.index(n) != i for i, n in enumerate(names))
        try:
            signature.bind(*([] if misplaced else names))
        except TypeError:
            label = f"{getattr(function, '__name__', 'the function')}{signature}"
            raise ClaimError(at_users_line(f"{label} cannot take {names}: {error}")) from None
        return False
    takes_any = any(p.kind is p.VAR_POSITIONAL for p in signature.parameters.values())
    return set(names) <= set(signature.parameters) or not takes_any


def trace(
    function: Callable[..., Any], inputs: Mapping[str, str], dtype: torch.dtype = torch.float64
) -> Graph:
    """Trace a function into the IR at the symbolic sizes of its input specs.

    `trace(lambda x, r, w: (x * r) @ w, {"x": "M K", "r": "M 1", "w": "K N"})` gives a graph whose
    inputs are named as in the specs. Raises ClaimError if no one graph holds at all sizes.
    """
    signature = parse_inputs(inputs, dtype)
    try:
        return Function(function, signature.names).trace(signature)
    except (Unsupported, UndecidedSize, ShapeError) as error:
        raise ClaimError(explained(error)) from None
