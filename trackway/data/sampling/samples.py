"""What a sample is: which steps are samples, and which features a config asks for."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from trackway.data.config import DataConfig
from trackway.data.fields.codec import Codec
from trackway.data.sampling.features import (
    Batch,
    Chunk,
    Deltas,
    Extra,
    Feature,
    FrameSteps,
    Goal,
    History,
    Ids,
    Language,
    Sequence,
    Transition,
    ValueGoal,
    action_masks,
)
from trackway.data.sampling.goals import with_goals
from trackway.data.sampling.octo import Task, Timesteps
from trackway.data.sampling.rows import SampleRows
from trackway.data.storage.schema import Schema
from trackway.data.stride import ONE_TO_ONE, Stride


def sample_counts(
    config: DataConfig,
    schema: Schema,
    length: Any,
    has_filler: Any,
    terminal: Any,
    stride: Stride = ONE_TO_ONE,
) -> Any:
    """How many of an episode's first steps are samples. The flags are integers.

    A filler is not one, unless the dataset stores no action: its chunk is then wholly masked.
    Neither is a transition that was cut off before its next observation.
    """
    count = length - has_filler if schema.has_actions else length
    if config.transitions:
        count = length - 1 + (1 - has_filler) * terminal
    if config.sequences:
        count = count - (stride.offset(config.n_action) - 1)
        count = (count + abs(count)) // 2  # max(count, 0), for arrays and tensors alike
    return count


def features(
    config: DataConfig, has_source: bool = True, is_training: bool = False
) -> list[Feature]:
    """`has_source` is false for rows that lie in no dataset, and so have no ids or other columns."""
    cameras, goal = tuple(config.images), config.goal
    is_relabelled, is_octo = bool(goal and goal.is_relabelled), config.layout == "octo"
    history = History(config.n_obs, cameras, always_masks=bool(config.layout))
    goals = Goal(is_relabelled and goal.images, cameras, always_masks=is_octo) if goal else None
    dropout = config.keep_image_prob if is_training and cameras else None
    options: list[tuple[Any, Any]] = [
        (True, history),
        (is_octo, Timesteps(config.n_obs)),
        (is_octo, Task(config.n_obs, config.n_action, goals, is_relabelled, dropout)),
        (not is_octo and goal, goals),
        (not is_octo, Chunk(config.n_action, is_relabelled)),
        (config.scales, Deltas(config.scales, is_relabelled)),
        (config.transitions, Transition(history, config.n_step, config.discount)),
        (config.sequences, Sequence(config.n_action, config.transitions)),
        (has_source and config.value_goal, config.value_goal and ValueGoal(config.value_goal)),
        (has_source, Ids()),
        (has_source and config.has_instructions and not is_octo, Language()),
        (has_source and config.extra, Extra(config.extra)),
    ]
    return [feature for is_asked_for, feature in options if is_asked_for]


def build(
    config: DataConfig, codec: Codec, rows: SampleRows, xp: Any = np, is_training: bool = False
) -> tuple[Batch, FrameSteps]:
    """A batch without its pixels, and the steps [B, K] whose frames each part of it needs."""
    rows = with_goals(config.goal, rows, xp)
    return assemble(features(config, rows.source is not None, is_training), rows, codec, xp)


def assemble(
    parts: Iterable[Feature], rows: SampleRows, codec: Codec, xp: Any = np
) -> tuple[Batch, FrameSteps]:
    batch: Batch = {}
    frames: FrameSteps = {}
    for feature in parts:
        entries, steps = feature.build(rows, codec, xp)
        batch |= entries
        frames |= steps
    return batch, frames


def chunk_masks(config: DataConfig, codec: Codec, last_real: Any, xp: Any = np) -> Any:
    """The masks that `Chunk` gives, for the shortcut that does without it."""
    return action_masks(config.n_action, codec, last_real, xp)


def mark_valid(batch: Batch, valid: np.ndarray) -> Batch:
    """Empty the masks of rows that only fill up a validation batch."""
    for key in batch.keys() & {"action_mask", "action_pad_mask", "delta_mask"}:
        batch[key] = batch[key] & valid.reshape(-1, *[1] * (batch[key].ndim - 1))
    return batch | {"valid": valid}
