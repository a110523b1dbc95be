"""Storage of a worker's rows in GPU memory, in host memory or on local disk."""
