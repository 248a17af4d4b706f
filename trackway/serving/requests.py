"""From a request, in the robot's own names and forms, to a policy's observations."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from trackway.data.observations import INSTRUCTION_KEYS, instructions_in
from trackway.data.storage.schema import OBSERVATION
from trackway.errors import TrackwayError
from trackway.policies.policy import Policy
from trackway.policies.pretrained.text import is_blank
from trackway.serving.config import RequestField, ServeConfig
from trackway.trees import flatten

MOST_PROMPT_CHARACTERS = 10_000


class Request(NamedTuple):
    steps: list[dict[str, Any]]  # oldest first
    has_history: bool
    starts_episode: bool
    goal: Any
    real_time: dict[str, int]  # the arguments of `Policy.chunk`


class RequestReader:
    """It keeps nothing between requests, since it cannot know how many steps lie between two."""

    def __init__(self, policy: Policy, config: ServeConfig) -> None:
        self._policy, self._config, layout = policy, config, policy.codec.layout
        # A name that is both means the stored camera, as it does to the policy.
        stored = {c.key.removeprefix(OBSERVATION): c for c in layout.cameras.values()}
        self._cameras = layout.cameras | stored
        known = {*policy.observation_fields, *layout.state, *self._cameras, *INSTRUCTION_KEYS}
        for name, source in config.fields.items():
            if name not in known:
                raise TrackwayError(
                    f"`fields.{name}` is no field of the policy. It has: "
                    f"{', '.join(policy.observation_fields)}."
                )
            is_frame = source.channels_first or source.rotated or source.padded
            if (is_frame and name not in self._cameras) or (
                name in self._cameras and source.key[1:]
            ):
                raise TrackwayError(
                    f"`fields.{name}` does not suit that field. Only a camera's frame can be "
                    "channels_first, rotated or padded, and only numbers can be joined from several keys."
                )
            if source.padded and self._cameras[name].decoded_size is None:
                raise TrackwayError(
                    f"The dataset's '{name}' has frames of several sizes, so there is no shape to "
                    f"crop to. Drop `fields.{name}.padded`, and send frames without bars."
                )
        if config.default_prompt is not None and is_blank(config.default_prompt):
            raise TrackwayError("`default_prompt` is blank. Give it words, or drop it.")
        if config.default_prompt and not policy.text_encoder:
            raise TrackwayError("The policy reads no instructions. Drop `default_prompt`.")

    def read(self, message: dict[str, Any]) -> Request:
        earlier, most = message.get("history", []), self._policy.spec.n_obs - 1
        if not (isinstance(earlier, list) and all(isinstance(step, dict) for step in earlier)):
            raise TrackwayError("'history' must be a list of earlier observations, oldest first.")
        steps = [self._fields(step) for step in (*earlier[max(len(earlier) - most, 0) :], message)]
        if self._policy.text_encoder:
            instruction = dict.fromkeys(INSTRUCTION_KEYS, self._instruction(steps[-1]))
            steps = [step | instruction for step in steps]
        if not isinstance(starts := message.get("episode_start", False), bool | np.bool_):
            raise TrackwayError("'episode_start' must be true or false.")
        has_history = "history" in message or bool(starts)
        return Request(steps, has_history, bool(starts), self._goal(message), _real_time(message))

    def _fields(self, message: Mapping[str, Any], needed: Any = None) -> dict[str, Any]:
        entries = {key: value for key, value in flatten(message).items() if value is not None}
        prefixed = (key for key in entries if key.startswith(OBSERVATION))
        fields = entries | {key.removeprefix(OBSERVATION): entries[key] for key in prefixed}
        for name, source in self._config.fields.items():
            if needed is not None and name not in needed:
                continue
            if missing := [key for key in source.key if key not in entries]:
                if name in INSTRUCTION_KEYS:
                    continue
                raise TrackwayError(
                    f"The request lacks '{missing[0]}', from which the server takes '{name}'."
                )
            values = [entries[key] for key in source.key]
            if name in self._cameras:
                frame = self._frame(name, source, values[0])
                # Under both of its names, so that the unchanged frame is not found first.
                fields |= {self._cameras[name].key.removeprefix(OBSERVATION): frame, name: frame}
            else:
                fields[name] = _joined(source.key, values) if values[1:] else values[0]
        for name in fields.keys() & self._cameras.keys():
            shape: Any = getattr(fields[name], "shape", ())
            if len(shape) == 3 and shape[0] == 3 and shape[2] > 4:
                raise TrackwayError(
                    f"'{name}' has shape {list(shape)}. Send [H, W, 3], or start the server with "
                    f"`fields.{name}.channels_first`."
                )
        return fields

    def _frame(self, name: str, source: RequestField, frame: Any) -> Any:
        axes = (3,) if source.channels_first else (2, 3)
        if not (isinstance(frame, np.ndarray) and frame.ndim in axes and frame.size):
            form = "[3, H, W]" if source.channels_first else "[H, W, 3]"
            raise TrackwayError(f"'{source.key[0]}' is no frame. Send an array {form}.")
        if source.channels_first:
            frame = np.moveaxis(frame, 0, -1)
        if source.padded:
            stored = np.array(self._cameras[name].stored.shape[:2])
            size = np.maximum(stored / (stored / frame.shape[:2]).max(), 1).astype(int)
            top, left = (frame.shape[:2] - size) // 2
            frame = frame[top : top + size[0], left : left + size[1]]
        return np.ascontiguousarray(frame[::-1, ::-1] if source.rotated else frame)

    def _instruction(self, fields: Mapping[str, Any]) -> str | None:
        stated = instructions_in(fields, 1)
        text = stated[0] if stated else self._config.default_prompt
        if text and len(text) > MOST_PROMPT_CHARACTERS:
            raise TrackwayError(
                f"'prompt' has over {MOST_PROMPT_CHARACTERS} characters. Shorten it."
            )
        return text

    def _goal(self, message: Mapping[str, Any]) -> Any:
        if not (needed := self._policy.goal_fields):
            return None
        if (goal := message.get("goal")) is None:
            raise TrackwayError(f"The request lacks 'goal'. Send a dict of: {', '.join(needed)}.")
        cameras = self._cameras if self._policy.spec.has_goal_images else {}
        if not isinstance(goal, Mapping):
            mapped = [name for name in self._config.fields if name in cameras]
            if mapped and len(needed) == 1:
                return self._frame(mapped[0], self._config.fields[mapped[0]], goal)
            return goal
        return self._fields(goal, {*needed, *self._policy.spec.structure.goal, *cameras})


def _joined(keys: tuple[str, ...], values: list[Any]) -> np.ndarray:
    parts = []
    for key, value in zip(keys, values, strict=True):
        try:
            parts.append(np.asarray(value, np.float64).ravel())
        except (TypeError, ValueError):
            raise TrackwayError(f"'{key}' is not an array of numbers. Check its source.") from None
    return np.concatenate(parts)


def _real_time(message: Mapping[str, Any]) -> dict[str, int]:
    if (steps := message.get("real_time")) is None:
        return {}
    has_both = isinstance(steps, dict) and steps.keys() == {"elapsed", "delay"}
    if not (has_both and all(isinstance(count, int | np.integer) for count in steps.values())):
        raise TrackwayError("'real_time' must hold `elapsed` and `delay`, each a count of steps.")
    return {name: int(count) for name, count in steps.items()}
