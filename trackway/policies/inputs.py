"""Checks raw observations, keeps their history, and builds the network's input as the loader does."""

import collections
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from trackway.data import images, windows
from trackway.data.codec import Codec, Read
from trackway.data.schema import OBSERVATION, Field
from trackway.errors import TrackwayError
from trackway.policies.spec import PolicySpec
from trackway.trees import flatten

Step = dict[str, np.ndarray]  # stored key, or "camera:<name>", to a value for each of N episodes


class Inputs:
    """Serves N episodes that advance together, so every array given has a leading axis of N."""

    def __init__(self, spec: PolicySpec, codec: Codec) -> None:
        self._spec, self._codec, self._layout = spec, codec, codec.layout
        self._history: collections.deque[Step] = collections.deque(maxlen=spec.n_obs)
        self._goal: Step | None = None
        self._takes_goal = bool(spec.goal and spec.goal.is_relabelled)
        self._goal_names = [name for name in spec.structure.goal if name in self._layout.state]

    def stored_fields(self, of_goal: bool = False) -> dict[str, Field]:
        if of_goal and not self._takes_goal:
            return {}
        names, cameras = self._parts(of_goal)
        sources: list[Any] = [self._layout.state[name] for name in names]
        sources += [self._layout.cameras[name] for name in cameras]
        return {source.key.removeprefix(OBSERVATION): source.stored for source in sources}

    def clear(self) -> None:
        self._history.clear()
        self._goal = None

    def add(self, observation: Any, goal: Any, count: int) -> None:
        """A goal holds until the next one. An observation's own `goal` entry also gives one."""
        step = self._checked(observation, count, of_goal=False)
        if goal is not None and not self._takes_goal:
            raise TrackwayError(
                "This policy was not trained on relabelled goals, so it takes no `goal` argument. "
                f"Its observation has: {', '.join(self.stored_fields())}."
            )
        if self._takes_goal:
            if goal is None and isinstance(observation, Mapping):
                goal = observation.get("goal")
            if goal is not None:
                self._goal = self._checked(goal, count, of_goal=True)
            if self._goal is None:
                raise TrackwayError(
                    f"This policy needs a goal. Pass goal=, with: {', '.join(self.stored_fields(True))}."
                )
        self._history.append(step)

    @property
    def read(self) -> Read:
        return _reader(list(self._history))

    @property
    def now(self) -> np.ndarray:
        """[N, 1]: the newest step, as `read` numbers it."""
        return np.full((len(next(iter(self._history[0].values()))), 1), len(self._history) - 1)

    def batch(self) -> dict[str, Any]:
        """The `observation`, and any `goal`, of a batch with a row for each episode."""
        spec, codec, read, now = self._spec, self._codec, self.read, self.now
        steps = windows.history(now[:, 0], spec.n_obs)
        observation: dict[str, Any] = {"state": codec.state(read, steps)}
        if spec.images:
            observation["image"] = self._frames(read, steps)
        inputs = {"observation": observation}
        if spec.structure.is_padded:
            inputs |= padding_masks(codec, len(now))
            observation["state_mask"] = np.tile(codec.state_mask, (len(now), 1))
            if spec.images:
                observation["image_mask"] = {
                    name: np.full(len(now), name in self._layout.cameras) for name in spec.images
                }
        if not spec.goal:
            return inputs
        if self._goal is not None:
            read, now = _reader([self._goal]), 0 * now
        goal: dict[str, Any] = {"state": codec.state(read, now, goal=True)[:, 0]}
        if spec.has_goal_images:
            goal["image"] = {name: one[:, 0] for name, one in self._frames(read, now).items()}
        return inputs | {"goal": goal}

    def _frames(self, read: Read, steps: np.ndarray) -> dict[str, np.ndarray]:
        return {
            name: read(f"camera:{name}", steps)
            if name in self._layout.cameras
            else np.zeros((*steps.shape, *size, 3), np.uint8)
            for name, size in self._spec.images.items()
        }

    def _parts(self, of_goal: bool) -> tuple[list[str], list[str]]:
        """The declared names of the state fields and the cameras."""
        cameras = list(self._layout.cameras)
        if of_goal:
            return self._goal_names, cameras if self._spec.has_goal_images else []
        return list(self._layout.state), cameras

    def _checked(self, raw: Any, count: int, of_goal: bool) -> Step:
        names, cameras = self._parts(of_goal)
        what, needed = "goal" if of_goal else "observation", list(self.stored_fields(of_goal))
        if not isinstance(raw, Mapping) and len(needed) == 1:
            slot = self._layout.state[names[0]] if len(names) == 1 else None
            is_declared = slot and slot.stored.size != np.size(raw) // count == slot.stored_width
            raw = {names[0] if is_declared else needed[0]: raw}
        given = flatten(raw) if isinstance(raw, Mapping) else {}

        def find(key: str, declared: str) -> str:
            stored = key.removeprefix(OBSERVATION)
            if stored not in given and (declared not in given or declared in needed):
                raise TrackwayError(
                    f"The {what} lacks '{stored}'. Pass a dict of: {', '.join(needed)}."
                )
            return stored if stored in given else declared

        step: Step = {}
        for declared in names:
            slot = self._layout.state[declared]
            name = find(slot.key, declared)
            label = f"The {what}'s '{name}'"
            if name in needed or slot.columns is None:
                step[slot.key] = _checked_numbers(label, given[name], slot.stored.shape, count)
            else:  # Given by its declared name, it fills its own columns alone.
                whole = step.setdefault(slot.key, np.zeros((count, slot.stored.size)))
                whole[:, slot.columns] = _checked_numbers(
                    label, given[name], (slot.stored_width,), count
                )
        for declared in cameras:
            camera, size = self._layout.cameras[declared], self._spec.images[declared]
            name = find(camera.key, declared)
            frames = (
                _checked_frame(f"The {what}'s '{name}'", f, camera.stored) for f in given[name]
            )
            step[f"camera:{declared}"] = np.stack(
                [images.centre_view(frame, size, self._spec.crop_scale) for frame in frames]
            )
        return step


