"""The interface between a raw format and the conversion."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from trackway.config import Config
from trackway.errors import TrackwayError
from trackway.files import AnyPath

# One row for each step: an array, anything with `shape`, `dtype` and slicing (an h5py dataset is
# read only if it is chosen), a list of strings, or `Frames`.
Column = Any


class BadSource(TrackwayError):
    """A fault in a file or an episode. The conversion adds which file and which episode."""

    def __init__(self, reason: str, field: str | None = None) -> None:
        super().__init__(reason)
        self.field = field


@dataclass(frozen=True)
class Frames:
    """A camera's frames, one at a time: RGB arrays, or JPEG or PNG bytes."""

    count: int
    read: Callable[[], Iterable[np.ndarray | bytes]]
    unknown_color_order: bool = False  # makes the user declare it


class Numbers:
    """A column that is no camera, whatever its shape: a pressure pad's grid, or a matrix."""

    def __init__(self, values: Column) -> None:
        self.values, self.shape, self.dtype = values, values.shape, values.dtype

    def __getitem__(self, rows: slice) -> np.ndarray:
        return self.values[rows]


@dataclass(frozen=True)
class Episode:
    observation: Column | Mapping[str, Column]  # a lone array is named `state`
    action: Column | Mapping[str, Column] | None = None  # several are concatenated
    reward: Column | None = None
    terminated: bool = False  # as opposed to cut off by a time limit or by the operator
    has_final_observation: bool = False  # observations have one row more than actions
    includes_filler: bool = False  # actions and rewards have a meaningless row for it too
    discount: Column | None = None
    language_instruction: str | Sequence[str] | None = None
    extra: Mapping[str, Column] = dataclasses.field(default_factory=dict)  # stored if chosen
    metadata: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # numbers or text
    # Our name -> the file's, where they differ, so that settings and messages can use either.
    source_names: Mapping[str, str] = dataclasses.field(default_factory=dict)
    fps: float | None = None  # steps in a second, if the source states it
    timestamps: Column | None = None  # in seconds, one for each observation
    # Such as a control mode. Episodes that give different values for one name are warned of.
    conventions: Mapping[str, str] = dataclasses.field(default_factory=dict)
    # A field's name here -> the name of each of its values, such as a robot's joints.
    names: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    not_stored: Sequence[str] = ()  # what else the source holds, which no setting can store
    # About this episode, to show and to keep in the manifest. Reading its frames may add to them.
    warnings: Sequence[str] = ()


@dataclass(frozen=True)
class Request:
    """The settings that a reader needs where fields cost much to find, or have no steps of their own."""

    observation: tuple[str, ...] = ()
    action: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    fps: float | None = None
    # The step fields of a dataset that an earlier version began, which must be read as it was.
    earlier_fields: tuple[str, ...] = ()
    earlier_actions: tuple[str, ...] = ()  # what that version joined into its action


@dataclass(frozen=True)
class Entry:
    name: str  # unique in its file, and unchanged when the file grows
    steps: int | None = None  # if cheap to know; it evens out the shards
    split: str = "train"


class Reader:
    """Reads one source file. A format's `reader.py` defines one subclass."""

    patterns: ClassVar[tuple[str, ...]] = ()  # names of this format's files
    markers: ClassVar[tuple[str, ...]] = ()  # or files that make their folder one source
    field_folders: ClassVar[tuple[str, ...]] = ()  # part of such a folder, whatever they hold
    generic: ClassVar[bool] = False  # detected only when no other format fits
    keeps_extra: ClassVar[bool] = False  # store `Episode.extra` without being asked
    selects_fields: ClassVar[bool] = False  # it follows `request`, and gives only what to store
    request: Request = Request()  # set once the reader is made, before `entries` or `read`

    @dataclass(frozen=True)
    class Options(Config):
        """The format's own settings, given as `options`."""

    def __init__(self, path: AnyPath, options: Any) -> None:
        self.path = path  # may be remote: use `path.open("rb")`, never `open(path)`
        self.options = options
        self.warnings: list[str] = []
        self.resources = contextlib.ExitStack()  # closed with the reader

    @classmethod
    def companions(cls, path: AnyPath) -> list[AnyPath]:
        """Other files that belong with `path` when it alone is given."""
        return []

    def recognises(self) -> bool:
        return True

    def backup_of(self) -> AnyPath | None:
        """The source of which this one is a backup. Where both would be converted, this is not."""
        return None

    def entries(self) -> Iterable[Entry]:
        """List the file's episodes, reading as little as possible."""
        return [Entry("0")]

    def read(self, name: str) -> Episode:
        raise NotImplementedError(f"{type(self).__name__} must define `read`")


def natural_order(name: str | AnyPath) -> list[Any]:
    """A sort key under which demo_10 follows demo_9."""
    return [
        int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", str(name)))
    ]
