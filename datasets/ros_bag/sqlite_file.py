"""ROS 2 `.db3` files. A message's place is its row's id."""

import contextlib
import operator
import sqlite3
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from .part import BATCH, EARLIEST, LATEST, Batch, Message, Part, Topic, Unfinished

MAGIC = b"SQLite format 3\0"

_ROWS_AT_ONCE = 500
# A bag is indexed by time alone, so each look at one topic would visit the rows of them all.
_INDEX_BY_TOPIC = """
    PRAGMA temp_store = FILE;
    CREATE TEMP TABLE places (
        topic_id, timestamp, id, PRIMARY KEY (topic_id, timestamp, id)
    ) WITHOUT ROWID;
    INSERT INTO places SELECT topic_id, timestamp, id FROM messages;
"""


class SqlitePart(Part):
    """Never writes to the bag: its index by topic is a temporary table."""

    def __init__(self, path: Path, resources: contextlib.ExitStack) -> None:
        if path.stat().st_size % _page_bytes(path):
            raise Unfinished
        self._database = resources.enter_context(_connect(path))
        try:
            self.topics = _topics(self._database)
            self._database.executescript(_INDEX_BY_TOPIC)
            totals = self._database.execute(
                "SELECT topic_id, count(*), min(timestamp), max(timestamp) FROM places GROUP BY 1"
            ).fetchall()
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorname in ("SQLITE_CORRUPT", "SQLITE_NOTADB"):
                raise Unfinished from None
            raise
        self.counts = dict.fromkeys(self.topics, 0) | {row[0]: row[1] for row in totals}
        self.start = min((row[2] for row in totals), default=LATEST)
        self.end = max((row[3] for row in totals), default=EARLIEST)

    def index(self, topic: str, start: int, end: int) -> Iterator[Batch]:
        channels = ",".join(map(str, self.channels(topic)))
        # A batch comes as two texts, because Python takes a microsecond to hand over each row.
        query = (
            "SELECT group_concat(timestamp), group_concat(id) FROM (SELECT timestamp, id FROM places "
            f"WHERE topic_id IN ({channels}) AND (timestamp, id) > (?, ?) AND timestamp <= ? "
            f"ORDER BY timestamp, id LIMIT {BATCH})"
        )
        after = start, EARLIEST
        while (texts := self._database.execute(query, (*after, end)).fetchone())[0]:
            times, places = (np.fromstring(text, np.int64, sep=",") for text in texts)
            order = np.lexsort((places, times))
            yield times[order], places[order]
            after = int(times[order[-1]]), int(places[order[-1]])

    def payloads(self, places: np.ndarray) -> Iterator[bytes]:
        # A query gives its rows by rising id, so each takes a run of rising places.
        for run in np.split(places, np.flatnonzero(np.diff(places) <= 0) + 1):
            for first in range(0, len(run), _ROWS_AT_ONCE):
                ids = run[first : first + _ROWS_AT_ONCE].tolist()
                query = f"SELECT data FROM messages WHERE id IN ({','.join('?' * len(ids))}) ORDER BY id"
                yield from map(operator.itemgetter(0), self._database.execute(query, ids))

    def release(self) -> None:
        self._database.execute("PRAGMA shrink_memory")


def surviving_messages(path: Path) -> Iterator[Message]:
    """Row by row, up to the first that lies in a lost page. `path` is a copy, and is cut."""
    # SQLite would read the lost end of a half-written page as zeros.
    with path.open("r+b") as file:
        file.truncate(path.stat().st_size // _page_bytes(path) * _page_bytes(path))
    with _connect(path) as database, contextlib.suppress(sqlite3.DatabaseError):
        # This opens a file that is shorter than it says.
        database.execute("PRAGMA writable_schema = ON")
        topics = _topics(database)
        for channel, time, data in database.execute(
            "SELECT topic_id, timestamp, data FROM messages ORDER BY id"
        ):
            yield Message(topics[channel], time, data)


def merge_log(path: Path) -> None:
    """Move into a copied database the rows that a killed recorder left in its `-wal` file."""
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA wal_checkpoint(TRUNCATE)")


def _connect(path: Path) -> contextlib.closing[sqlite3.Connection]:
    address = f"{path.absolute().as_uri()}?immutable=1"
    # A runner may hand a worker from thread to thread.
    return contextlib.closing(sqlite3.connect(address, uri=True, check_same_thread=False))


def _page_bytes(path: Path) -> int:
    with path.open("rb") as file:
        size = int.from_bytes(file.read(18)[16:], "big")
    return size if size > 1 else 1 << 16


def _topics(database: sqlite3.Connection) -> dict[int, Topic]:
    definitions = {}
    if database.execute(
        "SELECT 1 FROM sqlite_master WHERE name = 'message_definitions'"
    ).fetchall():
        rows = database.execute(
            "SELECT topic_type, encoded_message_definition, encoding FROM message_definitions"
        )
        definitions = {kind: (text, "idl" in language) for kind, text, language in rows}
    rows = database.execute("SELECT id, name, type, serialization_format FROM topics")
    return {
        channel: Topic(name, kind, encoding, *definitions.get(kind, ("", False)))
        for channel, name, kind, encoding in rows
    }
