"""A table of all episodes in SQLite, which the cache keeps, so that memory holds none of it."""

import contextlib
import sqlite3
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from trackway import __version__, cache, inspection
from trackway.files import fingerprint
from trackway.inspection.findings import KINDS, Sighting
from trackway.viewer.dataset import Dataset
from trackway.viewer.summaries import Summary

_UNIVERSAL_SHARES = " ".join(
    f"WHEN '{name}' THEN {kind.universal_share or 'NULL'}" for name, kind in KINDS.items()
)
_TABLES = f"""
CREATE TABLE IF NOT EXISTS episodes (
    row INTEGER PRIMARY KEY, split TEXT, id INTEGER, length INTEGER,
    instruction TEXT, source TEXT,  -- NULL until they are read
    folded_instruction TEXT, folded_source TEXT,  -- for searching, whatever the case
    digest BLOB, active_start INTEGER, active_stop INTEGER, is_examined INTEGER  -- NULL until it is examined
);
CREATE INDEX IF NOT EXISTS by_instruction ON episodes (instruction) WHERE instruction NOT NULL;
CREATE INDEX IF NOT EXISTS by_digest ON episodes (digest) WHERE digest NOT NULL;
CREATE TABLE IF NOT EXISTS findings (row INTEGER, kind TEXT, field TEXT, step INTEGER, note TEXT);
CREATE INDEX IF NOT EXISTS by_row ON findings (row);
CREATE INDEX IF NOT EXISTS by_kind ON findings (kind, row);
-- How many episodes have each finding. The kind '' counts all that were examined and could be read.
CREATE TABLE IF NOT EXISTS tallies (kind TEXT, field TEXT, n INTEGER, PRIMARY KEY (kind, field));
-- A universal finding describes the dataset, and singles no episode out.
CREATE VIEW IF NOT EXISTS judged AS SELECT rowid AS number, *, (kind, coalesce(field, '')) IN (
    SELECT kind, field FROM (
        SELECT *, (SELECT n FROM tallies WHERE kind = '') * CASE kind {_UNIVERSAL_SHARES} END AS least
        FROM tallies
    ) WHERE n >= least AND least > 1
) AS is_universal FROM findings;
PRAGMA user_version = 1;  -- a write, which fails at once if the file is read-only
"""
_SECONDS_FOR_ANOTHER_VIEWER = 60


class Examined(NamedTuple):
    summary: Summary
    sightings: list[Sighting]
    digest: str | None = None  # the same for duplicates
    active: tuple[int, int] | None = None  # the steps between its idle ends, if it has any


