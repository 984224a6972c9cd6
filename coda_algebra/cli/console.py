"""What reaches the terminal: results, tables, progress and exit codes."""

from __future__ import annotations

import contextlib
import json
import math
import sys
import traceback
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from coda_algebra.cli.errors import AT, InputError, explained

if TYPE_CHECKING:
    from coda_algebra.proofs import Verdict

EXIT_CODES = {"proved": 0, "refuted": 1, "error": 2, "unknown": 3}
_LISTED_ELEMENTS = 4096


class Result(NamedTuple):
    text: str
    data: Any
    """The same, ready for JSON."""
    status: str = "proved"


def worst(statuses: Iterable[str]) -> str:
    """The status that decides the exit code."""
    return min(statuses, key=["error", "refuted", "unknown", "proved"].index, default="proved")


def report(work: Callable[[], Result], as_json: bool, with_stack: bool) -> None:
    """Do the work, print its result or its error, and exit. Users' own prints go to stderr."""
    try:
        with contextlib.redirect_stdout(sys.stderr):
            result = work()
    except Exception as error:
        progress("")
        if with_stack:
            traceback.print_exc()
        message = explained(error)
        click.echo(f"error: {message}", err=True)
        if not (with_stack or isinstance(error, InputError) or AT in message):
            click.echo("  --traceback shows where", err=True)
        result = Result("", {"error": message}, "error")
    progress("")
    if as_json:
        click.echo(json.dumps(_finite(result.data), indent=1))
    elif result.text:
        click.echo(result.text)
    sys.exit(EXIT_CODES[result.status])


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


def _finite(value: Any) -> Any:
    """JSON has no infinities and no NaN, so they become strings."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def progress(text: str) -> None:
    """Say what is going on, in one line of a terminal that the next call overwrites."""
    if sys.stderr.isatty():
        click.echo(f"\r\x1b[K{one_line(text)[:78]}", err=True, nl=False)


def one_line(text: str) -> str:
    """Users' text, with line breaks and other control characters spelled out."""
    return "".join(x if x.isprintable() else repr(x)[1:-1] for x in text)


def table(rows: Sequence[Sequence[str]]) -> str:
    cells = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
