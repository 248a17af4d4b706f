"""A log's columns, the part that each plays, and the rows of each episode."""

import functools
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from pipelines.sources import BadSource, flat
from pipelines.sources.encoded import JPEG, PNG
from trackway.data.storage.records import refuse_lfs_pointer
from trackway.files import AnyPath

from . import clock, ids
from .cells import Cells, column_name
from .delimited import read_delimited

_UNIT = r"(_?[(\[].*[)\]])?"
_ROLES = {
    "episode": r"(episode|ep|traj|trajectory|demo|rollout|trial|run|env|worker)"
    r"_?(id|idx|index|no|num|number)?",
    "time": r"t|(time|timestamp|timestep|step|frame|tick)_?(id|idx|index|s|sec|ms|us|ns)?" + _UNIT,
    "clock": f"{clock.NAMES}|date",  # These may wrap or restart, so they order no rows.
    "reward": r"(next[._])?(rewards?|rew)" + _UNIT,
    "terminal": r"(is_|next[._])?(terminals?|terminated|terminations?)",
    "done": r"(is_|next[._])?dones?",  # either kind of ending
    "timeout": r"(is_|next[._]|(infos?[._])?timelimit[._])?(timeouts?|truncated|truncations?)",
    "first": r"is_first|episode_starts?",
    "last": r"is_last",
    "language": r"(language_)?instruction|language|task",
    "action": r"(actions?|act|cmd|command|ctrl)([\W_\d].*)?|[au]_?\d+",
    "other": r"next[._].*|index|unnamed.*|__index_level_\d+__"
    r"|(is_)?success|first|last|discount|seed|task_index",
}
_PARALLEL = ("env", "worker")


