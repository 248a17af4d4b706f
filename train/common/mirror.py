"""A run in a bucket works in a local folder, which this keeps copied to the bucket."""

import time
from pathlib import Path

from trackway import buckets
from trackway.files import PARTIAL_SUFFIX, AnyPath
from trackway.policies import checkpoint as saved
from train.common.dashboards import TENSORBOARD_FOLDER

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
            buckets.download(latest, local / saved.CHECKPOINTS_FOLDER / latest.name)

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
