"""A plan's distinct regions, its steps in order, and the ops that it leaves to PyTorch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from coda_algebra.planner import Schedule, Unfused
from coda_algebra.report.entries import Entries, Part, entries
from coda_algebra.report.figures import times
from coda_algebra.report.names import with_readable_names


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
        named: dict[Part, Schedule] = {
            x: with_readable_names(x) for x in counts if isinstance(x, Schedule)
        }
        found = {part: entries(named.get(part, part)) for part in counts}
        self.forward = [entry for part in parts for entry in found[part].forward]
        self.backward = [entry for part in reversed(parts) for entry in found[part].backward]
        self.regions = [Listed(i, named[x], counts[x], found[x]) for i, x in enumerate(named, 1)]
        ops = Counter((x.name, x.origin, x.reason) for x in parts if isinstance(x, Unfused))
        self.outside = [Omission(name + times(n), *rest) for (name, *rest), n in ops.items()]
