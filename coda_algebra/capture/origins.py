"""Where a node comes from in the user's code, and what the user calls its value."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

import torch
from torch import fx

from coda_algebra.capture.values import op_name

_FRAME = re.compile(r'File "(.*)", line (\d+), in .*\n(?:    (.*))?')
_LIBRARIES = tuple(os.path.dirname(path) + os.sep for path in (torch.__file__, __file__))

# Dynamo names an input by its path from our entry function's variables, such as
# `l_function_self_modules_norm_parameters_weight_`, `l_args_0_` or `l_kwargs_labels_`.
_ROOT = re.compile(r"^[lg]_(kwargs_|function_(self_+)?(?=parameters_|buffers_))?")
_POSITIONAL = re.compile(r"args_(\d+)")
_STATE = re.compile(r"(^|_+)(parameters|buffers)_+")


def user_line(trace: str | None) -> str:
    """Return `file:line: code` for the innermost frame of a stack trace that is the user's."""
    frames = [frame for frame in _FRAME.findall(trace or "") if not frame[0].startswith(_LIBRARIES)]
    if not frames:
        return ""
    path, line, code = frames[-1]
    return f"{os.path.basename(path)}:{line}: {code.strip()}".removesuffix(": ")


def origin(node: fx.Node) -> str:
    return user_line(node.meta.get("stack_trace"))


def user_name(node: fx.Node, arguments: Sequence[str]) -> str | None:
    """Return what the user calls a value: its variable, argument, or module and parameter."""
    if node.op == "placeholder":
        return _input_name(node.name, arguments)
    name = re.sub(r"_\d+$", "", node.name)
    is_temporary = name.strip("_") == op_name(node).strip("_")
    return None if is_temporary else name


def _input_name(path: str, arguments: Sequence[str]) -> str:
    name = _ROOT.sub("", path).strip("_")
    positional = _POSITIONAL.match(name)
    if positional and int(positional[1]) < len(arguments):
        name = arguments[int(positional[1])] + name[positional.end() :]
    from_innermost_module = name.rpartition("modules_")[2]
    name = _STATE.sub("_", from_innermost_module).lstrip("_")
    return name if name.isidentifier() else f"layer_{name}"
