"""Fills the catalogue in the background, going on from wherever an earlier viewer stopped."""

import sqlite3
import threading
import time
from collections.abc import Callable
from typing import Any, Literal

from trackway.buckets import is_remote
from trackway.viewer.catalogue import Catalogue
from trackway.viewer.dataset import Dataset
from trackway.viewer.examiner import Examiner, ExaminerProcess

# "instructions" reads a few blocks of each indexed episode. "all" goes on to read every byte.
Extent = Literal["all", "instructions", "none"]

_REMOTE_BYTES_READ_UNASKED = 1_000_000_000
# In a bucket, the page's own requests would queue behind those of a larger batch.
_SUMMARIES_AT_ONCE, _REMOTE_SUMMARIES_AT_ONCE = 512, 48
_SECONDS_TO_DRAW = 0.4


def usual_extent(dataset: Dataset) -> Extent:
    """Reading a large bucket takes hours and may cost money, so it waits for the user."""
    is_dear = is_remote(dataset.folder) and dataset.bytes > _REMOTE_BYTES_READ_UNASKED
    return "instructions" if is_dear else "all"


class Scan:
    def __init__(
        self,
        dataset: Dataset,
        catalogue: Catalogue,
        extent: Extent,
        make_examiner: Callable[[str], Examiner | ExaminerProcess] = ExaminerProcess,
    ) -> None:
        self._dataset, self._catalogue, self._make_examiner = dataset, catalogue, make_examiner
        self._extent, self._error = extent, ""
        self._examiner: Examiner | ExaminerProcess | None = None
        self._unread, self._unexamined = dataset.indexed_rows(), range(len(dataset))
        self._urgent: list[int] = []
        self._resumes_at = 0.0
        self._wake, self._closed = threading.Event(), threading.Event()

    def start(self) -> None:
        threading.Thread(target=self._run, daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        self._wake.set()
        self._end_examiner()

    def status(self) -> dict[str, Any]:
        can_read = any(self._unread)  # more instructions, without reading whole records
        state = {"extent": self._extent, "can_read": can_read, "error": self._error}
        return self._catalogue.progress() | state

    def set_extent(self, extent: Extent) -> None:
        self._extent, self._error = extent, ""
        self._wake.set()

    def hurry(self, row: int) -> None:
        """Let the page draw this episode in peace, and then examine it first."""
        self._urgent, self._resumes_at = [row], time.monotonic() + _SECONDS_TO_DRAW
        self._wake.set()

    def step(self) -> bool:
        """Do a moment's work, and say whether there was any. A failure pauses the scan."""
        try:
            if self._extent == "all" and self._urgent:
                row = self._urgent.pop()
                if self._catalogue.findings(row) is None:
                    self._examine(range(row, row + 1))
                return True
            has_read = self._extent != "none" and self._read_more()
            return has_read or (self._extent == "all" and self._examine_more())
        except (ValueError, OSError, sqlite3.Error) as error:
            # Instructions may still be read where examining cannot work, as without s3fs.
            self._extent, self._error = "instructions" if self._examiner else "none", str(error)
            self._end_examiner()
            return self._extent != "none"

    def _run(self) -> None:
        while not self._closed.wait(self._resumes_at - time.monotonic()):
            self._wake.clear()
            started = time.process_time()
            if self.step():
                # Requests need the interpreter too. They get half of its time, and more when busy.
                self._closed.wait(time.process_time() - started)
            else:
                self._wake.wait()
        self._end_examiner()

    def _read_more(self) -> bool:
        while self._unread:
            rows = self._unread[0]
            if (first := self._catalogue.first_without("instruction", rows)) is None:
                self._unread.pop(0)
                continue
            rows, is_far = range(first, rows.stop), is_remote(self._dataset.folder)
            some = rows[: _REMOTE_SUMMARIES_AT_ONCE if is_far else _SUMMARIES_AT_ONCE]
            self._catalogue.add_summaries(zip(some, self._dataset.summaries(some), strict=True))
            self._unread[0] = rows[len(some) :]
            return True
        return False

    def _examine_more(self) -> bool:
        if (first := self._catalogue.first_without("is_examined", self._unexamined)) is None:
            self._unexamined = range(0)
            self._end_examiner()
            return False
        count = self._examine(self._dataset.rest_of_shard(first))
        self._unexamined = range(first + count, len(self._dataset))
        return True

    def _examine(self, rows: range) -> int:
        examiner = self._examiner = self._examiner or self._make_examiner(str(self._dataset.folder))
        split, place = self._dataset.place(rows.start)
        episodes = examiner.examine(split, range(place, place + len(rows)))
        self._catalogue.add_examined(rows.start, episodes)
        return len(episodes)

    def _end_examiner(self) -> None:
        examiner, self._examiner = self._examiner, None
        if examiner:
            examiner.close()