def padding_masks(codec: Codec, count: int) -> dict[str, Any]:
    """Which columns of actions and deltas this dataset has, as a batch says it."""
    masks = {"action_mask": codec.action_mask[None], "delta_state_mask": codec.delta_mask}
    return {name: np.broadcast_to(mask, (count, *mask.shape)) for name, mask in masks.items()}


def _reader(history: list[Step]) -> Read:
    def read(key: str, steps: np.ndarray) -> np.ndarray:
        return np.stack([step[key] for step in history])[steps, np.arange(len(steps))[:, None]]

    return read


def _checked_numbers(label: str, given: Any, shape: Iterable[int], count: int) -> np.ndarray:
    values, shape = np.array(given, np.float64), list(shape)
    if values.shape[:1] != (count,) or values[0].size != np.prod(shape):
        raise TrackwayError(
            f"{label} has shape {list(values.shape[1:])}, and the policy was trained on {shape}. "
            "Give `act` one observation of that shape, and `act_batch` one for each seed."
        )
    if not np.isfinite(values).all():
        raise TrackwayError(f"{label} is not finite: {values.squeeze()}. Check its source.")
    return values.reshape(count, -1)


def _checked_frame(label: str, given: Any, field: Field) -> np.ndarray:
    frame = np.atleast_3d(given)
    if frame.dtype != np.uint8 or frame.ndim != 3 or frame.shape[2] not in (1, 3, 4):
        raise TrackwayError(
            f"{label} is {frame.dtype}{list(frame.shape)}. Pass uint8 RGB [H, W, 3]."
        )
    frame = np.repeat(frame, 3, axis=2) if frame.shape[2] == 1 else frame[..., :3]
    # Conversion may have resized the frames, and two resizes in a row blur more than one.
    return frame if -1 in field.shape else images.resize(frame, field.shape[:2])
