"""The record of a conversion's work, kept in OUT/receipts so that it can resume and append.

A plan lists the tasks. A task writes one shard for each split, and then its receipt: the shards'
index, their statistics, and what became of each episode. A task is done once its receipt exists.
"""

import abc
import contextlib
import json
import re
import zipfile
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from pipelines.conversion.fault import Fault
from pipelines.conversion.output import (
    LocalCopies,
    Snapshot,
    is_present,
    read_if_present,
    remove_all,
    remove_if_empty,
)
from pipelines.conversion.settings import Settings
from pipelines.sources.range_cache import range_cache
from pipelines.sources.remote import as_source, trusted
from trackway.buckets import is_remote
from trackway.config import Config, parse, to_json_data
from trackway.data.storage import records
from trackway.data.storage.indexer import ShardStamp
from trackway.data.storage.schema import INFO_FILE, Schema
from trackway.errors import MachineFailure, TrackwayError
from trackway.files import PARTIAL_SUFFIX, AnyPath, atomic_file, make_folder, parse_json, write_json

WORK_FOLDER, PLAN_FILE, JOB_FILE = "receipts", "plan.json", "job.json"
WORK_VERSION = 1
_ANY_STOP = "any.stop"
_RECEIPT = re.compile(r"\d+\.npz")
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


class Receipts(abc.ABC):
    """The launcher and the workers share nothing but these files. Each kind of job adds its plan.

    In a bucket each request costs time and money, so one listing answers many questions.
    """

    command: ClassVar[str]  # for messages
    plan_name: ClassVar[str]

    def __init__(self, out: AnyPath, is_read_only: bool = False) -> None:
        """With `is_read_only`, as in a dry run, nothing is written or removed."""
        self.out, self._is_read_only = out, is_read_only
        self.folder = out / WORK_FOLDER
        self.plan_file = self.folder / self.plan_name
        self._copies = LocalCopies()

    @abc.abstractmethod
    def discard(self) -> None:
        """Remove the plan, its receipts and what its tasks wrote, and nothing else."""

    def has_plan(self, seen: Snapshot) -> bool:
        return self.plan_name in seen.names_in(WORK_FOLDER)

    def is_worth_keeping(self, seen: Snapshot) -> bool:
        return bool(self.finished(seen)) or INFO_FILE in seen.files

    def look(self) -> Snapshot:
        """What OUT holds now."""
        return Snapshot(self.out, WORK_FOLDER)

    def finished(self, seen: Snapshot | None = None) -> set[int]:
        """The tasks that have a receipt, now or when OUT was `seen`."""
        names = seen.names_in(WORK_FOLDER) if seen else Snapshot(self.folder).names_in()
        return {int(name.removesuffix(".npz")) for name in names if _RECEIPT.fullmatch(name)}

    def is_finished(self, number: int) -> bool:
        return is_present(self._receipt(number))

    def write_receipt(
        self, number: int, receipt: Receipt, arrays: Mapping[str, np.ndarray]
    ) -> None:
        header = np.frombuffer(json.dumps(to_json_data(receipt)).encode(), np.uint8)
        self._copies.forget(self._receipt(number))
        with atomic_file(self._receipt(number)) as file:
            np.savez(file, allow_pickle=False, header=header, **arrays)

    def read_receipts(self, numbers: Collection[int]) -> dict[int, Receipt]:
        """Remote ones are fetched together, and not again for their arrays."""
        self._copies.fetch(map(self._receipt, numbers))
        return {number: self.read_receipt(number) for number in numbers}

    def read_receipt(self, number: int) -> Receipt:
        header = self.read_arrays(number, "header")[""]
        return parse(Receipt, json.loads(header.tobytes()))

    def read_arrays(self, number: int, prefix: str) -> dict[str, np.ndarray]:
        with self._copies.of(self._receipt(number)).open("rb") as file, np.load(file) as arrays:
            return {n.removeprefix(prefix): arrays[n] for n in arrays if n.startswith(prefix)}

    def sound_receipts(self, seen: Snapshot | None = None) -> dict[int, Receipt]:
        """Receipts whose shards are still whole. The rest are removed, so their tasks run again."""
        seen = seen or self.look()
        numbers, receipts = sorted(self.finished(seen)), {}
        self._copies.fetch(map(self._receipt, numbers))
        for number in numbers:
            with contextlib.suppress(FileNotFoundError, EOFError, zipfile.BadZipFile):
                receipt = self.read_receipt(number)
                if all(self._is_intact(stamp, number, seen) for stamp in receipt.shards.values()):
                    receipts[number] = receipt
        self.remove_receipts(set(numbers) - set(receipts))
        return receipts

    def remove_receipts(self, numbers: Iterable[int]) -> None:
        """Their tasks will run again."""
        self._remove([self._receipt(number) for number in numbers])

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
        return is_present(self.folder / _ANY_STOP)

    def stops(self, seen: Snapshot | None = None) -> list[dict[str, Any]]:
        names = (seen or self.look()).names_in(WORK_FOLDER)
        paths = [self.folder / n for n in names if n.endswith(".stop") and n != _ANY_STOP]
        return [parse_json(text, path) for path in paths if (text := read_if_present(path))]

    def tidy(self, seen: Snapshot | None = None) -> None:
        """Remove what a killed or stopped run left."""
        names = (seen or self.look()).files
        self._remove([self.out / n for n in names if n.endswith((PARTIAL_SUFFIX, ".stop"))])

    def _receipt(self, number: int) -> AnyPath:
        return self.folder / f"{number:05}.npz"

    def _remove(self, paths: list[AnyPath]) -> None:
        if not self._is_read_only:
            for path in paths:
                self._copies.forget(path)
            remove_all(paths)

    def _is_intact(self, stamp: ShardStamp, number: int, seen: Snapshot) -> bool:
        if (shard := seen.files.get(stamp.name)) is None or shard.size != stamp.size:
            return False
        # A worker is not told when a store took its shard, but the receipt came after that.
        receipt = seen.files[f"{WORK_FOLDER}/{self._receipt(number).name}"]
        if shard.modified == stamp.modified or (
            not stamp.modified and is_remote(self.out) and shard.modified <= receipt.modified
        ):
            return True
        path = as_source(self.out / stamp.name, range_cache().folder)
        try:  # Copied or touched: only its checksums can tell.
            with trusted(path):
                return self._passes_checksums(path, stamp, number)
        except MachineFailure:
            raise
        except TrackwayError:
            return False

    @abc.abstractmethod
    def _passes_checksums(self, path: AnyPath, stamp: ShardStamp, number: int) -> bool:
        """Whether a file still has the bytes that its task wrote."""


