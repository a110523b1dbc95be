"""Progress bar, dashboard page, JSON status and Prometheus metrics of training jobs."""
