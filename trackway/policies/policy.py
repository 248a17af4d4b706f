"""A trained policy: raw observations in, commands in the dataset's own units out."""

import collections
import functools
import logging
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from trackway.data import images, windows
from trackway.data.codec import Codec, Read
from trackway.data.schema import OBSERVATION, Field
from trackway.data.statistics import Statistics
from trackway.errors import TrackwayError
from trackway.policies.networks import PolicyNetwork
from trackway.policies.spec import PolicySpec
from trackway.trees import flatten

log = logging.getLogger(__name__)

Action = np.ndarray | dict[str, np.ndarray]


@functools.partial(jax.jit, static_argnums=0)
def predict(network: PolicyNetwork, params: Any, observation: Mapping[str, Any]) -> Any:
    # GPUs multiply at reduced precision by default, and a policy should act alike everywhere.
    with jax.default_matmul_precision("highest"):
        return network.apply({"params": params}, observation)


class Policy:
    """Owns every transform, the observation history and the execution of action chunks."""

    def __init__(self, spec: PolicySpec, params: Any, dataset: str, statistics: Statistics) -> None:
        self.spec, self.params, self.dataset = spec, params, dataset
        self.codec = Codec(spec.structure, dataset, statistics, spec.scales)
        if dataset in spec.transformed:
            log.warning(
                "Dataset '%s' went through a `transform`, which is code and is not saved. This policy "
                "takes and gives values as they were after it.",
                dataset,
            )
        self.network = spec.build_network()
        self.actions_per_plan = max(1, spec.n_action // 2)
        layout = self.codec.layout
        self._numbers = {slot.key: slot.stored for slot in layout.state.values()}
        self._history: collections.deque[dict[str, Any]] = collections.deque(maxlen=spec.n_obs)
        self._planned: collections.deque[Action] = collections.deque()

    @property
    def observation_fields(self) -> dict[str, Field]:
        """What `act` needs, by the dataset's own names."""
        cameras = {camera.key: camera.stored for camera in self.codec.layout.cameras.values()}
        return {key.removeprefix(OBSERVATION): f for key, f in (self._numbers | cameras).items()}

    def reset(self, seed: int | None = None) -> None:
        """Start an episode. An L2 head draws nothing at random, so `seed` does not affect it."""
        self._history.clear()
        self._planned.clear()

    def act(self, observation: Mapping[str, Any] | np.ndarray) -> Action:
        """Take one step. A policy with a single field also takes that field's array alone."""
        self.observe(observation)
        if not self._planned:
            chunk = np.asarray(predict(self.network, self.params, self.network_input()))
            commands = self.codec.commands(
                chunk, self._read(), np.array([[len(self._history) - 1]])
            )
            for step in range(self.actions_per_plan):
                self._planned.append(self._as_stored({n: c[0, step] for n, c in commands.items()}))
        return self._planned.popleft()

    def observe(self, observation: Mapping[str, Any] | np.ndarray) -> None:
        """Add an observation to the history without acting."""
        needed = list(self.observation_fields)
        if not isinstance(observation, Mapping) and len(needed) == 1:
            observation = {needed[0]: observation}
        given = flatten(observation) if isinstance(observation, Mapping) else {}
        if missing := [name for name in needed if name not in given]:
            raise TrackwayError(
                f"The observation lacks '{missing[0]}'. Pass a dict of: {', '.join(needed)}."
            )
        step = {
            key: _checked_numbers(key.removeprefix(OBSERVATION), given, f)
            for key, f in self._numbers.items()
        }
        for name, camera in self.codec.layout.cameras.items():
            frame = _checked_frame(camera.key.removeprefix(OBSERVATION), given, camera.stored)
            step[f"camera:{name}"] = images.centre_view(
                frame, self.spec.images[name], self.spec.crop_scale
            )
        self._history.append(step)

    def network_input(self) -> dict[str, Any]:
        """The history as the loader would give it: the `observation` of a batch of one."""
        spec, cameras = self.spec, self.codec.layout.cameras
        steps = windows.history(np.array([len(self._history) - 1]), spec.n_obs)
        read = self._read()
        observation: dict[str, Any] = {"state": self.codec.state(read, steps)}
        if spec.images:
            observation["image"] = {
                name: read(f"camera:{name}", steps)
                if name in cameras
                else np.zeros((1, spec.n_obs, *size, 3), np.uint8)
                for name, size in spec.images.items()
            }
        if spec.structure.is_padded:
            observation["state_mask"] = self.codec.state_mask[None]
            if spec.images:
                observation["image_mask"] = {
                    name: np.array([name in cameras]) for name in spec.images
                }
        return observation

    def _read(self) -> Read:
        return lambda key, steps: np.stack([step[key] for step in self._history])[steps]

    def _as_stored(self, commands: dict[str, np.ndarray]) -> Action:
        """Put declared fields back into the stored ones, if together they cover every column."""
        slots = self.codec.layout.action
        stored = {slot.key: slot.stored for slot in slots.values()}
        vectors = {key: np.full(field.size, np.nan) for key, field in stored.items()}
        covered = {key: np.zeros(field.size, bool) for key, field in stored.items()}
        for name, slot in slots.items():
            columns = slice(None) if slot.columns is None else list(slot.columns)
            vectors[slot.key][columns], covered[slot.key][columns] = commands[name], True
        if not all(flags.all() for flags in covered.values()):
            return commands
        actions = {key: _in_stored_type(vectors[key], field) for key, field in stored.items()}
        if len(actions) == 1 and not next(iter(actions)).startswith("action/"):
            return actions.popitem()[1]
        return {key.removeprefix("action/"): action for key, action in actions.items()}


def _in_stored_type(values: np.ndarray, field: Field) -> np.ndarray:
    dtype = np.dtype(field.dtype)
    if dtype.kind != "f":
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        values = np.clip(np.rint(values), low, high)
    return values.astype(dtype).reshape(field.shape)


def _checked_numbers(name: str, given: Mapping[str, Any], field: Field) -> np.ndarray:
    values = np.array(given[name], np.float64).ravel()
    if values.size != field.size:
        raise TrackwayError(
            f"The observation's '{name}' has shape {list(np.shape(given[name]))}, and the policy was "
            f"trained on {list(field.shape)}. Pass one unbatched observation of that shape."
        )
    if not np.isfinite(values).all():
        raise TrackwayError(
            f"The observation's '{name}' is not finite: {values}. Check its source."
        )
    return values


def _checked_frame(name: str, given: Mapping[str, Any], field: Field) -> np.ndarray:
    frame = np.atleast_3d(given[name])
    if frame.dtype != np.uint8 or frame.ndim != 3 or frame.shape[2] not in (1, 3, 4):
        raise TrackwayError(
            f"The observation's '{name}' is {frame.dtype}{list(frame.shape)}. Pass uint8 RGB [H, W, 3]."
        )
    frame = np.repeat(frame, 3, axis=2) if frame.shape[2] == 1 else frame[..., :3]
    # Conversion may have resized the frames, and two resizes in a row blur more than one.
    return frame if -1 in field.shape else images.resize(frame, field.shape[:2])
