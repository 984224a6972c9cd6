"""Deciding whether IR nodes are equal: the entry point for rules and plans."""

from __future__ import annotations

import functools
import time
from collections.abc import Iterable, Mapping, Sequence

from coda_algebra import ir
from coda_algebra.ir import Graph, Node
from coda_algebra.proofs.algebra.workspace import share_of
from coda_algebra.proofs.definedness import infer_signs
from coda_algebra.proofs.prover import prove
from coda_algebra.proofs.refuter import Refuter, first_found
from coda_algebra.proofs.sampling import can_evaluate, run_graph
from coda_algebra.proofs.size_cases import Case, for_all_sizes
from coda_algebra.proofs.specs import Domain, Signature, parse_domain
from coda_algebra.proofs.verdict import Verdict

TIME_LIMIT = 10.0
"""Seconds after which the verdict is "unknown"."""
_PROOF_SHARE = 0.7


def prove_equal(
    lefts: Sequence[Node],
    rights: Sequence[Node],
    *,
    domains: Mapping[str | Node, str | Domain] | None = None,
    cuts: Iterable[Node] = (),
    names: Mapping[Node, str] | None = None,
    refute: bool = True,
    time_limit: float = TIME_LIMIT,
) -> Verdict:
    """Decide whether `lefts[i] == rights[i]` for each i, over the reals and for all sizes >= 1.

    Sizes may be symbols, sums and products of them (`T*B + R`), or large numbers: the proof never
    unrolls an axis. Casts between float dtypes and `detach` are identities. An `opaque` node is
    an unknown function of its inputs.

    `domains` maps inputs, or their names, to "positive", "nonnegative", "index V" or
    "index V or -100". The nodes in `cuts` are taken as fresh inputs that keep their inferred
    signs; products that both sides share are cut without being listed. `names` is for printing.

    If the proof fails and `refute` is set, the uncut graphs are searched for a counterexample,
    provided that they are small when their symbols are. Otherwise the verdict is "unknown".
    """
    deadline = time.monotonic() + time_limit
    if problem := shape_mismatch(lefts, rights):
        return Verdict("refuted", problem)
    known = {}
    for key, domain in (domains or {}).items():
        name = key.attrs[0] if isinstance(key, Node) else key
        known[name] = parse_domain(domain) if isinstance(domain, str) else domain
    roots, cut_domains = _cut([*lefts, *rights], list(cuts), known, names or {})

    def decide(case: Case) -> Verdict:
        nodes = ir.resized(roots, case) if case else roots
        resized = {name: domain.resized(case) for name, domain in cut_domains.items()}
        share = share_of(deadline, _PROOF_SHARE) if refute else deadline
        return prove(nodes[: len(lefts)], nodes[len(lefts) :], resized, share, names)

    verdict = for_all_sizes(decide)
    if verdict or not refute:
        return verdict
    every = ir.topological([*lefts, *rights])
    if not can_evaluate(every):
        return verdict
    inputs = {node.attrs[0]: Domain() for node in every if node.op == "input"}
    signature = Signature.of(every, inputs | known)
    left, right = (Graph(signature.nodes, tuple(side), names or {}) for side in (lefts, rights))
    runs = functools.partial(run_graph, left), functools.partial(run_graph, right)
    refuter = Refuter(signature, runs, (left, right), deadline)
    found = first_found(refuter.quickly, refuter.at_edges, refuter.thoroughly)
    return verdict if found is None else found


def shape_mismatch(lefts: Sequence[Node], rights: Sequence[Node]) -> str | None:
    """Say how the outputs differ in number or shape, if they do."""
    if len(lefts) != len(rights):
        return f"there are {len(lefts)} outputs before and {len(rights)} after"
    for number, (left, right) in enumerate(zip(lefts, rights, strict=True)):
        if left.shape != right.shape:
            shapes = [ir.format_shape(node.shape) for node in (left, right)]
            return f"output {number} has shape {shapes[0]} before and {shapes[1]} after"
    return None


def _cut(
    roots: list[Node], cuts: list[Node], domains: dict[str, Domain], names: Mapping[Node, str]
) -> tuple[Sequence[Node], dict[str, Domain]]:
    """Replace each cut by an input whose domain is its inferred sign."""
    cuts = [node for node in cuts if node.inputs]
    if not cuts:
        return roots, domains
    sign = infer_signs(ir.topological(cuts), domains)
    inputs = [node for node in ir.topological(roots, set(cuts)) if node.op == "input"]
    labels = ir.name_nodes([*inputs, *cuts], {x: names[x] for x in cuts if x in names})
    fresh = {node: ir.input(labels[node], node.shape, node.dtype) for node in cuts}
    return ir.substitute(roots, fresh), domains | {labels[x]: Domain(sign[x]) for x in cuts}
