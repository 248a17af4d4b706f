"""What a loader began with, so that its copies and a resumed run draw the same batches."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from trackway.data.config import Order
from trackway.data.sampling.orders import RunShape
from trackway.data.storage.schema import Shard


@dataclass(frozen=True)
class ShardPin:
    """Appending adds shards after these, and leaves these as they are."""

    splits: dict[str, str]  # "train", and "val" if there was one -> the dataset's own split
    shards: dict[str, int]  # how many each of those had

    @staticmethod
    def of(splits: dict[str, str], listed: Mapping[str, list[Shard]]) -> "ShardPin":
        return ShardPin(splits, {role: len(listed[split]) for role, split in splits.items()})


@dataclass(frozen=True)
class DatasetPin(ShardPin):
    digest: str  # of the training shards' records, as `SplitIndex` gives both
    fingerprint: str


@dataclass(frozen=True)
class Pin:
    datasets: dict[str, DatasetPin] = field(default_factory=dict)
    order: Order | None = None
    runs: RunShape | None = None
    # All that a run from before pins has saved: the fingerprint of each dataset's chosen episodes.
    selections: dict[str, str] = field(default_factory=dict)
    streams: dict[str, ShardPin] = field(default_factory=dict)  # the `stream` feed's datasets
