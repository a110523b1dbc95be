"""Gradient histograms for each backend."""
