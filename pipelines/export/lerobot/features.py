"""Which LeRobot feature each field becomes.

LeRobot goes by names. Its policies read `observation.state`, `observation.environment_state`,
`action` and every camera. They stack every other `observation.*` over time, which fails for text,
and take every name that starts with `action` for an output.
"""

import dataclasses
import math
import re
from collections.abc import Mapping

import numpy as np

from pipelines.conversion import naming
from pipelines.conversion.columns import DERIVED_KEYS
from pipelines.conversion.settings import LANGUAGE
from pipelines.export.contents import is_under, matching
from pipelines.export.work import Plan
from pipelines.sources.exported import DONE, TRUNCATED, Layout, Placed
from trackway.data.fields.default_state import is_doubtful, unfit_as
from trackway.data.storage.schema import FLAGS, HAS_FILLER, OBSERVATION, TEXT, Field

STATE, ENVIRONMENT_STATE, ACTION = "observation.state", "observation.environment_state", "action"
REWARD, DISCOUNT, CAMERA = "next.reward", "next.discount", "observation.images."
BOOKKEEPING = {DONE: "bool", TRUNCATED: "bool", "timestamp": "float32"}
BOOKKEEPING |= dict.fromkeys(("frame_index", "episode_index", "index", "task_index"), "int64")

# Readers take `next.success` for a terminal end, even where the end has been trimmed off.
_RESERVED = re.compile(r"(action|observation|next\.).*|(sub)?task(_index)?|info", re.DOTALL)
_CONVERTERS_KEYS = ("action", "reward", "discount", LANGUAGE, *DERIVED_KEYS)
_MOST_AXES = 5


@dataclasses.dataclass(frozen=True)
class Feature:
    keys: tuple[str, ...]  # the step fields that it holds side by side
    dtype: str  # a number's, or "string", "image" or "video"
    shape: tuple[int, ...]
    names: list[str] | None = None
    is_depth: bool = False

    @property
    def is_camera(self) -> bool:
        return self.dtype in ("image", "video")


