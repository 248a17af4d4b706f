"""CSV, TSV and Parquet logs: a row for each step, and a file or a column value for each episode."""

import functools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
from pydantic import PositiveInt

from pipelines.sources import BadSource, Entry, Episode, Reader, flat

from .cells import Cells, column_name
from .delimited import read_delimited

_UNIT = r"(_?[(\[].*[)\]])?"
_ROLES = {
    "episode": r"(episode|ep|traj|trajectory|demo|rollout|trial|run|env|worker)"
    r"_?(id|idx|index|no|num|number)?",
    "time": r"t|(time|timestamp|timestep|step|frame|tick)_?(id|idx|index|s|sec|ms|us|ns)?" + _UNIT,
    "reward": r"(next[._])?(rewards?|rew)" + _UNIT,
    "terminal": r"(is_|next[._])?(terminals?|terminated|terminations?)",
    "done": r"(is_|next[._])?dones?",  # either kind of ending
    "timeout": r"(is_)?(timeouts?|truncated|truncations?)",
    "language": r"(language_)?instruction|language|task",
    "action": r"(actions?|act|cmd|command|ctrl)([\W_\d].*)?|[au]_?\d+",
    "other": r"next[._].*|index|unnamed.*|__index_level_\d+__"
    r"|(is_)?(success|first|last)|discount|seed|date|task_index",
}


