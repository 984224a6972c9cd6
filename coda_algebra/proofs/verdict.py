"""The answer to a claim, and how it prints."""

from __future__ import annotations

import html
import textwrap
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

from torch import Tensor

if TYPE_CHECKING:
    from coda_algebra.proofs.floats import FloatReport

Status = Literal["proved", "refuted", "unknown"]


class Step(NamedTuple):
    """One line of a derivation: words, and maybe a formula as text and as LaTeX."""

    words: str
    formula: str = ""
    latex: str = ""

    def __str__(self) -> str:
        return f"{self.words} {self.formula}".strip()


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
