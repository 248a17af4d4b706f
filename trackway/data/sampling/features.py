"""The parts of a sample. Every feed and the processor build theirs from these.

`xp` is NumPy, `jax.numpy` or a TensorFlow adapter, so a feature uses only what all three have.
"""

import functools
import itertools
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from trackway.data import windows
from trackway.data.config import GoalConfig
from trackway.data.fields.codec import Codec
from trackway.data.fields.structure import Layout
from trackway.data.sampling.chunks import action_steps
from trackway.data.sampling.goals import with_value_goals
from trackway.data.sampling.rows import SampleRows
from trackway.data.stride import Stride

Batch = dict[str, Any]
# A part of the batch, and the steps [B, K] whose frames belong there. A goal's are in its own episode.
FrameSteps = dict[str, Any]
NO_FRAME = -1  # in place of a step: the frame is zeros, and nothing is decoded


class Feature(Protocol):
    def columns(self, layout: Layout) -> set[str]:
        """The stored numeric keys that it reads, which the `device` feed uploads."""

    def build(self, rows: SampleRows, codec: Codec, xp: Any) -> tuple[Batch, FrameSteps]:
        """Its entries of the batch, and the frames that the feed must add to them."""


@dataclass(frozen=True)
class History:
    """`observation`: the last `length` steps, with the first standing in for any before it."""

    length: int
    cameras: tuple[str, ...] = ()
    always_masks: bool = False  # and not only in a mixture that lacks something

    def columns(self, layout: Layout) -> set[str]:
        return _state_keys(layout)

    def build(self, rows: SampleRows, codec: Codec, xp: Any) -> tuple[Batch, FrameSteps]:
        steps = windows.history(rows.step, self.length, xp, rows.stride)
        observation = {"state": codec.state(rows.read, steps, xp)}
        if self.always_masks or codec.structure.is_padded:
            observation |= _presence(rows, codec, codec.state_mask, self.cameras)
        return {"observation": observation}, {"observation": steps}


@dataclass(frozen=True)
class Goal:
    """`goal`: one step of the rows that a goal sampler chose."""

    has_frames: bool
    cameras: tuple[str, ...] = ()
    always_masks: bool = False

    def columns(self, layout: Layout) -> set[str]:
        return _state_keys(layout)

    def build(self, rows: SampleRows, codec: Codec, xp: Any) -> tuple[Batch, FrameSteps]:
        source, episode, step = rows.source, rows.goal.episode, rows.goal.step
        goal = {"state": codec.state(rows.goal.read, step[:, None], xp, goal=True)[:, 0]}
        goal["step_id"] = step if source is None else source.stored_steps(episode, step)
        if episode is not rows.episode:
            goal["episode_id"] = source.episode_ids(episode)
        if self.always_masks or codec.structure.is_padded:
            goal |= _presence(rows, codec, codec.goal_mask, self.cameras if self.has_frames else ())
        return {"goal": goal}, {"goal": step[:, None]} if self.has_frames else {}


@dataclass(frozen=True)
class ValueGoal:
    """`value_goal`: a second goal, and whether it is the sample's own step."""

    config: GoalConfig

    def columns(self, layout: Layout) -> set[str]:
        return _state_keys(layout)

    def build(self, rows: SampleRows, codec: Codec, xp: Any) -> tuple[Batch, FrameSteps]:
        rows = with_value_goals(self.config, rows, xp)
        goal = Goal(has_frames=False).build(rows, codec, xp)[0]["goal"]
        reached = (rows.goal.step == rows.step) & (rows.goal.episode == rows.episode)
        return {"value_goal": goal | {"reached": reached}}, {}


