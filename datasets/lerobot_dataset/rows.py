"""Finds an episode's rows. LeRobot reads all of data/ as one table, whatever meta/episodes says."""

import collections
import functools
import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from pipelines.sources import BadSource
from pipelines.sources.arrow import to_array
from trackway.errors import TrackwayError

from . import files
from .meta import Listed, Meta, some

_V2_FILE = re.compile(r"episode_(\d+)\.parquet$")


class Rows:
    def __init__(self, meta: Meta) -> None:
        self._meta = meta
        self._open: tuple[str, pa.Table, np.ndarray | None] | None = None
        self._unreadable: list[TrackwayError] = []

    def of(self, episode: Listed, warnings: list[str]) -> pa.Table:
        """In the order of their steps."""
        number, length = episode["episode_index"], episode.get("length")
        name = self._meta.data_file(episode)
        is_there = (self._open and self._open[0] == name) or (self._meta.root / name).exists()
        rows = self._in_file(name, number) if is_there else None
        if rows is None or (self._meta.is_v3 and len(rows) != length):
            rows = self._gather(episode, name)
        if not self._meta.is_v3:
            _check_owner(rows, episode, name, warnings)
        if length is not None and len(rows) != length:
            warnings.append(
                f"Its rows are not as many as {self._meta.episodes_name} says. "
                "They are stored as they are, as LeRobot reads them"
            )
        return _in_order(rows, length)

    def left_out(self) -> Iterator[str]:
        """Warnings of rows that belong to no episode that is stored."""
        listed, where = self._meta.episodes, self._meta.episodes_name
        if unlisted := self._holders.keys() - listed.keys():
            yield f"data/ holds {some(unlisted)}, not listed in {where} and so not stored."
        for number, counts in self._holders.items():
            if number in listed and len(counts) > 1:
                name = self._meta.data_file(listed[number])
                if name in counts and counts[name] in (None, listed[number].get("length")):
                    others = ", ".join(other for other in counts if other != name)
                    yield f"Episode {number} is read from {name}. Its rows in {others} are not stored."

    @functools.cached_property
    def _holders(self) -> dict[int, dict[str, int | None]]:
        """For each episode, the files that have rows of it, and in v3 how many."""
        holders: dict[int, dict[str, int | None]] = collections.defaultdict(dict)
        for name in (f"data/{n}" for n in files.visible(self._meta.root / "data", ".parquet")):
            if not self._meta.is_v3:
                if match := _V2_FILE.search(name):
                    holders[int(match[1])][name] = None
                continue
            try:
                with files.parquet(self._meta.root / name) as file:
                    owners = _owners(file.read(["episode_index"]), name)
            except TrackwayError as error:  # It matters only to the episodes that lack rows.
                self._unreadable.append(error)
                continue
            numbers, counts = np.unique(owners[~np.isnan(owners)], return_counts=True)
            for number, count in zip(numbers, counts, strict=True):
                holders[int(number)][name] = int(count)
        return dict(holders)

    def _gather(self, episode: Listed, listed_file: str) -> pa.Table:
        number, root = episode["episode_index"], self._meta.root
        names = list(self._holders.get(number, ()))
        # A download over an older copy leaves the files of v2 beside those of v3.
        names = [name for name in names if not _V2_FILE.search(name)] or names[:1]
        parts = [self._in_file(name, number) for name in names]
        if sum(map(len, parts)) < (episode.get("length") or 1):
            if self._unreadable:
                raise self._unreadable[0].with_traceback(None)
            files.check(root / listed_file)
            for neighbour in (number - 1, number + 1):  # The rest would lie in one of their files.
                if self._meta.is_v3 and neighbour in self._meta.episodes:
                    files.check(root / self._meta.data_file(self._meta.episodes[neighbour]))
        if not parts:
            raise BadSource(
                f"{self._meta.episodes_name} lists it, and no file in data/ has rows for it. "
                "Download the files that are missing, or remove it from that list"
            )
        return pa.concat_tables(parts, promote_options="permissive")

    def _in_file(self, name: str, number: int) -> pa.Table:
        if self._open is None or self._open[0] != name:
            self._open = None  # Two files need not be in memory at once.
            table, owners = files.table(self._meta.root / name), None
            if self._meta.is_v3:
                owners = _owners(table, name)
                if not (owners[:-1] <= owners[1:]).all():
                    order = owners.argsort(kind="stable")
                    table, owners = table.take(order), owners[order]
            self._open = name, table, owners
        _, table, owners = self._open
        if owners is None:
            return table
        # A file holds thousands of episodes, so none may scan it all.
        return table[owners.searchsorted(number) : owners.searchsorted(number, "right")]


def scalars(rows: pa.Table, key: str) -> np.ndarray | None:
    """A column of one number a row, which writers store bare or in lists, if it is one."""
    if key not in rows.column_names:
        return None
    values = to_array(rows[key], key).ravel()
    return values if len(values) == len(rows) and values.dtype.kind in "iuf" else None


def _owners(table: pa.Table, name: str) -> np.ndarray:
    if (owners := scalars(table, "episode_index")) is None:
        raise BadSource(f"{name} has no numbers in `episode_index`. Repair or remove it")
    return owners.astype(np.float64)  # A missing one is NaN.


def _check_owner(rows: pa.Table, episode: Listed, name: str, warnings: list[str]) -> None:
    """In v2 a file is one episode, and its name says which."""
    owners = scalars(rows, "episode_index")
    if owners is None or (owners == episode["episode_index"]).all():
        return
    if len(rows) != episode.get("length") and len(set(owners.tolist())) > 1:
        raise BadSource(f"{name} holds the rows of several episodes. Give each a file of its own")
    warnings.append(
        "Its rows' `episode_index` is not the number in its file's name, which is followed"
    )


def _in_order(rows: pa.Table, length: int | None) -> pa.Table:
    if not len(rows):
        raise BadSource("It has no rows. Remove it")
    steps = scalars(rows, "frame_index")
    if steps is None or (steps[:-1] < steps[1:]).all():
        return rows
    if len(np.unique(steps)) == len(steps):
        return rows.take(steps.argsort())
    if len(rows) != length:
        raise BadSource(
            "Its rows repeat values of `frame_index`, so data/ holds it twice, or two episodes "
            "under one number. Remove the copy, or renumber them"
        )
    return rows
