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
    """The error that a reader raises for a fault in a file or an episode.

    The conversion adds which file and which episode it was.

    Args:
        reason: What is wrong.
        field: The field at fault, if there is one.

    Examples:
        >>> from pipelines.sources import BadSource
        >>> try:
        ...     raise BadSource("it has 6 joints, where 7 belong", field="joints")
        ... except BadSource as error:
        ...     print(f"{error.field}: {error}")
        joints: it has 6 joints, where 7 belong
    """

    def __init__(self, reason: str, field: str | None = None) -> None:
        super().__init__(reason)
        self.field = field


@dataclass(frozen=True)
class Frames:
    """A camera's column of an `Episode`. It is read one frame at a time, so video is never held whole.

    Attributes:
        count: The number of frames.
        read: A function that yields them in order. Each is an RGB array `[H, W, 3]`, or the bytes
            of a JPEG or a PNG.
        unknown_color_order: Whether red and blue may be swapped. The user must then give
            `--color-order`.

    Examples:
        >>> import numpy as np
        >>> from pipelines.sources import Frames
        >>> frames = Frames(20, lambda: (np.full((48, 64, 3), t, np.uint8) for t in range(20)))
        >>> frames.count, next(frames.read()).shape
        (20, (48, 64, 3))
    """

    count: int
    read: Callable[[], Iterable[np.ndarray | bytes]]
    unknown_color_order: bool = False


class Numbers:
    """Marks a column as numbers, although its shape is that of a camera's frames.

    Use it for a pressure pad's grid, or for a matrix.

    Attributes:
        values: The column `[T, ...]`. It is an array, or anything with `shape`, `dtype` and
            slicing.
        shape: The column's shape.
        dtype: The column's type.

    Examples:
        >>> import numpy as np
        >>> from pipelines.sources import Numbers
        >>> pad = Numbers(np.zeros((20, 32, 32), np.float32))
        >>> pad.shape, pad.dtype.name, pad[:5].shape
        ((20, 32, 32), 'float32', (5, 32, 32))
    """

    def __init__(self, values: Column) -> None:
        self.values, self.shape, self.dtype = values, values.shape, values.dtype

    def __getitem__(self, rows: slice) -> np.ndarray:
        return self.values[rows]


@dataclass(frozen=True)
class Episode:
    """One episode, as `Reader.read` returns it. Its values are in the source's own units.

    A column has one row for each step. It is an array, a list of strings, `Frames`, or anything
    with `shape`, `dtype` and slicing, such as an h5py dataset. Below, T is the number of actions
    taken.

    Attributes:
        observation: A dict of columns `[T, ...]`, or one array, which is named `state`.
        action: A column `[T, A]`, or a dict of columns, which are joined.
        reward: A column `[T]`.
        terminated: Whether the task ended the episode, as opposed to a time limit or the operator.
        has_final_observation: Whether the observations have T + 1 rows.
        includes_filler: Whether the actions and rewards also have a row for that final observation,
            which means nothing.
        discount: A column `[T]`.
        language_instruction: One text, or one for each step.
        extra: Further columns. They are stored only if a setting chooses them.
        metadata: Numbers or text for the whole episode.
        source_names: The file's own name for a field, as in `{"joints": "robot/q"}`. Settings take
            either name, and messages use the file's.
        fps: The steps in a second, if the source states them.
        timestamps: The time of each observation, in seconds.
        conventions: Texts that all episodes should share, as in `{"control mode": "velocity"}`. An
            episode that differs gets a warning.
        names: A name for each value of a field, as in `{"joints": ["shoulder", "elbow"]}`.
        not_stored: What else the source holds, which no setting can store.
        warnings: Texts about this episode, to show and to keep in the manifest. Reading its frames
            may add to them.

    Examples:
        >>> import numpy as np
        >>> from pipelines.sources import Episode
        >>> episode = Episode(
        ...     observation={"joints": np.zeros((21, 2), np.float32)},
        ...     action=np.zeros((20, 2), np.float32),
        ...     has_final_observation=True,
        ...     language_instruction="wave",
        ...     names={"joints": ["shoulder", "elbow"]},
        ...     fps=10,
        ... )
        >>> episode.terminated
        False
    """

    observation: Column | Mapping[str, Column]
    action: Column | Mapping[str, Column] | None = None
    reward: Column | None = None
    terminated: bool = False
    has_final_observation: bool = False
    includes_filler: bool = False
    discount: Column | None = None
    language_instruction: str | Sequence[str] | None = None
    extra: Mapping[str, Column] = dataclasses.field(default_factory=dict)
    metadata: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    source_names: Mapping[str, str] = dataclasses.field(default_factory=dict)
    fps: float | None = None
    timestamps: Column | None = None
    conventions: Mapping[str, str] = dataclasses.field(default_factory=dict)
    names: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    not_stored: Sequence[str] = ()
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
    """One episode of a file, as `Reader.entries` lists it.

    Attributes:
        name: What `Reader.read` is given. It must be unique in its file, and must not change when
            the file grows.
        steps: Its number of steps, if that is cheap to know. It evens out the shards.
        split: The split that it belongs to.

    Examples:
        >>> from pipelines.sources import Entry
        >>> Entry("demo_0", steps=20)
        Entry(name='demo_0', steps=20, split='train')
    """

    name: str
    steps: int | None = None
    split: str = "train"