@dataclass(frozen=True)
class Chunk:
    """`action` and `action_mask`: the next `length` actions."""

    length: int
    stops_at_goal: bool = False

    def columns(self, layout: Layout) -> set[str]:
        keys = {spec.key for spec in layout.action.values()} | _state_keys(layout)
        return keys | {layout.action_mask} if layout.action_mask else keys

    def build(self, rows: SampleRows, codec: Codec, xp: Any) -> tuple[Batch, FrameSteps]:
        if not codec.structure.action:
            return {}, {}
        last = rows.last_action
        if self.stops_at_goal:
            stop = goal_ahead(rows, rows.last + 1, xp)
            last = xp.minimum(last, xp.maximum(stop - 1, rows.step))
        now, has_increments = rows.step[:, None], codec.layout.has_increments
        chunk = action_steps(rows, now, np.arange(self.length), last, has_increments, xp)
        last_real = xp.minimum(rows.stride.covering(last + 1 - rows.step), self.length) - 1
        mask = action_masks(self.length, codec, last_real, xp)
        if flag := codec.layout.action_mask:
            mask &= chunk.are_flagged(rows, flag)
        action = codec.action(rows.read, chunk.steps, now, xp, chunk.spans)
        return {"action": action, "action_mask": mask}, {}


@dataclass(frozen=True)
class Deltas:
    """`delta` and its masks: how the state changes over each of `scales` steps."""

    scales: tuple[int, ...]
    stops_at_goal: bool = False

    def columns(self, layout: Layout) -> set[str]:
        return _state_keys(layout)

    def build(self, rows: SampleRows, codec: Codec, xp: Any) -> tuple[Batch, FrameSteps]:
        last = goal_ahead(rows, rows.last, xp) if self.stops_at_goal else rows.last
        offsets = rows.stride.offset(np.array(self.scales))
        steps, mask = windows.ahead(rows.step, offsets, last, xp)
        if rows.stride.repeats_steps:  # What happens within a stored step is unknown.
            mask &= offsets > 0
        batch = {"delta_mask": mask, "delta": codec.delta(rows.read, steps, rows.step[:, None], xp)}
        if codec.structure.is_padded:
            batch["delta_state_mask"] = _for_each(rows, codec.delta_mask)
        return batch, {}


@dataclass(frozen=True)
class Transition:
    """`next_observation`, `reward`, `terminated` and `truncated`, over the next `length` actions.

    With a `discount`, the batch's own is the factor of the next observation's value.
    """

    history: History
    length: int = 1
    discount: float | None = None

    def columns(self, layout: Layout) -> set[str]:
        return _state_keys(layout) | {"reward"}

    def build(self, rows: SampleRows, codec: Codec, xp: Any) -> tuple[Batch, FrameSteps]:
        span, owners = rows.stride.offset(self.length), _owners(rows.stride, self.length)
        following = rows._replace(step=xp.minimum(rows.step + span, rows.last))
        observed, frames = self.history.build(following, codec, xp)
        # An action that was cut off before its next observation has nothing to bootstrap from.
        last_reward = xp.where(rows.terminal, rows.last_action, rows.last - 1)
        steps, is_real = windows.ahead(rows.step, np.arange(span), last_reward, xp)
        powers = np.float32(self.discount or 0) ** np.arange(self.length + 1, dtype=np.float32)
        rewards = xp.astype(rows.read("reward", steps)[..., 0], xp.float32)
        batch = {
            "next_observation": observed["observation"],
            "reward": xp.sum(rewards * xp.astype(is_real, xp.float32) * powers[owners], axis=1),
            "terminated": rows.terminal & (rows.step + span > rows.last_action),
            "truncated": ~rows.terminal & (rows.step + span >= rows.last),
        }
        if self.discount is not None:
            factor = xp.take(powers[owners + 1], steps[:, -1] - rows.step, axis=0)
            batch["discount"] = factor * xp.astype(~batch["terminated"], xp.float32)
        return batch, {"next_observation": frames["observation"]}


