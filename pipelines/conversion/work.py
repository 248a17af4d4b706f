"""The record of a conversion's work, kept in OUT/receipts so that it can resume and append.

A plan lists the tasks. A task writes one shard for each split, and then its receipt: the shards'
index, their statistics, and what became of each episode. A task is done once its receipt exists.
"""

import contextlib
import io
import json
import re
import zipfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pipelines.conversion.fault import Fault
from pipelines.conversion.settings import Settings
from trackway.config import Config, parse, to_json_data
from trackway.data.storage import records
from trackway.data.storage.indexer import ShardStamp
from trackway.data.storage.schema import Schema
from trackway.errors import TrackwayError
from trackway.files import PARTIAL_SUFFIX, AnyPath, atomic_file, read_json, remove_file, write_json

WORK_FOLDER = "receipts"
WORK_VERSION = 1
_ANY_STOP = "any.stop"
SHARD_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_INDEX}"


@dataclass(frozen=True)
class Planned(Config):
    id: int
    file: str
    name: str
    split: str
    steps: int | None


@dataclass(frozen=True)
class Task(Config):
    number: int
    shards: dict[str, int]  # split -> shard index
    episodes: list[int]


@dataclass(frozen=True)
class SourceFile(Config):
    stamp: str
    warnings: list[str]
    fault: Fault | None = None


@dataclass(frozen=True)
class Contents(Config):
    """What every episode of the dataset holds, learnt from the first few."""

    schema: Schema
    action_fields: dict[str, int]  # the source fields that `action` joins, with their widths
    delta_fields: list[str]
    unused_fields: list[str]
    bytes_per_step: float
    usual_steps: int
    names: dict[str, list[str]] | None = None  # of each stored key's values, where they have any
    # In place of `names`, the order for a job that appends to a dataset that predates them.
    first_names: dict[str, list[str]] = field(default_factory=dict)

    @property
    def predates_timing(self) -> bool:
        """Such a dataset was begun by readers that gave no rates, names or timestamps."""
        return self.names is None

    def estimate_bytes(self, episode: Planned) -> float:
        return self.bytes_per_step * (episode.steps or self.usual_steps)


@dataclass(frozen=True)
class Plan(Config):
    format: str
    reader: str  # a fingerprint of a user's own reader, or empty
    settings: Settings
    contents: Contents
    sources: dict[str, SourceFile]
    episodes: list[Planned]
    tasks: list[Task]
    next_id: int
    versions: dict[str, str] = field(default_factory=dict)  # of local sources, as last compared


@dataclass(frozen=True)
class Written(Config):
    id: int
    steps: int
    has_filler: bool
    terminated: bool
    digest: int
    fps: float | None = None
    warnings: list[str] = field(default_factory=list)
    conventions: dict[str, str] = field(default_factory=dict)
    also_unused: list[str] = field(default_factory=list)  # beyond `Contents.unused_fields`


@dataclass(frozen=True)
class Receipt(Config):
    shards: dict[str, ShardStamp]
    written: list[Written]
    rejected: dict[int, Fault]


def dataset_name(format_name: str) -> str:
    """TFDS allows only letters, digits and underscores, with a letter first."""
    name = "".join(c if c.isascii() and c.isalnum() else "_" for c in format_name).lower()
    return name if name[0].isalpha() else f"data_{name}"


def shard_name(format_name: str, split: str, index: int) -> str:
    parts = {"DATASET": dataset_name(format_name), "SPLIT": split, "FILEFORMAT": "tfrecord"}
    return SHARD_TEMPLATE.format(**parts, SHARD_INDEX=f"{index:05}")


