"""Turns a reader's episode into checked RLDS columns."""

import contextlib
import fnmatch
import math
import unicodedata
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import google_crc32c
import numpy as np

from pipelines.conversion import frames, naming, timing
from pipelines.conversion.cameras import settle
from pipelines.conversion.columns import SECONDS, Columns, describe
from pipelines.conversion.selection import Chosen, SettingMismatch, as_column, check_length, select
from pipelines.conversion.settings import LANGUAGE, Settings
from pipelines.sources.columns import BLOCK_BYTES
from pipelines.sources.reader import BadSource, Episode, Numbers
from trackway.data import windows
from trackway.data.storage.examples import Column
from trackway.data.storage.schema import (
    FLAGS,
    OBSERVATION,
    OWN_METADATA,
    TEXT,
    TIMESTAMP,
    Field,
    Schema,
    default_delta_fields,
)

_FLAG = Field((), "bool")
_FRAMES_TO_JUDGE_SIZE = 16


class Steps(Columns):
    """One episode's columns. With `preview`, each camera gives its first frame alone."""

    def __init__(
        self, episode: Episode, settings: Settings, keeps_extra: bool, preview: bool = False
    ) -> None:
        self._settings, self._preview, self._keeps_extra = settings, preview, keeps_extra
        self._fill(episode, ())

    def _fill(self, episode: Episode, by_shape: Collection[str]) -> None:
        """`by_shape`: keys that are cameras, or are not, by their shape and type alone."""
        settings = self._settings
        self._episode: Episode | None = episode
        selection = select(episode, settings, self._keeps_extra)
        Columns.__init__(self, selection.steps, selection.unused)
        self.has_filler, self.terminated = selection.has_filler, bool(episode.terminated)
        self.idle_exclusions = selection.idle_exclusions
        self.conventions = dict(episode.conventions)
        self.source_names = {
            key: selected.source_name for key, selected in selection.stored.items()
        }
        self.delta_fields: list[str] = []
        self.metadata = {
            _metadata_key(k, episode.metadata): _metadata(k, v) for k, v in episode.metadata.items()
        }
        self.size = 0  # in bytes, as stored; an estimate in a preview
        self.fps: float | None = None
        self._as_read: dict[str, Column] = {}

        if self.length > settings.limits.episode_steps:
            raise BadSource(
                f"It has {self.length} steps, past the limit of {settings.limits.episode_steps}. "
                "Split it into shorter episodes, or raise `limits.episode_steps`"
            )
        if self._keeps_extra and settings.request.keep:
            self.warnings.append("`keep` does nothing, because this format stores every field")
        cameras = {}
        for key, selected in selection.stored.items():
            if key not in by_shape:
                with _about(selected.source_name):
                    name = key.removeprefix(OBSERVATION)
                    selected = settle(name, selected, settings, self.warnings)
            elif isinstance(selected.column, Numbers):
                selected = selected._replace(column=selected.column.values)
            if frames.is_camera(selected.column):
                cameras[key] = selected
                continue
            self._add(key, self._read(selected, self.length))
            if names := self._names(selected):
                self.names[key] = names
        taken = self.length - self.has_filler
        self._add_actions(selection.actions, taken + episode.includes_filler)
        self._add_outcomes(episode, taken)
        self._add_language(episode.language_instruction)
        self._check_camera_settings(cameras)
        for key, selected in cameras.items():
            with _about(selected.source_name):
                self._add_camera(key, selected)
        self._add_time(episode)
        self.warnings[:0] = episode.warnings  # Reading the frames may have added some.

    @property
    def digest(self) -> int:
        """Of the numbers, the text and each camera's first frame, as the reader gave them."""
        digest = 0
        for key, values in self._as_read.items():
            if key in self.fields:
                for data in _as_bytes(values):
                    digest = google_crc32c.extend(digest, data)
        return digest

    def forget_values(self) -> None:
        """Free them, where only the description is needed."""
        self.columns, self._as_read, self._episode = {}, {}, None

    def leave_out_additions(self, schema: Schema, unused: Collection[str]) -> None:
        """For a dataset that an earlier version began, whose readers gave less of each episode."""
        shared = self.fields.keys() & schema.steps.keys()
        retyped = [key for key in shared if self.fields[key].is_image != schema.steps[key].is_image]
        if retyped and self._episode:
            self._fill(self._episode, retyped)
        self.metadata = {
            key: entry for key, entry in self.metadata.items() if key in schema.episode
        }
        for key in self.fields.keys() - schema.steps.keys():
            names = {key.removeprefix(OBSERVATION), self.source_names.get(key)}
            is_timestamp = key == TIMESTAMP and self._has_timestamps
            self._has_timestamps &= not is_timestamp
            if key != LANGUAGE and (is_timestamp or not names.isdisjoint(unused)):
                del self.fields[key], self.columns[key]
                self.names.pop(key, None)

    def derive(self) -> None:
        """Add the action chunks and the deltas that the settings ask for."""
        settings = self._settings
        if settings.chunk:
            if "action" not in self.columns:
                raise SettingMismatch(
                    "`chunk` needs actions. Name them with `action`, or drop `chunk`"
                )
            actions = self.numbers["action"][: self.length - self.has_filler]
            self._reserve(self.length * settings.chunk * (actions[0].nbytes + 1))
            self._store_masked(
                "action_chunk", *windows.episode_chunks(actions, self.length, settings.chunk)
            )
        if settings.scales:
            known = Schema(self.fields, {}).state_fields
            self.delta_fields = sorted(settings.delta_fields or default_delta_fields(known))
            if not self.delta_fields or not set(self.delta_fields) <= set(known):
                raise SettingMismatch(
                    "`scales` needs numeric observation fields. Set `delta_fields` to some of: "
                    + (", ".join(known) or "none")
                )
            parts = [
                self.numbers[OBSERVATION + n].reshape(self.length, -1) for n in self.delta_fields
            ]
            state = np.hstack(parts, dtype=windows.delta_dtype(*(part.dtype for part in parts)))
            self._reserve(state.nbytes * len(settings.scales))
            self._store_masked("delta", *windows.episode_deltas(state, settings.scales))

    def _names(self, selected: Chosen) -> list[str] | None:
        if selected.names is None:
            return None
        if len(selected.names) != (width := math.prod(selected.column.shape[1:])):
            self.warnings.append(
                f"{selected.source_name}: it has {width} values and {len(selected.names)} names, "
                "so the names are not stored"
            )
            return None
        return [unicodedata.normalize("NFC", str(name)).strip() for name in selected.names]

    def _add_time(self, episode: Episode) -> None:
        stated, seconds = float(episode.fps or 0) or None, None
        if stated and not 0 < stated < math.inf:
            self.warnings.append(f"Its rate is stated as {stated:g} fps, which is ignored")
            stated = None
        if episode.timestamps is not None:
            selected = Chosen(TIMESTAMP, as_column(episode.timestamps))
            check_length(selected, self.length - episode.has_final_observation, self.length + 1)
            seconds = np.asarray(selected.column[: self.length], np.float64).ravel()
            if self.has_filler and np.isnan(seconds[self.length - 1 :]).any():
                seconds = seconds[:-1]  # No fault: few sources time their final observation.
        self.fps, warnings = timing.episode_rate(self._settings.fps, stated, seconds)
        self.warnings += warnings
        # A field of that name which the settings keep is the user's own.
        is_free = not any(key.split("/")[0] == TIMESTAMP for key in self.fields)
        if seconds is not None and is_free and TIMESTAMP not in self._settings.exclude:
            missing = np.full(self.length - len(seconds), np.nan)  # A time is never made up.
            self._reserve(8 * self.length)
            self.fields[TIMESTAMP], self.columns[TIMESTAMP] = SECONDS, np.append(seconds, missing)
            self._has_timestamps = True
            self.unused = [name for name in self.unused if name != TIMESTAMP]

    def _read(self, selected: Chosen, rows: int) -> Any:
        """Up to `rows` rows of a field: finite numbers, or text as a list of bytes."""
        column, limit = selected.column, self._settings.limits.field_values
        with _about(selected.source_name):
            if frames.is_camera(column):
                raise SettingMismatch("It is a camera, which can only be an observation")
            width, dtype = math.prod(column.shape[1:]), np.dtype(column.dtype)
            if not 0 < width <= limit:
                raise BadSource(
                    f"It has {width} values in each step, outside the limits of 1 to {limit}. "
                    "Exclude it, or raise `limits.field_values`"
                )
            self._reserve(rows * width * dtype.itemsize)
            values = np.asarray(column[:rows])
            if len(values) != min(rows, column.shape[0]):
                raise BadSource("It ends early. Repair or remove the episode")
            if dtype.kind not in "biuf" or dtype.itemsize > 8:
                if values.ndim == 1 and all(isinstance(v, str | bytes) for v in values):
                    return [v.encode() if isinstance(v, str) else bytes(v) for v in values]
                raise BadSource(f"It holds {dtype}, neither numbers nor text. Exclude it")
            if dtype.kind == "f" and not all(np.isfinite(b).all() for b in _blocks(values)):
                step = np.flatnonzero(~np.isfinite(values.reshape(len(values), -1)).all(axis=1))[0]
                raise BadSource(
                    f"Step {step} is not finite (NaN or infinity). "
                    "Repair or remove the episode, or exclude the field"
                )
        # TFDS parses float16 lists as float32 anyway.
        return values.astype(np.float32 if dtype.type is np.float16 else dtype.type, copy=False)

    def _add(self, key: str, values: Any) -> None:
        """Store a column. If it ends before the filler step, zeros fill that row."""
        if isinstance(values, list):
            self.fields[key], self.columns[key] = TEXT, values + [b""] * (self.length - len(values))
            self._as_read[key] = values
            return
        if len(values) < self.length:
            values = np.concatenate([values, np.zeros_like(values[:1])])
        self.fields[key], self.columns[key] = Field.tensor(values.shape[1:], values.dtype), values
        self._as_read[key] = values

    def _store_masked(self, key: str, values: np.ndarray, mask: np.ndarray) -> None:
        for name, column in ((key, values), (f"{key}_mask", mask)):
            self.fields[name] = Field.tensor(column.shape[1:], column.dtype)
            self.columns[name] = column

    def _add_actions(self, actions: list[Chosen], rows: int) -> None:
        parts: list[np.ndarray] = []
        names: dict[str, list[str] | None] = {}
        for selected in actions:
            values = self._read(selected, rows)
            if isinstance(values, list):
                raise BadSource(
                    "It is text, and actions are numbers. Exclude it", selected.source_name
                )
            parts.append(values.reshape(len(values), -1))
            self.action_fields[selected.source_name] = parts[-1].shape[1]
            names[selected.source_name] = self._names(selected)
        if parts:
            shortest = min(map(len, parts))
            self.source_names["action"] = ", ".join(self.action_fields)
            self._add("action", np.hstack([part[:shortest] for part in parts]))
            if joined := naming.joined(names, self.action_fields):
                self.names["action"] = joined

    def _add_outcomes(self, episode: Episode, taken: int) -> None:
        position = np.arange(self.length)
        defaults = {
            "reward": np.zeros(self.length, np.float32),
            "discount": 1 - (self.terminated & (position >= taken - 1)).astype(np.float32),
        }
        for key, source in (("reward", episode.reward), ("discount", episode.discount)):
            values = defaults[key]
            if source is not None:
                selected = Chosen(episode.source_names.get(key, key), as_column(source))
                self.source_names[key] = selected.source_name
                least = taken if "action" in self.fields else taken - episode.has_final_observation
                check_length(selected, least, least + episode.includes_filler)
                values = self._read(selected, self.length)
                if isinstance(values, list) or values.size != len(values):
                    raise BadSource("It must hold one number for each step", selected.source_name)
            self._add(key, values.ravel().astype("f8" if values.dtype == np.float64 else "f4"))
        last = position == self.length - 1
        self.fields |= dict.fromkeys(FLAGS, _FLAG)
        self.columns |= {
            "is_first": position == 0,
            "is_last": last,
            "is_terminal": last & self.terminated,
        }

    def _add_language(self, instruction: Any) -> None:
        if instruction is None and self._settings.always_has_language:
            instruction = ""
        if instruction is None or LANGUAGE in self._settings.exclude:
            return
        if isinstance(instruction, str | bytes):
            texts = [
                instruction.encode() if isinstance(instruction, str) else instruction
            ] * self.length
            self._reserve(len(texts[0]) * self.length)
        else:
            selected = Chosen(LANGUAGE, np.array(instruction, object))
            check_length(selected, self.length - self.has_filler, self.length + 1)
            texts = self._read(selected, self.length)
        self._add(LANGUAGE, texts + texts[-1:] * (self.length - len(texts)))

    def _check_camera_settings(self, cameras: Mapping[str, Chosen]) -> None:
        names = [key.removeprefix(OBSERVATION) for key in cameras]
        for pattern in self._settings.images:
            if self._settings.images[pattern].encoding == "numbers":
                fields = [key.removeprefix(OBSERVATION) for key in self.source_names]
                if pattern in fields or fnmatch.filter(fields, pattern):
                    continue
            if pattern != "*" and pattern not in names and not fnmatch.filter(names, pattern):
                raise SettingMismatch(
                    f"`images` names '{pattern}', which matches no camera. "
                    f"Choose from: {', '.join(names) or 'none'}"
                )

    def _add_camera(self, key: str, selected: Chosen) -> None:
        limits = self._settings.limits
        encoder = frames.FrameEncoder(
            selected.column, self._settings.for_camera(key.removeprefix(OBSERVATION)), limits
        )
        count = 1 if self._preview else self.length
        encoded: list[bytes] = []
        total = 0
        for block in frames.raw_blocks(selected.column, count, limits):
            field, data = encoder.encode(block)
            if not encoded:
                self.fields[key] = field
                raw = block[0] if isinstance(block[0], bytes) else np.asarray(block[0]).tobytes()
                self._as_read[key] = [raw]
            elif field != self.fields[key]:
                raise BadSource(
                    f"Frame {len(encoded)} is {describe(field)} and the first is "
                    f"{describe(self.fields[key])}. Set one `size` and `encoding` under `images`"
                )
            encoded += data
            total += sum(map(len, data))
            # With the running total, this refuses a hopeless episode without encoding it all.
            expected = total * count // len(encoded) if len(encoded) >= _FRAMES_TO_JUDGE_SIZE else 0
            self.check_size(self.size + max(total, expected // 2))
        if len(encoded) != count:
            raise BadSource(
                f"It has {len(encoded)} frames for {self.length} steps. Repair or remove the episode"
            )
        self.columns[key] = encoded
        self.size += total * self.length // count

    def _reserve(self, size: int) -> None:
        self.size += size
        self.check_size(self.size)

    def check_size(self, size: int) -> None:
        if size > (limit := self._settings.limits.episode_bytes):
            raise BadSource(
                f"The episode would take more than the {limit:,} bytes that one record may hold. "
                "Resize its images, lower their quality, exclude a field, or split the episode"
            )


def _blocks(values: np.ndarray) -> Iterator[np.ndarray]:
    """A few rows at a time, so that nothing as large as the column is made."""
    rows = max(1, BLOCK_BYTES * len(values) // max(1, values.nbytes))
    return (values[start : start + rows] for start in range(0, len(values), rows))


def _as_bytes(values: Column) -> Iterator[bytes]:
    if isinstance(values, np.ndarray):
        return (block.tobytes() for block in _blocks(values))
    return iter([b"\0".join(values)])


def _metadata_key(name: str, names: Collection[str]) -> str:
    """A source's own `episode_id` is kept beside ours, as `source_episode_id`."""
    if f"episode_metadata/{name}" in OWN_METADATA:
        while (name := f"source_{name}") in names:
            continue
    return f"episode_metadata/{name}"


def _metadata(name: str, value: Any) -> tuple[Field, Column]:
    if isinstance(value, str | bytes):
        return TEXT, [value.encode() if isinstance(value, str) else value]
    values = np.asarray(value)
    if values.dtype.kind not in "biuf" or not values.size:
        raise BadSource("Episode metadata must be numbers or one text", name)
    return Field.tensor(values.shape, values.dtype), values[None]


@contextlib.contextmanager
def _about(field: str) -> Iterator[None]:
    """Name the field in whatever goes wrong while it is read."""
    try:
        yield
    except Exception as error:
        error.field = getattr(error, "field", None) or field  # type: ignore[attr-defined]
        raise
