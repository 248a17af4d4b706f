"""Searches, filters and sorts the catalogue, as the edits have changed it."""

import collections
import itertools
import re
import sqlite3
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field

from trackway.config import Config
from trackway.data.storage.edits import Edit
from trackway.viewer.catalogue import Catalogue

PAGE_ROWS = 100

_TABLES = """
CREATE TEMP TABLE edits (
    id INTEGER PRIMARY KEY, is_excluded INTEGER, kept INTEGER, first_label TEXT,
    instruction TEXT, folded_instruction TEXT, folded_remarks TEXT
);
CREATE TEMP TABLE labels (id INTEGER, label TEXT, PRIMARY KEY (id, label));
"""
_EDITED = "episodes LEFT JOIN edits USING (id)"
_INSTRUCTION = "coalesce(edits.instruction, episodes.instruction)"
_FOLDED_INSTRUCTION = "coalesce(edits.folded_instruction, episodes.folded_instruction)"
_FINDINGS = "FROM judged WHERE judged.row = episodes.row AND NOT is_universal"
_LABELS = "FROM labels WHERE labels.id = episodes.id"
# `instr`, unlike LIKE, gives no character a meaning of its own.
_HAS_WORD = (
    f"(CAST(id AS TEXT) = ? OR instr({_FOLDED_INSTRUCTION}, ?) OR instr(folded_source, ?) "
    "OR instr(folded_remarks, ?))"
)
_SORTS = {
    "id": "id",
    "steps": "coalesce(kept, length)",
    "instruction": f"nullif({_FOLDED_INSTRUCTION}, '')",
    "source": "nullif(folded_source, '')",
    "label": "first_label",
    "findings": f"CASE WHEN is_examined THEN (SELECT count(DISTINCT kind) {_FINDINGS}) END",
}
_STATES = {
    "excluded": "is_excluded",
    "kept": "NOT coalesce(is_excluded, 0)",
    "trimmed": "kept NOT NULL",
    "edited": "edits.id NOT NULL",
    "unedited": "edits.id IS NULL",
    "unlabelled": "first_label IS NULL",
}
_ANY_FINDING = {
    "any": f"EXISTS (SELECT 1 {_FINDINGS})",
    "none": f"is_examined AND NOT EXISTS (SELECT 1 {_FINDINGS})",
}
_WORDS = re.compile(r'"([^"]+)"|(\S+)')
_LISTS_KEPT, _INSTRUCTIONS_OFFERED = 8, 300


@dataclass(frozen=True)
class Query(Config):
    """None is no filter."""

    search: Annotated[str, Field(max_length=1000)] = ""  # words, and phrases in double quotes
    finding: str | None = None  # a kind, "any" or "none"
    label: str | None = None
    instruction: str | None = None
    split: str | None = None
    state: Literal["excluded", "kept", "trimmed", "edited", "unedited", "unlabelled"] | None = None
    sort: Literal["id", "steps", "instruction", "source", "label", "findings"] = "id"
    descending: bool = False
    # A query keeps its episodes and their order until this changes, so that editing moves none.
    token: str = ""


