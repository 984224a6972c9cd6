"""A whole program's plan: its regions' schedules, and the ops between them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from coda_algebra import lower
from coda_algebra.planner.region import Schedule, Unfused
from coda_algebra.planner.verification import verify_schedules
from coda_algebra.proofs import Verdict
from coda_algebra.report import picture, text

_SCREENFUL = 95


@dataclass(frozen=True, repr=False)
class Plan:
    """What a compiled program runs, in order."""

    parts: tuple[Schedule | Unfused, ...]

    @property
    def schedules(self) -> list[Schedule]:
        """The distinct schedules, in order of first use."""
        return list(dict.fromkeys(part for part in self.parts if isinstance(part, Schedule)))

    def to_dict(self) -> dict[str, list[dict[str, Any]]]:
        """Every step of the forward and of the backward, in the order in which they run."""
        rows = {part: text.entries(part) for part in dict.fromkeys(self.parts)}
        return {
            "forward": [dict(row) for part in self.parts for row in rows[part].forward],
            "backward": [dict(row) for part in reversed(self.parts) for row in rows[part].backward],
        }

    def describe(self, *, brief: bool = False) -> str:
        """The plan as text. With `brief`, only the most used region shows its formulas."""
        return text.describe(self.parts, brief)

    def __str__(self) -> str:
        text = self.describe()
        fits = text.count("\n") < _SCREENFUL or len(self.schedules) < 2
        return text if fits else self.describe(brief=True)

    __repr__ = __str__

    def verify(self) -> Verdict:
        """Decide whether the steps compute the traced program and its gradients, over the reals."""
        return verify_schedules(self.schedules)

    def source(self) -> str:
        """The generated CuTeDSL module, as text."""
        return lower.source(self.schedules)

    def html(self, title: str = "Fusion plan") -> str:
        """The plan as a picture, in one self-contained page."""
        return picture.page(self.parts, self.verify(), title)

    def _repr_html_(self) -> str:
        return picture.framed(self.html())
