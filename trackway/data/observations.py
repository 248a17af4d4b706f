"""Checks raw observations, keeps their history, and builds a model's input as the loader does."""

import collections
import dataclasses
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from trackway.config import Config
from trackway.data import windows
from trackway.data.config import BatchLayout, DataConfig, GoalConfig, Resize
from trackway.data.fields.cameras import Camera
from trackway.data.fields.codec import Codec, Read
from trackway.data.fields.ranges import DataRanges
from trackway.data.fields.structure import BatchSpec
from trackway.data.images import depth
from trackway.data.images.frames import centre_view, resize
from trackway.data.images.padding import picture_in
from trackway.data.sampling.features import Batch, Feature, Goal, History
from trackway.data.sampling.layouts import arrange_as
from trackway.data.sampling.octo import Timesteps
from trackway.data.sampling.rows import SampleRows
from trackway.data.sampling.samples import assemble
from trackway.data.storage.schema import OBSERVATION, Field
from trackway.errors import TrackwayError
from trackway.trees import flatten, map_leaves

# A stored key, or ("camera", its declared name), to a value for each of N episodes.
Step = dict[Any, np.ndarray]

INSTRUCTION_KEYS = "language_instruction", "prompt"


class BadGoal(TrackwayError):
    """The fault lies in the goal, and not in the observation that came with it."""


@dataclasses.dataclass(frozen=True)
class ProcessorSpec(Config):
    """All that repeats a loader's transforms besides the statistics, as plain data."""

    structure: BatchSpec
    n_obs: int
    n_action: int
    scales: tuple[int, ...]
    goal: GoalConfig | None
    images: dict[str, tuple[int, int]]
    crop_scale: float
    transformed: tuple[str, ...]  # datasets that went through a trajectory transform
    default_dataset: str | None  # None where a mixture leaves the units open
    resize: Resize = "bilinear"
    pads_frames: bool = False
    layout: BatchLayout | None = None
    drops_goals: bool = False  # Training saw instructions without goals.

    @classmethod
    def for_data(cls, config: DataConfig, structure: BatchSpec) -> "ProcessorSpec":
        names = list(structure.layouts)
        acting = [name for name in names if structure.layouts[name].action] or names
        robots = [name for name in acting if config.datasets[name].statistics_of not in acting]
        # Without a goal sampler's own settings: acting needs neither them nor its code.
        shared = [field.name for field in dataclasses.fields(GoalConfig)]
        goal = config.goal and GoalConfig(**{name: getattr(config.goal, name) for name in shared})
        return cls(
            structure,
            config.n_obs,
            config.n_action,
            config.scales,
            goal,
            config.images,
            config.augment.centre_scale,
            tuple(name for name in names if config.datasets[name].transform),
            robots[0] if len(robots) == 1 else None,
            config.resize,
            config.pads_frames,
            config.layout,
            config.layout == "octo"
            and bool(config.images)
            and config.keep_image_prob not in (None, 1),
        )

    @property
    def has_goal_images(self) -> bool:
        return bool(self.images and self.goal and self.goal.is_relabelled and self.goal.images)


