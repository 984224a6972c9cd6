"""Whether an epilogue, and its backward, can be computed one tile of the GEMM at a time.

`local`: an output tile needs only the same tile of the accumulator, given tiles aligned to a fixed
group. `partial`: local values, plus associative reductions of them, which leave as per-tile
partials. `nonlocal`: anything else.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from coda_algebra import ir
from coda_algebra.ir import Node, ShapeError, Size
from coda_algebra.ir.aten import Unsupported
from coda_algebra.ir.sizes import UndecidedSize, exact_quotient
from coda_algebra.proofs import size_cases
from coda_algebra.proofs.algebra import indices
from coda_algebra.proofs.algebra.display import show
from coda_algebra.proofs.algebra.walk import Index, Steps, from_sympy, variables_of
from coda_algebra.proofs.algebra.workspace import GaveUp, Workspace
from coda_algebra.proofs.errors import ClaimError, at_users_line, explained
from coda_algebra.proofs.footprints import MAX_GROUP, Footprint, Footprints
from coda_algebra.proofs.programs import Function
from coda_algebra.proofs.specs import parse_inputs

Kind = Literal["local", "partial", "nonlocal"]
KINDS: tuple[Kind, ...] = ("local", "partial", "nonlocal")

_MANY_TILES = 2**20
_MAX_GROUPINGS = 32
_MAX_SIZE_CASES = 8


class Locality(NamedTuple):
    """The class of an epilogue."""

    kind: Kind
    group: Size = 1
    """Tiles must start at a multiple of this many columns: 2 for pairs, or a head's width."""
    reason: str = ""
    """If nonlocal: an output element, and the foreign tile that it needs."""
    row_group: Size = 1
    """Likewise for rows."""
    running: bool = False
    """Whether a reduction uses another one, so that partials are rescaled as they merge."""

    def __str__(self) -> str:
        sizes = {"rows": self.row_group, "columns": self.group}
        aligned = " and ".join(f"{n} {unit}" for unit, n in sizes.items() if n != 1)
        detail = self.reason or (aligned and f"with tiles aligned to {aligned}")
        return f"{self.kind}: {detail}" if detail else self.kind


def _severity(result: Locality) -> int:
    return KINDS.index(result.kind)


def classify(
    accumulator: Node, outputs: Node | Sequence[Node], given: Iterable[Node] = ()
) -> Locality:
    """Classify the nodes `outputs` as an epilogue of `accumulator`, whose last axis is columns.

    Values that do not depend on the accumulator, and those in `given`, count as loaded from
    memory. The answer has the smallest group that gives the best class.
    """
    roots = [outputs] if isinstance(outputs, Node) else outputs
    labelled = {f"output {i}" if len(roots) > 1 else "output": x for i, x in enumerate(roots)}
    return _classified(accumulator, labelled, set(given), {})


def classify_backward(
    accumulator: Node, outputs: Sequence[Node], wrt: Sequence[Node] | None = None
) -> Locality:
    """The worst class among the gradients of `wrt`, by default every input of the epilogue.

    The gradients are derived from the primitives, with the forward's merged statistics given.
    """
    order = ir.topological(outputs, {accumulator})
    active = _downstream(order, {accumulator})
    if any(node.op == "opaque" for node in active - {accumulator}):
        return classify(accumulator, outputs)
    sources = [accumulator, *(n for n in order if n.op == "input")] if wrt is None else wrt
    wanted = _downstream(order, {x for x in sources if x.dtype.is_floating_point})
    # What is computed apart from the accumulator is loaded, so its own backward runs elsewhere.
    operands = (
        x for node in order if node in active and node is not accumulator for x in node.inputs
    )
    loaded = [x for x in dict.fromkeys(operands) if x not in active and x in wanted]
    leaves = [x for x in (accumulator, *loaded) if x in wanted]
    holes = {
        x: ir.input(f"operand {i}", x.shape, x.dtype) for i, x in enumerate([accumulator, *loaded])
    }
    cut = ir.substitute(outputs, holes)
    cotangents = {ir.input(f"cotangent {i}", y.shape, y.dtype): y for i, y in enumerate(cut)}
    grads = ir.gradients(cut, list(cotangents), [holes[x] for x in leaves])
    # Adding the accumulator to its own gradient asks that the two lie in the same tile.
    labelled = {
        f"the gradient of {_name(x)}": grad + holes[x] if x is accumulator else grad
        for x, grad in zip(leaves, grads, strict=True)
        if grad is not None
    }
    # A cotangent lies where its output does, so an output that is out of place counts here too.
    placed = {
        f"the gradient of output {i}": c
        for i, c in enumerate(cotangents)
        if c.dtype.is_floating_point
    }
    result = _classified(
        holes[accumulator], labelled | placed, set(), cotangents, _name(accumulator)
    )
    repeated = any(_repeats(node) for node in ir.topological(loaded) if node in wanted)
    return result._replace(kind="partial") if repeated and result.kind == "local" else result


