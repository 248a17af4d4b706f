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

    `trackway.load_processor` makes one. It keeps the history of an episode, so call `reset` at the
    start of each. Call `preprocess` at every step, even at those where the model is not asked.

    Attributes:
        spec: The structure, history length, chunk length, cameras and goal that it was saved with.
        dataset: The name of the dataset whose field names and units it uses.
        statistics: That dataset's statistics.
        warns: Whether to warn of a value far outside the training data, such as degrees given for
            radians. It warns once for each field.
        codec: The map from the dataset's stored values to the model's vectors, and back.
        history: The last `n_obs` observations, with the goal and the instruction.

    Examples:
        >>> import numpy as np, trackway
        >>> processor = trackway.load_processor("runs/first")
        >>> processor.dataset, processor.fps, processor.spec.n_action
        ('demos', 20.0, 4)
        >>> print(processor.observation_fields["state"])
        float32[3]
        >>> processor.goal_fields, processor.names, processor.conventions
        ({}, {}, {})
        >>> processor.reset()
        >>> processor.preprocess({"state": [0.1, 0.2, 0.3]})["state"].shape
        (2, 3)

        A normalised action of zero is the dataset's mean action:

        >>> output = np.zeros((4, 2))
        >>> mean = processor.statistics["action"]["mean"]
        >>> np.allclose(processor.postprocess(output), mean)
        True
        >>> np.allclose(processor.unnormalize(output), mean)
        True

        Look for values that the model has never seen, here in two episodes at once:

        >>> processor.reset()
        >>> processor.history.is_empty
        True
        >>> processor.warns = False
        >>> processor.add({"state": np.full((2, 3), 90.0)}, goals=None, count=2)
        >>> list(processor.far_outside())
        ['state']
        >>> processor.as_stored(processor.codec.unnormalize_action(output)).shape
        (4, 2)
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
        """The fields that `preprocess` needs, by the dataset's own names, with their shapes and types."""
        return self.history.stored_fields()

    @property
    def goal_fields(self) -> dict[str, Field]:
        """The fields that a goal needs. Empty unless the loader drew goals from the episodes' steps."""
        return self.history.stored_fields(of_goal=True)

    @property
    def fps(self) -> float | None:
        """How many times in a second to call `preprocess`, and to send a command. None if unknown."""
        return self.codec.layout.model_fps

    @property
    def names(self) -> dict[str, list[str]]:
        """The names of each field's dimensions, such as joints, in the stored order, where it has any."""
        stored = self.codec.layout.names
        return {key.removeprefix(OBSERVATION): list(names) for key, names in stored.items()}

    @property
    def conventions(self) -> dict[str, str]:
        """What the commands mean, for each action field whose `ops` have no exact inverse."""
        return conventions(self.codec.layout.action)

    def reset(self) -> None:
        """Start an episode: forget the history, the goal and the instruction."""
        self.history.clear()

    def preprocess(self, observation: Observation, goal: Observation | None = None) -> Batch:
        """Add one step to the history, and return the model's input.

        Args:
            observation: Each of `observation_fields`, in the dataset's units. Frames are uint8 RGB
                `[H, W, 3]` or depth `[H, W]`, of any size. A lone field may be given as its array.
                With a `layout`, a `language_instruction` or a `prompt` holds until the next one, or
                until `reset`.
            goal: Each of `goal_fields`. It holds until the next goal, or until `reset`.

        Returns:
            One row of the loader's `batch["observation"]`, with any masks of a mixture:

            - `state`: float32 `[n_obs, S]`, normalised.
            - `image/<camera>`: uint8 `[n_obs, H, W, 3]`, cropped at the centre.
            - `depth/<camera>`: float32 `[n_obs, H, W, 1]`, in metres, with its `depth_mask`.
            - `goal`: one row of `batch["goal"]` without its ids, if the loader had goals.

            The `octo` layout gives one row of its own `observation`, with any goal or instruction
            under `task`. The `openpi` layout gives `image`, `image_mask`, `state` and any `prompt`.
        """
        self.add(as_one_row(observation), as_one_row(goal), 1)
        parts = map_leaves(lambda rows: rows[0], self.history.arranged())
        return parts.pop("observation", {}) | parts

    def add(self, observations: Any, goals: Any, count: int) -> None:
        """Add one step of several episodes to the history.

        Args:
            observations: As for `preprocess`, but each array is `[count, ...]`.
            goals: Their goals in the same form, or None.
            count: The number of episodes.
        """
        self.history.add(observations, goals, count)
        for name, report in self.far_outside().items() if self.warns else ():
            if name not in self._reported:
                self._reported.add(name)
                log.warning("%s", report)

    def far_outside(self) -> dict[str, str]:
        """Check the newest step, and its goal, against the range of the training data.

        Returns:
            A sentence for each field that lies far outside it, by the field's name.
        """
        return self.history.far_outside(self._ranges)

    def postprocess(self, actions: Any) -> Action:
        """Turn a model's output into commands for the robot.

        Relative actions start from the observation that `preprocess` saw last. Declared `ops` are
        undone as far as they can be, and `conventions` says what remains.

        Args:
            actions: A normalised chunk `[T, A]`, like one row of `batch["action"]`, or one action
                `[A]`. With the `openpi` layout, A may include the padding.

        Returns:
            The commands `[T, ...]`, or the one command, in the stored action's shape, units and
            type. The result is a dict if the stored action is one, or if the declared fields cover
            only part of it. The dict has the declared names if any field is another quantity than
            was stored.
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
        """Undo the normalisation of a model's actions and nothing else, as Octo and OpenVLA do.

        Args:
            actions: A normalised chunk `[T, A]`, or one action `[A]`.

        Returns:
            float64 `[T, A]` or `[A]`, in the units of a loader with `"normalize": "none"`. Columns
            that this dataset lacks are left out.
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
        """Put declared action fields back into the stored action.

        Args:
            commands: Each declared field `[N, D]`, in the dataset's units.

        Returns:
            The stored action `[N, ...]`, or a dict if the fields do not cover all of its columns.
        """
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
