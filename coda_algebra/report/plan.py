"""A whole program's plan: its regions' schedules, and the ops between them."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from functools import cached_property

from coda_algebra import lower
from coda_algebra.planner import Schedule
from coda_algebra.planner.verification import verify_schedules
from coda_algebra.proofs import Verdict
from coda_algebra.report import picture, text
from coda_algebra.report.entries import Entry, Part
from coda_algebra.report.listing import Listing


@dataclass(frozen=True, repr=False)
class Plan:
    """What a compiled program runs, in order."""

    parts: tuple[Part, ...]

    @cached_property
    def _listing(self) -> Listing:
        return Listing(self.parts)

    @property
    def schedules(self) -> list[Schedule]:
        """The distinct schedules, in order of first use."""
        return list(dict.fromkeys(part for part in self.parts if isinstance(part, Schedule)))

    def to_dict(self) -> dict[str, list[Entry]]:
        """Every step of the forward and of the backward, in the order in which they run."""
        return {
            "forward": [copy.deepcopy(entry) for entry in self._listing.forward],
            "backward": [copy.deepcopy(entry) for entry in self._listing.backward],
        }

    def describe(self) -> str:
        """The plan as text, with every region's formulas."""
        return text.full(self._listing)

    def summary(self, more: str = "plan.describe()") -> str:
        """The plan as text, cut down if it would pass a screen. It then points to `more`."""
        return text.fitted(self._listing, more)

    def __repr__(self) -> str:
        return self.summary()

    def verify(self) -> Verdict:
        """Decide whether the steps compute the traced program and its gradients, over the reals."""
        return verify_schedules(self.schedules)

    def source(self) -> str:
        """The generated CuTeDSL module, as text."""
        return lower.source(self.schedules)

    def html(self, title: str = "Fusion plan") -> str:
        """The plan as a picture, in one self-contained page."""
        return picture.page(self._listing, self.verify(), title)

    def _repr_html_(self) -> str:
        return picture.framed(self.html())
