"""Bytes and offsets: records, indexes, and the stores that hold shards."""
