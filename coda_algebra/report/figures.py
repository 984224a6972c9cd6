"""Counts, bytes and times in words, for the text and for the picture."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from coda_algebra.ir.steps import Loop, viewed
from coda_algebra.planner import Schedule, costs
from coda_algebra.report.entries import Entry


def heading(number: int, schedule: Schedule, count: int) -> str:
    sizes = schedule.region.example_sizes
    words = [f"region {number}{times(count)}", *(f"{name} = {n}" for name, n in sizes.items())]
    if schedule.backward:
        made = [x for x in schedule.saved if viewed(x).op != "input"]
        split = {x for part in schedule.forward.steps if isinstance(part, Loop) for x in part.split}
        saved = sum(
            costs.elements(x, sizes) * (costs.SPLIT_BYTES if x in split else x.dtype.itemsize)
            for x in made
        )
        words.append(f"saves {_bytes(saved)} beside its inputs")
    return ", ".join(words)


def times(count: int) -> str:
    return f" ({count} times)" if count > 1 else ""


def census(steps: Sequence[Entry]) -> str:
    counts = Counter(entry["kind"] for entry in steps)
    return ", ".join(f"{counts[k]} {k}" for k in ("gemm", "rows", "merge", "torch") if counts[k])


def comparison(steps: Sequence[Entry]) -> str:
    """The steps' bytes and time, and the same with one kernel for each op if that differs."""

    def total(key: str) -> float:
        return sum(entry[key] for entry in steps)

    fused = f"{_bytes(total('bytes'))}, {_time(total('seconds'))}"
    unfused = f"{_bytes(total('unfused_bytes'))}, {_time(total('unfused_seconds'))}"
    return fused if fused == unfused else f"{fused} (unfused {unfused})"


def _bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:  # from there, three digits round up to 1000
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def _time(seconds: float) -> str:
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"
