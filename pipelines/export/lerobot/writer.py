"""LeRobot v3 as a format to export to: its files, what it loses, and its metadata."""

import contextlib
import logging
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any

import numpy as np

from pipelines.conversion import timing
from pipelines.conversion.work import Written
from pipelines.export.episode import EditedEpisode
from pipelines.export.lerobot import statistics
from pipelines.export.lerobot.cameras import LONGEST_VIDEO_SECONDS, video_info
from pipelines.export.lerobot.features import BOOKKEEPING, Feature, Features
from pipelines.export.lerobot.part import (
    DATA,
    EPISODES,
    FILES_IN_CHUNK,
    PartWriter,
    file_place,
    tasks_of,
)
from pipelines.export.lerobot.tables import write_tasks
from pipelines.export.work import Part, Plan, Work, as_array
from pipelines.sources.exported import FINAL_STEPS, LAYOUT_FILE, LAYOUT_VERSION
from trackway.config import to_json_data
from trackway.data.stats.statistics import Accumulator
from trackway.data.storage.schema import TEXT, TIMESTAMP
from trackway.errors import TrackwayError
from trackway.files import atomic_file, write_json

log = logging.getLogger("trackway.export")

_INFO_FILE, _FILE = "meta/info.json", "chunk-{chunk_index:03d}/file-{file_index:03d}"
_ROBOT_TYPE = "episode_metadata/robot_type"


