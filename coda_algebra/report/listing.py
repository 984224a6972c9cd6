"""A plan's distinct regions, its steps in order, and the ops that it leaves to PyTorch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from coda_algebra.planner import Schedule, Unfused
from coda_algebra.report.entries import Entries, Part, entries
from coda_algebra.report.figures import times


class Listed(NamedTuple):
    number: int
    schedule: Schedule
    runs: int
    entries: Entries


class Omission(NamedTuple):
    what: str
    origin: str
    reason: str


class Listing:
    """What a plan's text, data and picture are all made from. `parts` run in this order."""

    def __init__(self, parts: Sequence[Part]) -> None:
        counts = Counter(parts)
        found = {part: entries(part) for part in counts}
        self.forward = [entry for part in parts for entry in found[part].forward]
        self.backward = [entry for part in reversed(parts) for entry in found[part].backward]
        schedules = (part for part in counts if isinstance(part, Schedule))
        self.regions = [Listed(i, x, counts[x], found[x]) for i, x in enumerate(schedules, 1)]
        ops = Counter((x.name, x.origin, x.reason) for x in parts if isinstance(x, Unfused))
        self.outside = [Omission(name + times(n), *rest) for (name, *rest), n in ops.items()]
