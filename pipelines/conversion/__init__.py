"""Raw episodes to RLDS shards, with their index, statistics and manifest, in one pass."""

from pipelines.conversion.rehearsal import rehearse
from pipelines.conversion.run import convert

__all__ = ["convert", "rehearse"]
