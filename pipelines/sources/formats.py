"""Loads a format's reader by path, and tells which format a source is in."""

import contextlib
import dataclasses
import functools
import importlib
import importlib.machinery
import importlib.util
import re
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pipelines.sources.absent import absent_data
from pipelines.sources.failures import raise_if_the_machines
from pipelines.sources.listing import Listing
from pipelines.sources.reader import Reader, Request
from pipelines.sources.remote import trusted
from trackway.config import parse
from trackway.errors import TrackwayError
from trackway.files import AnyPath, fingerprint, shipped_folder

READER_FILE = "reader.py"
_FILES_PROBED = 4
_LEROBOT_ROWS = re.compile(r"(.*/)?data/chunk-\d+/(episode_|file-)\d+\.parquet")
_IMPORT_LOCK = threading.Lock()


@dataclasses.dataclass(frozen=True)
class Format:
    """A reader as source text, which travels inside the Beam job to any runner's workers."""

    name: str
    modules: tuple[tuple[str, str], ...]  # (file name, text), with `READER_FILE` among them

    @classmethod
    def find(cls, name_or_path: str | Path) -> "Format":
        """A shipped format by name, a folder that holds `reader.py`, or one Python file."""
        shipped = shipped_formats()
        path = shipped.get(str(name_or_path)) or Path(name_or_path).expanduser().resolve()
        folder = path.parent if path.name == READER_FILE else path
        if (folder / READER_FILE).is_file():
            files = sorted(
                f for f in folder.glob("*.py") if not f.stem.endswith("_dataset_builder")
            )
            return cls(folder.name, tuple((file.name, file.read_text("utf-8")) for file in files))
        if path.suffix == ".py" and path.is_file():
            return cls(path.stem, ((READER_FILE, path.read_text("utf-8")),))
        raise TrackwayError(
            f"Unknown format '{name_or_path}'. Give the path of your own reader, or one of: "
            f"{', '.join(shipped)}."
        )

    @property
    def is_shipped(self) -> bool:
        return self.name in shipped_formats() and self == Format.find(self.name)

    @property
    def reader(self) -> type[Reader]:
        with _IMPORT_LOCK:
            return _import_reader(self)[0]

    def options(self, values: Mapping[str, Any]) -> Any:
        try:
            return parse(self.reader.Options, values)
        except TrackwayError as error:
            raise TrackwayError(f"In the `options` of {self.name}: {error}") from None

    @contextlib.contextmanager
    def open(
        self, path: AnyPath, options: Mapping[str, Any], request: Request | None = None
    ) -> Iterator[Reader]:
        reader = self.reader(path, self.options(options))
        if request and isinstance(reader.request, Request):  # A user's reader may use the name.
            reader.request = request
        try:
            yield reader
        finally:
            # What failed to open may fail to close, and that must not hide the cause.
            with contextlib.suppress(Exception):
                reader.resources.close()


def shipped_formats() -> dict[str, Path]:
    readers = sorted(shipped_folder("datasets").glob(f"*/{READER_FILE}"))
    return {reader.parent.name: reader.parent for reader in readers}


def detect(listing: Listing) -> Format:
    formats = [Format.find(name) for name in shipped_formats()]
    failures: list[tuple[str, Exception]] = []
    for generic in (False, True):
        specific_failures = list(failures)
        fitting = [
            candidate
            for candidate in formats
            if candidate.reader.generic == generic and _fits(candidate, listing, failures)
        ]
        if generic and fitting:
            _refuse_remains(listing, fitting, specific_failures)
        if len(fitting) == 1:
            return fitting[0]
        if fitting:
            names = " and ".join(candidate.name for candidate in fitting)
            raise TrackwayError(f"{listing.source} holds both {names}. Choose one with --format.")
    if failures:
        raise TrackwayError(_cause(listing, *failures[0]))
    raise TrackwayError(
        f"{listing.source} is in no known format. Pass --format with the path of your own reader "
        f"(docs/own-format.md), or one of: {', '.join(shipped_formats())}."
    )


def _refuse_remains(
    listing: Listing, generic: list[Format], failures: list[tuple[str, Exception]]
) -> None:
    """A generic format would take some files of a damaged dataset, and lose the rest unnoticed."""
    names = [name for candidate in generic for name in listing.sources(candidate.reader)]
    otherwise = (
        f"To read only the files that {generic[0].name} takes, pass --format {generic[0].name}."
    )
    for name, error in failures:
        if name not in names:  # Otherwise the conversion names it.
            raise TrackwayError(f"{_cause(listing, name, error)} {otherwise}")
    for match in filter(None, map(_LEROBOT_ROWS.fullmatch, names)):
        raise TrackwayError(
            f"{listing.locate(match[0])} belongs to a LeRobot dataset, but {match[1] or ''}meta/"
            f"info.json is missing or has no `codebase_version`. Restore it. {otherwise}"
        )


def _cause(listing: Listing, name: str, error: Exception) -> str:
    path = listing.locate(name)
    if "Git LFS" not in str(error) and (absence := absent_data(path)):
        return absence if path.is_file() else f"{path} cannot be read ({error}). {absence}"
    if isinstance(error, TrackwayError):
        return f"{path}: " * (str(path) not in str(error)) + f"{str(error).rstrip('.')}."
    return f"{path} cannot be read ({error}). Copy or download it again."


def _fits(candidate: Format, listing: Listing, failures: list[tuple[str, Exception]]) -> bool:
    names = list(listing.sources(candidate.reader))
    for name in names[:: max(1, len(names) // _FILES_PROBED)]:
        path = listing.locate(name)
        try:
            with trusted(path), candidate.open(path, {}) as reader:
                if reader.recognises():
                    return True
        except Exception as error:  # A damaged file must not hide the format of the sound ones.
            raise_if_the_machines(error, path)
            failures.append((name, error))
    return False


@functools.cache
def _import_reader(source: Format) -> tuple[type[Reader], tempfile.TemporaryDirectory]:
    """Import from a private copy, as a worker does, so what would fail there fails here first."""
    folder = tempfile.TemporaryDirectory(prefix="trackway-reader-")
    for name, text in source.modules:
        Path(folder.name, name).write_text(text, "utf-8")
    package = f"_trackway_format_{fingerprint(dataclasses.astuple(source))}"
    spec = importlib.machinery.ModuleSpec(package, None, is_package=True)
    spec.submodule_search_locations = [folder.name]
    sys.modules[package] = importlib.util.module_from_spec(spec)
    try:
        module = importlib.import_module(f"{package}.reader")
    except Exception as error:
        raise TrackwayError(
            f"The reader of '{source.name}' cannot be imported on its own "
            f"({type(error).__name__}: {error}). Workers get only the .py files of its folder: "
            "import those with `from . import name`, and install any other package."
        ) from error
    readers = [
        value
        for value in vars(module).values()
        if isinstance(value, type)
        and issubclass(value, Reader)
        and value.__module__ == module.__name__
    ]
    if len(readers) != 1 or not (readers[0].patterns or readers[0].markers):
        raise TrackwayError(
            f"The reader of '{source.name}' must define one subclass of pipelines.sources.Reader, "
            "with `patterns` that name its files. See docs/own-format.md."
        )
    if any(isinstance(names, str) for names in (readers[0].patterns, readers[0].markers)):
        raise TrackwayError(
            f"The reader of '{source.name}' gives one string as its `patterns` or `markers`. "
            'Give a tuple, with its comma: ("*.json",).'
        )
    return readers[0], folder