class Features:
    """Making one refuses settings that name no field.

    Attributes:
        steps: By their names, without `BOOKKEEPING`.
        episode: The key behind each further column of meta/episodes.
        layout: For our reader.
        left_out: What has no place, each with the reason.
        remarks: What the joined features hold.
    """

    def __init__(self, plan: Plan) -> None:
        self._settings, self._contents = plan.settings, plan.contents
        contents = plan.contents
        self._fields = {
            key: dataclasses.replace(field, shape=plan.frame_shapes.get(key, field.shape))
            for key, field in contents.schema.steps.items()
        }
        self.steps: dict[str, Feature] = {}
        self.left_out = [f"{key} (LeRobot's loader has its own)" for key in contents.derived_keys]
        self.remarks: list[str] = []
        self._placed: dict[str, Placed] = {}
        self._joined: list[str] = []
        self._add_states()
        passed_over = {*FLAGS, *contents.derived_keys, *self._add_action(), *self._task_keys()}
        for key, field in self._fields.items():
            if key not in passed_over and key not in self._placed:
                self._add(key, field)
        self.episode = self._episode_columns()
        self.layout = Layout(
            {self._restored_key(key, at): at for key, at in self._placed.items()},
            {name: _dtype(contents.schema.episode[key]) for name, key in self.episode.items()},
            self._joined,
            bool(contents.language or contents.reworded or plan.settings.task),
            contents.has_timestamps,
        )

    def _restored_key(self, key: str, placed: Placed) -> str:
        """A conversion keeps some keys for fields that it makes itself."""
        is_taken = key.partition("/")[0] in _CONVERTERS_KEYS
        if is_taken and placed.feature not in (ACTION, REWARD, DISCOUNT):
            return f"source_{key}"
        return _as_converted(key, self._fields.get(key))

    def _task_keys(self) -> list[str]:
        """The text that becomes the task needs no column."""
        language = self._contents.language
        return self._contents.reworded[:1] if language in (None, *self._contents.reworded) else []

    def _numbers(self, group: str) -> dict[str, Field]:
        return {k: f for k, f in self._fields.items() if is_under(group, k) and f.is_numeric}

    def _add_states(self) -> None:
        settings, observed = self._settings, self._numbers("observation")

        def named(name: str) -> list[str]:
            return [key for key in observed if _as_converted(key) == OBSERVATION + name]

        environment = matching(settings.environment_state, observed, "--environment-state")
        environment = environment or named("environment_state")
        state = matching(settings.state, observed, "--state") or named("state")
        state = state or [
            key
            for key, field in observed.items()
            if not (key in environment or unfit_as(key, field) or is_doubtful(key, field))
        ]
        for name, keys in ((STATE, state), (ENVIRONMENT_STATE, environment)):
            if not keys:
                continue
            dtype = np.result_type(np.float32, *(observed[key].dtype for key in keys)).name
            self.steps[name] = self._side_by_side(keys, dtype)
            is_itself = _as_converted(keys[0]).replace("/", ".") == name
            if len(keys) == 1 and is_itself and _dtype(observed[keys[0]]) == dtype:
                self._placed[keys[0]] = Placed(name, observed[keys[0]].shape)
            else:  # Each part is also a feature of its own, in its own type.
                self._joined.append(name)
                self.remarks.append(f"{name} holds {', '.join(map(_short, keys))}")

    def _add_action(self) -> list[str]:
        """Return the keys that need no other place."""
        parts = self._numbers("action")
        keys = matching(self._settings.action, parts, "--action") or list(parts)
        self.left_out += [f"{key} (not in --action)" for key in parts if key not in keys]
        if keys:
            dtype = np.result_type(*(_dtype(parts[key]) for key in keys)).name
            self.steps[ACTION] = self._side_by_side(keys, dtype)
            self._placed[ACTION] = Placed(ACTION, self.steps[ACTION].shape)
        if keys and keys != [ACTION]:
            self.remarks.append(f"{ACTION} holds {', '.join(map(_short, keys))}")
        return list(parts)

    def _side_by_side(self, keys: list[str], dtype: str) -> Feature:
        widths = {_short(key): self._fields[key].size for key in keys}
        names = {_short(key): self._contents.names.get(key) for key in keys}
        joined = naming.joined(names, widths)
        if len(keys) > 1 and not joined:
            joined = [
                f"{name}[{n}]" if width > 1 else name
                for name, width in widths.items()
                for n in range(width)
            ]
        return Feature(tuple(keys), dtype, (sum(widths.values()),), joined or None)

    def _add(self, key: str, field: Field) -> None:
        name = _as_converted(key, field).replace("/", ".")
        is_observed = is_under("observation", key)
        if is_observed and field.is_image:
            name = CAMERA + name.removeprefix("observation.").removeprefix("images.")
        elif key in ("reward", "discount") and field.is_numeric and field.size == 1:
            name = REWARD if key == "reward" else DISCOUNT
        elif _RESERVED.fullmatch(name) and (field == TEXT or not is_observed):
            name = f"source.{name}"
        while name in self.steps or name in BOOKKEEPING:
            name = f"source.{name}"
        if field.is_image:
            self.steps[name] = self._camera(key, field, name.startswith(CAMERA))
        else:
            shape = field.shape if 0 < len(field.shape) <= _MOST_AXES else (math.prod(field.shape),)
            self.steps[name] = Feature((key,), _dtype(field), shape, self._contents.names.get(key))
        self._placed[key] = Placed(name, field.shape)

    def _camera(self, key: str, field: Field, may_be_video: bool) -> Feature:
        shape, axes = (*field.shape, 1)[:3], ["height", "width", "channels"]
        if field.dtype != "uint8":
            return Feature((key,), "image", shape, axes, is_depth=True)
        is_video = self._settings.video and may_be_video and shape[2] == 3
        return Feature((key,), "video" if is_video else "image", shape, axes)

    def _episode_columns(self) -> dict[str, str]:
        fields: Mapping[str, Field] = self._contents.schema.episode
        columns = {}
        for key, field in fields.items():
            if field.is_image:
                self.left_out.append(f"{key} (LeRobot has no place for an episode's own image)")
            elif key != HAS_FILLER:
                name = key if is_under("episode_metadata", key) else f"episode_metadata/{key}"
                columns[name if name == key or name not in fields else f"{name}_beside_steps"] = key
        return columns


def _dtype(field: Field) -> str:
    """As a conversion stores it."""
    return "float32" if field.dtype == "float16" else field.dtype


def _short(key: str) -> str:
    return key.partition("/")[2] or key


def _as_converted(key: str, field: Field | None = None) -> str:
    """A lone observation gets the name that a conversion gives it."""
    if key != "observation":
        return key
    return OBSERVATION + ("image" if field and field.is_image else "state")
