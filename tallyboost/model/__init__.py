"""Fitted models as immutable data, their file format, and exports."""
