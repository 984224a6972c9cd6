"""Finding the user's line on the call stack."""

from __future__ import annotations

import contextlib
import linecache
import os
import sys
import traceback
from types import FrameType

import torch

_TORCH = os.path.dirname(torch.__file__) + os.sep
_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
_LIBRARIES = (_TORCH, _PACKAGE + "ir", _PACKAGE + "proofs", contextlib.__file__)


def is_users(frame: FrameType) -> bool:
    """Whether a frame runs code other than PyTorch's, the tracer's or the verifier's."""
    return not frame.f_code.co_filename.startswith(_LIBRARIES)


def user_frame() -> FrameType | None:
    """The innermost frame of the user's code."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not is_users(frame):
        frame = frame.f_back
    return frame


def position(frame: FrameType | None) -> str:
    """A frame's place as `file:line`."""
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "unknown line"


def failure_position(error: BaseException) -> str:
    """The innermost line of the user's code that an exception passed through."""
    lines = [(f, n) for f, n in traceback.walk_tb(error.__traceback__) if is_users(f)]
    return f"{lines[-1][0].f_code.co_filename}:{lines[-1][1]}" if lines else position(user_frame())


def quoted(where: str) -> str:
    """A `file:line` followed by the text of that line, where it can be read."""
    path, _, line = where.rpartition(":")
    text = linecache.getline(path, int(line)).strip() if line.isdigit() else ""
    return f"{where}: `{text}`" if text else where
