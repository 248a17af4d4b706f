"""What a dataset records beside its schema: its rate, its dimensions' names and its deltas."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple


class Description(NamedTuple):
    fps: float | None = None
    names: Mapping[str, list[str]] = {}  # by stored key
    delta_fields: Sequence[str] = ()

    @classmethod
    def of(cls, manifest: Mapping[str, Any]) -> "Description":
        """Empty for another tool's dataset, and for one that an earlier version converted."""
        return cls(manifest.get("fps"), manifest.get("names", {}), manifest.get("delta_fields", ()))


def shared_delta_fields(descriptions: Iterable[Description]) -> list[str]:
    """Empty unless the datasets all store the deltas of the same fields."""
    choices = {tuple(description.delta_fields) for description in descriptions}
    return list(choices.pop()) if len(choices) == 1 else []
