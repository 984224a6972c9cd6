"""What a pass must store, whichever way its steps are arranged."""

from __future__ import annotations

from collections.abc import Sequence

from coda_algebra.ir import Node
from coda_algebra.planner.heads import widens
from coda_algebra.planner.locality import is_join
from coda_algebra.planner.placement import Placement, Target
from coda_algebra.planner.roles import STATISTICS, Role


def required(
    placement: Placement, nodes: Sequence[Node], results: Sequence[Target]
) -> list[Target]:
    """The results, the operands of GEMMs, the reductions, and what is viewed or left to PyTorch.

    Those that an earlier pass has stored are left out.
    """
    roles, found = placement.roles, list(results)
    stored = {record.target for records in placement.records.values() for record in records}
    provided = roles.kept & {target.node for target in (*results, *stored)}
    for node in nodes:
        role = roles.role[node]
        if role is Role.ACCUMULATOR:
            found += placement.operands(node)
        elif role not in (Role.TERM, Role.VIEW):
            for x in roles.operands(node):
                computed_in_place = x in roles.generated and not roles.is_read(x)
                if roles.is_read(x) or (role is Role.FOREIGN and not computed_in_place):
                    base = roles.base(x)
                    if base not in provided:
                        found.append(Target(base, roles.precision[base]))
        if role is Role.GUARD:
            found.append(Target(node, roles.precision[node]))
        if role in STATISTICS:
            found.append(Target(node, None))
            if role is Role.COLUMN_STATISTIC or node in placement.merged:
                found.append(Target(node, roles.precision[node]))
    return [target for target in dict.fromkeys(found) if target not in stored]


def saved_operands(
    placement: Placement, forward: Sequence[Node], backward: Sequence[Node]
) -> list[Target]:
    """The forward's tiles that the backward's GEMMs multiply."""
    role, earlier = placement.roles.role, set(forward)
    operands = _readers(placement, [x for x in backward if role[x] is Role.ACCUMULATOR])
    return [x for x in operands if x.node in earlier and role[x.node] is Role.LOCAL]


def pieces_of_joins(
    placement: Placement, accumulators: Sequence[Node], targets: Sequence[Target]
) -> dict[Target, tuple[Target, int]]:
    """The GEMM operands that can be read from a stored join, with the column where each starts."""
    readers = _readers(placement, accumulators)
    pieces: dict[Target, tuple[Target, int]] = {}
    for whole in targets:
        if not is_join(whole.node) or whole.node.rank != 2 or whole not in readers:
            continue
        roles, start = placement.roles, 0
        copied = set(map(roles.base, roles.needs[whole.node].far))  # the join reads these
        for part in whole.node.inputs:
            piece = Target(part.inputs[0] if part.op == "reshape" else part, whole.dtype)
            in_time = placement.after[whole.node].isdisjoint(readers.get(piece, ()))
            fits = piece.node.shape[:1] == part.shape[:1] and piece.node not in copied
            if piece in readers and piece in targets and in_time and fits:
                pieces.setdefault(piece, (whole, start))
            start += part.shape[1]
    wholes = {whole for whole, _ in pieces.values()}
    return {piece: place for piece, place in pieces.items() if piece not in wholes}


def recomputed_operands(
    placement: Placement,
    accumulators: Sequence[Node],
    targets: Sequence[Target],
    memory_price: float,
) -> dict[Target, Node]:
    """The backward's operands that an epilogue can make from forward tiles that it reads anyway.

    One that the forward has stored is made again if keeping it costs more than writing it, and if
    it is a widened one, since those are where the memory goes.
    """
    roles, pinned = placement.roles, dict[Target, Node]()
    others = [roles.needs[target.node] for target in targets]
    for operand, readers in _readers(placement, accumulators).items():
        near, far = roles.needs[operand.node]
        from_forward = near and near.isdisjoint(accumulators)
        if roles.role[operand.node] is not Role.LOCAL or not from_forward:
            continue
        wide = all(widens(product) for x in near for product in roles.products(x))
        if operand not in targets and (memory_price <= 1 or not wide):
            continue
        for host in accumulators:
            fits = host.shape == operand.node.shape and placement.after[host].isdisjoint(readers)
            if fits and any(near | {host} <= x.near and far <= x.far for x in others):
                pinned.setdefault(operand, host)
    return pinned


def rescaled_operands(placement: Placement, accumulators: Sequence[Node]) -> dict[Target, Node]:
    """A head's operand times the gradient's row scale, each with its own gradient's product.

    That product's epilogue has the same shape and scale, and is idle for most of its mainloop.
    """
    roles = placement.roles
    hosts = [x for x in accumulators if x.inputs[0] in roles.patched and x not in roles.kept]
    operands = (x for x in _readers(placement, accumulators) if x.node in roles.rescaled)
    return {x: host for x in operands for host in hosts if host.shape == x.node.shape}


def _readers(placement: Placement, accumulators: Sequence[Node]) -> dict[Target, list[Node]]:
    readers: dict[Target, list[Node]] = {}
    for node in accumulators:
        for operand in placement.operands(node):
            readers.setdefault(operand, []).append(node)
    return readers
