"""The CUDA backend. Importing this package alone needs no GPU library."""
