"""A whole program's plan: its regions' schedules, and the ops between them."""

from __future__ import annotations

from dataclasses import dataclass

from coda_algebra.planner.region import Schedule


@dataclass(frozen=True)
class Unfused:
    """An op outside every region, which PyTorch runs."""

    name: str
    reason: str
    origin: str = ""
    bytes: int = 0
    flops: int = 0
    has_backward: bool = True


@dataclass(frozen=True)
class Plan:
    """What a compiled program runs, in order."""

    parts: tuple[Schedule | Unfused, ...]

    @property
    def schedules(self) -> list[Schedule]:
        """The distinct schedules, in order of first use."""
        return list(dict.fromkeys(part for part in self.parts if isinstance(part, Schedule)))
