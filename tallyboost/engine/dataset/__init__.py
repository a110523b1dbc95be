"""Loads a worker's shard into pages, for either learner."""
