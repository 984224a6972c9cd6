"""The path that a call takes through the user's Python code.

A trace runs on stand-ins for tensors and sizes. Code that tells them from the real ones may skip a
branch that matters only at sizes too large to try, as in `isinstance(n / 2, float) and n > 4096`.
Its path then differs from a real call's at every size, so one small call shows it.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import os
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any

from coda_algebra.ir.aten import Unsupported
from coda_algebra.ir.tracing.refusals import may_refuse
from coda_algebra.ir.tracing.source import is_users
from coda_algebra.ir.tracing.symbolic import SYMBOLIC

type Path = dict[tuple[CodeType, int, int], str]
"""Each step from one instruction to the next, with the line that it leaves, in order."""

_STANDARD_LIBRARY = os.path.dirname(os.__file__)
_SUPPORT = (
    *("coda_algebra.ir.", "coda_algebra.proofs.", "torch.", "namedtuple_"),
    *("sympy.", "mpmath.", "numpy.", "opt_einsum.", "optree.", "typing_extensions."),
)
"""Modules that PyTorch and the tracer call on their own account, with the code they generate."""
_ON_DEVICE = {"is_cuda", "is_cpu", "is_meta", "get_device"}
_ON_DTYPE = {"finfo", "element_size", "itemsize"}
_COMPARISONS = ("COMPARE_OP", "IS_OP", "CONTAINS_OP")
_REVEALING = ("type", "id")
_NAME_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FAST", "LOAD_DEREF")


@contextlib.contextmanager
def _tracer(function: Any) -> Iterator[None]:
    previous = sys.gettrace()
    sys.settrace(function)
    try:
        yield
    finally:
        sys.settrace(previous)


def unwatched() -> contextlib.AbstractContextManager[None]:
    """Run a block that calls none of the user's code at full speed."""
    return _tracer(None)


@contextlib.contextmanager
def watched(on_stand_ins: bool = False) -> Iterator[Path]:
    """Record the path of the calls within the block.

    With `on_stand_ins`, refuse the questions that those cannot answer as real values do.
    """
    path: Path = {}
    ignored: set[str] = set()
    outer = {frame for frame, _ in traceback.walk_stack(sys._getframe())}

    def on_call(frame: FrameType, event: str, argument: Any) -> Any:
        if frame.f_code.co_filename in ignored:
            return None
        if not is_users(frame) or _is_support(frame):
            if not frame.f_code.co_filename.startswith("<"):  # "<string>" may be anyone's
                ignored.add(frame.f_code.co_filename)
            return None
        return None if _is_importing(frame, outer) else _follower(frame, path, on_stand_ins)

    sys._getframe().f_trace_opcodes = True  # Python 3.12 wants one such frame before `settrace`
    try:
        with _tracer(on_call):
            yield path
    finally:
        outer.clear()


def departure(real: Path, traced: Container[Any]) -> str | None:
    """The line at which a real call first leaves the path of the trace, if it does."""
    return next((line for step, line in real.items() if step not in traced), None)


def assumptions(path: Iterable[tuple[CodeType, int, int]]) -> list[str]:
    """Traces and real calls alike get float64 on the CPU. Say so if the code asks."""
    lines = defaultdict(list)
    for code, _, offset in path:
        step = _instructions(code)[offset]
        lines[code, step.positions and step.positions.lineno].append(step)
    found = set()
    for steps in lines.values():
        names = {step.argval for step in steps if step.opname in ("LOAD_ATTR", "LOAD_METHOD")}
        compares = any(step.opname in _COMPARISONS for step in steps)
        if names & _ON_DEVICE or ("device" in names and (compares or "type" in names)):
            found.add("the inputs are on the CPU, since the code asks for their device")
        if names & _ON_DTYPE or ("dtype" in names and compares):
            found.add("the real inputs are float64, since the code asks for their dtype")
    return sorted(found)


