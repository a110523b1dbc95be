"""Schemas, value encodings and in-memory batches, independent of any data source."""
