"""openpi's messages: one msgpack map each, in which NumPy arrays are maps of their own.

The decoder reads what a network sent, so it builds plain data alone, and bounds how much.
"""

import math
import re
from collections.abc import Mapping, Sized
from typing import Any, TypeVar

import msgpack
import numpy as np

from trackway.errors import TrackwayError

T = TypeVar("T", bound=Sized)

MOST_ENTRIES = 65_536  # of all lists and maps together. One byte may decode to a whole dict.
MOST_DEPTH = 16
_MOST_AXES = 8
_DTYPE = re.compile(r"[<>|=]?(b1|[iu][1248]|f[248]|[US][1-9]\d{0,4})")


def pack(message: Mapping[str, Any]) -> bytes:
    """A map of arrays, numbers, text, lists and further maps, as one binary message."""
    return msgpack.packb(message, default=_packed)


def unpack(message: bytes) -> dict[str, Any]:
    """The inverse of `pack`. Arrays are read-only. Anything else raises `TrackwayError`."""
    entries = 0

    def counted(container: T) -> T:
        nonlocal entries
        entries += len(container) + 1
        if entries > MOST_ENTRIES:
            raise ValueError(f"it has more than {MOST_ENTRIES} entries")
        return container

    limits = {"max_array_len": MOST_ENTRIES // MOST_DEPTH, "max_map_len": 1024, "max_ext_len": 0}
    try:
        content = msgpack.unpackb(message, object_hook=counted, list_hook=counted, **limits)
    except ValueError as error:
        raise TrackwayError(
            f"The message cannot be decoded: {str(error) or type(error).__name__}. Send one msgpack "
            "map, with frames and other large values as NumPy arrays and not as lists."
        ) from None
    if not isinstance(restored := _restored(content, ()), dict):
        raise TrackwayError("The message is no map. Send a dict of the observation's fields.")
    return restored


def _packed(value: Any) -> Any:
    if not isinstance(value, np.ndarray | np.generic) or not _DTYPE.fullmatch(value.dtype.str):
        kind = getattr(value, "dtype", type(value).__name__)
        raise TrackwayError(f"A message cannot hold {kind}. Give NumPy arrays, numbers or text.")
    if isinstance(value, np.generic):
        return {b"__npgeneric__": True, b"data": value.item(), b"dtype": value.dtype.str}
    content = {b"data": value.tobytes(), b"dtype": value.dtype.str, b"shape": value.shape}
    return {b"__ndarray__": True, **content}


def _restored(value: Any, path: tuple[str, ...]) -> Any:
    if len(path) > MOST_DEPTH:
        raise TrackwayError(f"'{path[0]}' is nested more than {MOST_DEPTH} deep. Flatten it.")
    if isinstance(value, msgpack.ExtType | msgpack.Timestamp):
        raise TrackwayError(f"'{'/'.join(path)}' is a msgpack extension. Send it as plain data.")
    if isinstance(value, list):
        return [_restored(item, (*path, str(number))) for number, item in enumerate(value)]
    if not isinstance(value, dict):
        return value
    if b"__ndarray__" in value or b"__npgeneric__" in value:
        try:
            return _array(value)
        except (ValueError, TypeError, OverflowError) as error:
            raise TrackwayError(f"'{'/'.join(path)}' is no valid array: {error}.") from None
    if not all(isinstance(key, str) for key in value):
        raise TrackwayError(f"'{'/'.join(path)}' has keys that are bytes. Send them as text.")
    return {key: _restored(item, (*path, key)) for key, item in value.items()}


def _array(value: dict[Any, Any]) -> Any:
    name, shape, data = value.get(b"dtype"), value.get(b"shape"), value.get(b"data")
    if not (isinstance(name, str) and _DTYPE.fullmatch(name)):
        raise ValueError("its dtype must be of numbers or text, such as <f4")
    dtype = np.dtype(name)
    if b"__ndarray__" not in value:
        if not isinstance(data, int | float):
            raise ValueError("a scalar must hold one number")
        return dtype.type(data)
    is_shape = isinstance(shape, list) and all(type(n) is int and n >= 0 for n in shape)
    if not (is_shape and isinstance(shape, list) and len(shape) <= _MOST_AXES):
        raise ValueError(f"its shape must be a list of at most {_MOST_AXES} sizes")
    if not isinstance(data, bytes) or len(data) != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"its data are not the bytes of {dtype}{shape}")
    if dtype.kind == "U":  # NumPy takes any four bytes for a character, and fails only on reading.
        data.decode("utf-32-be" if dtype.str[0] == ">" else "utf-32-le")
    return np.frombuffer(data, dtype).reshape(shape)
