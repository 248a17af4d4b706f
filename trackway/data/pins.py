"""What a loader began with, so that its copies and a resumed run draw the same batches."""

from dataclasses import dataclass, field

from trackway.data.config import DatasetConfig, Order
from trackway.data.sampling.orders import RunShape
from trackway.data.slices import Listing
from trackway.data.splits import Selection
from trackway.errors import TrackwayError


@dataclass(frozen=True)
class ShardPin:
    """Appending adds shards after these, and leaves these as they are."""

    splits: dict[str, str]  # "train", and "val" if there was one -> the dataset's split or slice
    shards: dict[str, int]  # how many the splits under each of those had
    # How many each split of the dataset had. Pins from before slices lack it.
    listed: dict[str, int] = field(default_factory=dict, kw_only=True)

    @staticmethod
    def of(selection: Selection) -> "ShardPin":
        listed = {split: len(shards) for split, shards in selection.listed.items()}
        shards = {
            role: sum(listed[split] for split in selection.stored_splits(role))
            for role in selection.splits
        }
        return ShardPin(selection.splits, shards, listed=listed)

    def selection(self, name: str, config: DatasetConfig, listed: Listing) -> Selection | None:
        """What it was made of, or None if this is plainly another split or other data."""
        counts = self.listed or (
            {split: len(shards) for split, shards in listed.items()}
            | {split: self.shards[role] for role, split in self.splits.items()}
        )
        if self.splits["train"] != config.split:
            return None
        earlier = {split: listed[split][: counts[split]] for split in listed if split in counts}
        try:
            return Selection(name, self.splits, earlier)
        except TrackwayError:
            return None


@dataclass(frozen=True)
class DatasetPin(ShardPin):
    digest: str  # of the training shards' records, as `SplitIndex` gives both
    fingerprint: str
    # In steps, for a dataset with a transform. Pins from before a return to go used it lack it.
    longest_episode: int | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class Pin:
    datasets: dict[str, DatasetPin] = field(default_factory=dict)
    order: Order | None = None
    runs: RunShape | None = None
    # All that a run from before pins has saved: the fingerprint of each dataset's chosen episodes.
    selections: dict[str, str] = field(default_factory=dict)
    streams: dict[str, ShardPin] = field(default_factory=dict)  # the `stream` feed's datasets