class TableReader(Reader):
    patterns = ("*.csv", "*.tsv", "*.parquet")
    generic = True

    @dataclass(frozen=True)
    class Options(flat.BoundaryOptions):
        episode_column: str | None = None  # "" for none
        time_column: str | None = None  # "" not to check the order of rows
        separator: str | None = None
        decimal: Literal[".", ","] | None = None
        header_line: PositiveInt | None = None
        encoding: str | None = None

    @functools.cached_property
    def _columns(self) -> dict[str, Cells]:
        if not self.path.name.lower().endswith(".parquet"):
            return read_delimited(self.path.read_bytes(), self.options)
        import pyarrow.parquet as pq

        from pipelines.sources.arrow import to_array

        with self.path.open("rb") as file:
            table = pq.ParquetFile(file).read().flatten()
        return {
            column_name(name, number): Cells(to_array(table.column(number), name))
            for number, name in enumerate(table.column_names)
        }

    @functools.cached_property
    def _roles(self) -> dict[str, list[str]]:
        roles: dict[str, list[str]] = {role: [] for role in (*_ROLES, "observation")}
        for name, cells in self._columns.items():
            usual = "observation" if cells.dtype.kind in "biuf" else "other"
            roles[next((r for r in _ROLES if re.fullmatch(_ROLES[r], name)), usual)].append(name)
        for role in ("episode", "time"):
            if (option := getattr(self.options, f"{role}_column")) is None:
                continue
            named = [column_name(option, 0)] if option else []
            if not set(named) <= self._columns.keys():
                raise BadSource(f"It has no column '{option}'. It has: {', '.join(self._columns)}")
            roles["other"] += roles[role]
            roles = {r: [name for name in names if name not in named] for r, names in roles.items()}
            roles[role] = named
        return roles

    @functools.cached_property
    def _episodes(self) -> dict[str, np.ndarray]:
        """Episode name -> its rows. Rows of parallel environments may be interleaved."""
        ids = [self._columns[name].labels(name) for name in self._roles["episode"]]
        if all(name.startswith(("env", "worker")) for name in self._roles["episode"]):
            return self._split_on_flags(ids)
        # With several, such as `run` and `episode`, each combination is an episode.
        return _rows_by_label(map("/".join, zip(*ids, strict=True)))

    def _split_on_flags(self, ids: list[list[str]]) -> dict[str, np.ndarray]:
        """Each environment's rows, or the whole file's, cut where a flag ends an episode."""
        terminals, others = self._endings(slice(None))
        labels = ["/".join((*row, "")) for row in zip(*ids, strict=True)] or [""] * len(others)
        episodes: dict[str, np.ndarray] = {}
        for label, rows in _rows_by_label(labels).items():
            flagged = np.flatnonzero(terminals[rows]), np.flatnonzero(others[rows])
            ends, _ = flat.find_ends(len(rows), *flagged, self.options, self.warnings)
            episodes |= {
                f"{label}{n}": episode_rows
                for n, episode_rows in enumerate(np.split(rows, ends[:-1]))
            }
        return episodes

    def _endings(self, rows: np.ndarray | slice) -> tuple[np.ndarray, np.ndarray]:
        """Flags of terminations, and of other endings."""
        terminals, dones, timeouts = (
            self._flags(role, rows) for role in ("terminal", "done", "timeout")
        )
        terminals = terminals if self._roles["terminal"] else dones & ~timeouts
        return terminals, (dones | timeouts) & ~terminals

    def entries(self) -> Iterator[Entry]:
        return (Entry(name, len(rows)) for name, rows in self._episodes.items())

    def read(self, name: str) -> Episode:
        rows, roles, columns = self._episodes[name], self._roles, self._columns
        self._check_order(rows)
        # A last row with no action is the final observation.
        blanks = [columns[key].is_blank(rows[-1]) for key in roles["action"]]
        has_final = bool(blanks) and all(blanks)
        acted = rows[: len(rows) - has_final]
        rewards = [columns[key].take(acted) for key in roles["reward"]]
        texts = [columns[key] for key in roles["language"] if columns[key].dtype == object]
        extra = [*roles["other"], *roles["time"], *roles["reward"][1:]]
        extra += [key for key in roles["language"] if columns[key] not in texts[:1]]
        terminals, others = self._endings(acted)
        ended = terminals | others
        for row in np.flatnonzero(ended[:-1] & ~ended[1:] & (np.diff(acted) > 1))[:1]:
            raise BadSource(
                f"It ends at {columns[roles['episode'][0]].place(acted[row])}, and its number comes "
                "back further down. Give each episode its own number, or each log its own file"
            )
        return Episode(
            {key: columns[key].take(rows) for key in roles["observation"]},
            {key: columns[key].take(acted) for key in roles["action"]} or None,
            rewards[0] if rewards else None,
            terminated=bool(terminals[-1:].any()),
            has_final_observation=has_final,
            language_instruction=[text or "" for text in texts[0].values[rows]] if texts else None,
            extra={key: columns[key].take(rows) for key in extra},
            source_names={"reward": (*roles["reward"], "reward")[0]},
        )

    def _flags(self, role: str, rows: np.ndarray | slice) -> np.ndarray:
        flags = np.zeros(len(next(iter(self._columns.values())).values[rows]), bool)
        for name in self._roles[role]:
            try:
                values = self._columns[name].take(rows)[:]
            except BadSource as error:
                raise BadSource(str(error), name) from None
            flags[flat.flagged_rows({name: values}, name, len(flags))] = True
        return flags

    def _check_order(self, rows: np.ndarray) -> None:
        for name in self._roles["time"][:1]:
            times = self._columns[name].take(rows)
            if times.dtype.kind in "iufM" and times.values.ndim == 1:
                later, earlier = times.values[1:], times.values[:-1]
                # Coarse clocks repeat a time, but a step number comes once.
                faults = later <= earlier if name.startswith("step") else later < earlier
                for place in np.flatnonzero(faults)[:1]:
                    raise BadSource(
                        f"It does not advance at {times.place(place + 1)}. Sort the rows, or name "
                        "the column that tells episodes apart in `options.episode_column`",
                        name,
                    )


def _rows_by_label(labels: Iterable[str]) -> dict[str, np.ndarray]:
    rows: dict[str, list[int]] = {}
    for row, label in enumerate(labels):
        rows.setdefault(label, []).append(row)
    return {label: np.array(numbers) for label, numbers in rows.items()}
