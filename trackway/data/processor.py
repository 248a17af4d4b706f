"""A robot's side of the loader: raw observations to a model's input, and its actions to commands."""

import dataclasses
import logging
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from trackway import buckets, checkpoints
from trackway.checkpoints import PROCESSOR_FILE, PROCESSOR_VERSION
from trackway.config import parse, to_json_data
from trackway.data.fields.codec import Codec
from trackway.data.fields.commands import Action, as_stored, conventions
from trackway.data.fields.field_spec import FieldSpec
from trackway.data.fields.ranges import DataRanges
from trackway.data.observations import ObservationHistory, ProcessorSpec
from trackway.data.sampling import openpi
from trackway.data.sampling.features import Batch
from trackway.data.sampling.mixture import Mixture
from trackway.data.stats.statistics import Statistics
from trackway.data.storage.schema import OBSERVATION, Field
from trackway.errors import MachineFailure, TrackwayError
from trackway.files import AnyPath, fingerprint, write_json
from trackway.trees import map_leaves

log = logging.getLogger(__name__)

Observation = Mapping[str, Any] | np.ndarray


class Processor:
    """The loader's transforms for one dataset's robot, with no network, no data and no JAX.

    `trackway.load_processor` makes one. It keeps the history of one episode, so call `reset` at the
    start of each, and `preprocess` at every step, also where the model is not asked.

    Attributes:
        spec: The structure, history length, chunk length, cameras and goal that it was saved with.
        dataset: The dataset whose names and units it takes and gives.
        statistics: That dataset's statistics.
        warns: Whether to log a warning, once for each field, when its value lies far outside
            the data, as degrees for radians do.
    """

    def __init__(self, spec: ProcessorSpec, dataset: str, statistics: Statistics) -> None:
        self.spec, self.dataset, self.statistics = spec, dataset, statistics
        self.codec = Codec(spec.structure, dataset, statistics, spec.scales)
        self.history = ObservationHistory(spec, self.codec)
        self.warns = True
        self._ranges = DataRanges(self.codec.layout.state, statistics)
        self._reported: set[str] = set()

    @property
    def observation_fields(self) -> dict[str, Field]:
        """What `preprocess` needs: each field's stored shape and type, by the dataset's own name."""
        return self.history.stored_fields()

    @property
    def goal_fields(self) -> dict[str, Field]:
        """What its `goal` needs. Empty unless goals were relabelled."""
        return self.history.stored_fields(of_goal=True)

    @property
    def fps(self) -> float | None:
        """The steps in a second at which to call `preprocess` and carry out a chunk, if known."""
        return self.codec.layout.model_fps

    @property
    def names(self) -> dict[str, list[str]]:
        """The dimensions of each stored observation and action that has names, in the stored order."""
        stored = self.codec.layout.names
        return {key.removeprefix(OBSERVATION): list(names) for key, names in stored.items()}

    @property
    def conventions(self) -> dict[str, str]:
        """What the commands of each action field mean, where its `ops` have no exact inverse."""
        return conventions(self.codec.layout.action)

    def reset(self) -> None:
        """Start an episode: forget the history, the goal and the instruction."""
        self.history.clear()

    def preprocess(self, observation: Observation, goal: Observation | None = None) -> Batch:
        """Add one step to the history, and return the model's input.

        Args:
            observation: Each of `observation_fields`, in the dataset's units. Frames are uint8 RGB
                [H, W, 3], or depth [H, W], of any size. A lone field may be given as its array.
                With a `layout`, a `language_instruction` or `prompt` holds until the next or `reset`.
            goal: Each of `goal_fields`. It holds until the next goal or `reset`.

        Returns:
            One row of `batch["observation"]`: `state` float32 [n_obs, S], normalised; any
            `image[camera]` uint8 [n_obs, H, W, 3], cropped at the centre; any `depth[camera]`
            float32 [n_obs, H, W, 1], in metres, with its `depth_mask`; and a mixture's masks.
            With goals, one row of `batch["goal"]` stands under `goal`, without its ids.
            The `octo` layout gives one row of its own `observation`, with any goal or instruction
            under `task`. `openpi` gives `image`, `image_mask`, `state` and any `prompt`.
        """
        self.add(as_one_row(observation), as_one_row(goal), 1)
        parts = map_leaves(lambda rows: rows[0], self.history.arranged())
        return parts.pop("observation", {}) | parts

    def add(self, observations: Any, goals: Any, count: int) -> None:
        """Add one step of `count` episodes to the history. Each array has a leading axis for them."""
        self.history.add(observations, goals, count)
        for name, report in self.far_outside().items() if self.warns else ():
            if name not in self._reported:
                self._reported.add(name)
                log.warning("%s", report)

    def far_outside(self) -> dict[str, str]:
        """A sentence for each field of the newest step, or of its goal, that lies far outside the data."""
        return self.history.far_outside(self._ranges)

    def postprocess(self, actions: Any) -> Action:
        """Turn a model's chunk into commands.

        Args:
            actions: Normalised actions [T, A], as in one row of `batch["action"]`, or one action [A].
                Relative ones start from the observation that `preprocess` saw last. With the
                `openpi` layout, A may include the padding.

        Returns:
            The stored action for each, [T, ...] or [...], in the dataset's units and type. It is a
            dict if the stored action is one, or if the declared fields cover only some of it.
            Declared `ops` are undone as far as they can be, and `conventions` says what remains.
            A dict then has the declared names if any field is another quantity than was stored.
        """
        specs, chunk = self._action_specs(), self._checked_actions(actions)
        if self.history.is_empty and any(spec.origin or spec.heading for spec in specs.values()):
            raise TrackwayError(
                "These actions are relative to the robot's state. Call `preprocess` first."
            )
        commands = self.codec.commands(
            chunk.reshape(1, -1, chunk.shape[-1]), self.history.read, self.history.now
        )
        stored = self.as_stored({name: values[0] for name, values in commands.items()})
        return stored if chunk.ndim == 2 else map_leaves(lambda rows: rows[0], stored)

    def unnormalize(self, actions: Any) -> np.ndarray:
        """Undo the normalisation of a model's actions, and nothing else, as Octo and OpenVLA do.

        Args:
            actions: As for `postprocess`.

        Returns:
            float64 [T, A] or [A], as the loader gives them with `"normalize": "none"`, less any
            columns that this dataset lacks.
        """
        specs, chunk = self._action_specs(), self._checked_actions(actions)
        fields = self.codec.unnormalize_action(chunk)
        return np.concatenate([fields[name] for name in specs], axis=-1)

    def _checked_actions(self, actions: Any) -> np.ndarray:
        chunk, width = np.asarray(actions, np.float64), sum(self.spec.structure.action.values())
        padded = openpi.WIDTH if self.spec.layout == "openpi" else width
        if chunk.ndim not in (1, 2) or chunk.shape[-1] not in (width, padded) or not chunk.size:
            raise TrackwayError(
                f"The actions have shape {list(chunk.shape)}, where [{self.spec.n_action}, {padded}] "
                "belongs. Pass one row of the model's output, without a batch axis."
            )
        chunk = chunk[..., :width]
        if not np.isfinite(chunk[..., self.codec.action_mask]).all():
            raise TrackwayError("The actions are not finite. Check the model and its input.")
        return chunk

    def as_stored(self, commands: dict[str, np.ndarray]) -> Action:
        """Put declared fields [N, D] back into the stored ones, if together they cover every column."""
        return as_stored(self._action_specs(), commands)

    def _action_specs(self) -> dict[str, FieldSpec]:
        if not self.codec.layout.action:
            raise TrackwayError(
                f"Dataset '{self.dataset}' has no actions, so they have no units. "
                "Set `dataset` to one that has."
            )
        return self.codec.layout.action


