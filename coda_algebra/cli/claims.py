"""`verify`: the claims in a Python file, and their verdicts."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from coda_algebra.cli import console, files
from coda_algebra.cli.console import InputError, Result
from coda_algebra.proofs import Verdict, verify

_REQUIRED = ("before", "after", "inputs")
_LISTED_ELEMENTS = 4096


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
        raise InputError(f"{path} has no claims" + f" with {only!r} in the name" * bool(only))
    return chosen


def decide(claims: Sequence[Claim], options: Mapping[str, Any], full: bool) -> Result:
    """A table, then the counterexamples. A claim that cannot be read does not stop the others."""
    rows, details, outcomes, data = [["claim", "verdict", "provided that"]], [], [], []
    for number, claim in enumerate(claims, 1):
        console.progress(f"deciding {number} of {len(claims)}: {claim.name}")
        try:
            verdict = verify(claim.before, claim.after, claim.inputs, **options)
            entry, text = verdict_data(verdict), _explanation(verdict, full)
        except Exception as error:
            text = console.explained(error).split(f"\n  at {__file__}")[0]
            entry = {"status": "error", "reason": text, "conditions": []}
        status = outcome = entry["status"]
        if not claim.holds and status in ("proved", "refuted"):
            outcome = "proved" if status == "refuted" else "refuted"
            status += ", as expected" if status == "refuted" else ", but marked false"
        outcomes.append(outcome)
        rows.append([claim.name, status, "; ".join(entry["conditions"])])
        details += [f"{console.one_line(claim.name)}\n{textwrap.indent(text, '  ')}"] * bool(text)
        data.append({"name": claim.name, "holds": claim.holds} | entry)
    counts = Counter(entry["status"] for entry in data)
    summary = ", ".join(f"{counts[x]} {x}" for x in console.EXIT_CODES if counts[x])
    text = "\n\n".join([console.table(rows), *details, summary])
    return Result(text, {"claims": data, "counts": counts}, console.worst(outcomes))


def _explanation(verdict: Verdict, full: bool) -> str:
    if full or not verdict:
        return str(verdict)
    return str(verdict.floats or "")


def verdict_data(verdict: Verdict) -> dict[str, Any]:
    """A verdict, ready for JSON. Of a large counterexample, only the shapes are given."""
    example = {
        name: {
            "shape": list(x.shape),
            "values": x.tolist() if x.numel() <= _LISTED_ELEMENTS else None,
        }
        for name, x in (verdict.counterexample or {}).items()
    }
    return {
        "status": verdict.status,
        "reason": verdict.reason,
        "conditions": list(verdict.conditions),
        "counterexample": example or None,
        "derivation": [str(step) for step in verdict.derivation],
        "notes": list(verdict.notes),
        "floats": verdict.floats and str(verdict.floats),
    }