@dataclass(frozen=True)
class Sequence:
    """`state_sequence`: the states that a chunk passes through, with its rewards if they are wanted."""

    length: int
    has_rewards: bool

    def columns(self, layout: Layout) -> set[str]:
        return _state_keys(layout) | ({"reward"} if self.has_rewards else set())

    def build(self, rows: SampleRows, codec: Codec, xp: Any) -> tuple[Batch, FrameSteps]:
        offsets = rows.stride.offset(np.arange(self.length + 1))
        steps, _ = windows.ahead(rows.step, offsets, rows.last, xp)
        batch = {"state_sequence": codec.state(rows.read, steps, xp)}
        if self.has_rewards:
            passed, _ = windows.ahead(rows.step, np.arange(offsets[-1]), rows.last, xp)
            rewards = xp.astype(rows.read("reward", passed)[..., 0], xp.float32)
            if not rows.stride.is_one:
                sums = [xp.sum(rewards[:, a:b], axis=1) for a, b in itertools.pairwise(offsets)]
                rewards = xp.stack(sums, axis=1)
            batch["reward_sequence"] = rewards
            reaches_end = rows.step + int(offsets[-1]) > rows.last_action
            batch["sequence_terminated"] = rows.terminal & reaches_end
        return batch, {}


@dataclass(frozen=True)
class Extra:
    """`extra`: further stored fields at the sample's own step, as they are stored."""

    keys: tuple[str, ...]

    def columns(self, layout: Layout) -> set[str]:
        return set(self.keys)

    def build(self, rows: SampleRows, codec: Codec, xp: Any) -> tuple[Batch, FrameSteps]:
        extra = {key: rows.source.values(key, rows.episode, rows.step) for key in self.keys}
        return {"extra": extra}, {}


@dataclass(frozen=True)
class Ids:
    """`dataset_id`, `episode_id` and `step_id`, which lead back to the row's source."""

    def columns(self, layout: Layout) -> set[str]:
        return set()

    def build(self, rows: SampleRows, codec: Codec, xp: Any) -> tuple[Batch, FrameSteps]:
        source = rows.source
        batch = {
            "dataset_id": xp.zeros_like(rows.step) + source.dataset_id,
            "episode_id": source.episode_ids(rows.episode),
            "step_id": source.stored_steps(rows.episode, rows.step),
        }
        return batch, {}


@dataclass(frozen=True)
class Language:
    """`language_instruction`, which is blank where a dataset has none."""

    def columns(self, layout: Layout) -> set[str]:
        return set()

    def build(self, rows: SampleRows, codec: Codec, xp: Any) -> tuple[Batch, FrameSteps]:
        texts = rows.source.texts(codec.layout.language, rows.episode, rows.step)
        return {"language_instruction": texts}, {}


def action_masks(length: int, codec: Codec, last_real: Any, xp: Any) -> Any:
    """[B, length, A], from the place in each chunk of its last real action, or -1 if it has none."""
    return xp.take(_mask_table(length, codec.action_mask.tobytes()), last_real + 1, axis=0)


def _owners(stride: Stride, length: int) -> np.ndarray:
    """For each stored step in `length` of the model's, the one that it belongs to."""
    return stride.covering(np.arange(stride.offset(length)) + 1) - 1


def _state_keys(layout: Layout) -> set[str]:
    return {spec.key for spec in layout.state.values()}


def _for_each(rows: SampleRows, mask: np.ndarray) -> Any:
    """[B, len(mask)], in the rows' own kind of array."""
    return (rows.step[:, None] >= 0) & mask


def _presence(
    rows: SampleRows, codec: Codec, state_mask: np.ndarray, cameras: tuple[str, ...]
) -> Batch:
    """Which columns and cameras this dataset has."""
    images = {name: (rows.step >= 0) & (name in codec.layout.cameras) for name in cameras}
    return {"state_mask": _for_each(rows, state_mask)} | ({"image_mask": images} if images else {})


def goal_ahead(rows: SampleRows, otherwise: Any, xp: Any) -> Any:
    """The goal's step where the row's episode goes on to it: what follows does not lead there."""
    is_ahead = rows.goal.step >= rows.step
    if rows.goal.episode is not rows.episode:
        is_ahead &= rows.goal.episode == rows.episode
    return xp.where(is_ahead, rows.goal.step, otherwise)


@functools.lru_cache(maxsize=256)  # One for each dataset of a mixture, at most.
def _mask_table(length: int, present: bytes) -> np.ndarray:
    """[length + 1, length, A]: entry n is the mask of a chunk with n real actions."""
    return np.tri(length + 1, length, -1, dtype=bool)[:, :, None] & np.frombuffer(present, bool)