class SavesProcessor(Mixture):
    """The base of each feed's `Loader`."""

    def save_processor(self, folder: str | os.PathLike[str]) -> None:
        """Write `folder/processor.json`, from which `trackway.load_processor` repeats the transforms."""
        spec = ProcessorSpec.for_data(self.config, self.structure)
        for dataset in spec.transformed:
            _warn_of_transform(dataset)
        path = buckets.as_path(folder) / PROCESSOR_FILE
        path.parent.mkdir(parents=True, exist_ok=True)
        content = {"spec": to_json_data(spec), "statistics": self.statistics}
        write_json(path, content | {"fingerprint": fingerprint(content)}, PROCESSOR_VERSION)


def load_processor(path: str | os.PathLike[str], dataset: str | None = None) -> Processor:
    folder = buckets.as_path(path)
    if folder.is_file() or (folder / PROCESSOR_FILE).exists():
        spec, statistics = _read_processor(folder if folder.is_file() else folder / PROCESSOR_FILE)
        if checkpoints.list_checkpoints(folder):
            log.warning(
                "%s is a run, but its %s is used. Name a checkpoint for the policy's own.",
                path,
                PROCESSOR_FILE,
            )
    else:
        spec, statistics = _read_checkpoint(folder)
    name = choose_dataset(path, spec, dataset)
    return Processor(spec, name, statistics[name])


def choose_dataset(path: object, spec: ProcessorSpec, dataset: str | None) -> str:
    """The dataset whose units what was saved at `path` will use."""
    name = dataset or spec.default_dataset
    if name is None or name not in spec.structure.layouts:
        cause = f"knows no dataset '{dataset}'" if dataset else "was trained on a mixture"
        raise TrackwayError(
            f"{path} {cause}, and each dataset has its own units. "
            f"Set `dataset` to one of: {', '.join(spec.structure.layouts)}."
        )
    if name in spec.transformed:
        _warn_of_transform(name)
    for field, meaning in conventions(spec.structure.layouts[name].action).items():
        log.warning("Dataset '%s': commands for '%s' are not as stored. %s", name, field, meaning)
    return name


def as_one_row(values: Any) -> Any:
    if isinstance(values, Mapping):
        return {name: as_one_row(value) for name, value in values.items()}
    return None if values is None else [values]


def _read_processor(path: AnyPath) -> tuple[ProcessorSpec, dict[str, Statistics]]:
    content = checkpoints.read_processor(path)
    return parse(ProcessorSpec, content["spec"]), content["statistics"]


def _read_checkpoint(path: AnyPath) -> tuple[ProcessorSpec, dict[str, Statistics]]:
    try:
        checkpoint = checkpoints.find_checkpoint(path)
    except MachineFailure:
        raise
    except TrackwayError:
        raise TrackwayError(
            f"{path} holds no {PROCESSOR_FILE} and no checkpoint. Give a folder that "
            "`data.save_processor` wrote, a run, or a checkpoint."
        ) from None
    with checkpoints.naming_earlier(path):
        saved = checkpoints.read_saved_spec(checkpoint)
        statistics = checkpoints.read_statistics(checkpoint)
    # The network is left out, so that a user's own kind need not be registered.
    names = {field.name for field in dataclasses.fields(ProcessorSpec)}
    return parse(ProcessorSpec, {name: saved[name] for name in names & saved.keys()}), statistics


def _warn_of_transform(dataset: str) -> None:
    log.warning(
        "Dataset '%s' went through a `transform`, which is code and is not saved. Observations "
        "and commands are as they were after it.",
        dataset,
    )