def _name(node: Node) -> str:
    return "acc" if node.op == "matmul" else ir.formula(node)


def _repeats(node: Node) -> bool:
    """Whether the node uses an operand's elements many times, so that its gradient is a sum."""
    spreads = node.op == "expand" or ir.is_elementwise(node.op)
    grown = any(x.shape != node.shape and x.op != "const" for x in node.inputs)
    return node.op in ("matmul", "gather") or (spreads and grown)


def _downstream(
    order: Sequence[Node], sources: set[Node], stop: Collection[Node] = ()
) -> set[Node]:
    found = set(sources)
    for node in order:
        if node not in stop and not found.isdisjoint(node.inputs):
            found.add(node)
    return found


def _classified(
    accumulator: Node,
    outputs: Mapping[str, Node],
    given: set[Node],
    cotangents: Mapping[Node, Node],
    name: str | None = None,
) -> Locality:
    if accumulator.rank < 2:
        raise ShapeError(
            f"the accumulator of a GEMM has rows and columns, but this is {accumulator}"
        )
    order = ir.topological([*outputs.values(), *cotangents.values()], {accumulator, *given})
    active = _downstream(order, {accumulator, *cotangents}, given)
    name = name or (accumulator.attrs[0] if accumulator.op == "input" else "acc")
    results = []
    for group in _groupings(accumulator, [node for node in order if node in active]):
        with Workspace(least_size=_MANY_TILES).active():
            walk = Footprints(accumulator, group, active, cotangents, name)
            found = [_of_output(walk, label, node) for label, node in outputs.items()]
        worst = max(found, key=_severity, default=Locality("local"))
        if worst.kind != "nonlocal":
            worst = Locality(worst.kind, group[-1], "", group[-2], walk.running)
        if worst.kind == "local":
            return worst
        results.append(worst)
    return min(results, key=_severity)


def _groupings(accumulator: Node, nodes: Sequence[Node]) -> list[tuple[Size, ...]]:
    """The group sizes that the epilogue's own reshapes and strides suggest, smallest first."""
    shapes = [node.shape for node in nodes if node.op == "reshape"]
    sizes = {ir.product(s[i:j]) for s in shapes for i in range(len(s)) for j in (i + 1, len(s))}
    sizes.update(node.attrs[3] for node in nodes if node.op == "slice")
    fixed = [size for size in sizes if isinstance(size, int) and 0 < size <= MAX_GROUP]
    sizes.update(math.lcm(a, b) for a, b in itertools.combinations(fixed, 2))
    sizes.update([2 * size for size in sizes if 2 in fixed])

    def cost(size: Size) -> tuple[int, str]:
        return (size, "") if isinstance(size, int) else (MAX_GROUP + len(str(size)), str(size))

    def fits(size: Size, extent: Size) -> bool:
        # A symbolic width is a fixed group only if the number of groups can grow.
        count = exact_quotient(extent, size) if size not in (0, 1, extent) else None
        bounded = size <= MAX_GROUP if isinstance(size, int) else not isinstance(count, int)
        return count is not None and bool(bounded)

    rows, columns = (
        [1, *sorted((size for size in sizes if fits(size, extent)), key=cost)]
        for extent in accumulator.shape[-2:]
    )
    leading = (1,) * (accumulator.rank - 2)
    return [(*leading, *group) for group in itertools.product(rows, columns)][:_MAX_GROUPINGS]


