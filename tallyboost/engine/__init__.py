"""Training and inference jobs: the workers' code, the client's coordinator and the Dask runtime."""