def _is_support(frame: FrameType) -> bool:
    """Whether the frame is such a package's, and not in a script that merely has its name."""
    module = str(frame.f_globals.get("__name__"))
    if module.partition(".")[0] in sys.stdlib_module_names:
        return frame.f_code.co_filename.startswith((_STANDARD_LIBRARY, "<"))
    return f"{module}.".startswith(_SUPPORT)


def _is_importing(frame: FrameType | None, outer: set[FrameType]) -> bool:
    """Whether the frame is part of an import, which only the first call makes."""
    while frame is not None and frame not in outer:
        if frame.f_code.co_filename.startswith("<frozen importlib"):
            return True
        frame = frame.f_back
    return False


def _follower(frame: FrameType, path: Path, on_stand_ins: bool) -> Callable[..., Any]:
    """The trace function for one frame."""
    code, last, line = frame.f_code, frame.f_lasti, frame.f_lineno
    questions = _questions(code) if on_stand_ins else {}

    def on_event(frame: FrameType, event: str, argument: Any) -> Any:
        nonlocal last, line
        if event == "opcode":
            path.setdefault((code, last, frame.f_lasti), f"{code.co_filename}:{line}")
            last, line = frame.f_lasti, frame.f_lineno or line
            if last in questions:
                _refuse_if_revealing(frame, questions[last])
        return on_event

    frame.f_trace = on_event  # first, or Python 3.13 reports no instructions on a first call
    frame.f_trace_lines, frame.f_trace_opcodes = False, True
    return on_event


@functools.lru_cache(maxsize=1024)
def _instructions(code: CodeType) -> dict[int, dis.Instruction]:
    """By offset. One with a long argument is also listed at its prefixes, where it is reported."""
    found: dict[int, dis.Instruction] = {}
    for step in reversed(list(dis.get_instructions(code))):
        found[step.offset] = found[step.offset + 2] if step.opname == "EXTENDED_ARG" else step
    return dict(reversed(found.items()))


@functools.lru_cache(maxsize=1024)
def _questions(code: CodeType) -> dict[int, Sequence[dis.Instruction]]:
    """The code up to each `type`, `id` and `is`, by offset. Their answers need no branch."""
    steps = _instructions(code)
    return {
        offset: [earlier for at, earlier in steps.items() if earlier.offset == at <= step.offset]
        for offset, step in steps.items()
        if step.opname == "IS_OP" or (step.opname == "LOAD_GLOBAL" and step.argval in _REVEALING)
    }


@may_refuse
def _refuse_if_revealing(frame: FrameType, steps: Sequence[dis.Instruction]) -> None:
    *earlier, step = steps
    if step.opname == "IS_OP":
        if not _is_other_than_a_number(frame, earlier):
            raise Unsupported("`is` may compare sizes here, which a trace cannot follow; use ==")
    elif step.argval not in frame.f_globals:
        raise Unsupported(
            f"{step.argval}() tells a traced value from a real one; use isinstance or =="
        )


def _is_other_than_a_number(frame: FrameType, steps: list[dis.Instruction]) -> bool:
    """Whether the steps end in a constant or dotted name that a size cannot be identical to."""
    attributes = []
    while steps[-1].opname == "LOAD_ATTR":
        attributes.append(steps.pop().argval)
    if steps[-1].opname == "LOAD_COMMON_CONSTANT":  # Python asks, as in `tuple(x for x in xs)`
        return not attributes and not steps[-1].argrepr.lstrip("-").isdigit()
    value = steps[-1].argval
    if steps[-1].opname.startswith(_NAME_LOADS):
        name = value[-1] if isinstance(value, tuple) else value
        value = (frame.f_builtins | frame.f_globals | dict(frame.f_locals))[name]
    elif steps[-1].opname != "LOAD_CONST":
        return False
    value = functools.reduce(getattr, reversed(attributes), value)
    return type(value) not in (int, *SYMBOLIC)
