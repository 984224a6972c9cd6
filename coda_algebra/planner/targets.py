"""What a pass must store, whichever way its steps are arranged."""

from __future__ import annotations

from collections.abc import Sequence

from coda_algebra.ir import Node
from coda_algebra.planner.heads import widens
from coda_algebra.planner.placement import Placement, Target
from coda_algebra.planner.roles import STATISTICS, Role


def required(placement: Placement, nodes: Sequence[Node], results: Sequence[Target]) -> list[Target]:
    """The results, the operands of GEMMs, the reductions, and what is viewed or left to PyTorch.

    Those that an earlier pass has stored are left out.
    """
    roles, found = placement.roles, list(results)
    for node in nodes:
        role = roles.role[node]
        if role is Role.ACCUMULATOR:
            found += placement.operands(node)
        elif role not in (Role.TERM, Role.VIEW):
            for x in roles.operands(node):
                computed_in_place = x in roles.generated and not roles.is_read(x)
                if roles.is_read(x) or (role is Role.FOREIGN and not computed_in_place):
                    base = roles.base(x)
                    found += [Target(base, roles.precision[base])] * (base not in roles.kept)
        if role in STATISTICS:
            found.append(Target(node, None))
            if role is Role.COLUMN_STATISTIC or node in placement.merged:
                found.append(Target(node, roles.precision[node]))
    stored = {record.target for records in placement.records.values() for record in records}
    return [target for target in dict.fromkeys(found) if target not in stored]


def share_joins(
    placement: Placement, accumulators: Sequence[Node], targets: Sequence[Target]
) -> list[Target]:
    """Drop each GEMM operand that is a piece of a stored join: it is read from there."""
    roles, dropped = placement.roles, set()
    users = {target: node for node in accumulators for target in placement.operands(node)}
    for whole in targets:
        if whole.node.op != "cat" or whole.node.attrs != (1,) or whole not in users:
            continue
        start = 0
        for part in whole.node.inputs:
            piece = Target(roles.base(part), whole.dtype)
            readers = [node for node in accumulators if piece in placement.operands(node)]
            first = placement.after[whole.node].isdisjoint(readers)
            first = first and (part is piece.node or part.op == "reshape" and part.inputs[0] is piece.node)
            if readers and first and piece in targets and piece not in placement.inside:
                placement.inside[piece] = whole, start
                dropped.add(piece)
            start += part.shape[1]
    return [target for target in targets if target not in dropped]


def worth_recomputing(
    placement: Placement, accumulators: Sequence[Node], targets: Sequence[Target]
) -> dict[Target, Node]:
    """Wide operands that a backward epilogue can make again from tiles that it reads anyway."""
    roles, pinned = placement.roles, {}
    for user in accumulators:
        for operand in placement.operands(user):
            needs = roles.needs[operand.node]
            saved = placement.find(operand.node, len(placement.slots), operand.dtype)
            if not saved or roles.role[operand.node] is not Role.LOCAL or not needs.near:
                continue
            if not all(widens(product) for x in needs.near for product in roles.products(x)):
                continue
            for host in accumulators:
                fits = host.shape == operand.node.shape and user not in placement.after[host]
                others = (roles.needs[target.node] for target in targets)
                if fits and any(needs.near | {host} <= x.near and needs.far <= x.far for x in others):
                    pinned.setdefault(operand, host)
    return pinned
