"""Mergeable weighted quantile sketches, on NumPy or CuPy arrays."""

from tallyboost.sketch.api import Sketch, summarize

__all__ = ["Sketch", "summarize"]
