"""What a dataset records beside its schema: its rate, and the names of its dimensions."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Description(NamedTuple):
    fps: float | None = None
    names: Mapping[str, list[str]] = {}  # by stored key

    @classmethod
    def of(cls, manifest: Mapping[str, Any]) -> "Description":
        """Empty for another tool's dataset, and for one that an earlier version converted."""
        return cls(manifest.get("fps"), manifest.get("names", {}))
