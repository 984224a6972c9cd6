"""From a region to its schedule."""

from __future__ import annotations

import functools
import warnings
from dataclasses import replace

import torch

from coda_algebra import ir
from coda_algebra.planner import cache, choices, dataflow, forward
from coda_algebra.planner.derivation import Derivation, over_the_reals
from coda_algebra.planner.fallback import unfused
from coda_algebra.planner.finishing import finished_in_place
from coda_algebra.planner.joint import with_backward
from coda_algebra.planner.names import named
from coda_algebra.planner.options import Options
from coda_algebra.planner.region import Region
from coda_algebra.planner.schedule import Schedule
from coda_algebra.planner.scheduling import scheduled
from coda_algebra.planner.sequences import summed_early
from coda_algebra.planner.token_axes import in_row_form
from coda_algebra.rules import RULES, declared_rules

_ROUNDINGS = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
"""The dtypes whose casts only round. A cast to a narrower float quantises, and must stay."""


def plan_region(region: Region, options: Options | None = None) -> Schedule:
    """Return the schedule of a region. Equal regions get the same object."""
    return _planned(region, options or Options(declared=declared_rules()))


@functools.lru_cache(maxsize=256)
def _planned(region: Region, options: Options) -> Schedule:
    if odd := {x for x in region.dtypes if x.is_floating_point or x.is_complex} - _ROUNDINGS:
        name = min(map(ir.dtype_name, odd))
        return unfused(region, f"it computes in {name}, which no kernel does")
    try:
        plan = functools.partial(fused, region, options)
        return cache.remembered(region, plan) if options == Options() else plan()
    except Exception as error:  # a fault of the planner must not stop training
        reason = f"the planner failed on this region ({type(error).__name__}: {error})"
        warnings.warn(f"coda_algebra: {reason}, so it runs unfused", stacklevel=2)
        return unfused(region, reason)


def fused(region: Region, options: Options) -> Schedule:
    """The best schedule found. Unlike `plan_region`, it raises if the planner is at fault."""

    def with_steps(program: Derivation) -> Schedule:
        program, checks = forward.picks(program)
        return replace(scheduled(region, with_backward(region, program), options), checks=checks)

    def planned(program: Derivation) -> Schedule:
        forms = forward.reparameterized(program, region.differentiable if region.trained else ())
        return choices.fastest(*(choices.stacked_if_faster(form, with_steps) for form in forms))

    half = torch.float16 in region.dtypes
    excluded = options.excluded | {rule for rule in RULES if rule.needs_range and half}
    program = in_row_form(replace(over_the_reals(region.graph), excluded=excluded))
    best = finished_in_place(summed_early(choices.cheapest(program, options.declared, planned)))
    if fault := next(dataflow.faults(best), None):
        raise RuntimeError(fault)
    return named(best)
