"""The fields of a batch, and where each dataset keeps them."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from trackway.config import Config
from trackway.data.fields.cameras import Camera
from trackway.data.fields.field_spec import FieldSpec, Names
from trackway.data.stride import Stride


@dataclass(frozen=True)
class Layout(Config):
    """One dataset's part of the structure, by declared name. Absent fields are left out."""

    state: dict[str, FieldSpec]
    action: dict[str, FieldSpec]
    cameras: dict[str, Camera]
    language: str | None
    action_mask: str | None
    stored_fps: float | None = None
    fps: float | None = None  # the loader's, if it spaces steps at a rate of its own
    names: dict[str, Names] = field(default_factory=dict)  # of the stored keys that it reads
    longest_episode: int | None = None  # in stored steps, if its return to go is divided by that

    @property
    def stride(self) -> Stride:
        return Stride.between(self.stored_fps, self.fps)

    @property
    def model_fps(self) -> float | None:
        """The steps in a second of a history or a chunk."""
        return self.fps or self.stored_fps

    @property
    def has_increments(self) -> bool:
        return any(spec.increment for spec in self.action.values())


@dataclass(frozen=True)
class BatchSpec(Config):
    """The width of each declared field, in the order that batches concatenate them."""

    state: dict[str, int]
    action: dict[str, int]
    delta: dict[str, int]
    goal: dict[str, int]
    layouts: dict[str, Layout]
    absent_cameras: tuple[str, ...] = ()  # those that batches hold, although no dataset has them

    @functools.cached_property
    def is_padded(self) -> bool:
        """Whether any dataset lacks a field or a camera, or has a narrower one than another."""
        forms = [
            [
                {name: spec.width for name, spec in specs.items()}
                for specs in (lay.state, lay.action)
            ]
            + [dict.fromkeys(lay.cameras, 0)]
            for lay in self.layouts.values()
        ]
        return bool(self.absent_cameras) or any(widths != forms[0] for widths in forms)

    @property
    def unsorted_fields(self) -> list[list[str]]:
        """The names of the state's and the action's fields, unless both are in sorted order."""
        names = [list(self.state), list(self.action)]
        return [] if names == [sorted(group) for group in names] else names

    @functools.cached_property
    def depth_cameras(self) -> frozenset[str]:
        """The declared cameras that a batch has under `depth`, and not under `image`."""
        cameras = (pair for layout in self.layouts.values() for pair in layout.cameras.items())
        return frozenset(name for name, camera in cameras if camera.is_depth)


def columns_of(widths: Mapping[str, int], names: Iterable[str] | None) -> tuple[int, ...]:
    """Where some of a group's fields lie once all are concatenated. None takes them all."""
    selected = set(widths if names is None else names)
    owners = (name for name, width in widths.items() for _ in range(width))
    return tuple(column for column, name in enumerate(owners) if name in selected)
