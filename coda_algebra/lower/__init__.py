"""Lowering: from a plan's steps to CuTeDSL kernels and the code that launches them."""

from typing import Any

__all__ = ["refusal", "source"]


def __getattr__(name: str) -> Any:
    """Load on first use: the kernel compiler imports `device` alone, and should start quickly."""
    if name not in __all__:
        raise AttributeError(name)
    from coda_algebra.lower import module

    return getattr(module, name)
