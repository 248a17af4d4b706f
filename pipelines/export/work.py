"""The record of an export's work, kept in OUT/receipts so that it can resume.

Rows are numbered through the whole export, so nothing can be written until all are counted. Tasks
therefore come in two rounds. First each shard of the dataset is surveyed, and then each part of the
export is written. Both leave receipts, and a part's number follows those of the surveys.
"""

import collections
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pipelines.conversion.output import Snapshot, read_if_present, remove_if_empty
from pipelines.conversion.work import WORK_FOLDER, Receipts
from pipelines.export.contents import Contents
from pipelines.export.settings import ExportSettings
from pipelines.export.source import SourceShard
from trackway.config import Config, parse, to_json_data
from trackway.data.storage.edits import Edits
from trackway.data.storage.indexer import ShardStamp
from trackway.files import (
    PARTIAL_SUFFIX,
    AnyPath,
    file_checksum,
    make_folder,
    parse_json,
    write_json,
)

EXPORT_VERSION = 1


@dataclass(frozen=True)
class Part(Config):
    """Neighbouring episodes of one split, which share their files."""

    number: int  # of its task
    split: str
    place: int  # among its split's parts
    first_episode: int
    first_row: int
    # Each is a survey's number, and the start and the stop among the episodes that it lists.
    runs: list[tuple[int, int, int]] = field(default_factory=list)
    episodes: int = 0
    rows: int = 0  # steps with a real action
    fillers: int = 0
    size: int = 0  # in bytes, roughly
    files: dict[str, str] = field(default_factory=dict)  # by what they hold, relative to OUT


@dataclass(frozen=True)
class Plan(Config):
    dataset: str
    shards: list[SourceShard]
    settings: ExportSettings
    edits: Edits
    contents: Contents
    # The rest is learnt from the surveys.
    parts: list[Part] = field(default_factory=list)
    instructions: list[str] = field(default_factory=list)  # LeRobot's tasks
    frame_shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)  # where they were open

    @property
    def tasks(self) -> range:
        return range(len(self.shards) + len(self.parts))

    def split_totals(self) -> dict[str, collections.Counter[str]]:
        """The `episodes`, `rows` and `fillers` of each."""
        totals: dict[str, collections.Counter[str]] = {}
        for part in self.parts:
            counts = totals.setdefault(part.split, collections.Counter())
            counts.update(episodes=part.episodes, rows=part.rows, fillers=part.fillers)
        return totals


def as_array(content: Any) -> np.ndarray:
    """Plain data, for a receipt."""
    return np.frombuffer(json.dumps(content).encode(), np.uint8)


def has_output(seen: Snapshot) -> bool:
    """Whether OUT holds any whole file outside its receipts."""
    names = (name for name in seen.files if not name.endswith(PARTIAL_SUFFIX))
    return any(not name.startswith(f"{WORK_FOLDER}/") for name in names)


class Work(Receipts):
    """The plan and the receipts of the export in OUT."""

    command, plan_name = "export", "export.json"

    def read_plan(self) -> Plan | None:
        if (text := read_if_present(self.plan_file)) is None:
            return None
        return parse(Plan, parse_json(text, self.plan_file, EXPORT_VERSION))

    def write_plan(self, plan: Plan) -> None:
        make_folder(self.folder)
        write_json(self.plan_file, to_json_data(plan), EXPORT_VERSION)

    def read_plain(self, number: int, name: str) -> Any:
        """What `as_array` put into a receipt."""
        return json.loads(self.read_arrays(number, name)[""].tobytes())

    def look(self) -> Snapshot:
        """A folder that is not ours may be huge, and is refused without a look inside."""
        seen = super().look()
        is_deep = self.has_plan(seen) and bool(seen.folders - {WORK_FOLDER})
        return Snapshot(self.out, WORK_FOLDER, is_deep=True) if is_deep else seen

    def is_worth_keeping(self, seen: Snapshot) -> bool:
        return bool(self.finished(seen)) or has_output(seen)

    def discard(self) -> None:
        if plan := self.read_plan():
            self.remove_receipts(self.finished())
            paths = [self.out / name for part in plan.parts for name in part.files.values()]
            self._remove(paths)
            folders = {f for path in paths for f in path.parents if self.out in f.parents}
            for folder in sorted(folders, key=str, reverse=True):
                remove_if_empty(folder)
            self._remove([self.plan_file])
        remove_if_empty(self.folder)

    def _passes_checksums(self, path: AnyPath, stamp: ShardStamp, number: int) -> bool:
        checksums: Mapping[str, str] = self.read_plain(number, "checksums")
        return file_checksum(path) == checksums[stamp.name]