def _of_output(walk: Footprints, label: str, node: Node) -> Locality:
    rank = walk.accumulator.rank
    if node.rank > rank and node.shape[: rank - 1] == walk.accumulator.shape[:-1]:
        is_active = node in walk.active
        node = ir.reshape(node, (*node.shape[: rank - 1], ir.product(node.shape[rank - 1 :])))
        walk.active = {*walk.active, node} if is_active else walk.active

    def judged(index: Index) -> Steps:
        footprint = yield node, index
        fault = _fault(walk, node, index, footprint)
        if fault:
            return Locality(
                "nonlocal", reason=f"{label} at [{', '.join(map(show, index))}] {fault}"
            )
        merged = footprint.statistic is not None and not footprint.is_mixed
        return Locality("partial" if merged else "local")

    try:
        pieces = walk.run(walk.over(node.shape, (), judged))
    except (GaveUp, UndecidedSize) as error:
        return Locality("nonlocal", reason=f"{label} cannot be followed: {error}")
    return max((result for _, result in pieces), key=_severity, default=Locality("local"))


def _fault(walk: Footprints, node: Node, index: Index, footprint: Footprint) -> str:
    """Why an output element cannot be written by the tile that computes it."""
    if footprint.fault:
        return footprint.fault
    if footprint.waits_for:
        used = footprint.statistic or frozenset()
        spread = footprint.groups or walk.spread(node.shape, index, used) is not None
        return f"needs {footprint.waits_for}" if spread else ""
    for group, element in footprint.groups.items():
        used = variables_of(element)
        misplaced = walk.spread(node.shape, index, used) is not None
        shared_axes = range(node.rank) if node.rank == walk.accumulator.rank else ()
        for axis in shared_axes:
            count = exact_quotient(walk.accumulator.shape[axis], walk.group[axis])
            width = exact_quotient(node.shape[axis], count) if count else None
            if width:
                misplaced |= indices.divide(index[axis], from_sympy(width))[0] != group[axis]
        if misplaced:
            return f"needs the tile that holds {walk.named(element)}"
    return ""


@dataclass(frozen=True)
class LocalityReport:
    """The classes of an epilogue and of its derived backward."""

    of_forward: Locality
    of_backward: Locality

    @property
    def forward(self) -> Kind:
        return self.of_forward.kind

    @property
    def backward(self) -> Kind:
        return self.of_backward.kind

    def __str__(self) -> str:
        return f"forward is {self.of_forward}\nbackward is {self.of_backward}"

    __repr__ = __str__


def locality(epilogue: Callable[..., Any], inputs: Mapping[str, str]) -> LocalityReport:
    """Classify a PyTorch function as a GEMM epilogue. Its first input is the GEMM's output.

    `report.forward` and `report.backward` are each "local", "partial" or "nonlocal". The backward
    is the worst class among all the inputs' gradients, with merged statistics given. The answer is
    for large sizes, where the output spans many tiles.
    """
    signature = parse_inputs(inputs)
    if not signature.nodes or signature.nodes[0].rank < 2:
        raise ClaimError(at_users_line('the first input is the GEMM\'s output, such as "M N"'))
    function = Function(epilogue, signature.names)
    for attempt in itertools.count():
        try:
            accumulator, outputs = signature.nodes[0], function.trace(signature).outputs
            forward = classify(accumulator, outputs)
            return LocalityReport(forward, classify_backward(accumulator, outputs))
        except (UndecidedSize, Unsupported) as error:
            cases = size_cases.split(error) if isinstance(error, UndecidedSize) else []
            if not cases or attempt == _MAX_SIZE_CASES:
                unknown = Locality("nonlocal", reason=f"not known to be local: {explained(error)}")
                break
            signature = signature.resized(cases[0])
        except (RuntimeError, ValueError, TypeError, IndexError) as error:
            raise ClaimError(explained(error)) from error
    return LocalityReport(unknown, unknown)