class Catalogue:
    """Any thread may use it, and so may another viewer of the same dataset."""

    def __init__(self, dataset: Dataset) -> None:
        folder = cache.entry_path("catalogues", [dataset.version, _code_version()])
        self._hold, self._lock = cache.Hold(folder), threading.RLock()
        try:
            self._database = _open_in(folder, dataset)
        except (OSError, sqlite3.OperationalError):  # The cache is full or read-only.
            self._database = _open("", dataset)
        cache.trim()

    @contextlib.contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        with self._lock, self._database:
            yield self._database

    def close(self) -> None:
        with self._lock:
            self._database.close()

    def entry(self, row: int) -> Summary:
        query = "SELECT id, length, instruction, source FROM episodes WHERE row = ?"
        with self.transaction() as database:
            return Summary(*database.execute(query, [row]).fetchone())

    def findings(self, row: int) -> list[dict[str, Any]] | None:
        """The episode's sightings, each with `is_universal`. None if it has not been examined."""
        names = "kind", "field", "step", "note", "is_universal"
        order = "is_universal, step, number"
        query = f"SELECT {', '.join(names)} FROM judged WHERE row = ? ORDER BY {order}"
        with self.transaction() as database:
            if self.first_without("is_examined", range(row, row + 1)) is not None:
                return None
            return [
                dict(zip(names, values, strict=True)) for values in database.execute(query, [row])
            ]

    def active_steps(self, row: int) -> tuple[int, int] | None:
        query = (
            "SELECT active_start, active_stop FROM episodes WHERE row = ? AND active_stop NOT NULL"
        )
        with self.transaction() as database:
            return database.execute(query, [row]).fetchone()

    def first_without(self, column: str, rows: range) -> int | None:
        """The first of `rows` that lacks its `instruction`, or its `is_examined`."""
        query = f"SELECT min(row) FROM episodes WHERE row >= ? AND row < ? AND {column} IS NULL"
        with self.transaction() as database:
            return database.execute(query, [rows.start, rows.stop]).fetchone()[0]

    def progress(self) -> dict[str, int]:
        query = "SELECT count(instruction), count(is_examined) FROM episodes"
        with self.transaction() as database:
            read, examined = database.execute(query).fetchone()
        return {"read": read, "examined": examined}

    def add_summaries(self, summaries: Iterable[tuple[int, Summary]]) -> None:
        """What is known already stays where a damaged record tells nothing."""
        values = (
            (*summary, summary.instruction.casefold(), summary.source.casefold(), row)
            for row, summary in summaries
        )
        with self.transaction() as database:
            database.executemany(
                """UPDATE episodes SET id = coalesce(id, ?1), length = coalesce(?2, length),
                instruction = ?3, source = ?4, folded_instruction = ?5, folded_source = ?6
                WHERE row = ?7 AND (?2 NOT NULL OR instruction IS NULL)""",
                values,
            )

    def add_examined(self, first_row: int, episodes: list[Examined]) -> None:
        rows = list(enumerate(episodes, first_row))
        self.add_summaries((row, episode.summary) for row, episode in rows)
        with self.transaction() as database:
            for row, (summary, sightings, digest, active) in rows:
                is_new = database.execute(
                    """UPDATE episodes SET is_examined = 1, digest = ?, active_start = ?, active_stop = ?
                    WHERE row = ? AND is_examined IS NULL""",
                    [digest and bytes.fromhex(digest), *(active or (None, None)), row],
                ).rowcount
                if is_new:
                    _add_sightings(database, row, sightings, is_read=summary.length is not None)
                if is_new and digest:
                    _mark_copy(database, row, bytes.fromhex(digest))


def _add_sightings(
    database: sqlite3.Connection, row: int, sightings: list[Sighting], is_read: bool
) -> None:
    database.executemany(
        "INSERT INTO findings VALUES (?, ?, ?, ?, ?)",
        [(row, seen.kind, seen.field, seen.step, seen.note) for seen in sightings],
    )
    database.executemany(
        "INSERT INTO tallies VALUES (?, ?, 1) ON CONFLICT DO UPDATE SET n = n + 1",
        {("", ""), *((seen.kind, seen.field or "") for seen in sightings)} if is_read else (),
    )


def _mark_copy(database: sqlite3.Connection, row: int, digest: bytes) -> None:
    """All but the first of equal episodes are duplicates, in whatever order they are examined."""
    query = "SELECT row, id, split FROM episodes WHERE digest = ? ORDER BY row LIMIT 2"
    (first, number, split), *later = database.execute(query, [digest])
    if later:
        database.execute(
            "INSERT INTO findings VALUES (?, 'duplicate', NULL, NULL, ?)",
            [later[0][0] if row == first else row, f"the same as episode {number} of {split}"],
        )


def _code_version() -> str:
    """An installation from git may change its checks and keep its version number."""
    folders = Path(inspection.__file__).parent, Path(__file__).parent
    files = sorted(path for folder in folders for path in folder.glob("*.py"))
    return fingerprint([__version__, *(path.read_text("utf-8") for path in files)])


def _open_in(folder: Path, dataset: Dataset) -> sqlite3.Connection:
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "episodes.sqlite"
    try:
        return _open(path, dataset)
    except sqlite3.OperationalError:
        raise
    except sqlite3.DatabaseError:  # It is damaged.
        path.unlink()
        return _open(path, dataset)


def _open(path: Path | str, dataset: Dataset) -> sqlite3.Connection:
    """The path "" is a temporary file."""
    database = sqlite3.connect(path, _SECONDS_FOR_ANOTHER_VIEWER, check_same_thread=False)
    with contextlib.ExitStack() as on_failure, database:
        on_failure.callback(database.close)
        database.executescript(_TABLES)
        if not database.execute("SELECT count(*) FROM episodes").fetchone()[0]:
            insert = "INSERT OR IGNORE INTO episodes (row, split, id, length) VALUES (?, ?, ?, ?)"
            database.executemany(insert, dataset.rows())
        on_failure.pop_all()
    return database
