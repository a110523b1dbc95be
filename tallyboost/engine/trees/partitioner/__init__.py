"""Row partitioning for each backend."""