class Work(Receipts):
    """A conversion's."""

    command, plan_name = "convert", PLAN_FILE

    def read_plan(self) -> Plan | None:
        text = read_if_present(self.plan_file)
        return None if text is None else parse(Plan, parse_json(text, self.plan_file, WORK_VERSION))

    def write_plan(self, plan: Plan) -> None:
        if not self._is_read_only:
            make_folder(self.folder)
            write_json(self.plan_file, to_json_data(plan), WORK_VERSION)

    def record_sizes(self, number: int) -> dict[int, int]:
        """The bytes that each episode of a task takes in its shard, by episode id."""
        framing = records.HEADER_BYTES + records.FOOTER_BYTES
        return {key: size + framing for key, size in self._by_episode(number, "sizes").items()}

    def checksums(self, number: int) -> dict[int, int]:
        """Of each record that a task wrote, by episode id."""
        return self._by_episode(number, "checksums")

    def discard(self) -> None:
        plan, seen = self.read_plan(), self.look()
        if plan:
            self.remove_receipts(self.finished(seen) & {task.number for task in plan.tasks})
            names = {
                shard_name(plan.format, *s) for task in plan.tasks for s in task.shards.items()
            }
            self._remove([self.out / name for name in names.intersection(seen.names_in())])
            self._remove([self.plan_file])
        if not self._is_read_only:
            remove_if_empty(self.folder)

    def _by_episode(self, number: int, name: str) -> dict[int, int]:
        by_episode: dict[int, int] = {}
        for split in self.read_receipt(number).shards:
            index = self.read_arrays(number, f"index/{split}/")
            by_episode |= zip(index["episode_ids"].tolist(), index[name].tolist(), strict=True)
        return by_episode

    def _passes_checksums(self, path: AnyPath, stamp: ShardStamp, number: int) -> bool:
        with path.open("rb") as file:
            for offset, length in records.find_records(file, path):
                records.read_record(file, path, offset, length)
        return True
