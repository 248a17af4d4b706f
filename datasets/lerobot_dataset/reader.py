"""LeRobot v2.0, v2.1 and v3.0: rows in Parquet, cameras in MP4 files, and tasks as language."""

import fnmatch
import functools
import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pipelines.sources import BadSource, Entry, Episode, Frames, Reader
from pipelines.sources.arrow import to_array
from trackway.buckets import files_under
from trackway.data.storage.records import refuse_lfs_pointer
from trackway.files import AnyPath, read_json

_BOOKKEEPING = ("episode_index", "frame_index", "index", "task_index")


class LeRobotReader(Reader):
    markers = ("meta/info.json",)

    _rows: tuple[AnyPath, pa.Table, np.ndarray | None] | None = None

    @functools.cached_property
    def _info(self) -> dict[str, Any]:
        info = read_json(self.path / "meta/info.json")
        version = info.get("codebase_version", "")
        if not version.startswith(("v2.", "v3.")):
            raise BadSource(f"It is LeRobot '{version}'. Upgrade it to v2.0, v2.1 or v3.0")
        return info

    @property
    def _is_v3(self) -> bool:
        return self._info["codebase_version"].startswith("v3.")

    @functools.cached_property
    def _episodes(self) -> dict[int, dict[str, Any]]:
        if self._is_v3:
            folder = self.path / "meta/episodes"
            names = fnmatch.filter(files_under(folder), "*/*.parquet")
            tables = (_parquet(folder / name) for name in names)
            without_statistics = (
                t.select([n for n in t.column_names if not n.startswith("stats/")]) for t in tables
            )
            rows = [row for table in without_statistics for row in table.to_pylist()]
        else:
            rows = _json_lines(self.path / "meta/episodes.jsonl")
        return dict(sorted((row["episode_index"], row) for row in rows))

    @functools.cached_property
    def _tasks(self) -> dict[int, str]:
        if not self._is_v3:
            return {r["task_index"]: r["task"] for r in _json_lines(self.path / "meta/tasks.jsonl")}
        # The text is the pandas index, under the name `task` or under none.
        columns = _parquet(self.path / "meta/tasks.parquet").to_pydict()
        numbers = columns.pop("task_index")
        texts = columns.get("task") or next(iter(columns.values()))
        return dict(zip(numbers, texts, strict=True))

    def recognises(self) -> bool:
        return "codebase_version" in read_json(self.path / "meta/info.json")

    def entries(self) -> Iterator[Entry]:
        splits = {
            "val" if name in ("valid", "validation") else name: range(*map(int, span.split(":")))
            for name, span in self._info.get("splits", {}).items()
        }
        for number, row in self._episodes.items():
            split = next((name for name, span in splits.items() if number in span), "train")
            yield Entry(str(number), row["length"], split)

    def read(self, name: str) -> Episode:
        episode = self._episodes[int(name)]
        rows = self._episode_rows(episode)
        columns: dict[str, Any] = {}
        for key, feature in self._info["features"].items():
            if feature["dtype"] == "video":
                columns[key] = Frames(len(rows), functools.partial(self._video, episode, key))
            elif key not in rows.column_names:
                if key not in _BOOKKEEPING:
                    raise BadSource(
                        "meta/info.json declares it, and the rows lack it. Correct that file", key
                    )
            elif feature["dtype"] == "image":
                columns[key] = Frames(len(rows), functools.partial(self._images, rows[key]))
            elif key not in _BOOKKEEPING:
                values = to_array(rows[key], key)
                columns[key] = (
                    values if values.dtype == object else values.reshape(-1, *feature["shape"])
                )

        cameras = [key for key, column in columns.items() if isinstance(column, Frames)]
        names = {
            key.removeprefix("observation.").removeprefix("images."): key
            for key in columns
            if key.startswith("observation.") or key in cameras
        }
        observation = {short: columns.pop(key) for short, key in names.items()}
        keys = ["action"] if "action" in columns else [k for k in columns if k.startswith("action")]
        action = {key: columns.pop(key) for key in keys}
        # `next.done` also marks time limits, so success is the better witness.
        ending = columns.get("next.success", columns.get("next.done"))
        columns.pop("next.done", None)
        return Episode(
            observation,
            action or None,
            columns.pop("next.reward", None),
            terminated=isinstance(ending, np.ndarray) and bool(ending[-1].any()),
            language_instruction=[
                self._tasks[n] or "" for n in to_array(rows["task_index"], "task_index").ravel()
            ],
            extra=columns,
            source_names={"reward": "next.reward", **names},
        )

    def _episode_rows(self, episode: dict[str, Any]) -> pa.Table:
        path = self._locate("data_path", episode, "data")
        if self._rows is None or self._rows[0] != path:
            table = _parquet(path)
            self._rows = (path, *_by_episode(table)) if self._is_v3 else (path, table, None)
        _, rows, owners = self._rows
        if owners is not None:  # A file holds thousands of episodes, so none may scan it all.
            number = episode["episode_index"]
            rows = rows[owners.searchsorted(number) : owners.searchsorted(number, "right")]
        if len(rows) != episode["length"]:
            raise BadSource(
                f"{path.name} has {len(rows)} rows for it, where the metadata lists "
                f"{episode['length']}. Copy the file again"
            )
        return rows

    def _locate(self, template: str, episode: dict[str, Any], prefix: str, **more: str) -> AnyPath:
        if self._is_v3:
            parts = {key: episode[f"{prefix}/{key}"] for key in ("chunk_index", "file_index")}
            return self.path / self._info[template].format(**parts, **more)
        number = episode["episode_index"]
        chunk = number // self._info["chunks_size"]
        # Some writers put the episode in the template where they mean its chunk.
        text = self._info[template].replace("chunk-{episode_index", "chunk-{episode_chunk")
        return self.path / text.format(episode_index=number, episode_chunk=chunk, **more)

    def _video(self, episode: dict[str, Any], key: str) -> Iterator[np.ndarray]:
        from pipelines.sources.video import read_frames  # PyAV is slow to import.

        path = self._locate("video_path", episode, f"videos/{key}", video_key=key)
        if not path.exists():
            raise BadSource(f"Its video {path} is missing. Copy it again, or pass --exclude {key}")
        fps, length, first = self._info["fps"], episode["length"], 0
        if self._is_v3:  # Stored times drift, and frame numbers do not.
            first, end = (
                round(episode[f"videos/{key}/{e}_timestamp"] * fps) for e in ("from", "to")
            )
            if end - first != length:
                raise BadSource(
                    f"Its times span {end - first} frames for {length} rows. Repair meta/episodes"
                )
        return read_frames(path, fps, first, length)

    def _images(self, column: pa.ChunkedArray) -> Iterator[bytes]:
        for cell in column:
            image = cell.as_py()
            yield image["bytes"] or (self.path / image["path"]).read_bytes()


def _parquet(path: AnyPath) -> pa.Table:
    if not path.exists():
        raise BadSource(f"{path} is missing. Copy or download it again")
    refuse_lfs_pointer(path)
    with path.open("rb") as file:
        return pq.ParquetFile(file).read()


def _by_episode(table: pa.Table) -> tuple[pa.Table, np.ndarray]:
    """Its rows with each episode's together, and the episode of each row."""
    owners = table["episode_index"].to_numpy().astype(np.float64)  # A missing one is NaN.
    if (owners[:-1] <= owners[1:]).all():
        return table, owners
    order = owners.argsort(kind="stable")
    return table.take(order), owners[order]


def _json_lines(path: AnyPath) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]
