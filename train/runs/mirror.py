"""A run in a bucket works in a local folder, which this keeps copied to the bucket."""

import contextlib
import functools
import logging
import shlex
import time
from collections.abc import Iterator
from pathlib import Path

from trackway import buckets
from trackway import checkpoints as saved
from trackway.files import PARTIAL_SUFFIX, AnyPath
from trackway.text import one_line
from trackway.transfers import StoreFailure, retried
from train.runs import remote as store
from train.runs.backlog import Backlog
from train.runs.dashboards import TENSORBOARD_FOLDER
from train.runs.metrics import METRICS_FILE
from train.runs.provenance import STARTS_FILE
from train.runs.resuming import DAMAGED_SUFFIX

log = logging.getLogger("trackway.train")

_SECONDS_BETWEEN_COPIES = 60
# How long training waits for an upload, before it leaves that to the background.
_SECONDS_FOR_FILES, _SECONDS_FOR_A_CHECKPOINT = 10.0, 60.0
_SECONDS_AT_START = 60.0
_MARKS_OF_A_RUN = METRICS_FILE, STARTS_FILE
_READ_ON_RESUMING = ".csv", ".json"
_CHECKPOINTS, _PRUNING = "its checkpoints", "the removal of old checkpoints"


class Mirror:
    """Between `begin` and `finish`, no failure of the store reaches the caller.

    Args:
        remote: The run's folder in the bucket.
        local: The folder that the run works in.
        resume: Whether to fetch the run's logs and its latest checkpoint.
    """

    def __init__(self, remote: AnyPath, local: Path, resume: bool = True) -> None:
        self._remote, self._local = remote, local
        self._backlog = Backlog(remote, f"The run's files are in {local}.")
        self._copied: dict[Path, tuple[int, int]] = {}
        self._last_copy = time.monotonic()
        self._waiting: dict[int, set[str]] = {}  # For each step, its files that have arrived.
        self._whole: set[int] = set()  # steps that are known to be in the bucket
        self._keep: int | None = None
        self._names = self._list_files(resume)
        self._earlier = retried(lambda: saved.remote_checkpoints(remote), remote)
        self._unfetched = iter(self._earlier)
        if resume:
            next(self.earlier_checkpoints(), None)

    @property
    def holds_other_files(self) -> bool:
        """Whether the bucket's folder has files, but none that a run begins with."""
        return bool(self._names) and self._names.isdisjoint(_MARKS_OF_A_RUN)

    @property
    def has_everything(self) -> bool:
        """Whether the local folder can go."""
        return not self._waiting and not self._changed_files()

    def is_waiting(self, checkpoint: Path) -> bool:
        """Whether this local checkpoint has yet to be uploaded."""
        return int(checkpoint.name) in self._waiting

    def earlier_checkpoints(self) -> Iterator[Path]:
        """Those before the latest, newest first. Each is fetched when it is asked for."""
        for checkpoint in self._unfetched:
            if retried(functools.partial(saved.is_uploaded, checkpoint), checkpoint):
                self._whole.add(step := int(checkpoint.name))
                buckets.download(checkpoint, self._folder_of(step))
                yield self._folder_of(step)

    def set_aside(self, name: str) -> str:
        """Move a damaged checkpoint out of the way, and return its new name."""
        folder = self._remote / saved.CHECKPOINTS_FOLDER
        taken = retried(lambda: buckets.list_folder(folder).folders, folder)
        kept = name + DAMAGED_SUFFIX
        while kept in taken:
            kept += DAMAGED_SUFFIX
        move = functools.partial(store.move_checkpoint, folder / name, folder / kept)
        retried(move, folder / name)
        self._whole.discard(int(name))
        return kept

    def begin(self) -> None:
        """Raise if the bucket takes nothing, before any training is spent on it."""
        # These go first, so that the next start knows the folder for a run's.
        for name in _MARKS_OF_A_RUN:
            self._backlog.add(name, functools.partial(self._put, self._local / name))
        try:
            if error := self._backlog.wait_for_any(_MARKS_OF_A_RUN, _SECONDS_AT_START):
                raise StoreFailure(
                    f"{self._remote} cannot be written to ({one_line(error)}). Check the address, "
                    "the network and the credentials, and repeat the command."
                ) from error
        except BaseException:
            self._backlog.close()
            raise

    def copy_files(self, at_once: bool = True) -> None:
        """All that has changed, but for checkpoints. If `at_once`, it waits briefly for them."""
        if at_once:
            self._backlog.wait_for_attempts(self._send_files(), _SECONDS_FOR_FILES)
        elif time.monotonic() - self._last_copy >= _SECONDS_BETWEEN_COPIES:
            self._send_files()

    def copy_checkpoint(self, folder: Path, keep: int | None) -> None:
        """Upload one of the local folder's checkpoints, and then leave the newest `keep` there."""
        self._waiting[int(folder.name)], self._keep = set(), keep
        self.copy_files()  # First, so that no checkpoint is ahead of its metrics if both can go.
        self._backlog.add(_CHECKPOINTS, self._upload_waiting)
        self._backlog.wait_for_attempts([_CHECKPOINTS], _SECONDS_FOR_A_CHECKPOINT)
        self._backlog.wait_for_attempts([_PRUNING], _SECONDS_FOR_FILES)

    def finish(self, is_failing: bool = False) -> None:
        """Keep trying for a bounded time, and then say what is left on the disk.

        Args:
            is_failing: Whether an exception is ending the run. It is not replaced by another.

        Raises:
            StoreFailure: If a checkpoint is not in the bucket.
        """
        try:
            self._send_files()
            if self._waiting:
                self._backlog.add(_CHECKPOINTS, self._upload_waiting)
            folders = [self._folder_of(step) for step in list(self._waiting)]
            self._backlog.finish(sum(f.stat().st_size for d in folders for f in d.rglob("*")))
        except KeyboardInterrupt:
            if message := self._what_is_left():
                log.warning("%s", message)
            raise
        if message := self._what_is_left():
            if self._waiting and not is_failing:
                raise StoreFailure(message)
            log.warning("%s", message)

    def _what_is_left(self) -> str | None:
        errors, steps = self._backlog.unfinished(), sorted(self._waiting)
        pruning = errors.pop(_PRUNING, None)
        if self.has_everything:
            if not pruning:
                return None
            return f"Old checkpoints of {self._remote} could not be removed ({one_line(pruning)})."
        missing = [f"checkpoint {step}" for step in steps[-3:]]
        missing += [f"{len(steps) - 3} earlier ones"] * (len(steps) > 3)
        missing += self._changed_files()
        error = errors.get(_CHECKPOINTS) or next(iter(errors.values()), None)
        cause = f" ({one_line(error)})" if error else ""
        upload = shlex.join(["python", "-m", "train.upload", str(self._local), str(self._remote)])
        message = (
            f"{self._remote} lacks {', '.join(missing)}{cause}. The files are kept in {self._local}. "
            f"Once the bucket works, run `{upload}`."
        )
        flags = shlex.join(["--path", str(self._local.parent), "--name", self._local.name])
        return message + f" Or resume from the disk, with `{flags}`." * bool(steps)

    def _list_files(self, resume: bool) -> set[str]:
        sizes = retried(lambda: buckets.list_folder(self._remote).files, self._remote)
        if resume:
            needed = {n: size for n, size in sizes.items() if n.endswith(_READ_ON_RESUMING)}
            buckets.fetch(self._remote, needed, self._local)
            self._copied = {self._local / name: _stamp(self._local / name) for name in needed}
        return set(sizes)

    def _changed_files(self) -> list[str]:
        paths = (*self._local.glob("*"), *self._local.glob(f"{TENSORBOARD_FOLDER}/*"))
        return sorted(
            path.relative_to(self._local).as_posix()
            for path in paths
            if not path.name.endswith(PARTIAL_SUFFIX)
            and path.is_file()
            and self._copied.get(path) != _stamp(path)
        )

    def _send_files(self) -> list[str]:
        self._last_copy = time.monotonic()
        for name in (names := self._changed_files()):
            self._backlog.add(name, functools.partial(self._put, self._local / name))
        return names

    def _put(self, path: Path) -> None:
        if path.exists() and self._copied.get(path) != (stamp := _stamp(path)):
            store.put(path, self._remote / path.relative_to(self._local).as_posix())
            self._copied[path] = stamp

    def _upload_waiting(self) -> None:
        """The newest first, since a run resumes from that. One that fails holds up no other."""
        errors: dict[int, Exception] = {}
        while steps := set(self._waiting) - errors.keys():
            step = max(steps)
            is_outdated = self._keep and sum(other > step for other in self._whole) >= self._keep
            try:
                if not is_outdated:
                    self._upload(step)
            except Exception as error:
                errors[step] = error
                continue
            errors.clear()
            del self._waiting[step]
            if self._keep:
                self._backlog.add(_PRUNING, self._prune, is_optional=True)
        if errors:
            raise errors[max(errors)]

    def _upload(self, step: int) -> None:
        folder, arrived = self._folder_of(step), self._waiting[step]
        target = self._remote / saved.CHECKPOINTS_FOLDER / folder.name
        if step in self._whole:
            store.remove_checkpoint(target)
            self._whole.discard(step)
        elif not arrived and target in self._earlier:
            with contextlib.suppress(Exception):  # A killed run's leftovers only take up room.
                store.remove_checkpoint(target)
        # A bucket cannot rename a folder, so the policy file marks one that is whole.
        for name in sorted(buckets.files_under(folder), key=lambda name: name == saved.POLICY_FILE):
            if name not in arrived:
                store.put(folder / name, target / name)
                arrived.add(name)
        self._whole.add(step)

    def _prune(self) -> None:
        """Remove all that is older than the newest `keep` whole ones, also what is half removed."""
        kept = 0
        for checkpoint in saved.remote_checkpoints(self._remote):
            if int(checkpoint.name) in self._waiting:
                continue
            if kept == self._keep:
                store.remove_checkpoint(checkpoint)
            else:
                kept += saved.is_uploaded(checkpoint)

    def _folder_of(self, step: int) -> Path:
        return self._local / saved.CHECKPOINTS_FOLDER / str(step)


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_mtime_ns, status.st_size
