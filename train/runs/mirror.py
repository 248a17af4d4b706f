"""A run in a bucket works in a local folder, which this keeps copied to the bucket."""

import time
from collections.abc import Iterator
from pathlib import Path

from trackway import buckets
from trackway import checkpoints as saved
from trackway.files import PARTIAL_SUFFIX, AnyPath
from train.runs.dashboards import TENSORBOARD_FOLDER
from train.runs.resuming import name_when_set_aside

_SECONDS_BETWEEN_COPIES = 60


class Mirror:
    def __init__(self, remote: AnyPath, local: Path) -> None:
        """Fetches the run's own files and its latest checkpoint."""
        self._remote, self._local = remote, local
        self._copied: dict[Path, tuple[int, int]] = {}
        self._last_copy = time.monotonic()
        if not remote.exists():
            return
        for path in remote.iterdir():
            if path.is_file():
                buckets.copy_file(path, local / path.name)
        for latest in saved.list_checkpoints(remote)[-1:]:
            self._fetch(latest)

    def earlier_checkpoints(self) -> Iterator[Path]:
        """Those before the latest, newest first. Each is fetched when it is asked for."""
        return map(self._fetch, saved.list_checkpoints(self._remote)[-2::-1])

    def set_aside(self, name: str) -> str:
        """Move a damaged checkpoint out of the way, and return its new name."""
        damaged = self._remote / saved.CHECKPOINTS_FOLDER / name
        kept = damaged.with_name(name_when_set_aside(damaged))
        buckets.move(damaged, kept, saved.POLICY_FILE)
        return kept.name

    def copy_files(self, at_once: bool = True) -> None:
        """All that has changed, but for checkpoints."""
        if not at_once and time.monotonic() - self._last_copy < _SECONDS_BETWEEN_COPIES:
            return
        for path in (*self._local.glob("*"), *self._local.glob(f"{TENSORBOARD_FOLDER}/*")):
            if path.is_file() and not path.name.endswith(PARTIAL_SUFFIX):
                stamp = path.stat().st_mtime_ns, path.stat().st_size
                if self._copied.get(path) != stamp:
                    buckets.copy_file(path, self._remote / path.relative_to(self._local).as_posix())
                    self._copied[path] = stamp
        self._last_copy = time.monotonic()

    def copy_checkpoint(self, folder: Path, keep: int | None) -> None:
        self.copy_files()  # First, so that no checkpoint is ahead of its metrics.
        target = self._remote / saved.CHECKPOINTS_FOLDER / folder.name
        buckets.remove(target, saved.POLICY_FILE)  # A killed run may have left part of it.
        buckets.upload(folder, target, saved.POLICY_FILE)
        for old in saved.list_checkpoints(self._remote)[:-keep] if keep else ():
            buckets.remove(old, saved.POLICY_FILE)

    def _fetch(self, checkpoint: AnyPath) -> Path:
        local = self._local / saved.CHECKPOINTS_FOLDER / checkpoint.name
        buckets.download(checkpoint, local)
        return local
