"""What reaches the terminal: results, tables, progress, short errors and exit codes."""

from __future__ import annotations

import contextlib
import difflib
import json
import math
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import click

EXIT_CODES = {"proved": 0, "refuted": 1, "error": 2, "unknown": 3}
_LIBRARIES = (sysconfig.get_path("stdlib"), str(Path(__file__).parents[1]), "<")
_MESSAGE_LINES, _MESSAGE_WIDTH = 6, 400


class InputError(Exception):
    """Bad input. The message names the cause."""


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
        is_placed = with_stack or isinstance(error, InputError) or "\n  at " in message
        click.echo(f"error: {message}" + "\n  --traceback shows where" * (not is_placed), err=True)
        result = Result("", {"error": message}, "error")
    progress("")
    if text := json.dumps(_finite(result.data), indent=1) if as_json else result.text:
        click.echo(text)
    sys.exit(EXIT_CODES[result.status])


def _finite(value: Any) -> Any:
    """JSON has no infinities and no NaN, so they become strings."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def explained(error: BaseException) -> str:
    """An error in a few lines, with the innermost line of the user's code that it passed."""
    if isinstance(error, InputError):
        return str(error)
    if isinstance(error, SyntaxError) and error.filename:
        return f"SyntaxError: {error.msg}{_at(error.filename, error.lineno, error.text)}"
    lines = [line[:_MESSAGE_WIDTH] for line in str(error).splitlines() if line.strip()]
    text = "\n".join([*lines[:_MESSAGE_LINES], *getattr(error, "__notes__", ())])
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not frame.filename.startswith(_LIBRARIES) and "-packages" not in frame.filename:
            text += _at(frame.filename, frame.lineno, frame.line) * ("\n  at " not in text)
    return f"{type(error).__name__}: {text}"


def _at(path: str, number: int | None, line: str | None) -> str:
    return f"\n  at {path}:{number}: {(line or '').strip()[:_MESSAGE_WIDTH]}".removesuffix(": ")


def suggestion(name: str, known: Iterable[str]) -> str:
    """The end of a message about a misspelt name."""
    return "".join(f"; did you mean {x!r}?" for x in difflib.get_close_matches(name, [*known], 1))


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
