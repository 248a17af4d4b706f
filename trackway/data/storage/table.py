"""Transformed episodes, kept as one flat memory-mapped file for each field."""

import contextlib
import hashlib
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO

import numpy as np

from trackway import cache
from trackway.config import to_json_data
from trackway.data.storage.schema import TEXT, Field
from trackway.errors import TrackwayError
from trackway.files import PARTIAL_SUFFIX, file_checksum, read_json, write_json

_HEADER, _CHECKSUMS = "table.json", "checksums.json"


class Table:
    _hold: cache.Hold | None = None

    def __init__(self, folder: Path) -> None:
        header = read_json(folder / _HEADER, version=1)
        self.fingerprint: str = header["fingerprint"]
        self.lengths = np.array(header["lengths"], np.int64)
        self.fields = {
            key: TEXT
            if field["encoding"] == "text"
            else Field.tensor(field["shape"], field["dtype"])
            for key, field in header["fields"].items()
        }
        self._texts = np.array(header["texts"], object)
        self._first_steps = np.cumsum(self.lengths) - self.lengths
        self._columns = {
            key: np.asarray(np.memmap(folder / str(number), _dtype(field), "r")).reshape(
                -1, field.size
            )
            for number, (key, field) in enumerate(self.fields.items())
        }

    def read(self, key: str, episodes: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Values [B, K, D] at `steps` [B, K] of `episodes` [B]."""
        values = self._columns[key].take(self._first_steps[episodes, None] + steps, axis=0)
        return self._texts[values] if self.fields[key] == TEXT else values

    @classmethod
    def temporary(cls, parent: Path, episodes: Iterable[Mapping[str, np.ndarray]]) -> "Table":
        """Its files are removed once they are mapped, so it lasts as long as this object."""
        with cache.scratch_folder(parent) as folder:
            _write(folder, episodes)
            return cls(folder)

    @classmethod
    def kept(cls, folder: Path, episodes: Iterable[Mapping[str, np.ndarray]]) -> "Table":
        """The table in the cache's `folder`. `episodes` is read only if that is missing or damaged."""
        hold = cache.Hold(folder)
        is_there = folder.exists()
        if not (is_there and _is_whole(folder)):
            if is_there:
                shutil.rmtree(folder, ignore_errors=True)
            folder.parent.mkdir(parents=True, exist_ok=True)
            cls.write(folder, episodes)
            cache.trim()
        table = cls(folder)
        table._hold = hold  # A pickled loader opens the folder again.
        return table

    @staticmethod
    def write(folder: Path, episodes: Iterable[Mapping[str, np.ndarray]]) -> None:
        partial = Path(tempfile.mkdtemp(PARTIAL_SUFFIX, f"{folder.name}.", folder.parent))
        try:
            _write(partial, episodes)
            write_json(partial / _CHECKSUMS, _checksums(partial))
            with contextlib.suppress(OSError):  # Another process finished the same table first.
                partial.rename(folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def _checksums(folder: Path) -> dict[str, str]:
    return {path.name: file_checksum(path) for path in folder.iterdir() if path.name != _CHECKSUMS}


def _is_whole(folder: Path) -> bool:
    try:
        return read_json(folder / _CHECKSUMS) == _checksums(folder)
    except TrackwayError:
        return False


def _dtype(field: Field) -> str:
    return "int64" if field == TEXT else field.dtype


def _write(folder: Path, episodes: Iterable[Mapping[str, np.ndarray]]) -> None:
    fields: dict[str, Field] = {}
    files: dict[str, IO[bytes]] = {}
    texts: dict[str, int] = {}
    lengths, digest = [], hashlib.sha256()
    with contextlib.ExitStack() as stack:
        for columns in episodes:
            episode_fields = {
                key: TEXT
                if column.dtype.kind in "OSU"
                else Field(column.shape[1:], column.dtype.name)
                for key, column in sorted(columns.items())
            }
            if not fields:
                fields = episode_fields
                files = {
                    key: stack.enter_context((folder / str(number)).open("wb"))
                    for number, key in enumerate(fields)
                }
            if changed := fields.items() ^ episode_fields.items():
                key = min(key for key, _ in changed)
                raise TrackwayError(
                    f"The transform gives '{key}' as {fields.get(key)} in one episode and "
                    f"{episode_fields.get(key)} in another. Give every episode the same fields."
                )
            for key, field in fields.items():
                column = columns[key]
                if field == TEXT:
                    words = (
                        text.decode() if isinstance(text, bytes) else str(text) for text in column
                    )
                    column = np.array(
                        [texts.setdefault(text, len(texts)) for text in words], np.int64
                    )
                data = column.tobytes()
                files[key].write(data)
                digest.update(data)
            lengths.append(len(column))
    header = {"fields": to_json_data(fields), "lengths": lengths, "texts": list(texts)}
    digest.update(repr(header).encode())
    write_json(folder / _HEADER, header | {"fingerprint": digest.hexdigest()[:16]}, version=1)
