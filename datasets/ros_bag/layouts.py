"""Where each number lies in a message's bytes, so that like messages are read as one array.

Two messages are alike if their lists and texts have the same lengths, and they name the same joints.
The library decodes the first of each kind, which also checks it against its definition.
"""

import collections
import functools
import itertools
import keyword
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from rosbags.interfaces import Nodetype

from pipelines.sources import BadSource

from .definitions import Decoder

MOST_VALUES = 1 << 16
TRAJECTORY = "trajectory_msgs/msg/JointTrajectory"

_TRAJECTORY_POINT = "trajectory_msgs/msg/JointTrajectoryPoint"
_NAME_FIELDS = ("name", "names", "joint_name", "joint_names")
_NO_MEASUREMENTS = {
    "std_msgs/msg/Header",
    "std_msgs/msg/MultiArrayLayout",
    "builtin_interfaces/msg/Time",
    "builtin_interfaces/msg/Duration",
}
_LAYOUTS_KEPT, _MESSAGES_AT_ONCE, _BYTES_AT_ONCE = 16, 64, 1 << 20


class Value(NamedTuple):
    """One number of a message."""

    offset: int
    dtype: np.dtype
    array: str | None  # the path of the list that it is in, if its only name is its position
    joint: str | None
    quaternion: str | None  # the path of the one that it is in


class Layout:
    """`values` is keyed by paths such as `linear/x`, `ranges/17` and `position/elbow`."""

    def __init__(self, decoder: Decoder, data: bytes, point: int) -> None:
        self._decoder, self._data, self._point = decoder, data, point
        self._origin = self._position = 0 if decoder.is_ros1 else 4
        self._order = "<" if decoder.is_ros1 or data[1] else ">"
        self._fixed = list(range(min(2, self._origin)))  # bytes that like messages share
        self.values: dict[str, Value] = {}
        self.texts: list[str] = []
        self.points = 0  # of a trajectory
        self.is_named = False
        self._message(decoder.decode(data), decoder.topic.type, "", (), None)
        if not 0 <= len(data) - self._position < 4:
            raise BadSource(
                f"The numbers of {decoder.topic.name} cannot be located. Choose another topic"
            )
        self.size, self._mask = len(data), np.zeros(len(data), np.uint8)
        self._mask[self._fixed] = 0xFF
        self._expected = np.frombuffer(data, np.uint8) & self._mask
        self._runs = functools.lru_cache(4)(self._find_runs)

    def fits(self, rows: np.ndarray) -> np.ndarray:
        """Which of these messages, uint8 [messages, size], have this layout."""
        extremes = np.bitwise_and.reduce(rows), np.bitwise_or.reduce(rows)
        if all(np.array_equal(bits & self._mask, self._expected) for bits in extremes):
            return np.ones(len(rows), bool)  # The usual case, found without copying the rows.
        return (rows & self._mask == self._expected).all(axis=1)

    def read(self, rows: np.ndarray, paths: tuple[str, ...]) -> np.ndarray:
        """float64 [messages, paths], with NaN where these messages lack a path."""
        numbers = np.full((len(rows), len(paths)), np.nan)
        for column, count, offset, dtype in self._runs(paths):
            run = numbers[:, column : column + count]
            run[:] = rows[:, offset : offset + count * dtype.itemsize].view(dtype)
            if dtype.kind in "iu" and np.abs(run).max() >= 2**53:
                raise BadSource(
                    f"{self._decoder.topic.name} holds integers too large to store exactly. "
                    "Name the parts of it that you need"
                )
        return numbers

    def _find_runs(self, paths: tuple[str, ...]) -> list[tuple[int, int, int, np.dtype]]:
        """Neighbours among the paths that are neighbours in the bytes: column, count, offset, type."""
        runs: list[tuple[int, int, int, np.dtype]] = []
        for column, path in enumerate(paths):
            if (value := self.values.get(path)) is None:
                continue
            if runs:
                first, count, offset, dtype = runs[-1]
                following = first + count, offset + count * dtype.itemsize, dtype
                if following == (column, value.offset, value.dtype):
                    runs[-1] = first, count + 1, offset, dtype
                    continue
            runs.append((column, 1, value.offset, value.dtype))
        return runs

    def _message(
        self, message: Any, kind: str, path: str | None, names: Sequence[str], joint: str | None
    ) -> None:
        """`path` is None within what is not stored. `joint` is the one that all of this is about."""
        path = None if kind in _NO_MEASUREMENTS else path
        fields = [
            (name, node, getattr(message, name + "_" * keyword.iskeyword(name)))
            for name, node in self._decoder.fields(kind)
        ]
        for name, node, value in fields:
            if path is not None and name in _NAME_FIELDS and isinstance(value, str | list):
                if isinstance(value, str):
                    joint = value or joint
                elif node[1][0][0] == Nodetype.BASE:
                    names = value if len(set(value)) == len(value) else ()
                self.is_named = True
        quaternion = path if kind == "geometry_msgs/msg/Quaternion" else None
        for name, (node, detail), value in fields:
            inner = None if path is None else f"{path}/{name}".lstrip("/")
            if name == "structure_needs_at_least_one_member":
                self._position += not self._decoder.is_ros1
            elif node == Nodetype.NAME:
                self._message(value, detail, inner, names, joint)
            elif node == Nodetype.BASE and detail[0] == "string":
                self._text(inner, is_key=name in (*_NAME_FIELDS, "child_frame_id"))
            elif node == Nodetype.BASE:
                offset, dtype = self._skip(detail[0], 1)
                if inner is not None:
                    self._add(inner, Value(offset, dtype, None, joint, quaternion))
            else:
                if node == Nodetype.SEQUENCE:
                    self._length()
                self._list(value, detail[0], inner, names, joint, is_key=name in _NAME_FIELDS)

    def _list(
        self,
        items: Any,
        kind: Any,
        path: str | None,
        names: Sequence[str],
        joint: str | None,
        is_key: bool,
    ) -> None:
        node, detail = kind
        has_names = len(items) == len(names)
        if detail == _TRAJECTORY_POINT and path is not None:  # also within an action's goal
            self.points, trajectory = len(items), path.rpartition("/")[0]
            for item in items:
                inner = trajectory if item is items[self._point] else None
                self._message(item, detail, inner, names, None)
        elif node == Nodetype.NAME:
            for number, item in enumerate(items):
                # The order of transforms is as arbitrary as that of joints.
                key = getattr(item, "child_frame_id", None) or (
                    names[number] if has_names else None
                )
                self.is_named |= key is not None and path is not None
                is_self_named = any(
                    isinstance(getattr(item, n, 0), str) and getattr(item, n) for n in _NAME_FIELDS
                )
                inner = path if path is None or is_self_named else f"{path}/{key or number}"
                self._message(item, detail, inner, (), joint)
        elif detail[0] == "string":
            for _ in items:
                self._text(path, is_key)
        elif len(items):
            offset, dtype = self._skip(detail[0], len(items))
            if path is None:
                return
            if len(items) > MOST_VALUES:
                raise BadSource(
                    f"{self._decoder.topic.name}/{path} has {len(items):,} values, too many for a "
                    "step's state. Choose another topic"
                )
            stem = f"{path}/{joint}" if joint else path
            for number in range(len(items)):
                place = offset + number * dtype.itemsize
                if has_names:
                    self._add(path, Value(place, dtype, None, names[number], None))
                else:
                    self._add(f"{stem}/{number}", Value(place, dtype, stem, None, None))

    def _add(self, path: str, value: Value) -> None:
        self.values[f"{path}/{value.joint}" if value.joint else path] = value

    def _text(self, path: str | None, is_key: bool) -> None:
        length = self._length()
        if is_key and path is not None:
            self._fixed += range(self._position, self._position + length)
        elif path is not None and path not in self.texts:
            self.texts.append(path)
        self._position += length

    def _length(self) -> int:
        offset, dtype = self._skip("uint32", 1)
        self._fixed += range(offset, offset + 4)
        return int(np.frombuffer(self._data, dtype, 1, offset)[0])

    def _skip(self, kind: str, count: int) -> tuple[int, np.dtype]:
        """Pass over numbers. Return where they begin, and their type."""
        is_ros1 = self._decoder.is_ros1
        aliases = {"byte": "int8" if is_ros1 else "uint8", "char": "uint8", "octet": "uint8"}
        dtype = np.dtype(aliases.get(kind, kind)).newbyteorder(self._order)  # type: ignore[arg-type]
        offset = self._position + (
            0 if is_ros1 else (self._origin - self._position) % dtype.itemsize
        )
        self._position = offset + count * dtype.itemsize
        return offset, dtype