class LeRobotWriter:
    """A `Writer`. A part is one file of rows, one of episodes, and one for each video camera."""

    markers: tuple[str, ...] = (_INFO_FILE,)
    folders: tuple[str, ...] = (f"{DATA}/", f"{EPISODES}/")

    def __init__(self, plan: Plan) -> None:
        if not (fps := plan.contents.fps):
            raise TrackwayError(
                f"{plan.dataset} does not record its rate, which LeRobot needs. "
                "Pass --fps with its steps in a second."
            )
        self._plan, self._features = plan, Features(plan)
        self._fps = int(fps) if float(fps).is_integer() else fps
        self._videos = [name for name, f in self._features.steps.items() if f.dtype == "video"]
        self._task_numbers = {text: number for number, text in enumerate(plan.instructions)}
        self.left_out, self.remarks = self._features.left_out, self._features.remarks
        self.most_rows = LONGEST_VIDEO_SECONDS * fps if self._videos else math.inf

    def files(self, part: Part) -> dict[str, str]:
        stem = _FILE.format(**file_place(self._plan, part))
        tables = [DATA, EPISODES, *[FINAL_STEPS] * bool(part.fillers)]
        videos = {f"videos/{name}": f"videos/{name}/{stem}.mp4" for name in self._videos}
        return {folder: f"{folder}/{stem}.parquet" for folder in tables} | videos

    def instructions(self, episode: EditedEpisode) -> list[str]:
        return tasks_of(episode, self._plan.settings.task)

    def warnings(self, episode: EditedEpisode) -> Iterator[str]:
        contents = self._plan.contents
        if not all(map(str.strip, set(self.instructions(episode)))):
            yield "There is no instruction, so the task is blank. To give it one, pass --task"
        if contents.has_timestamps:
            seconds = episode.numbers(TIMESTAMP)[: episode.taken]
            if timing.irregularities(seconds, contents.recorded_fps or self._fps):
                yield (
                    "The timestamps are irregular, and LeRobot's count frames evenly. The recorded "
                    f"ones are in {self._features.layout.steps[TIMESTAMP].feature}"
                )
        # Some tools set it at the last real action as well as at the filler, which loses nothing.
        if episode.numbers("is_terminal")[: episode.taken - episode.terminated].any():
            yield "`is_terminal` is set before the end, and only its last value is exported"
        if episode.taken > self.most_rows:
            yield (
                f"The video lasts over {LONGEST_VIDEO_SECONDS:,} s, so LeRobot needs a `tolerance_s` "
                "above its default to find the later frames"
            )
        texts = {"the instruction": episode.instructions}
        for feature in self._features.steps.values():
            if feature.dtype == "string":
                texts[feature.keys[0]] = list(episode.texts(feature.keys[0]))
        for key in self._features.episode.values():
            if contents.schema.episode[key] == TEXT:
                texts[key] = list(episode.metadata(key))
        for key, values in texts.items():
            if any(raw.decode(errors="replace").encode() != raw for raw in set(values)):
                yield f"Some bytes of {key} are not UTF-8, and become U+FFFD"

    def write(
        self, part: Part, episodes: Iterable[EditedEpisode], files: Mapping[str, IO[bytes]]
    ) -> tuple[list[Written], dict[str, np.ndarray]]:
        robots = set()
        with contextlib.ExitStack() as stack:
            writer = PartWriter(self._plan, self._features, self._task_numbers, part, files, stack)
            for episode in episodes:
                writer.add(episode)
                if self._plan.contents.schema.episode.get(_ROBOT_TYPE) == TEXT:
                    robots.add(episode.metadata(_ROBOT_TYPE)[0].decode(errors="replace"))
        arrays = {f"statistics/{name}": array for name, array in writer.measured.export().items()}
        return [], arrays | {"robots": as_array(sorted(robots))}

    def publish(self, work: Work) -> None:
        plan, features = self._plan, self._features.steps
        work.read_receipts([part.number for part in plan.parts])  # Remote ones come together.
        measured, robots = Accumulator(), set()
        for part in plan.parts:
            measured.merge(work.read_arrays(part.number, "statistics/"))
            robots.update(work.read_plain(part.number, "robots"))
        rows = sum(part.rows for part in plan.parts)
        write_json(work.out / "meta/stats.json", statistics.describe(measured, features, rows))
        with atomic_file(work.out / "meta/tasks.parquet") as file:
            write_tasks(file, plan.instructions)
        write_json(work.out / LAYOUT_FILE, to_json_data(self._features.layout), LAYOUT_VERSION)
        write_json(work.out / _INFO_FILE, self._info(rows, robots))
        for warning in self._about_training():
            log.warning("%s", warning)

    def _info(self, rows: int, robots: set[str]) -> dict[str, Any]:
        plan, splits, episodes = self._plan, {}, 0
        for name, totals in plan.split_totals().items():
            splits[name] = f"{episodes}:{(episodes := episodes + totals['episodes'])}"
        bookkeeping = {name: Feature((), dtype, (1,)) for name, dtype in BOOKKEEPING.items()}
        features = self._features.steps | bookkeeping
        return {
            "codebase_version": "v3.0",
            "robot_type": (robots.pop() or None) if len(robots) == 1 else None,
            "total_episodes": episodes,
            "total_frames": rows,
            "total_tasks": len(plan.instructions),
            "chunks_size": FILES_IN_CHUNK,
            "data_files_size_in_mb": 100,
            "video_files_size_in_mb": 200,
            "fps": self._fps,
            "splits": splits,
            "data_path": f"{DATA}/{_FILE}.parquet",
            "video_path": f"videos/{{video_key}}/{_FILE}.mp4" if self._videos else None,
            "features": {name: self._described(feature) for name, feature in features.items()},
        }

    def _described(self, feature: Feature) -> dict[str, Any]:
        described = {"dtype": feature.dtype, "shape": feature.shape, "names": feature.names}
        if feature.dtype == "video":
            return described | {"info": video_info(feature.shape, self._fps)}
        return described | ({"info": {"is_depth_map": True}} if feature.is_depth else {})

    def _about_training(self) -> Iterator[str]:
        cameras = [f for f in self._features.steps.values() if f.is_camera]
        if others := [camera.keys[0] for camera in cameras if camera.shape[2] != 3]:
            yield (
                f"LeRobot 0.4's policies take every camera for a colour one, also {', '.join(others)}. "
                "To train them, export with --exclude, or set their `input_features`."
            )
        if self._plan.settings.video and not self._videos:
            yield "--video does nothing, because no colour camera is exported."
        if len(splits := self._plan.split_totals()) > 1:
            yield (
                f"LeRobot trains on all splits ({', '.join(splits)}) unless it is given "
                "--dataset.episodes. To export one alone, pass --splits."
            )
