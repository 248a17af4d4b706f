"""The record of an indexing job, kept in OUT/index-receipts so that it can resume.

The plan lists the shards still to be read. Each leaves a receipt with its index and its statistics,
named by its task's key, so a changed shard has none. The record says what was last published.
"""

import dataclasses
import io
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from pipelines.conversion.output import Snapshot, read_if_present, remove_all
from pipelines.indexing.dataset import Task
from trackway.config import to_json_data
from trackway.data.storage.indexer import ShardStamp
from trackway.errors import TrackwayError
from trackway.files import (
    PARTIAL_SUFFIX,
    AnyPath,
    NewerFormat,
    atomic_file,
    parse_json,
    write_json,
)
from trackway.threads import shared_pool

WORK_FOLDER = "index-receipts"
WORK_VERSION = 1
_RECEIPT = re.compile(r"[0-9a-f]{16}\.npz")
_PARTIAL = re.compile(rf"\.[0-9a-f]{{32}}{re.escape(PARTIAL_SUFFIX)}")
_READ_AT_ONCE = 8

Arrays = dict[str, np.ndarray]


@dataclasses.dataclass
class Record:
    """Whose index a folder holds, and what each split's files were made from."""

    dataset: str | None = None
    splits: dict[str, Any] = dataclasses.field(default_factory=dict)


class Work:
    """The launcher and the workers share nothing but these files."""

    def __init__(self, out: AnyPath) -> None:
        self.out, self.folder = out, out / WORK_FOLDER
        self._record, self._plan, self._stop = (
            self.folder / f"{name}.json" for name in ("record", "plan", "stop")
        )
        self.job_file = self.folder / "job.json"  # exists while a Dataflow job may be running

    def read_record(self) -> Record:
        """Empty if it is missing or damaged."""
        try:
            content = parse_json(read_if_present(self._record) or b"", self._record, WORK_VERSION)
            return Record(content["dataset"], dict(content["splits"]))
        except (NewerFormat, OSError):
            raise
        except (TrackwayError, KeyError):
            return Record()

    def write_record(self, record: Record) -> None:
        write_json(self._record, dataclasses.asdict(record), WORK_VERSION)

    def read_plan(self) -> list[Task]:
        tasks = parse_json(read_if_present(self._plan) or b"", self._plan, WORK_VERSION)["tasks"]
        return [Task(**task | {"stamp": ShardStamp(**task["stamp"])}) for task in tasks]

    def write_plan(self, tasks: Sequence[Task]) -> None:
        write_json(self._plan, {"tasks": to_json_data(list(tasks))}, WORK_VERSION)

    def finished(self) -> set[str]:
        """The keys of the tasks that have a receipt."""
        return {path.stem for path in files_in(self.folder) if _RECEIPT.fullmatch(path.name)}

    def write_receipt(self, key: str, arrays: Mapping[str, Any]) -> None:
        buffer = io.BytesIO()  # A zip file seeks as it is written, and a bucket cannot.
        np.savez_compressed(buffer, allow_pickle=False, **arrays)
        with atomic_file(self._receipt(key)) as file:
            file.write(buffer.getbuffer())

    def read_receipts(self, keys: Sequence[str]) -> Iterator[Arrays | None]:
        """In order, and only a few at a time. None stands for one that is damaged."""
        pool = shared_pool("receipts", _READ_AT_ONCE)
        for first in range(0, len(keys), _READ_AT_ONCE):
            paths = map(self._receipt, keys[first : first + _READ_AT_ONCE])
            yield from map(_unpacked, pool.map(read_if_present, paths))

    def receipt_bytes(self) -> int:
        files = Snapshot(self.folder).files
        return sum(stamp.size for name, stamp in files.items() if _RECEIPT.fullmatch(name))

    def remove_receipts(self, keys: Collection[str]) -> None:
        remove_all([self._receipt(key) for key in keys])

    def stop(self, reason: str) -> None:
        """Ask the other tasks not to start, and leave the reason for the launcher."""
        write_json(self._stop, {"reason": reason})

    def stop_reason(self) -> str | None:
        text = read_if_present(self._stop)
        return parse_json(text, self._stop)["reason"] if text else None

    def tidy(self) -> None:
        """Remove what only a running job needs, and what a killed one left half written."""
        paths = [*files_in(self.out), *files_in(self.folder)]
        left = (self._plan, self._stop)
        remove_all([path for path in paths if path in left or _PARTIAL.fullmatch(path.name)])

    def _receipt(self, key: str) -> AnyPath:
        return self.folder / f"{key}.npz"


def files_in(folder: AnyPath) -> list[AnyPath]:
    """As they are now, whatever another machine has written. Empty if there is no such folder."""
    return [folder / name for name in Snapshot(folder).names_in()]


def _unpacked(receipt: bytes | None) -> Arrays | None:
    try:
        with np.load(io.BytesIO(receipt or b"")) as arrays:
            return dict(arrays)
    except MemoryError:
        raise
    except Exception:  # A damaged zip file raises many kinds.
        return None
