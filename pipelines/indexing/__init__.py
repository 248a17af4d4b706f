"""The index and the statistics of an RLDS dataset that exists already, in one pass over it."""

from pipelines.indexing.run import Indexed, index

__all__ = ["Indexed", "index"]
