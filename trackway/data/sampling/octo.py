"""Octo's batch: the features that only it has, and its names for the rest."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from trackway.data.fields.codec import Codec
from trackway.data.fields.structure import BatchSpec, Layout
from trackway.data.sampling.chunks import action_steps
from trackway.data.sampling.features import (
    NO_FRAME,
    Batch,
    Chunk,
    FrameSteps,
    Goal,
    Language,
    goal_ahead,
)
from trackway.data.sampling.rows import SampleRows
from trackway.errors import TrackwayError

_DROPOUT_DRAW = 1 << 20  # far from those that a goal sampler counts through


@dataclass(frozen=True)
class Timesteps:
    """`timestep` and `timestep_pad_mask` of the last `length` steps."""

    length: int

    def columns(self, layout: Layout) -> set[str]:
        return set()

    def build(self, rows: SampleRows, codec: Codec, xp: Any) -> tuple[Batch, FrameSteps]:
        behind = np.arange(1 - self.length, 1)
        timestep = xp.maximum(rows.stride.elapsed(rows.step)[:, None] + xp.asarray(behind), 0)
        is_real = rows.step[:, None] + xp.asarray(rows.stride.offset(behind)) >= 0
        return {"timestep": xp.astype(timestep, xp.int32), "timestep_pad_mask": is_real}, {}


@dataclass(frozen=True)
class Task:
    """The instruction, any `goal`, and a chunk of `length` actions for each step of the window.

    They are one feature because dropping a goal also moves the step at which the chunks end.
    """

    window: int
    length: int
    goal: Goal | None = None
    is_relabelled: bool = False
    keep_image_prob: float | None = None

    def columns(self, layout: Layout) -> set[str]:
        return Chunk(self.length).columns(layout)

    def build(self, rows: SampleRows, codec: Codec, xp: Any) -> tuple[Batch, FrameSteps]:
        batch, frames = Language().build(rows, codec, xp)
        end = rows.last
        if self.goal:
            entries, frames = self.goal.build(rows, codec, xp)
            batch |= entries
        if self.is_relabelled:
            end, timestep = goal_ahead(rows, rows.last, xp), rows.goal.step
            if self.keep_image_prob is not None and frames and codec.layout.cameras:
                is_kept = self._drop_one(batch, frames, rows, xp)
                end, timestep = (xp.where(is_kept, step, rows.last) for step in (end, timestep))
            batch["goal"]["timestep"] = xp.astype(rows.stride.elapsed(timestep), xp.int32)
        return batch | self._chunks(rows, end, codec, xp), frames

    def _drop_one(self, batch: Batch, frames: FrameSteps, rows: SampleRows, xp: Any) -> Any:
        """Blank each row's goal or its instruction. Return where the goal is kept."""
        texts, goal = batch["language_instruction"], batch["goal"]
        is_kept = (rows.uniform(_DROPOUT_DRAW) < self.keep_image_prob) | (texts == "")
        batch["language_instruction"] = xp.where(is_kept, "", texts)
        frames["goal"] = xp.where(is_kept[:, None], frames["goal"], xp.asarray(NO_FRAME))
        goal["image_mask"] = {name: mask & is_kept for name, mask in goal["image_mask"].items()}
        goal["state"] = xp.where(is_kept[:, None], goal["state"], xp.zeros_like(goal["state"]))
        goal["state_mask"] &= is_kept[:, None]
        return is_kept

    def _chunks(self, rows: SampleRows, end: Any, codec: Codec, xp: Any) -> Batch:
        """The window's chunks are read end to end, as [B, W * H], each from its own step."""
        behind, ahead = np.indices((self.window, self.length)).reshape(2, -1)
        behind = rows.stride.offset(behind + 1 - self.window)
        now = xp.maximum(rows.step[:, None] + xp.asarray(behind), 0)
        chunk = action_steps(rows, now, ahead, rows.last_action, codec.layout.has_increments, xp)
        is_completed = chunk.targets > xp.minimum(end, rows.last_action)[:, None]
        mask = ~is_completed[..., None] & codec.action_mask
        if flag := codec.layout.action_mask:
            mask &= chunk.are_flagged(rows, flag)
        shape = (-1, self.window, self.length, len(codec.action_mask))
        return {
            "action": xp.reshape(codec.action(rows.read, chunk.steps, now, xp, chunk.spans), shape),
            "action_pad_mask": xp.reshape(mask, shape),
            "task_completed": xp.reshape(is_completed, shape[:3]),
        }


def check(cameras: Iterable[str], structure: BatchSpec) -> None:
    if not structure.action:
        raise TrackwayError(
            "The `octo` layout needs actions, and no dataset has any. Drop `layout`."
        )
    taken: dict[str, str] = {}
    for name in cameras:
        key = _camera_key("depth" if name in structure.depth_cameras else "image", name)
        if taken.setdefault(key, name) != name:
            raise TrackwayError(
                f"The cameras '{taken[key]}' and '{name}' would both be Octo's '{key}'. Rename one."
            )


def arrange(batch: Batch, xp: Any) -> Batch:
    """Entries that Octo has no name for stay as they are."""
    rest = dict(batch)
    is_real = rest.pop("timestep_pad_mask")
    part = rest.pop("observation") | {"timestep": rest.pop("timestep")}
    observation, masks = _entries(part, xp)
    observation |= {
        "timestep_pad_mask": is_real,
        "pad_mask_dict": {k: mask[:, None] & xp.ones_like(is_real) for k, mask in masks.items()},
        "task_completed": rest.pop("task_completed"),
    }
    task, masks = _entries(rest.pop("goal"), xp) if "goal" in rest else ({}, {})
    texts = rest.pop("language_instruction")
    task["language_instruction"] = as_bytes(texts) if xp is np else texts
    task["pad_mask_dict"] = masks | {"language_instruction": texts != ""}
    return {"observation": observation, "task": task} | rest


def as_bytes(texts: Iterable[str]) -> np.ndarray:
    return np.array([text.encode() for text in texts], object)


def _entries(part: Batch, xp: Any) -> tuple[Batch, Batch]:
    """An observation's or a goal's, under Octo's keys, and for each of them a mask [B]."""
    entries, masks = {}, {}
    for kind in ("image", "depth"):
        for name, frames in part.get(kind, {}).items():
            key = _camera_key(kind, name)
            entries[key], masks[key] = frames, part["image_mask"][name]
    has_state = xp.any(part["state_mask"], axis=-1)
    if part["state"].shape[-1]:
        entries["proprio"], masks["proprio"] = part["state"], has_state
    if "timestep" in part:
        entries["timestep"], masks["timestep"] = part["timestep"], xp.ones_like(has_state)
    return entries, masks


def _camera_key(kind: str, name: str) -> str:
    return f"{kind}_{name.removeprefix(f'{kind}_')}"
