"""Splitting "all sizes" into cases, in each of which a question about sizes has one answer."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import sympy

from coda_algebra.ir.sizes import ShapeError, Size, UndecidedSize, replaced, symbols_in
from coda_algebra.proofs.errors import explained
from coda_algebra.proofs.verdict import Step, Verdict

Case = dict[Any, Size]
"""What some size symbols are replaced by. The symbols on the right are again any integers >= 1."""

MAX_CASES = 80


def split(question: UndecidedSize) -> list[Case]:
    """Cases that together cover all sizes, the most general first. Empty if none would help."""
    size, modulus = sympy.sympify(question.size), question.modulus
    symbols = symbols_in([size])
    if not symbols or not size.is_polynomial():
        return []
    first = symbols[0]
    if modulus is not None:
        if not isinstance(modulus, int) or modulus > MAX_CASES:
            return []
        # Split a symbol that the remainder depends on, into its residues.
        first = next((s for s in symbols if not sympy.diff(size / modulus, s).is_integer), first)
        return [{first: modulus * first - r} for r in range(modulus)]
    slopes = {s: sympy.diff(size, s) for s in symbols}
    if sorted(slopes.values(), key=str) == [-1, 1] and size.as_coeff_Add()[0] in (0, -1):
        a, b = symbols  # a is above b, below it, or equal
        return [{a: a + b}, {b: a + b}, {a: b}]
    # The answer is the same for all sizes past an edge. Take those below it one by one.
    edge = 1
    if len(symbols) == 1 and slopes[first].is_Integer:
        root = -size.as_coeff_Add()[0] / slopes[first]
        edge = max(1, int(sympy.ceiling(root)) - 1 if slopes[first] > 0 else int(root))
    values = range(edge, max(0, edge - MAX_CASES), -1)
    return [{first: first + edge}, *({first: value} for value in values)]


def describe(case: Case) -> str:
    return ", ".join(f"{s} = {n}" if isinstance(n, int) else f"{s} := {n}" for s, n in case.items())


def for_all_sizes(decide: Callable[[Case], Verdict]) -> Verdict:
    """Call `decide({})`, and again on narrower cases for as long as it raises UndecidedSize."""
    pending: list[Case] = [{}]
    proved: list[tuple[Case, Verdict]] = []
    undefined: list[str] = []
    doubt: Verdict | None = None
    for count, case in enumerate(pending):
        if count == MAX_CASES:
            break
        try:
            verdict = decide(case)
        except UndecidedSize as question:
            parts = split(question)
            pending += [part | {s: replaced(n, part) for s, n in case.items()} for part in parts]
            if not parts or len(pending) > MAX_CASES:
                doubt = Verdict("unknown", explained(question)) if doubt is None else doubt
            continue
        except ShapeError as error:
            if not case:
                raise
            undefined.append(f"the sizes are not {describe(case)}, where {error}")
            if doubt is None and not all(isinstance(size, int) for size in case.values()):
                doubt = Verdict("unknown", f"with {describe(case)}, {error}")
            continue
        if verdict.status == "refuted":
            return verdict
        if verdict:
            proved.append((case, verdict))
        elif doubt is None:
            reason = f"with {describe(case)}, {verdict.reason}" if case else verdict.reason
            doubt = replace(verdict, reason=reason)
    if doubt is not None or not proved:
        return Verdict("unknown", "no size fits both sides") if doubt is None else doubt
    return _combined(proved, undefined)


def _combined(proved: list[tuple[Case, Verdict]], undefined: list[str]) -> Verdict:
    case, first = proved[0]
    if not case:
        return first
    others = "; ".join(describe(other) for other, _ in proved[1:])
    steps = (Step(f"in the case {describe(case)}:"), *first.derivation)
    conditions = dict.fromkeys(c for _, verdict in proved for c in verdict.conditions)
    return replace(
        first,
        conditions=(*conditions, *undefined),
        derivation=(*steps, Step(f"and likewise for {others}")) if others else steps,
    )
