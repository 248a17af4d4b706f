"""What a format's reader is made of. docs/own-format.md shows how to write one."""

from pipelines.sources.reader import (
    BadSource,
    Entry,
    Episode,
    Frames,
    Numbers,
    Reader,
    natural_order,
)

__all__ = ["BadSource", "Entry", "Episode", "Frames", "Numbers", "Reader", "natural_order"]
