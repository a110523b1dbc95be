"""Prediction from fitted models."""
