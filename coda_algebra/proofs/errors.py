"""Errors that point at the user's line."""

from __future__ import annotations

from coda_algebra.ir.tracing.source import position, quoted, user_frame


class ClaimError(ValueError):
    """A claim that cannot be read: a bad spec, or functions that do not fit their inputs."""


def at_users_line(message: str, where: str | None = None) -> str:
    """Append a source position, by default that of the user's call."""
    return f"{message}\n  at {quoted(where or position(user_frame()))}"


def explained(error: BaseException) -> str:
    """An error's message with the user's line."""
    return "\n".join([str(error) or type(error).__name__, *getattr(error, "__notes__", ())])
