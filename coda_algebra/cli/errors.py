"""Short messages that name an error's cause."""

from __future__ import annotations

import difflib
import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path

AT = "\n  at "
"""What precedes a file and a line in a message."""
_NOT_THE_USERS = (sysconfig.get_path("stdlib"), str(Path(__file__).parents[1]), "<")
_MESSAGE_LINES, _MESSAGE_WIDTH = 6, 400


class InputError(Exception):
    """Bad input. The message names the cause."""


def explained(error: BaseException) -> str:
    """An error in a few lines, with the innermost line of the user's code that it passed."""
    if isinstance(error, InputError):
        return str(error)
    if isinstance(error, SyntaxError) and error.filename:
        return f"SyntaxError: {error.msg}{_at(error.filename, error.lineno, error.text)}"
    lines = [line[:_MESSAGE_WIDTH] for line in str(error).splitlines() if line.strip()]
    text = "\n".join([*lines[:_MESSAGE_LINES], *getattr(error, "__notes__", ())])
    frames = [x for x in traceback.extract_tb(error.__traceback__) if _is_the_users(x.filename)]
    if frames and AT not in text:
        text += _at(frames[-1].filename, frames[-1].lineno, frames[-1].line)
    return f"{type(error).__name__}: {text}"


def _is_the_users(path: str) -> bool:
    return not path.startswith(_NOT_THE_USERS) and "-packages" not in path


def _at(path: str, number: int | None, line: str | None) -> str:
    code = (line or "").strip()[:_MESSAGE_WIDTH]
    return f"{AT}{path}:{number}: {code}" if code else f"{AT}{path}:{number}"


def suggestion(name: str, known: Iterable[str]) -> str:
    """The end of a message about a misspelt name."""
    matches = difflib.get_close_matches(name.lower(), list(known), 1)
    return f"; did you mean {matches[0]!r}?" if matches else ""
