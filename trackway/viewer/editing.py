"""Saves the page's changes one at a time, on top of whatever else has been written to the file."""

import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from trackway.data.storage.edits import EDITS_FILE, Edit, Edits, EditsFile, locate_edits
from trackway.data.storage.scan import is_writable
from trackway.errors import TrackwayError
from trackway.files import AnyPath


class Conflict(TrackwayError):
    """The episode's edit is no longer the one that the page changed."""


def edits_path(name: str | None, folder: AnyPath, dataset: str) -> AnyPath:
    """The file that the user named, or else the default for the dataset in `folder`."""
    if not name:
        return folder / EDITS_FILE if is_writable(folder) else Path(f"{dataset}-{EDITS_FILE}")
    if (path := locate_edits(name, folder)).is_dir():
        raise TrackwayError(
            f"--edits {name} is a folder. Name a file, such as {path / EDITS_FILE}."
        )
    return path


class Editor:
    def __init__(self, file: EditsFile, on_change: Callable[[Mapping[int, Edit]], None]) -> None:
        """`on_change` gets the episodes whose edits have changed, here or on the disk."""
        self._file, self._on_change, self._lock = file, on_change, threading.Lock()
        self.path, self._announced = file.path, Edits()
        self._revision = self._reloads = 0
        self._announce()

    @property
    def edits(self) -> Edits:
        return self._file.edits

    def status(self) -> dict[str, Any]:
        """Having read the file again if it has changed. `error` says why that failed."""
        with self._lock:
            error = None
            try:
                self._reload()
            except (TrackwayError, OSError) as failure:
                error = str(failure)
            return {
                "revision": self._revision,
                "reloads": self._reloads,
                "summary": self.edits.summary(),
                "error": error,
            }

    def change(self, episode_id: int, before: Edit, after: Edit) -> None:
        """Raises `Conflict` unless the episode's edit is still `before`."""
        with self._lock:
            self._reload()
            if self.edits[episode_id] == after:  # as when only the reply to this change was lost
                return
            if self.edits[episode_id] != before:
                raise Conflict(
                    f"Episode {episode_id} was changed meanwhile, in {self.path.name} or on "
                    "another page. That change was kept."
                )
            self._file.save(self.edits.updated({episode_id: after}))
            self._announce()

    def _reload(self) -> None:
        if self._file.has_changed():
            self._file.reload()
            self._reloads += 1
            self._announce()

    def _announce(self) -> None:
        old, new = self._announced, self.edits
        ids = old.episodes.keys() | new.episodes.keys()
        self._on_change({n: new[n] for n in ids if new[n] is not old[n]})
        self._announced, self._revision = new, self._revision + 1
