"""Verify reparameterizations of PyTorch blocks, and fuse them into GEMM epilogues."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from coda_algebra.capture import CaptureError, compile, plan
    from coda_algebra.proofs import ClaimError, assert_equivalent, verify, verify_backward
    from coda_algebra.proofs.locality import locality
    from coda_algebra.rules import RuleError, rule
    from coda_algebra.runtime.tuning import tuning

# Each name is imported when it is first used, because importing torch takes seconds.
_PACKAGES = {
    "capture": ("CaptureError", "compile", "plan"),
    "proofs": ("ClaimError", "assert_equivalent", "locality", "verify", "verify_backward"),
    "rules": ("RuleError", "rule"),
    "runtime.tuning": ("tuning",),
}

__all__ = [
    "CaptureError", "ClaimError", "RuleError", "assert_equivalent", "compile", "locality", "plan",
    "rule", "tuning", "verify", "verify_backward",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    for package, names in _PACKAGES.items():
        if name in names:
            globals()[name] = getattr(importlib.import_module(f"{__name__}.{package}"), name)
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