class Reader:
    """Reads one source of a raw format. Subclass it to convert a format of your own.

    A subclass needs `patterns` or `markers`, and `read`. Save it alone in a file, and give that
    file's path to `convert` as `format`. An instance reads one source.

    Attributes:
        path: The source's file or folder. It may be in a bucket, so use `path.open("rb")`, and
            never `open(path)`.
        options: The format's own settings, as an instance of `Options`.
        patterns: The names of this format's files, as globs. Each match is one source.
        markers: Files that make their folder one source, such as `meta/info.json`.
        field_folders: Subfolders that are part of such a source, even if they hold a marker too.
        generic: Whether the format is detected only when no other fits.
        keeps_extra: Whether an episode's `extra` is stored without being asked for.
        selects_fields: Whether the reader follows `request` itself, and gives only what is to be
            stored.
        request: The user's `observation`, `action`, `keep`, `exclude` and `fps`. It is set before
            `entries` or `read` is called.
        warnings: Texts that `entries` may append, to show them and to keep them in the manifest.
        resources: An `ExitStack` for files that stay open between episodes. It is closed with the
            reader.

    Examples:
        >>> import dataclasses, pathlib, numpy as np
        >>> from pipelines.sources import Entry, Episode, Reader
        >>> class TakesReader(Reader):
        ...     patterns = ("*.npz",)
        ...
        ...     @dataclasses.dataclass(frozen=True)
        ...     class Options(Reader.Options):
        ...         scale: float = 1.0
        ...
        ...     def __init__(self, path, options):
        ...         super().__init__(path, options)
        ...         self.takes = np.load(self.resources.enter_context(path.open("rb")))
        ...
        ...     def entries(self):
        ...         return [Entry(name) for name in self.takes]
        ...
        ...     def read(self, name):
        ...         joints = self.options.scale * self.takes[name]
        ...         return Episode(joints, np.diff(joints, axis=0), has_final_observation=True)
        >>> np.savez("takes.npz", wave=np.zeros((21, 7)))
        >>> reader = TakesReader(pathlib.Path("takes.npz"), TakesReader.Options())
        >>> [entry.name for entry in reader.entries()], reader.read("wave").action.shape
        (['wave'], (20, 7))

        The rest has defaults:

        >>> reader.recognises(), reader.backup_of(), reader.companions(reader.path)
        (True, None, [])
        >>> reader.markers, reader.field_folders, reader.warnings, reader.request.fps
        ((), (), [], None)
        >>> reader.generic, reader.keeps_extra, reader.selects_fields
        (False, False, False)
        >>> reader.resources.close()
    """

    patterns: ClassVar[tuple[str, ...]] = ()
    markers: ClassVar[tuple[str, ...]] = ()
    field_folders: ClassVar[tuple[str, ...]] = ()
    generic: ClassVar[bool] = False
    keeps_extra: ClassVar[bool] = False
    selects_fields: ClassVar[bool] = False
    request: Request = Request()

    @dataclass(frozen=True)
    class Options(Config):
        """The format's own settings, which a user gives as `options`. Replace it with a subclass."""

    def __init__(self, path: AnyPath, options: Any) -> None:
        self.path = path  # may be remote: use `path.open("rb")`, never `open(path)`
        self.options = options
        self.warnings: list[str] = []
        self.resources = contextlib.ExitStack()  # closed with the reader

    @classmethod
    def companions(cls, path: AnyPath) -> list[AnyPath]:
        """Name the other files that belong with a source, such as its validation file.

        Args:
            path: The one file that the user gave.

        Returns:
            The files to convert along with it. By default, none.
        """
        return []

    def recognises(self) -> bool:
        """Look into the source, when its format is being detected.

        Returns:
            Whether it is in this format. By default, any source with a matching name is.
        """
        return True

    def backup_of(self) -> AnyPath | None:
        """Say whether this source is a copy of another. If both are given, the copy is left out.

        Returns:
            The original's path, or None.
        """
        return None

    def entries(self) -> Iterable[Entry]:
        """List the source's episodes, reading as little as possible.

        Returns:
            An `Entry` for each. By default, a source holds one episode.
        """
        return [Entry("0")]

    def read(self, name: str) -> Episode:
        """Read one episode.

        Args:
            name: The name of one of the `entries`.

        Returns:
            The `Episode`, in the source's own units.

        Raises:
            BadSource: The data is faulty.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `read`")


def natural_order(name: str | AnyPath) -> list[Any]:
    """A sort key under which `demo_10` follows `demo_9`.

    Args:
        name: A name or a path.

    Returns:
        Its parts, with each run of digits as a number.

    Examples:
        >>> from pipelines.sources import natural_order
        >>> sorted(["10.jpg", "2.jpg", "1.jpg"], key=natural_order)
        ['1.jpg', '2.jpg', '10.jpg']
    """
    return [
        int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", str(name)))
    ]
