"""The planner: assigns every op of a region to a GEMM's epilogue, or says why not."""

from coda_algebra.ir.steps import Loop, Pass, Step, unrolled
from coda_algebra.planner.options import Options
from coda_algebra.planner.pipeline import plan_region
from coda_algebra.planner.region import Region
from coda_algebra.planner.schedule import Schedule, Unfused

__all__ = [
    "Loop", "Options", "Pass", "Region", "Schedule", "Step", "Unfused", "plan_region", "unrolled",
]  # fmt: skip