class ObservationHistory:
    """Serves N episodes that advance together, so every array given has a leading axis of N.

    Attributes:
        preferred: The declared state fields that are read under those names, even from an
            observation that also has the stored fields which they come from.
    """

    def __init__(self, spec: ProcessorSpec, codec: Codec) -> None:
        self._spec, self._codec, self._layout = spec, codec, codec.layout
        self._history: collections.deque[Step] = collections.deque(maxlen=spec.n_obs)
        self.preferred: Collection[str] = ()
        self._goal: Step | None = None
        self._goal_was_passed, self._count = False, 0
        self._takes_goal = bool(spec.goal and spec.goal.is_relabelled)
        self._goal_names = [name for name in spec.structure.goal if name in self._layout.state]
        self._steps, self._instruction = 0, ""  # of this episode, which only a layout shows
        cameras, always_masks = tuple(spec.images), bool(spec.layout)
        self._features: list[Feature] = [History(spec.n_obs, cameras, always_masks)]
        if spec.goal:
            self._features.append(Goal(spec.has_goal_images, cameras, always_masks))

    @property
    def is_empty(self) -> bool:
        return not self._history

    def stored_fields(self, of_goal: bool = False) -> dict[str, Field]:
        if of_goal and not self._takes_goal:
            return {}
        names, cameras = self._parts(of_goal)
        fields = {k: f for name in names for k, f in self._layout.state[name].inputs.items()}
        fields |= {c.key: c.stored for c in map(self._layout.cameras.__getitem__, cameras)}
        return {key.removeprefix(OBSERVATION): field for key, field in fields.items()}

    def clear(self) -> None:
        self._history.clear()
        self._goal, self._goal_was_passed = None, False
        self._steps, self._instruction = 0, ""

    def add(self, observation: Any, goal: Any, count: int) -> None:
        """A goal holds until the next one. An observation's own `goal` entry also gives one."""
        step = self._checked(observation, count, of_goal=False)
        stated = instructions_in(observation, 1) if self._spec.layout else None
        instruction = stated[0] if stated else self._instruction
        if goal is not None and not self._takes_goal:
            raise BadGoal(
                "This policy was not trained on relabelled goals, so it takes no `goal` argument. "
                f"Its observation has: {', '.join(self.stored_fields())}."
            )
        if self._takes_goal:
            self._goal_was_passed |= goal is not None
            # A dataset's own field of that name does not replace a goal that was passed.
            is_a_field = self._goal_was_passed and "goal" in self.stored_fields()
            if goal is None and isinstance(observation, Mapping) and not is_a_field:
                goal = observation.get("goal")
            if goal is not None:
                try:
                    self._goal = self._checked(goal, count, of_goal=True)
                except TrackwayError as error:
                    raise BadGoal(str(error)) from None
            may_lack = self._spec.drops_goals and self._spec.has_goal_images
            if self._goal is None and not (may_lack and instruction):
                raise BadGoal(
                    f"This policy needs a goal. Pass goal=, with: {', '.join(self.stored_fields(True))}."
                    + " Or give the observation a `language_instruction`." * may_lack
                )
        self._history.append(step)
        self._count, self._steps, self._instruction = count, self._steps + 1, instruction

    @property
    def read(self) -> Read:
        """Reads the history in float64, so that commands lose nothing to a large state."""
        read = _reader(list(self._history))
        return lambda key, steps: read(key, steps).astype(np.float64)

    @property
    def now(self) -> np.ndarray:
        """[N, 1]: the newest step, as `read` numbers it."""
        return np.full((self._count, 1), len(self._history) - 1)

    def far_outside(self, ranges: DataRanges) -> dict[str, str]:
        """A sentence for each field of the newest step, or of the goal, that is not like the data."""
        newest = np.zeros((self._count, 1), int)
        reports = ranges.far_outside(_reader([self._history[-1]]), newest)
        if self._goal is not None:
            of_goal = ranges.far_outside(_reader([self._goal]), newest, self._goal_names)
            reports |= {f"goal/{name}": f"The goal's {text}" for name, text in of_goal.items()}
        return reports

    def parts(self) -> Batch:
        """The `observation`, and any `goal`, of a batch with a row for each episode."""
        rows = goal = self._rows(list(self._history))
        if self._goal is not None:
            goal = self._rows([self._goal])
        batch, frames = assemble(self._features, rows._replace(goal=goal), self._codec)
        if "goal" in batch:
            del batch["goal"]["step_id"]
        for part, steps in frames.items():
            for name in self._spec.images:
                pixels = self._frames(name, goal.read if part == "goal" else rows.read, steps)
                pixels = pixels[:, 0] if part == "goal" else pixels
                if name in self._spec.structure.depth_cameras:
                    depth.put(batch[part], name, pixels)
                else:
                    batch[part].setdefault("image", {})[name] = pixels
        return batch

    def arranged(self) -> Batch:
        """As `parts`, in the spec's layout. A `task` or a `prompt` is there if it holds anything."""
        spec, batch, count = self._spec, self.parts(), self._count
        if not spec.layout:
            return batch
        if self._takes_goal and self._goal is None:
            batch["goal"] = map_leaves(np.zeros_like, batch["goal"])
        batch["language_instruction"] = np.full(count, self._instruction, object)
        if spec.layout == "octo":
            now = self._rows([])._replace(step=np.full(count, self._steps - 1))
            batch |= assemble([Timesteps(spec.n_obs)], now, self._codec)[0]
            batch["task_completed"] = np.zeros((count, spec.n_obs, spec.n_action), bool)
        batch = arrange_as(spec.layout, spec.images, batch)
        if not (self._instruction or spec.goal):
            del batch["task" if spec.layout == "octo" else "prompt"]
        return batch

    def batch(self) -> Batch:
        """As `parts`, with the masks by which a network knows a mixture's padding."""
        is_padded = self._spec.structure.is_padded
        return self.parts() | (padding_masks(self._codec, self._count) if is_padded else {})

    def _rows(self, steps: list[Step]) -> SampleRows:
        newest = np.full(self._count, len(steps) - 1)
        return SampleRows(_reader(steps), newest, newest, newest, None, None)

    def _frames(self, camera: str, read: Any, steps: np.ndarray) -> np.ndarray:
        if camera in self._layout.cameras:
            return read(("camera", camera), steps)
        return self._blank(camera, *steps.shape)

    def _blank(self, camera: str, *leading: int) -> np.ndarray:
        shape = (*leading, *self._spec.images[camera])
        if camera in self._spec.structure.depth_cameras:
            return np.zeros((*shape, 1), np.float32)
        return np.zeros((*shape, 3), np.uint8)

    def _view(self, label: str, raw: Any, declared: str) -> np.ndarray:
        spec, camera = self._spec, self._layout.cameras[declared]
        frame = (_checked_depth if camera.is_depth else _checked_frame)(label, raw, camera)

        def view(size: tuple[int, ...]) -> np.ndarray:
            if camera.depth_unit is not None:
                return depth.centre_view(frame, size, spec.crop_scale, camera.depth_unit)
            return centre_view(frame, size, spec.crop_scale, spec.resize)

        if not spec.pads_frames:
            return view(spec.images[declared])
        out = self._blank(declared)
        with picture_in(out, frame) as picture:
            picture[:] = view(picture.shape[:2])
        return out

    def _parts(self, of_goal: bool) -> tuple[list[str], list[str]]:
        """The declared names of the state fields and the cameras."""
        cameras = list(self._layout.cameras)
        if of_goal:
            return self._goal_names, cameras if self._spec.has_goal_images else []
        return list(self._layout.state), cameras

    def _checked(self, raw: Any, count: int, of_goal: bool) -> Step:
        names, cameras = self._parts(of_goal)
        what, fields = "goal" if of_goal else "observation", self.stored_fields(of_goal)
        needed = list(fields)
        if not isinstance(raw, Mapping) and len(needed) == 1:
            spec = self._layout.state[names[0]] if len(names) == 1 else None
            size = _as_array(f"The {what}", raw).size // count
            is_declared = spec and spec.stored_width == size != fields[needed[0]].size
            raw = {names[0] if is_declared else needed[0]: raw}
        entries = flatten(raw) if isinstance(raw, Mapping) else {}

        def find(key: str, declared: str) -> str:
            stored = key.removeprefix(OBSERVATION)
            if stored not in entries and (declared not in entries or declared in needed):
                raise TrackwayError(
                    f"The {what} lacks '{stored}'. Pass a dict of: {', '.join(needed)}."
                )
            return stored if stored in entries else declared

        def stored_numbers(key: str) -> np.ndarray:
            name = find(key, key)
            label, field = f"The {what}'s '{name}'", fields[key.removeprefix(OBSERVATION)]
            return _checked_numbers(label, entries[name], field, field.shape, count)

        def is_given_as_declared(name: str) -> bool:
            keys = self._layout.state[name].inputs
            has_stored = all(key.removeprefix(OBSERVATION) in entries for key in keys)
            is_given = name in entries and name not in needed
            return is_given and (name in self.preferred or not has_stored)

        step: Step = {}
        # Last come those that fill their own columns alone, of a vector that others may share.
        for declared in sorted(names, key=is_given_as_declared):
            spec = self._layout.state[declared]
            if is_given_as_declared(declared):
                label = f"The {what}'s '{declared}'"
                shape = spec.stored.shape if spec.columns is None else (spec.stored_width,)
                values = _checked_numbers(label, entries[declared], spec.stored, shape, count)
                if spec.columns is None:
                    step[spec.key] = values
                else:
                    whole = step.setdefault(spec.key, np.zeros((count, spec.stored.size)))
                    whole[:, spec.columns] = values
            elif spec.derivation:
                values = spec.derivation.evaluate(stored_numbers, np.arange(count))
                step[spec.key] = values.astype(spec.stored.dtype)
            else:
                step[spec.key] = stored_numbers(spec.key)
        for declared in cameras:
            name = find(self._layout.cameras[declared].key, declared)
            label, frames = f"The {what}'s '{name}'", entries[name]
            if len(frames) != count:
                raise TrackwayError(
                    f"{label} has {len(frames)} entries along its first axis. "
                    f"Give one frame for each of the {count} episodes."
                )
            step["camera", declared] = np.stack([self._view(label, f, declared) for f in frames])
        return step


