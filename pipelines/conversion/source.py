"""Calls a reader, and turns whatever it raises into a fault that says where it lies."""

import contextlib
import dataclasses
import os
import socket
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from pipelines.conversion.fault import Fault
from pipelines.conversion.selection import SettingMismatch
from pipelines.conversion.settings import LANGUAGE, Settings
from pipelines.conversion.steps import Steps
from pipelines.conversion.work import Contents
from pipelines.sources.absent import absent_data
from pipelines.sources.failures import machine_cause, raise_if_the_machines
from pipelines.sources.formats import READER_FILE, Format
from pipelines.sources.listing import absolute
from pipelines.sources.outcomes import IncompleteRequest, PartOfAnother
from pipelines.sources.reader import BadSource, Entry, Reader
from pipelines.sources.remote import as_source, trusted
from trackway.data.storage.schema import TIMESTAMP
from trackway.errors import MachineFailure, TrackwayError
from trackway.files import AnyPath
from trackway.transfers import StoreFailure

T = TypeVar("T")

_FAULTS_SHOWN = 5


class Rejected(Exception):
    def __init__(self, fault: Fault, cause: Exception) -> None:
        super().__init__(str(fault))
        self.fault, self.cause = fault, cause


def refusal(faults: list[Fault]) -> TrackwayError:
    more = f" There are {len(faults) - _FAULTS_SHOWN} more." if len(faults) > _FAULTS_SHOWN else ""
    shown = " ".join(map(str, faults[:_FAULTS_SHOWN]))
    return TrackwayError(f"{shown}{more} To set bad episodes aside and go on, pass --skip-bad.")


class Source:
    """Reads episodes by (file, name), keeping the last file open."""

    def __init__(
        self, root: str, source_format: Format, settings: Settings, launchers_cache: str = ""
    ) -> None:
        self.root = as_source(absolute(root), launchers_cache)
        self._format, self._settings = source_format, settings
        self._open = contextlib.ExitStack()
        self._current: tuple[str, Reader] | None = None
        self._request = settings.request

    def read_for(self, contents: Contents | None) -> None:
        """Tell the readers if the dataset is one that an earlier version began."""
        if contents and contents.predates_timing and not self._request.earlier_fields:
            self.close()
            self._request = dataclasses.replace(
                self._request,
                earlier_fields=tuple(contents.schema.steps),
                earlier_actions=tuple(contents.action_fields),
            )

    def entries(self, file: str) -> tuple[list[Entry], list[str]]:
        """A file's episodes, and the reader's warnings about it."""

        def list_entries(reader: Reader) -> tuple[list[Entry], list[str]]:
            if file != "." and (original := reader.backup_of()):
                return [], [
                    f"It is a backup of {original.name}, and is left out. To convert it, give it alone."
                ]
            try:
                entries = list(reader.entries())
            except PartOfAnother:
                return [], []
            if not entries:
                raise BadSource("It holds no episodes. Remove it")
            if len({str(entry.name) for entry in entries}) < len(entries):
                raise BadSource("The reader gives two of its episodes one name. Make them differ")
            return entries, reader.warnings

        return self._guarded(file, None, list_entries)

    def steps(
        self, file: str, name: str, contents: Contents | None, preview: bool = False
    ) -> Steps:
        def read(reader: Reader) -> Steps:
            settings = _left_to_apply(self._settings, reader)
            steps = Steps(reader.read(name), settings, reader.keeps_extra, preview)
            if contents:
                if contents.predates_timing:
                    steps.leave_out_additions(contents.schema, contents.unused_fields)
                steps.conform(contents.schema, contents.action_fields)
                steps.align(contents.names or contents.first_names)
            steps.derive()
            return steps

        self.read_for(contents)
        return self._guarded(file, name, read)

    def close(self) -> None:
        self._current = None
        self._open.close()

    def _guarded(self, file: str, episode: str | None, call: Callable[[Reader], T]) -> T:
        path = self.root if file == "." else self.root / file
        is_retry = False
        while True:
            try:
                with trusted(path):
                    if self._current is None or self._current[0] != file:
                        self.close()
                        opened = self._format.open(path, self._settings.options, self._request)
                        self._current = file, self._open.enter_context(opened)
                    return call(self._current[1])
            except (StoreFailure, IncompleteRequest):
                self.close()
                raise
            except Exception as error:
                is_checked = isinstance(error, TrackwayError) and not machine_cause(error)
                if not is_checked:
                    self.close()
                    # An error that no check of ours raised may be passing, so reopen and try again.
                    if not is_retry:
                        is_retry = True
                        continue
                raise_if_the_machines(error, path)
                with trusted(path):
                    _check_reach(path)
                    reason = _reason(path, error, self._format)
                name = self.root.name if file == "." else file
                fault = Fault(name, episode, getattr(error, "field", None), reason)
                raise Rejected(fault, error) from error


def _check_reach(path: AnyPath) -> None:
    """Only what the launcher has listed is read, so this machine ought to find it."""
    if not (os.path.lexists(path) if isinstance(path, Path) else path.exists()):
        raise MachineFailure(
            f"{path} was listed, but {socket.gethostname()} cannot find it now. Check that every "
            "worker can reach the source, and repeat the command."
        )


def _left_to_apply(settings: Settings, reader: Reader) -> Settings:
    """A reader that `selects_fields` has followed its `request`, and gives only what is to be stored."""
    if not reader.selects_fields:
        return settings
    exclude = tuple(key for key in settings.exclude if key in (TIMESTAMP, LANGUAGE))
    keep = (LANGUAGE,) * settings.always_has_language
    return dataclasses.replace(settings, observation=(), action=(), keep=keep, exclude=exclude)


def _reason(path: AnyPath, error: Exception, source_format: Format) -> str:
    is_explained = isinstance(error, SettingMismatch) or "Git LFS" in str(error)
    if not is_explained and (absence := absent_data(path)):
        # In a folder, the file that is absent may not be the one that failed.
        failure = f"{str(error).rstrip('.')}. " if path.is_dir() else ""
        return failure + absence.rstrip(".")
    if isinstance(error, TrackwayError):
        return str(error).rstrip(".")
    cause = f"{type(error).__name__}: {' '.join(str(error).split())}"
    if source_format.is_shipped:
        return f"It cannot be read ({cause}). Copy it again, or remove it"
    lines = [
        frame.lineno
        for frame in traceback.extract_tb(error.__traceback__)
        if "trackway-reader-" in frame.filename and frame.filename.endswith(READER_FILE)
    ]
    where = f" at line {lines[-1]}" if lines else ""
    return (
        f"The reader '{source_format.name}' failed{where} ({cause}). "
        "Fix the reader, or else repair the file"
    )