class Layouts:
    """Sorts a topic's messages by their layouts."""

    def __init__(self, decoder: Decoder, point: int) -> None:
        self._decoder, self._point = decoder, point
        self._recent: collections.deque[Layout] = collections.deque(maxlen=_LAYOUTS_KEPT)

    def of(self, data: bytes) -> Layout:
        row = np.frombuffer(data, np.uint8)[None]
        for layout in self._recent:
            if layout.size == len(data) and layout.fits(row)[0]:
                return layout
        self._recent.appendleft(Layout(self._decoder, data, self._point))
        return self._recent[0]

    def group(self, payloads: Iterable[bytes]) -> Iterator[tuple[Layout, np.ndarray, np.ndarray]]:
        """Each layout, with the positions of its messages and their bytes as rows."""
        first, size, batch, rest = 0, 0, list[bytes](), iter(payloads)
        while some := list(itertools.islice(rest, _MESSAGES_AT_ONCE)):
            batch += some
            if (size := size + sum(map(len, some))) > _BYTES_AT_ONCE:
                yield from self._group(batch, first)
                first, size, batch = first + len(batch), 0, []
        yield from self._group(batch, first)

    def _group(
        self, batch: list[bytes], first: int
    ) -> Iterator[tuple[Layout, np.ndarray, np.ndarray]]:
        sizes = np.fromiter(map(len, batch), int, len(batch))
        groups = []
        for size in np.unique(sizes):
            positions = np.flatnonzero(sizes == size)
            alike = (
                batch if len(positions) == len(batch) else [batch[n] for n in positions.tolist()]
            )
            rows = np.frombuffer(b"".join(alike), np.uint8).reshape(len(positions), size)
            while len(positions):
                layout = self.of(batch[positions[0]])
                fits = layout.fits(rows)
                groups.append((layout, first + positions[fits], rows if fits.all() else rows[fits]))
                positions, rows = positions[~fits], rows[~fits]
        # Joints are stored in the order in which they first appear.
        yield from sorted(groups, key=lambda group: group[1][0])