class Work:
    def __init__(self, out: AnyPath) -> None:
        self.out = out
        self.folder = out / WORK_FOLDER
        self.plan_file = self.folder / "plan.json"

    def read_plan(self) -> Plan | None:
        path = self.plan_file
        return parse(Plan, read_json(path, WORK_VERSION)) if path.exists() else None

    def write_plan(self, plan: Plan) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        write_json(self.plan_file, to_json_data(plan), WORK_VERSION)

    def finished(self) -> set[int]:
        return {
            int(path.stem)
            for path in self._list(self.folder)
            if re.fullmatch(r"\d+\.npz", path.name)
        }

    def is_finished(self, number: int) -> bool:
        return self._receipt(number).exists()

    def write_receipt(
        self, number: int, receipt: Receipt, arrays: Mapping[str, np.ndarray]
    ) -> None:
        header = np.frombuffer(json.dumps(to_json_data(receipt)).encode(), np.uint8)
        buffer = io.BytesIO()  # A zip file seeks as it is written, and a bucket cannot.
        np.savez(buffer, allow_pickle=False, header=header, **arrays)
        with atomic_file(self._receipt(number)) as file:
            file.write(buffer.getbuffer())

    def read_receipt(self, number: int) -> Receipt:
        header = self.read_arrays(number, "header")[""]
        return parse(Receipt, json.loads(header.tobytes()))

    def read_arrays(self, number: int, prefix: str) -> dict[str, np.ndarray]:
        with self._receipt(number).open("rb") as file, np.load(file) as arrays:
            return {n.removeprefix(prefix): arrays[n] for n in arrays if n.startswith(prefix)}

    def checksums(self, number: int) -> dict[int, int]:
        """Of each record that a task wrote, by episode id."""
        by_episode: dict[int, int] = {}
        for split in self.read_receipt(number).shards:
            index = self.read_arrays(number, f"index/{split}/")
            by_episode |= zip(
                index["episode_ids"].tolist(), index["checksums"].tolist(), strict=True
            )
        return by_episode

    def sound_receipts(self) -> dict[int, Receipt]:
        """Receipts whose shards are still whole. The rest are removed, so their tasks run again."""
        receipts = {}
        for number in sorted(self.finished()):
            with contextlib.suppress(FileNotFoundError, EOFError, zipfile.BadZipFile):
                receipt = self.read_receipt(number)
                if all(_is_intact(self.out / s.name, s) for s in receipt.shards.values()):
                    receipts[number] = receipt
            if number not in receipts:
                remove_file(self._receipt(number))
        return receipts

    def discard(self) -> None:
        """Remove the plan, its receipts and its shards, and nothing else."""
        plan = self.read_plan()
        for task in plan.tasks if plan else ():
            assert plan is not None
            for split, index in task.shards.items():
                remove_file(self.out / shard_name(plan.format, split, index))
            remove_file(self._receipt(task.number))
        remove_file(self.plan_file)
        if self.folder.exists() and not self._list(self.folder):
            self.folder.rmdir()

    def stop(self, number: int, faults: Iterable[Fault] = (), error: str | None = None) -> None:
        """Ask the other tasks not to start, and leave the reason for the launcher."""
        write_json(
            self.folder / f"{number:05}.stop",
            {"faults": to_json_data(list(faults)), "error": error},
        )
        if not self.is_stopped():
            write_json(self.folder / _ANY_STOP, {})

    def is_stopped(self) -> bool:
        """Every task asks, so this looks for one file where `stops` lists every receipt."""
        _forget_listings(self.folder)
        return (self.folder / _ANY_STOP).exists()

    def stops(self) -> list[dict[str, Any]]:
        paths = (path for path in self._list(self.folder) if path.name != _ANY_STOP)
        return [read_json(path) for path in paths if path.suffix == ".stop"]

    def tidy(self) -> None:
        """Remove what a killed or stopped run left."""
        for path in [*self._list(self.out), *self._list(self.folder)]:
            if path.suffix in (PARTIAL_SUFFIX, ".stop"):
                remove_file(path)

    def _receipt(self, number: int) -> AnyPath:
        return self.folder / f"{number:05}.npz"

    @staticmethod
    def _list(folder: AnyPath) -> list[AnyPath]:
        _forget_listings(folder)
        return sorted(folder.iterdir()) if folder.exists() else []


def _forget_listings(folder: AnyPath) -> None:
    if hasattr(folder, "fs"):  # Other machines write here, so a cached listing is stale.
        folder.fs.invalidate_cache()


def _is_intact(path: AnyPath, stamp: ShardStamp) -> bool:
    now = ShardStamp.of(path, stamp.episodes)
    if now == stamp or now.size != stamp.size:
        return now == stamp
    try:  # Copied or touched: only its checksums can tell.
        with path.open("rb") as file:
            for offset, length in records.find_records(file, path):
                records.read_record(file, path, offset, length)
    except TrackwayError:
        return False
    return True
