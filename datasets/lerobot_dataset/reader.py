"""LeRobot v2.0, v2.1 and v3.0: rows in Parquet, cameras in MP4 files, and tasks as language."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from pipelines.sources import Entry, Episode, Frames, Reader
from trackway.config import Config
from trackway.files import AnyPath, read_json

from . import backups, features, roles
from .cameras import Cameras
from .exported import Exported
from .meta import Listed, Meta
from .rows import Rows, scalars
from .tasks import Tasks

_BOOKKEEPING = ("episode_index", "frame_index", "index", "task_index")


class LeRobotReader(Reader):
    # Without the last three, a dataset that has lost its info.json would pass for plain logs.
    markers = ("meta/info.json", "meta/episodes.jsonl", "meta/tasks.jsonl", "meta/tasks.parquet")

    @dataclass(frozen=True)
    class Options(Config):
        # Whose word to take for the task: the rows' `task_index`, or meta/episodes.
        tasks: Literal["rows", "episodes"] = "rows"

    @functools.cached_property
    def _meta(self) -> Meta:
        return Meta(self.path)

    @functools.cached_property
    def _rows(self) -> Rows:
        return Rows(self._meta)

    @functools.cached_property
    def _cameras(self) -> Cameras:
        return Cameras(self._meta)

    @functools.cached_property
    def _tasks(self) -> Tasks:
        return Tasks(self._meta, self.options.tasks == "episodes")

    @functools.cached_property
    def _exported(self) -> Exported | None:
        return Exported(self._meta, self._meta.layout) if self._meta.layout else None

    @property
    def keeps_extra(self) -> bool:  # type: ignore[override]
        """Every feature of our own export was once a stored field."""
        return self._exported is not None

    @functools.cached_property
    def _roles(self) -> tuple[dict[str, str], list[str], dict[str, list[str]]]:
        """The observations' keys by their names, the action's keys, and the values' names."""
        declared = self._meta.features
        observed = roles.observations(declared, self.request.keep)
        short = {key: name for name, key in observed.items()}
        names = {
            short.get(key, key): names
            for key, feature in declared.items()
            if feature["dtype"] not in roles.CAMERA_TYPES
            and (names := features.value_names(feature))
        }
        actions, earlier = roles.actions(declared), list(self.request.earlier_actions)
        if not self.request.action and set(actions) < set(earlier) <= declared.keys():
            actions = earlier
        return observed, actions, names

    def recognises(self) -> bool:
        if not any((self.path / name).exists() for name in ("meta/info.json", "data")):
            return False
        info = read_json(self.path / "meta/info.json")
        return "codebase_version" in info or {"features", "data_path"} <= info.keys()

    def backup_of(self) -> AnyPath | None:
        other = backups.namesake(self.path)
        return other if other and backups.share_an_episode(other, self.path) else None

    def entries(self) -> Iterator[Entry]:
        if other := backups.namesake(self.path):
            self.warnings.append(
                f"By its name it is a copy of {other.name}, which lies beside it. "
                "If it is, convert only one of the two."
            )
        self.warnings += [*self._rows.left_out(), *self._meta.disagreements()]
        for number, episode in self._meta.episodes.items():
            yield Entry(str(number), episode.get("length"), self._meta.splits_of(number)[0])

    def read(self, name: str) -> Episode:
        meta, warnings = self._meta, list[str]()
        episode = meta.episodes[int(name)]
        rows = self._rows.of(episode, warnings)
        columns = {
            key: self._column(key, episode, rows, warnings)
            for key in meta.features
            if key not in _BOOKKEEPING and (key != "timestamp" or key in rows.column_names)
        }
        every_column, (observed, action_keys, names) = dict(columns), self._roles
        observation = {short: columns.pop(key) for short, key in observed.items()}
        action = {key: columns.pop(key) for key in action_keys}
        if odd := action.keys() - roles.actions(meta.features):
            warnings.append(
                f"Its action takes in {', '.join(sorted(odd))}, as an earlier version began this "
                "dataset. To leave that out, convert into a new folder"
            )
        undeclared = set(rows.column_names) - {*meta.features, *_BOOKKEEPING, "timestamp"}
        plain = Episode(
            observation,
            action or None,
            None if "next.reward" in self.request.exclude else columns.pop("next.reward", None),
            terminated=_has_terminated(columns, warnings),
            language_instruction=self._tasks.of(episode, rows, warnings),
            extra=columns,
            metadata={"robot_type": str(meta.info.get("robot_type") or "")},
            source_names={"reward": "next.reward", **observed},
            fps=meta.fps,
            timestamps=scalars(rows, "timestamp"),
            names=names,
            not_stored=[*sorted(undeclared - {"__index_level_0__"}), *meta.not_stored],
            warnings=warnings,
        )
        if self._exported:
            return self._exported.restore(plain, every_column, episode, rows, warnings)
        return plain

    def _column(self, key: str, episode: Listed, rows: pa.Table, warnings: list[str]) -> Any:
        feature, cameras = self._meta.features[key], self._cameras
        if feature["dtype"] == "video":
            return Frames(len(rows), lambda: cameras.video(key, episode, rows, warnings))
        if feature["dtype"] == "image" and key in rows.column_names:
            return Frames(len(rows), lambda: cameras.images(key, rows[key]))
        return features.column(rows, key, feature, warnings)


def _has_terminated(columns: dict[str, Any], warnings: list[str]) -> bool:
    done = columns.get("next.done")
    if isinstance(done, np.ndarray) and (np.diff(done.astype(bool).ravel().astype(int)) < 0).any():
        warnings.append(
            "`next.done` is set and then cleared within it, so it may hold several takes"
        )
    # `next.done` also marks time limits, so success is the better witness.
    ending = (
        columns["next.success"] if "next.success" in columns else columns.pop("next.done", None)
    )
    return isinstance(ending, np.ndarray) and bool(np.any(ending[-1]))