class Log:
    def __init__(self, path: AnyPath, options: Any, warnings: list[str]) -> None:
        self._options, self._warnings = options, warnings
        self.empty: list[str] = []
        self._after_headers = np.empty(0, int)
        refuse_lfs_pointer(path)
        if path.name.lower().endswith(".parquet"):
            from .parquet import read_parquet  # Arrow is slow to import.

            self.columns = read_parquet(path)
        else:
            parsed = read_delimited(path.read_bytes(), options, self._keeps_text)
            self.columns, self.empty, self._after_headers = parsed
        self.rows = len(next(iter(self.columns.values())).values)
        self.roles = self._roles()
        self.has_episode_ids = not all(name.startswith(_PARALLEL) for name in self.roles["episode"])

    def _keeps_text(self, name: str) -> bool:
        options = self._options.episode_column, self._options.time_column
        is_named = name in [column_name(option, 0) for option in options if option]
        return is_named or any(re.fullmatch(_ROLES[r], name) for r in ("episode", "time", "clock"))

    def _roles(self) -> dict[str, list[str]]:
        roles: dict[str, list[str]] = {role: [] for role in (*_ROLES, "observation", "camera")}
        for name, cells in self.columns.items():
            role = next((r for r in _ROLES if re.fullmatch(_ROLES[r], name)), None)
            if cells.dtype.kind == "M" and role in (None, "other"):
                role = "clock"
            elif role in ("first", "last") and not np.isin(cells.values, (0, 1)).all():
                role = "other"
            elif name.endswith("_next") and name.removesuffix("_next") in self.columns:
                role = role or "other"
            elif role is None and is_camera(cells):
                role = "camera"
            roles[role or ("observation" if cells.is_numeric else "other")].append(name)
        for role, replaced in (("episode", ["episode"]), ("time", ["time", "clock"])):
            if (option := getattr(self._options, f"{role}_column")) is None:
                continue
            named = [column_name(option, 0)] if option else []
            if not set(named) <= self.columns.keys():
                raise BadSource(f"It has no column '{option}'. It has: {', '.join(self.columns)}")
            for other in replaced:
                roles["other"] += roles[other]
                roles[other] = []
            roles = {r: [name for name in names if name not in named] for r, names in roles.items()}
            roles[role] = named
        return roles

    def spans_a_header(self, rows: np.ndarray) -> bool:
        """Whether the file repeats its header between the first of these rows and the last."""
        return bool(((rows[0] < self._after_headers) & (self._after_headers <= rows[-1])).any())

    def successor(self, name: str) -> str | None:
        """The column that holds this one's value at the next step."""
        forms = f"next_{name}", f"next.{name}", f"{name}_next"
        return next((form for form in forms if form in self.columns), None)

    @functools.cached_property
    def has_no_action(self) -> np.ndarray:
        blanks = [self.columns[name].blanks() for name in self.roles["action"]]
        return np.all(blanks, axis=0) if blanks else np.zeros(self.rows, bool)

    @functools.cached_property
    def endings(self) -> tuple[np.ndarray, np.ndarray]:
        """Flags of terminations, and of other endings."""
        terminals, dones, timeouts = map(self._flags, ("terminal", "done", "timeout"))
        terminals = terminals if self.roles["terminal"] else dones & ~timeouts
        return terminals, (dones | timeouts) & ~terminals

    @functools.cached_property
    def environments(self) -> list[dict[str, np.ndarray]]:
        """Each one's episodes in order, by name. Rows of parallel ones may be interleaved."""
        names = self.roles["episode"]
        labels = {name: ids.labels(self.columns[name], name, self._warnings) for name in names}
        places = [labels[name] for name in names if name.startswith(_PARALLEL)]
        places_by_row = ["/".join((*row, "")) for row in zip(*places, strict=True)]
        environments = ids.rows_by_label(places_by_row or [""] * self.rows)
        if not self.has_episode_ids:
            return [
                {f"{place}{n}": episode for n, episode in enumerate(self._split_on_flags(rows))}
                for place, rows in environments.items()
            ]
        # With several, such as `run` and `episode`, each combination is an episode.
        episodes = ids.rows_by_label(map("/".join, zip(*labels.values(), strict=True)))
        grouped: dict[str, dict[str, np.ndarray]] = {place: {} for place in environments}
        for name, rows in episodes.items():
            grouped[places_by_row[rows[0]] if places else ""][name] = rows
        return list(grouped.values())

    def _split_on_flags(self, rows: np.ndarray) -> list[np.ndarray]:
        self.check_flags(rows)
        terminals, others = (flags[rows] for flags in self.endings)
        others = others | self._flags("last")[rows]
        if (firsts := self._flags("first")[rows]).any():
            others[:-1] |= firsts[1:]
            others[-1] = True
        if not self._options.observed_after_action and not self.has_no_action[rows[0]]:
            # A row with no action after the flag is still that episode's final observation.
            is_final = self.has_no_action[rows]
            for flags in (terminals, others):
                early = np.flatnonzero(flags[:-1] & is_final[1:] & ~is_final[:-1])
                flags[early], flags[early + 1] = False, True
        flagged = np.flatnonzero(terminals), np.flatnonzero(others)
        ends, _ = flat.find_ends(len(rows), *flagged, self._options, self._warnings)
        return np.split(rows, ends[:-1])

    def check_flags(self, rows: np.ndarray) -> None:
        for name in (name for role in ("terminal", "done", "timeout") for name in self.roles[role]):
            cells = self.columns[name].take(rows)
            cells = cells.take(np.flatnonzero(~(cells.blanks() & self.has_no_action[rows])))
            try:
                flat.flagged_rows({name: cells[:]}, name, len(cells.values))
            except BadSource as error:
                raise BadSource(str(error), name) from None

    def _flags(self, role: str) -> np.ndarray:
        return (self.matrix(self.roles[role]) == 1).any(axis=1)

    def matrix(self, names: Iterable[str], rows: np.ndarray | None = None) -> np.ndarray:
        """These columns' numbers side by side, [rows, values]."""
        taken = slice(None) if rows is None else rows
        parts = [self.columns[name].values for name in names if self.columns[name].is_numeric]
        parts = [np.empty((self.rows, 0)), *(part.reshape(self.rows, -1) for part in parts)]
        return np.hstack([part[taken] for part in parts])


def is_camera(cells: Cells) -> bool:
    return isinstance(first := cells.values[0], bytes) and first.startswith((JPEG, PNG))