class Listing:
    def __init__(self, catalogue: Catalogue) -> None:
        self._catalogue = catalogue
        self._lists: collections.OrderedDict[Query, str] = collections.OrderedDict()
        self._names = (f"list_{number}" for number in itertools.count())
        with catalogue.transaction() as database:
            database.executescript(_TABLES)

    def set_edits(self, edits: Mapping[int, Edit]) -> None:
        """In place of those episodes' earlier ones."""
        with self._catalogue.transaction() as database:
            for table in ("edits", "labels"):
                database.executemany(f"DELETE FROM {table} WHERE id = ?", zip(edits))
            database.executemany(
                "INSERT INTO edits VALUES (?, ?, ?, ?, ?, ?, ?)",
                ((n, *_columns(edit)) for n, edit in edits.items() if edit != Edit()),
            )
            database.executemany(
                "INSERT OR IGNORE INTO labels VALUES (?, ?)",
                ((n, label) for n, edit in edits.items() for label in edit.labels),
            )

    def page(self, query: Query, page: int, row: int | None) -> dict[str, Any]:
        """`position` is where `row` stands in the whole list, if it is there."""
        with self._catalogue.transaction() as database:
            table = self._list(database, query)
            (count,) = database.execute(f"SELECT coalesce(max(rowid), 0) FROM {table}").fetchone()
            page = min(page, max(count - 1, 0) // PAGE_ROWS)
            position = database.execute(f"SELECT min(rowid) - 1 FROM {table} WHERE row = ?", [row])
            rows = database.execute(
                f"""SELECT row, id, split, length, instruction, source, CASE WHEN is_examined THEN
                (SELECT coalesce(group_concat(DISTINCT kind), '') {_FINDINGS}) END AS findings
                FROM {table} JOIN episodes USING (row) WHERE {table}.rowid > ?
                ORDER BY {table}.rowid LIMIT ?""",
                [page * PAGE_ROWS, PAGE_ROWS],
            )
            names = [column[0] for column in rows.description]
            episodes = [dict(zip(names, values, strict=True)) for values in rows]
            for episode in episodes:
                if (kinds := episode["findings"]) is not None:
                    episode["findings"] = kinds.split(",") if kinds else []
            (position,) = position.fetchone()
        return {"count": count, "page": page, "position": position, "episodes": episodes}

    def row_of(self, episode_id: int) -> int | None:
        with self._catalogue.transaction() as database:
            query = "SELECT min(row) FROM episodes WHERE id = ?"
            return database.execute(query, [episode_id]).fetchone()[0]

    def choices(self) -> dict[str, list[tuple[str, int]]]:
        """What each filter offers, with its number of episodes. Of instructions, the commonest."""
        reworded = "FROM episodes CROSS JOIN edits USING (id) WHERE edits.instruction NOT NULL"
        queries = {
            "finding": "SELECT kind, count(DISTINCT row) FROM findings GROUP BY kind",
            "label": "SELECT label, count(*) FROM labels GROUP BY label",
            "instruction": f"""SELECT instruction, sum(n) AS total FROM (
                SELECT instruction, count(*) AS n FROM episodes WHERE instruction NOT NULL GROUP BY 1
                UNION ALL SELECT edits.instruction, 1 {reworded}
                UNION ALL SELECT episodes.instruction, -1 {reworded}
            ) WHERE instruction NOT NULL GROUP BY 1 HAVING total
            ORDER BY total DESC, instruction LIMIT {_INSTRUCTIONS_OFFERED}""",
        }
        with self._catalogue.transaction() as database:
            return {name: database.execute(query).fetchall() for name, query in queries.items()}

    def _list(self, database: sqlite3.Connection, query: Query) -> str:
        """The table whose `rowid`s number the query's episodes from 1."""
        if query not in self._lists:
            conditions, values = _conditions(query)
            direction = "DESC" if query.descending else "ASC"
            order = [f"{_SORTS[query.sort]} {direction} NULLS LAST", "id", "row"]
            if query.search:  # Many sources hold the digits of the id that was searched for.
                order.insert(0, "CAST(id AS TEXT) IS NOT ?")
                values.append(query.search.strip())
            table = next(self._names)
            database.execute(
                f"""CREATE TEMP TABLE {table} AS SELECT row FROM {_EDITED}
                WHERE {" AND ".join(conditions) or "1"} ORDER BY {", ".join(order)}""",
                values,
            )
            self._lists[query] = table
        self._lists.move_to_end(query)
        if len(self._lists) > _LISTS_KEPT:
            database.execute(f"DROP TABLE {self._lists.popitem(last=False)[1]}")
        return self._lists[query]


def _conditions(query: Query) -> tuple[list[str], list[str]]:
    """As SQL that holds none of the user's text, and that text."""
    words = [phrase or word for phrase, word in _WORDS.findall(query.search.casefold())]
    conditions = [_HAS_WORD] * len(words)
    values = [word for word in words for _ in range(_HAS_WORD.count("?"))]
    kind = None if query.finding in _ANY_FINDING else query.finding
    for condition, value in (
        ("row IN (SELECT row FROM findings WHERE kind = ?)", kind),
        (f"EXISTS (SELECT 1 {_LABELS} AND label = ?)", query.label),
        (f"{_INSTRUCTION} = ?", query.instruction),
        ("split = ?", query.split),
    ):
        if value is not None:
            conditions.append(condition)
            values.append(value)
    others = _ANY_FINDING.get(query.finding or ""), _STATES.get(query.state or "")
    return [*conditions, *filter(None, others)], values


def _columns(edit: Edit) -> tuple[Any, ...]:
    labels = [label.casefold() for label in edit.labels]
    return (
        bool(edit.exclude),
        edit.keep and edit.keep[1] - edit.keep[0],
        min(labels, default=None),
        edit.instruction,
        edit.instruction and edit.instruction.casefold(),
        "\n".join([*labels, edit.note.casefold()]),
    )
