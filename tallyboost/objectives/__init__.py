"""Objectives: losses, link functions, gradient kernels and base margin estimation."""
