"""Why a step is no GEMM's epilogue, and what would make it one."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from coda_algebra import ir
from coda_algebra.ir import Node
from coda_algebra.ir.steps import running_max, viewed
from coda_algebra.planner.joint import Joint
from coda_algebra.planner.placement import Placement, Slot
from coda_algebra.planner.roles import STATISTICS, Roles, in_rows
from coda_algebra.proofs.footprints import MAX_GROUP


def why_torch(roles: Roles, nodes: Iterable[Node]) -> str:
    """The reason for a step that leaves these ops to PyTorch."""
    wide = "the product is not in 16 bits like the region's others; in their dtype it fuses"
    return "; ".join(dict.fromkeys(wide if x in roles.slow else _why_foreign(x) for x in nodes))


def _why_foreign(node: Node) -> str:
    if node.op == "matmul":
        return "the product is batched, or its width varies; a product with a weight matrix fuses"
    if node.op == "gather":
        return "it reads columns chosen by data; picking one given label per row fuses"
    if not node.inputs or viewed(node).op in ("const", "iota"):
        return "it is made from no tensor, so there is no pass over memory to save"
    if not in_rows(node) or not all(in_rows(x) for x in node.inputs if x.rank):
        return "its width varies, or it is not laid out by token; ops on fixed-width rows fuse"
    if 0 in (node.attrs[0] if node.op in ("sum", "max") else node.attrs[:1]):
        return "it mixes rows; of such ops, only a sum over all tokens fuses"
    return f"it mixes columns further apart than {MAX_GROUP}; whole rows and narrower groups fuse"


def why_rows(placement: Placement, slot: Slot, nodes: Sequence[Node], joint: Joint) -> str:
    """The reason for a row kernel that stores these nodes."""
    roles = placement.roles
    if not roles.patched.isdisjoint(nodes):
        return (
            "it replaces the label's element of each row once the row's sum is known, and makes"
            " no pass over the logits; there is nothing more to fuse"
        )
    if any(_is_gradient_of_logits(roles, joint, node) for node in nodes):
        given = f", given {' and '.join(joint.lacks)}" if joint.lacks else ""
        return (
            "it turns logits into their gradient, which needs the sum over each whole row; a plain"
            " cross-entropy, with at most a scale, a soft cap or a frozen bias on its logits, is"
            f" spared this pass{given}"
        )
    if all(roles.base(node).op == "input" for node in nodes):
        return "it casts an input for a GEMM; an input in the GEMM's dtype needs no pass"
    needs = [roles.needs[node] for node in nodes]
    makers = (placement.slots[placement.home[x]] for need in needs for x in need.near)
    if not any(maker.backward == slot.backward for maker in makers):
        return (
            "it starts from values in memory, which no GEMM of this region holds in registers;"
            " compiling it together with the GEMM that makes them would fuse it"
        )
    if any(roles.role[x] in STATISTICS for need in needs for x in need.far):
        return (
            "it needs a statistic of whole rows or columns of a GEMM's result, which is"
            " complete only after that GEMM; a row scale that only feeds another GEMM fuses"
        )
    return "it combines tiles that no single GEMM holds; tiles of one shape and width fuse"


def _is_gradient_of_logits(roles: Roles, joint: Joint, node: Node) -> bool:
    """Whether the node has a head's shape, waits for a softmax's sum, and is part of no result."""
    if not any(map(running_max, roles.needs[node].far)):
        return False
    like_logits = any(node.shape == head.shape for head in joint.heads)
    return like_logits and node not in ir.topological(joint.results)
