"""Running the user's real functions before a proof about their traces is accepted."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import torch
from torch import Tensor

from coda_algebra import ir
from coda_algebra.ir import Graph
from coda_algebra.ir.tracing.dtypes import ResultDtypes, mistyped
from coda_algebra.ir.tracing.paths import Path, departure, watched
from coda_algebra.proofs.errors import at_users_line
from coda_algebra.proofs.programs import Program
from coda_algebra.proofs.refuter import Refuter
from coda_algebra.proofs.sampling import Sample
from coda_algebra.proofs.verdict import Verdict

Call = tuple[Sequence[Tensor], Path, ResultDtypes]


def objection(
    sides: Sequence[Program], graphs: Sequence[Graph], refuter: Refuter
) -> Verdict | None:
    """None if real calls take the paths of the traces, and agree with them and with each other."""
    if refuter.is_small:
        return _on_samples(sides, graphs, refuter, list(refuter.sampler.ordinary()))
    if not any(graph.conduct.depends_on_strides for graph in graphs):
        shapes = _without_data(refuter)
        with torch.device("meta"):
            calls = [_call(side, shapes) for side in sides]
        if all(call and not _departure(call, g) for call, g in zip(calls, graphs, strict=True)):
            return None
    if samples := refuter.full_size_samples():
        return _on_samples(sides, graphs, refuter, samples)
    reason = (
        "the functions may depend on strides or act otherwise than their traces, and these sizes "
        "are too large to run; use symbols for them"
    )
    return Verdict("unknown", at_users_line(reason))


def _on_samples(
    sides: Sequence[Program], graphs: Sequence[Graph], refuter: Refuter, samples: Sequence[Sample]
) -> Verdict | None:
    tolerance = _tolerance(graphs)
    untried = set(range(len(sides)))
    for sample in samples:
        results, doubt = [], None
        for which, (side, graph) in enumerate(zip(sides, graphs, strict=True)):
            if call := _call(side, sample):
                untried.discard(which)
                results.append(call[0])
                if reason := _departure(call, graph):
                    doubt = reason
                elif not _matches_trace(call[0], graph, sample, tolerance):
                    reason = f"the trace does not match the function at the sizes {sample.sizes}"
                    doubt = at_users_line(reason)
        # Sides that disagree may do so by rounding alone, which the refuter can tell.
        suspect = doubt or not all(_close(results[0], x, tolerance) for x in results[1:])
        if suspect and refuter.is_small and (found := refuter.among([sample])) is not None:
            return found
        if doubt:
            return Verdict("unknown", doubt)
    failed = "a function fails on each real input that was tried"
    return Verdict("unknown", at_users_line(failed)) if untried else None


def _without_data(refuter: Refuter) -> Sample:
    sizes = refuter.sampler.distinct_sizes()
    values = {}
    for node in refuter.signature.nodes:
        shape = [ir.size_value(size, sizes) for size in node.shape]
        values[node.attrs[0]] = torch.empty(shape, dtype=node.dtype, device="meta")
    return Sample(sizes, values)


def _call(side: Program, sample: Sample) -> Call | None:
    """None where the function is not defined, as at an index out of range."""
    with contextlib.suppress(Exception), ResultDtypes() as dtypes, watched() as path:
        return side.run(sample), path, dtypes
    return None


def _departure(call: Call, graph: Graph) -> str | None:
    """How the call acts otherwise than its trace, whatever the values."""
    _, path, dtypes = call
    if line := departure(path, graph.conduct.path):
        return at_users_line("a real call takes another path than the trace", line)
    if line := mistyped(dtypes.found, graph.conduct.dtypes):
        return at_users_line("this op has no stated meaning for integers or booleans", line)
    return None


def _tolerance(graphs: Sequence[Graph]) -> float:
    """A generous bound on the rounding of the dtypes that are used."""
    nodes = ir.topological(node for graph in graphs for node in graph.outputs)
    dtypes = {node.dtype for node in nodes if node.dtype.is_floating_point}
    return float(30 * max((torch.finfo(dtype).eps for dtype in dtypes), default=1e-16) ** 0.5)


def _matches_trace(real: Sequence[Tensor], graph: Graph, sample: Sample, tolerance: float) -> bool:
    try:
        return _close(real, ir.evaluate(graph.outputs, sample.values, sample.sizes), tolerance)
    except (RuntimeError, IndexError):
        return False


def _close(lefts: Sequence[Tensor], rights: Sequence[Tensor], tolerance: float) -> bool:
    if [x.shape for x in lefts] != [x.shape for x in rights]:
        return False
    for a, b in zip(lefts, rights, strict=True):
        a, b = a.double(), b.double()
        scale = 1 + a.nan_to_num(0, 0, 0).abs().max() if a.numel() else 1
        if ((a - b).abs() > tolerance * scale)[a.isfinite() & b.isfinite()].any():
            return False
    return True
