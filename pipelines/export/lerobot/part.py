"""Writes one part's rows, videos, final steps and rows of meta/episodes."""

import contextlib
import math
from collections.abc import Mapping
from typing import IO, Any

import numpy as np
import pyarrow as pa

from pipelines.export.episode import EditedEpisode
from pipelines.export.lerobot import statistics, tables
from pipelines.export.lerobot.cameras import Camera, writing_video
from pipelines.export.lerobot.features import ACTION, BOOKKEEPING, REWARD, Feature, Features
from pipelines.export.work import Part, Plan
from pipelines.indexing.measuring import MAX_WIDTH
from pipelines.sources.exported import DONE, FINAL_STEPS, HAS_FINAL_STEP, TRUNCATED
from trackway.data.stats.statistics import Accumulator

DATA, EPISODES = "data", "meta/episodes"
FILES_IN_CHUNK = 1000


def file_place(plan: Plan, part: Part) -> dict[str, int]:
    """All of a part's files have the same."""
    chunk, file = divmod(part.number - len(plan.shards), FILES_IN_CHUNK)
    return {"chunk_index": chunk, "file_index": file}


def tasks_of(episode: EditedEpisode, default: str) -> list[str]:
    """One for each row."""
    instructions = episode.instructions[: episode.taken]
    texts = {raw: raw.decode(errors="replace") for raw in set(instructions)}
    texts = {raw: text if text.strip() or not default else default for raw, text in texts.items()}
    return [texts[raw] for raw in instructions]


class PartWriter:
    """Its files are whole once `stack` is closed."""

    def __init__(
        self,
        plan: Plan,
        features: Features,
        task_numbers: Mapping[str, int],
        part: Part,
        files: Mapping[str, IO[bytes]],
        stack: contextlib.ExitStack,
    ) -> None:
        assert plan.contents.fps
        self._plan, self._features, self._task_numbers = plan, features, task_numbers
        self._fps, self._place = plan.contents.fps, file_place(plan, part)
        self._episode, self._row = part.first_episode, part.first_row
        self._total_rows = plan.parts[-1].first_row + plan.parts[-1].rows
        self._row_bytes = part.size / part.rows
        self._tables = {
            folder: stack.enter_context(tables.writing_table(files[folder]))
            for folder in (DATA, EPISODES, FINAL_STEPS)
            if folder in files
        }
        self._cameras = {
            name: Camera(f.keys[0], plan.contents.schema.steps[f.keys[0]], f.shape)
            for name, f in features.steps.items()
            if f.is_camera
        }
        self._videos = {
            name: stack.enter_context(writing_video(files[f"videos/{name}"], f.shape, self._fps))
            for name, f in features.steps.items()
            if f.dtype == "video"
        }
        self.measured = Accumulator()

    def add(self, episode: EditedEpisode) -> None:
        tasks = tasks_of(episode, self._plan.settings.task)
        columns = self._columns(episode, tasks)
        frames = {name: episode.frames(camera.key) for name, camera in self._cameras.items()}

        def rows(steps: range, cameras: list[str]) -> dict[str, pa.Array]:
            images = {
                name: tables.images(
                    [self._cameras[name].image(episode, t, frames[name][t]) for t in steps]
                )
                for name in cameras
            }
            return images | {name: c[steps.start : steps.stop] for name, c in columns.items()}

        # A few rows at a time, so that no further copy of all its frames is made.
        block = math.ceil(tables.ROW_GROUP_BYTES / self._row_bytes)
        embedded = [name for name in frames if name not in self._videos]
        for start in range(0, episode.taken, block):
            self._tables[DATA].add(rows(range(episode.taken)[start : start + block], embedded))
        if episode.has_filler:
            self._tables[FINAL_STEPS].add(rows(range(episode.taken, episode.length), list(frames)))
        spans: dict[str, Any] = {}
        for name in frames:
            spans |= self._add_pixels(episode, name, frames[name])
        self._tables[EPISODES].add(self._listing(episode, tasks, spans))
        self._episode += 1
        self._row += episode.taken

    def _columns(self, episode: EditedEpisode, tasks: list[str]) -> dict[str, pa.Array]:
        """All but the cameras, with any filler's row."""
        columns = {}
        for name, feature in self._features.steps.items():
            if feature.dtype == "string":
                columns[name] = tables.texts(episode.texts(feature.keys[0]))
            elif not feature.is_camera:
                values = _joined(episode, feature)
                # LeRobot wants a scalar for the shape [1].
                columns[name] = tables.numbers(values[:, 0] if feature.shape == (1,) else values)
                # LeRobot normalises whatever has statistics in its own type, and fails on bools.
                is_input = name.startswith("observation.") and values.dtype.kind == "f"
                if (is_input or name in (ACTION, REWARD)) and values[0].size <= MAX_WIDTH:
                    self.measured.add(name, values[: episode.taken])
        steps = np.arange(episode.length)
        is_end = steps == episode.taken - 1
        values_of = {
            DONE: is_end & episode.terminated,
            TRUNCATED: is_end & (not episode.terminated),
            "timestamp": steps / self._fps,
            "frame_index": steps,
            "episode_index": np.full(episode.length, self._episode),
            "index": self._row + steps,
            "task_index": [
                self._task_numbers[task] for task in tasks + tasks[-1:] * episode.has_filler
            ],
        }
        return columns | {n: pa.array(np.asarray(values_of[n], t)) for n, t in BOOKKEEPING.items()}

    def _add_pixels(
        self, episode: EditedEpisode, name: str, frames: list[np.ndarray]
    ) -> dict[str, Any]:
        """Measure some frames, and give all to any video. Return where they lie in that."""
        video, camera = self._videos.get(name), self._cameras[name]
        is_sampled = statistics.is_sampled(self._row + np.arange(episode.taken), self._total_rows)
        start = video.seconds if video else 0
        for step in range(episode.taken) if video else np.flatnonzero(is_sampled).tolist():
            pixels = camera.pixels(episode, step, frames[step])
            if is_sampled[step]:
                self.measured.add(name, statistics.sampled_pixels(pixels))
            if video:
                video.add(pixels)
        if not video:
            return {}
        span = {**self._place, "from_timestamp": start, "to_timestamp": video.seconds}
        return {f"videos/{name}/{key}": value for key, value in span.items()}

    def _listing(
        self, episode: EditedEpisode, tasks: list[str], spans: Mapping[str, Any]
    ) -> dict[str, pa.Array]:
        row = {
            "episode_index": self._episode,
            "tasks": list(dict.fromkeys(tasks)),
            "length": episode.taken,
            "dataset_from_index": self._row,
            "dataset_to_index": self._row + episode.taken,
            **{f"{f}/{key}": n for f in (DATA, EPISODES) for key, n in self._place.items()},
            **spans,
            HAS_FINAL_STEP: episode.has_filler,
        }
        columns = {name: pa.array([value]) for name, value in row.items()}
        for name, key in self._features.episode.items():
            if isinstance(values := episode.metadata(key), np.ndarray):
                columns[name] = tables.numbers(values.astype(self._features.layout.episode[name]))
            else:
                columns[name] = tables.texts(values)
        return columns


def _joined(episode: EditedEpisode, feature: Feature) -> np.ndarray:
    parts = [episode.numbers(key).reshape(episode.length, -1) for key in feature.keys]
    values = parts[0] if len(parts) == 1 else np.hstack(parts, dtype=feature.dtype)
    return values.astype(feature.dtype, copy=False).reshape(episode.length, *feature.shape)
