"""Say what is wrong with a call, and where, without the tracer's own stack."""

from __future__ import annotations

import re
import traceback

from coda_algebra.capture.values import user_line

_FAKE = re.compile(
    r"FakeTensor\(\.\.\., (?:device='([^']*)', )?size=\(([^)]*)\)(?:, dtype=torch\.(\w+))?"
)
_CAUSE = re.compile(r"got (\w+)\((['\"])(.*?)\2\)", re.DOTALL)


class CaptureError(RuntimeError):
    """The function fails on these arguments, as it does in eager PyTorch."""


class CaptureWarning(UserWarning):
    """A fault in this package. Results are right, but nothing in the graph is fused."""


def explained(error: Exception) -> CaptureError:
    """Rewrite an error that Dynamo met while running an op on fake tensors."""
    text = str(error)
    if found := _CAUSE.search(text):
        cause = found[3]
    else:
        cause = (re.findall("Explanation: (.*)", text) or text.splitlines())[0]
    cause = re.sub(r"Unhandled FakeTensor Device Propagation for [^,]*, ", "", cause)
    operands = [
        f"{dtype or 'float32'}[{size.rstrip(',')}] on {device or 'cpu'}"
        for device, size, dtype in _FAKE.findall(" ".join(text.split()))
    ]
    stack = [*traceback.extract_stack(), *(getattr(error, "real_stack", None) or [])]
    line = user_line("".join(traceback.format_list(stack)))
    details = [f"at {line}" if line else "", f"with {', '.join(operands)}" if operands else ""]
    return CaptureError("\n  ".join(filter(None, [cause, *details])))
