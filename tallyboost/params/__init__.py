"""Training parameters: their definitions and validation."""
