"""Input and output: opens data sources, shards them, reads blocks of keys, and commits output."""
