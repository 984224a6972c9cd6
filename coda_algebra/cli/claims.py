"""`verify`: the claims in a Python file, and their verdicts."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from coda_algebra.cli import console, files
from coda_algebra.cli.console import Result, verdict_data
from coda_algebra.cli.errors import AT, InputError, explained
from coda_algebra.proofs import verify

_REQUIRED = ("before", "after", "inputs")


class Claim(NamedTuple):
    name: str
    before: Any
    after: Any
    inputs: Mapping[str, str]
    holds: bool
    """False for a claim that is meant to be refuted."""


def read(path: Path, only: str = "") -> list[Claim]:
    """The file's `CLAIMS`, or the one claim that its globals make."""
    found = vars(files.run(path))
    if found.keys().isdisjoint(["CLAIMS", *_REQUIRED]):
        raise InputError(f"{path} defines neither CLAIMS nor `before`, `after` and `inputs`")
    entries = found.get("CLAIMS", [found | {"name": path.stem}])
    if not isinstance(entries, list | tuple) or not all(isinstance(x, Mapping) for x in entries):
        raise InputError(f"CLAIMS in {path} must be a list of dicts")
    claims = []
    for number, entry in enumerate(entries, 1):
        name = str(entry.get("name", f"claim {number}"))
        if missing := [key for key in _REQUIRED if key not in entry]:
            raise InputError(f"the claim {name!r} in {path} has no `{missing[0]}`")
        if (holds := entry.get("holds", True)) not in (True, False):
            raise InputError(f"`holds` of {name!r} in {path} is {holds!r}, not True or False")
        claims.append(Claim(name, entry["before"], entry["after"], entry["inputs"], bool(holds)))
    if not (chosen := [claim for claim in claims if only in claim.name]):
        which = f" with {only!r} in the name" if only else ""
        raise InputError(f"{path} has no claims{which}")
    return chosen


def decide(claims: Sequence[Claim], options: Mapping[str, Any], full: bool) -> Result:
    """A table, then the counterexamples. A claim that cannot be read does not stop the others."""
    rows = [["claim", "verdict", "provided that"]]
    details, outcomes, data = [], [], []
    for number, claim in enumerate(claims, 1):
        console.progress(f"deciding {number} of {len(claims)}: {claim.name}")
        entry, explanation = _decided(claim, options, full)
        words, outcome = _judged(entry["status"], claim.holds)
        outcomes.append(outcome)
        rows.append([claim.name, words, "; ".join(entry["conditions"])])
        data.append({"name": claim.name, "holds": claim.holds} | entry)
        if explanation:
            details.append(f"{console.one_line(claim.name)}\n{textwrap.indent(explanation, '  ')}")
    counts = Counter(entry["status"] for entry in data)
    summary = ", ".join(f"{counts[x]} {x}" for x in console.EXIT_CODES if counts[x])
    text = "\n\n".join([console.table(rows), *details, summary])
    return Result(text, {"claims": data, "counts": counts}, console.worst(outcomes))


def _decided(claim: Claim, options: Mapping[str, Any], full: bool) -> tuple[dict[str, Any], str]:
    """The verdict as data, and what to print about it below the table."""
    try:
        verdict = verify(claim.before, claim.after, claim.inputs, **options)
    except Exception as error:
        # An error in the specs points at whoever called `verify`, which is not the user here.
        message = explained(error).partition(f"{AT}{__file__}")[0]
        return {"status": "error", "reason": message, "conditions": []}, message
    explanation = str(verdict) if full or not verdict else str(verdict.floats or "")
    return verdict_data(verdict), explanation


def _judged(status: str, holds: bool) -> tuple[str, str]:
    """The table's words for a status, and the status that counts for the exit code."""
    if not holds and status == "refuted":
        return "refuted, as expected", "proved"
    if not holds and status == "proved":
        return "proved, but marked false", "refuted"
    return status, status
