"""Which of a dataset's episodes `split` and `val_split` name."""

import contextlib
import logging
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from trackway.data.config import DatasetConfig
from trackway.data.slices import BadSplit, Listing, Part, read_parts, read_terms
from trackway.data.storage.schema import Shard, first_episode_ids
from trackway.errors import TrackwayError
from trackway.text import counted

log = logging.getLogger(__name__)

_SETTINGS = {"train": "split", "val": "val_split"}


def choose_splits(name: str, config: DatasetConfig, available: Iterable[str]) -> dict[str, str]:
    """Map "train", and "val" where there is one, to the dataset's own splits or slices of them."""
    available = list(available)
    splits = {"train": config.split}
    usual = next((s for s in ("val", "validation") if s in available and s != config.split), None)
    if val_split := config.val_split or usual:
        splits["val"] = val_split
    for role, split in splits.items():
        with _explained(name, role, split):
            read_terms(split, available)
    return splits


class ShardPart(NamedTuple):
    """Consecutive records of one shard."""

    split: str
    shard: Shard
    first_id: int  # of the shard's first episode, where episodes carry none
    start: int
    stop: int


class Selection:
    """The stored episodes of each role, "train" or "val", before any is excluded or filtered."""

    def __init__(self, name: str, splits: dict[str, str], listed: Listing) -> None:
        self._name, self.splits, self.listed = name, splits, listed
        self.parts: dict[str, list[Part]] = {}
        for role, split in splits.items():
            with _explained(name, role, split):
                self.parts[role] = read_parts(split, listed)
        if not self.parts["train"]:
            raise TrackwayError(self._why_empty("train"))

    @staticmethod
    def of(name: str, config: DatasetConfig, listed: Listing) -> "Selection":
        return Selection(name, choose_splits(name, config, listed), listed)

    def is_sliced(self, role: str) -> bool:
        """Whether it is anything but the name of one split."""
        return self.splits[role] not in self.listed

    def stored_splits(self, role: str) -> tuple[str, ...]:
        """Those that hold its episodes, by name."""
        if not self.is_sliced(role):
            return (self.splits[role],)
        return tuple(sorted({part.split for part in self.parts[role]}))

    def rows(self, role: str) -> np.ndarray:
        """Its episodes' places, with `stored_splits` laid end to end."""
        firsts, total = {}, 0
        for split in self.stored_splits(role):
            firsts[split], total = total, total + self._size(split)
        rows = [firsts[split] + np.arange(start, stop) for split, start, stop in self.parts[role]]
        return np.concatenate([np.arange(0), *rows])

    def shard_parts(self, role: str) -> list[ShardPart]:
        """Its episodes, in their order. None is empty."""
        pieces, first_ids = [], first_episode_ids(self.listed)
        for split, start, stop in self.parts[role]:
            first = 0
            for shard in self.listed[split]:
                low, high = max(start - first, 0), min(stop - first, shard.episodes)
                if low < high:
                    pieces.append(ShardPart(split, shard, first_ids[split] + first, low, high))
                first += shard.episodes
        return pieces

    def warn_of_validation(self) -> None:
        if "val" not in self.splits:
            return
        train, val = self.parts["train"], self.parts["val"]
        if not val and self.is_sliced("val"):
            log.warning("%s", self._why_empty("val"))
        if any(one.shared_with(other) for one in train for other in val):
            log.warning(
                "Dataset '%s' trains on '%s' and validates on '%s', which share episodes, so "
                "validation will flatter the model. Set `split` and `val_split` to parts that do "
                "not overlap.",
                *(self._name, self.splits["train"], self.splits["val"]),
            )

    def refuse_empty(self, role: str) -> None:
        if not self.parts[role] and self.is_sliced(role):
            raise TrackwayError(self._why_empty(role))

    def _size(self, split: str) -> int:
        return sum(shard.episodes for shard in self.listed[split])

    def _why_empty(self, role: str) -> str:
        splits = dict.fromkeys(term.split for term in read_terms(self.splits[role], self.listed))
        sizes = ", ".join(f"'{s}' has {counted(self._size(s), 'episode')}" for s in splits)
        remedy = "Widen it, or drop `val_split`" if role == "val" else "Widen it, or name another"
        return (
            f"Dataset '{self._name}': its `{_SETTINGS[role]}`, '{self.splits[role]}', holds no "
            f"episodes ({sizes}). {remedy}."
        )


@contextlib.contextmanager
def _explained(name: str, role: str, split: str) -> Iterator[None]:
    try:
        yield
    except BadSplit as error:
        raise TrackwayError(
            f"Dataset '{name}' has no split '{split}' for its `{_SETTINGS[role]}`: {error}"
        ) from None
