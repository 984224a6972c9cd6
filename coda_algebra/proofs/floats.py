"""How the two sides of a claim behave in bf16 and fp16, measured against float64."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from coda_algebra import ir
from coda_algebra.ir import Graph, ShapeError, tracing
from coda_algebra.ir.aten import Unsupported
from coda_algebra.ir.sizes import UndecidedSize, symbols_in
from coda_algebra.proofs.derivation import brief
from coda_algebra.proofs.errors import ClaimError, at_users_line
from coda_algebra.proofs.programs import Function
from coda_algebra.proofs.sampling import Sample, Sampler, largest_tensor, multiplications
from coda_algebra.proofs.specs import Signature
from coda_algebra.proofs.verdict import HALF_DTYPES, FloatReport, Measurement

MAX_ELEMENTS = 2**25
"""The largest tensor that a measurement may make, at sizes that the user gives."""

_DEFAULT_ELEMENTS = 2**19
_DEFAULT_PRODUCTS = 2**26
_WIDTH, _ROWS = 4096, 64
_OUTLIER, _MEAN = 2000.0, 100.0
_WORSE = 4.0
"""A side has lost accuracy if its error is this many times the other's, and the dtype's own."""


def _outlier_rows(x: Tensor) -> Tensor:
    """Every sixteenth row is large, as the residual stream is at a few tokens."""
    rows = x.reshape(-1, x.shape[-1]).clone()
    rows[::16] *= _OUTLIER
    return rows.reshape(x.shape)


SCENARIOS: dict[str, Callable[[Tensor], Tensor]] = {
    "normal inputs": lambda x: x,
    "outlier rows": _outlier_rows,
    "a large mean": lambda x: x + _MEAN,
}
"""What is done to the first real input. All reals start as standard normal."""


def measure_floats(
    signature: Signature, before: Function, after: Function, sizes: Mapping[str, int]
) -> FloatReport:
    """Run both functions on the CPU in each dtype and scenario."""
    sides = {"before": before, "after": after}
    sampler = Sampler(signature)
    chosen = _realistic_sizes(sampler, [_traced(side, signature) for side in sides.values()], sizes)
    base = sampler.sample(chosen)
    stressed = next((n for n, x in base.values.items() if x.is_floating_point() and x.ndim), None)
    measurements, findings = [], []
    for dtype in HALF_DTYPES:
        for scenario, change in SCENARIOS.items():
            sample = base.with_value(stressed, change(base.values[stressed])) if stressed else base
            rounded = {
                n: x.to(dtype) if x.is_floating_point() else x for n, x in sample.values.items()
            }
            errors = {label: _error(side, rounded) for label, side in sides.items()}
            measurements.append(Measurement(dtype, scenario, *errors.values()))
            for label, other in (("before", "after"), ("after", "before")):
                setting = f"in {HALF_DTYPES[dtype]} with {scenario}, `{label}`"
                if errors[label] == math.inf:
                    culprit = _first_overflow(sides[label], Sample(chosen, rounded))
                    findings.append(f"{setting} overflows{culprit}")
                elif errors[label] > _WORSE * max(errors[other], torch.finfo(dtype).eps):
                    comparison = f"{errors[label]:.1e} against {errors[other]:.1e}"
                    findings.append(f"{setting} loses accuracy: {comparison}")
    named = {str(symbol): size for symbol, size in chosen.items()}
    return FloatReport(named, tuple(measurements), tuple(findings))


def _traced(side: Function, signature: Signature) -> Graph | None:
    try:
        return side.trace(signature)
    except (Unsupported, UndecidedSize, ShapeError, RuntimeError):
        return None


def _realistic_sizes(
    sampler: Sampler, graphs: Sequence[Graph | None], given: Mapping[str, int]
) -> dict[Any, int]:
    """Widths as in a real model where the budget allows, keeping the first input's the longest."""
    known = {str(symbol) for symbol in sampler.symbols}
    if given.keys() - known or not all(isinstance(n, int) and n > 0 for n in given.values()):
        raise ClaimError(
            at_users_line(f"floats must give positive sizes for some of {sorted(known)}")
        )
    inputs = sampler.signature.nodes
    nodes = ir.topological([*inputs, *(x for graph in graphs if graph for x in graph.outputs)])
    width = symbols_in(inputs[0].shape[-1:]) if inputs else []
    rows = symbols_in(inputs[0].shape[:-1]) if inputs else []
    sizes = {s: given.get(str(s), _ROWS if s in rows else _WIDTH) for s in sampler.symbols}
    free = [symbol for symbol in sampler.symbols if str(symbol) not in given]

    def too_large() -> bool:
        work = multiplications(nodes, sizes)
        return work > _DEFAULT_PRODUCTS or largest_tensor(nodes, sizes) > _DEFAULT_ELEMENTS

    def priority(symbol: Any) -> float:
        return sizes[symbol] / (64 if width == [symbol] else 1)

    while too_large() and (shrinkable := [s for s in free if sizes[s] > 16]):
        sizes[max(shrinkable, key=priority)] //= 2
    while largest_tensor(nodes, sizes) > MAX_ELEMENTS:
        if not (shrinkable := [s for s in free if sizes[s] > 1]):
            raise ClaimError(
                at_users_line(f"floats needs tensors of at most {MAX_ELEMENTS:,} elements")
            )
        sizes[max(shrinkable, key=priority)] //= 2
    return sizes


def _error(side: Function, values: Mapping[str, Tensor]) -> float:
    """The worst row's relative error, against the same function on the same values in float64."""
    wide = {name: x.double() if x.is_floating_point() else x for name, x in values.items()}
    exact = side.run(Sample({}, wide))
    dtype = next((x.dtype for x in values.values() if x.is_floating_point()), torch.float32)
    with tracing.default_dtype(dtype), torch.enable_grad():
        rough = tracing.returned(side(*(values[name].clone() for name in side.names)))
    worst = 0.0
    for a, b in zip(rough, exact, strict=True):
        a, b = (torch.atleast_2d(torch.as_tensor(x).detach().double()) for x in (a, b))
        defined = b.isfinite()
        if not a[defined].isfinite().all():
            return math.inf
        error, size = (torch.where(defined, x, 0).norm(dim=-1) for x in (a - b, b))
        if size.numel():
            floor = size.median().clamp(min=torch.finfo(dtype).tiny)
            worst = max(worst, (error / torch.maximum(size, floor)).max().item())
    return worst


def _first_overflow(side: Function, sample: Sample) -> str:
    """Name the first traced value that is not finite."""
    nodes = tuple(ir.input(name, x.shape, x.dtype) for name, x in sample.values.items())
    graph = _traced(side, Signature(nodes, {}))
    if graph is None:
        return ""
    values: dict[ir.Node, Tensor] = dict(zip(nodes, sample.values.values(), strict=True))
    for node in ir.topological(graph.outputs):
        if node.op == "input" and node not in values:
            break
        if node not in values:
            values[node] = ir.apply(node, [values[x] for x in node.inputs])
            from_finite = node.inputs and all(values[x].isfinite().all() for x in node.inputs)
            if from_finite and not values[node].isfinite().all():
                return f" at {brief(node, graph.names)}"
    return ""
