"""The answer to a claim, and how it prints."""

from __future__ import annotations

import html
import math
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

Status = Literal["proved", "refuted", "unknown"]

HALF_DTYPES = {torch.bfloat16: "bf16", torch.float16: "fp16"}


class Step(NamedTuple):
    """One line of a derivation: words, and maybe a formula as text and as LaTeX."""

    words: str
    formula: str = ""
    latex: str = ""

    def __str__(self) -> str:
        return f"{self.words} {self.formula}".strip()


class Measurement(NamedTuple):
    """Each side's relative error against its own float64 result; inf where it is not finite."""

    dtype: torch.dtype
    scenario: str
    before: float
    after: float


@dataclass(frozen=True)
class FloatReport:
    """Errors in half precision, and what they show."""

    sizes: Mapping[str, int]
    measurements: tuple[Measurement, ...]
    findings: tuple[str, ...]
    """Each case in which a side overflows, or loses accuracy that the other keeps."""

    def __str__(self) -> str:
        def cell(error: float) -> str:
            return f"{error:9.1e}" if math.isfinite(error) else " overflow"

        sizes = ", ".join(f"{name} = {size}" for name, size in self.sizes.items())
        lines = ["relative error against float64" + (f" at {sizes}" if sizes else "")]
        lines.append(f"{'':19} {'before':>9} {'after':>9}")
        for dtype, scenario, before, after in self.measurements:
            lines.append(f"{HALF_DTYPES[dtype]} {scenario:14} {cell(before)} {cell(after)}")
        return "\n".join([*lines, *(self.findings or ["neither side is worse than the other"])])


@dataclass(frozen=True, eq=False, repr=False)
class Verdict:
    """Whether two programs are equal. It is true, as a boolean, only if they are proved equal."""

    status: Status
    reason: str = ""
    """Where the two sides differ, or why nothing could be decided."""
    conditions: tuple[str, ...] = ()
    """Where the expressions are defined, such as that a divisor is nonzero."""
    counterexample: dict[str, Tensor] | None = None
    derivation: tuple[Step, ...] = ()
    notes: tuple[str, ...] = ()
    """How the programs were read: casts taken as identities, floats taken as exact numbers."""
    floats: FloatReport | None = None

    def __bool__(self) -> bool:
        return self.status == "proved"

    @property
    def headline(self) -> str:
        return f"{self.status}: {self.reason or 'equal over the reals, for all sizes >= 1'}"

    def _sections(self) -> dict[str, list[Step]]:
        sections = {
            "provided that": [Step(condition) for condition in self.conditions],
            "derivation": list(self.derivation),
            "notes": [Step(note) for note in self.notes],
            "in floating point": [Step(str(self.floats))] if self.floats else [],
        }
        return {title: steps for title, steps in sections.items() if steps}

    def __str__(self) -> str:
        lines = [self.headline]
        for title, steps in self._sections().items():
            lines += [f"{title}:", *(textwrap.indent(str(step), "  ") for step in steps)]
        return "\n".join(lines)

    __repr__ = __str__

    def _repr_markdown_(self) -> str:
        """The verdict in a notebook, with its formulas in LaTeX."""
        blocks = [f"<pre>{html.escape(self.headline)}</pre>"]
        for title, steps in self._sections().items():
            blocks.append(f"**{title}**")
            for step in steps:
                blocks.append(f"<pre>{html.escape(step.words if step.latex else str(step))}</pre>")
                blocks += [f"$${step.latex}$$"] if step.latex else []
        return "\n\n".join(blocks)
