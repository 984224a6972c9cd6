"""From PyTorch functions and modules to regions for the planner, and back to something callable."""

from coda_algebra.capture.compiling import backend, compile
from coda_algebra.capture.errors import CaptureError
from coda_algebra.capture.planning import plan

__all__ = ["CaptureError", "backend", "compile", "plan"]
