"""Say what is wrong with a call, and where, without the tracer's own stack."""

from __future__ import annotations

import re
import traceback

from coda_algebra.capture.origins import user_line

_FAKE = re.compile(
    r"FakeTensor\(\.\.\., (?:device='([^']*)', )?size=\(([^)]*)\)(?:, dtype=torch\.(\w+))?"
)
_CAUSE = re.compile(r"got \w+\((['\"])(?P<message>.*?)\1\)", re.DOTALL)


class CaptureError(RuntimeError):
    """The function fails on these arguments, as it does in eager PyTorch."""


class CaptureWarning(UserWarning):
    """A fault in this package. Results are right, but nothing in the graph is fused."""


def explained(error: Exception) -> CaptureError:
    """Rewrite an error that Dynamo met while running an op on fake tensors."""
    text = str(error)
    operands = [
        f"{dtype or 'float32'}[{size.rstrip(',')}] on {device or 'cpu'}"
        for device, size, dtype in _FAKE.findall(" ".join(text.split()))
    ]
    stack = [*traceback.extract_stack(), *(getattr(error, "real_stack", None) or [])]
    line = user_line("".join(traceback.format_list(stack)))
    lines = [_cause(text)]
    if line:
        lines.append(f"at {line}")
    if operands:
        lines.append(f"with {', '.join(operands)}")
    return CaptureError("\n  ".join(lines))


def _cause(text: str) -> str:
    """Return the op's own message, or failing that, Dynamo's."""
    if found := _CAUSE.search(text):
        cause = found["message"]
    elif found := re.search("Explanation: (.*)", text):
        cause = found[1]
    else:
        cause = text.partition("\n")[0]
    return re.sub(r"Unhandled FakeTensor Device Propagation for [^,]*, ", "", cause)