def padding_masks(codec: Codec, count: int) -> dict[str, Any]:
    """Which columns of actions and deltas this dataset has, as a batch says it."""
    masks = {"action_mask": codec.action_mask[None], "delta_state_mask": codec.delta_mask}
    return {name: np.broadcast_to(mask, (count, *mask.shape)) for name, mask in masks.items()}


def instructions_in(observation: Any, count: int) -> list[str] | None:
    """One for each of `count` episodes, or None if the observation states none. A lone one serves all."""
    for key in INSTRUCTION_KEYS if isinstance(observation, Mapping) else ():
        if observation.get(key) is not None:
            texts = np.asarray(observation[key], object).ravel().tolist()
            texts = [
                text.item() if isinstance(text, np.ndarray) and text.size == 1 else text
                for text in texts
            ]
            if len(texts) not in (1, count) or not all(isinstance(t, str | bytes) for t in texts):
                each = " for each episode" * (count > 1)
                raise TrackwayError(f"The observation's '{key}' is no text. Pass one string{each}.")
            texts = [t if isinstance(t, str) else t.decode(errors="replace") for t in texts]
            return texts * (count // len(texts))
    return None


def _reader(history: list[Step]) -> Read:
    def read(key: str, steps: np.ndarray) -> np.ndarray:
        return np.stack([step[key] for step in history])[steps, np.arange(len(steps))[:, None]]

    return read


def _checked_numbers(
    label: str, raw: Any, stored: Field, shape: Iterable[int], count: int
) -> np.ndarray:
    try:
        values, shape = np.array(raw, np.float64), list(shape)
    except (TypeError, ValueError):
        raise TrackwayError(f"{label} is not an array of numbers. Check its source.") from None
    # Either side may be flat. With other axes of the same size, it is most likely transposed.
    axes, trained = ([n for n in sides if n != 1] for sides in (values.shape[1:], shape))
    is_rearranged = axes != trained and min(len(axes), len(trained)) > 1
    if values.shape[:1] != (count,) or values[0].size != np.prod(shape) or is_rearranged:
        raise TrackwayError(
            f"{label} has shape {list(values.shape[1:])}, and the policy was trained on {shape}. "
            "Give one observation of that shape" + (" for each seed." if count > 1 else ".")
        )
    if not np.isfinite(values).all():
        raise TrackwayError(f"{label} is not finite: {values.squeeze()}. Check its source.")
    # The loader's own type where that loses nothing, so that the arithmetic agrees to the last bit.
    is_narrow = np.asarray(raw).dtype == windows.delta_dtype(stored.dtype) == np.float32
    return values.reshape(count, -1).astype(np.float32 if is_narrow else np.float64)


def _as_array(label: str, raw: Any) -> np.ndarray:
    try:
        return np.asarray(raw)
    except ValueError:
        raise TrackwayError(f"{label} has rows of different lengths. Pass an array.") from None


def _checked_frame(label: str, raw: Any, camera: Camera) -> np.ndarray:
    frame = np.atleast_3d(_as_array(label, raw))
    is_picture = frame.ndim == 3 and frame.shape[2] in (1, 3, 4) and frame.size
    if frame.dtype != np.uint8 or not is_picture:
        raise TrackwayError(
            f"{label} is {frame.dtype}{list(frame.shape)}. Pass uint8 RGB [H, W, 3]."
        )
    frame = np.repeat(frame, 3, axis=2) if frame.shape[2] == 1 else frame[..., :3]
    if camera.decoded_size is None:
        return frame
    # As conversion and then decoding did, because two resizes in a row blur more than one.
    return resize(resize(frame, camera.stored.shape[:2]), camera.decoded_size)


def _checked_depth(label: str, raw: Any, camera: Camera) -> np.ndarray:
    frame = _as_array(label, raw)
    is_plane = frame.ndim >= 2 and frame.shape[2:] in ((), (1,)) and frame.size
    if not is_plane or frame.dtype.kind not in "fiu" or frame.itemsize == 1:
        raise TrackwayError(
            f"{label} is {frame.dtype}{list(frame.shape)}. Pass {camera.stored.dtype} depth [H, W]."
        )
    # Sensors offer both integer millimetres and float metres, and a mix-up would pass unseen.
    if (frame.dtype.kind == "f") != (np.dtype(camera.stored.dtype).kind == "f"):
        raise TrackwayError(
            f"{label} is {frame.dtype}, so it may be in other units than the dataset's depth. "
            f"Pass {camera.stored.dtype}, in units of {camera.depth_unit:g} m."
        )
    frame = frame.reshape(frame.shape[:2])
    if camera.decoded_size in (None, frame.shape):
        return frame
    return depth.resize(frame, camera.stored.shape[:2])  # As conversion did.
