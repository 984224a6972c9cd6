"""The plan that users hold, and its forms: data, text and a picture."""

from coda_algebra.report.plan import Plan

__all__ = ["Plan"]
