"""CSV, TSV and Parquet logs: a row for each step, and a file or a column value for each episode."""

import fnmatch
import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from pydantic import PositiveInt

from pipelines.sources import BadSource, Entry, Episode, Frames, Reader
from pipelines.sources.conventions import LoggerOptions

from . import doubts
from .cells import Cells, column_name
from .clock import Clock, find_clock
from .log import Log, is_camera

_WHOLE_ACTIONS = ("action", "actions", "act")


class TableReader(Reader):
    patterns = ("*.csv", "*.tsv", "*.parquet")
    generic = True

    @dataclass(frozen=True)
    class Options(LoggerOptions):
        episode_column: str | None = None  # "" for none
        time_column: str | None = None  # "" for none
        separator: str | None = None
        decimal: Literal[".", ","] | None = None
        header_line: PositiveInt | None = None
        encoding: str | None = None

    @functools.cached_property
    def _log(self) -> Log:
        return Log(self.path, self.options, self.warnings)

    @functools.cached_property
    def _twins(self) -> dict[str, str]:
        """The `next_` column of each stored observation that has one."""
        log, columns = self._log, self._log.columns
        twins = {key: twin for key in self._stored_observation() if (twin := log.successor(key))}
        twins = {
            key: twin
            for key, twin in twins.items()
            if columns[twin].is_numeric and columns[key].shape == columns[twin].shape
        }
        return {} if any(_is_among(t, self.request.action) for t in twins.values()) else twins

    def _follows(self, before: np.ndarray, after: np.ndarray) -> np.ndarray:
        """For each pair of rows, whether the first's next observation is the second's own."""
        log, twins = self._log, self._twins
        following, observed = log.matrix(twins.values(), before), log.matrix(twins, after)
        return np.isclose(following, observed).all(axis=1)

    @functools.cached_property
    def _environments(self) -> list[dict[str, np.ndarray]]:
        """A piece of an episode after a jump is named by its first row too."""
        if not self.options.split_at_jumps or not self._twins:
            return self._log.environments
        return [
            {
                f"{name}@{piece[0]}" if number else name: piece
                for name, rows in episodes.items()
                for jumps in [np.flatnonzero(~self._follows(rows[:-1], rows[1:]))]
                for number, piece in enumerate(np.split(rows, jumps + 1))
            }
            for episodes in self._log.environments
        ]

    @functools.cached_property
    def _pairs(self) -> list[tuple[str, str]]:
        """Each episode that ends in a flag, and the next one in its environment."""
        ended = np.logical_or(*self._log.endings)
        return [
            (name, following)
            for episodes in self._environments
            for name, following in itertools.pairwise(episodes)
            if ended[episodes[name][-1]]
        ]

    @functools.cached_property
    def _episodes(self) -> dict[str, np.ndarray]:
        """Episode name -> its rows, less any that only resets the one before."""
        episodes = {n: rows for place in self._environments for n, rows in place.items()}
        if self._log.has_episode_ids:
            episodes = dict(sorted(episodes.items(), key=lambda item: item[1][0]))
        if self.options.autoreset == "next_step":
            episodes |= {following: episodes[following][1:] for _, following in self._pairs}
        return {name: rows for name, rows in episodes.items() if len(rows)}

    @functools.cached_property
    def _restarts(self) -> dict[str, int]:
        """Episode name -> the row that its environment logged next."""
        firsts = {n: rows[0] for place in self._environments for n, rows in place.items()}
        return {name: firsts[following] for name, following in self._pairs}

    @functools.cached_property
    def _clock(self) -> Clock | None:
        log, unit = self._log, self.options.time_unit
        names = [*log.roles["time"], *log.roles["clock"]]
        names = [name for name in names if not _is_among(name, self.request.exclude)]
        clock = find_clock(log.columns, names, self._episodes.values(), unit, self.request.fps)
        if unit and clock is None:
            raise BadSource("`options.time_unit` finds no time. Name it in `options.time_column`")
        return clock

    def entries(self) -> Iterator[Entry]:
        entries = [Entry(name, len(rows)) for name, rows in self._episodes.items()]
        self.warnings += self._idle_options()
        return iter(entries)

    def _idle_options(self) -> Iterator[str]:
        has_ids, is_parquet = self._log.has_episode_ids, self.path.suffix.lower() == ".parquet"
        causes = {
            "max_episode_steps": has_ids and "the log's ids delimit its episodes",
            "split_at_jumps": not self._twins and "no observation has a `next_` column",
        }
        if self.options.autoreset == "same_step":
            causes["autoreset"] = causes["split_at_jumps"]
        elif self.options.autoreset == "next_step":
            causes["autoreset"] = not self._pairs and "no episode follows an end flag"
        for option in ("separator", "decimal", "header_line", "encoding"):
            causes[option] = is_parquet and "the log is no text file"
        for option, cause in causes.items():
            if cause and getattr(self.options, option):
                yield f"`options.{option}` does nothing, because {cause}."

    def read(self, name: str) -> Episode:
        log, rows = self._log, self._episodes[name]
        roles, columns, warnings = log.roles, log.columns, list(self._doubts)
        self._check_order(rows)
        log.check_flags(rows)
        if log.spans_a_header(rows) and not roles["time"]:
            warnings.append(
                "The header is repeated inside it. If logs were joined there, give each its own file"
            )
        if self.options.autoreset == "next_step" and name in self._restarts:
            acted, rows = rows, np.append(rows, self._restarts[name])
        else:
            acted = self._acted(rows)
        terminated = self._terminated(self._episodes[name], acted, warnings)
        late = self._late_actions()
        observed = [key for key in self._observed() if key not in late]
        successors = self._successors(name, warnings) if len(acted) == len(rows) else {}
        # A column that is not observed after all repeats its last value.
        padded = np.append(rows, rows[-1]) if successors else rows
        observation = {key: self._column(key, padded) for key in observed}
        for key, successor in successors.items():
            observation[key] = _joined(
                columns[key].take(rows), columns[successor].take(rows[-1:]), key
            )

        texts = [key for key in roles["language"] if columns[key].dtype == object][:1]
        language = [text or "" for key in texts for text in columns[key].values[rows]]
        seconds = self._clock.seconds(rows) if self._clock else None
        spent = list(successors.values())
        if self._clock and seconds is not None:
            spent.append(self._clock.name)
        extra = [*roles["other"], *roles["time"], *roles["clock"], *roles["first"], *roles["last"]]
        extra += [*roles["reward"][1:], *(key for key in roles["language"] if key not in texts)]
        extra = [k for k in extra if k not in observed and (k not in spent or self._is_asked(k))]
        return Episode(
            observation,
            {key: columns[key].take(acted) for key in roles["action"]} or None,
            columns[roles["reward"][0]].take(acted) if roles["reward"] else None,
            terminated=terminated,
            has_final_observation=bool(successors) or len(acted) < len(rows),
            language_instruction=language + language[-1:] * bool(successors) or None,
            extra={key: self._column(key, acted if key in late else rows) for key in extra + late},
            source_names={"reward": (*roles["reward"], "reward")[0]},
            timestamps=seconds,
            names=self._names,
            not_stored=[f"{key} (empty)" for key in log.empty],
            warnings=warnings,
        )

    def _acted(self, rows: np.ndarray) -> np.ndarray:
        """The rows that hold the episode's actions and rewards."""
        has_no_action = self._log.has_no_action
        if self.options.observed_after_action:
            if not self._log.roles["action"]:
                raise BadSource("`options.observed_after_action` needs a column named `action`")
            return rows[1:]
        if len(rows) > 1 and has_no_action[rows[0]] and not has_no_action[rows[1:]].any():
            name = self._log.roles["action"][0]
            raise BadSource(
                f"It is empty at {self._log.columns[name].place(rows[0])}, the episode's first row. "
                "If each row has the action that led to it, set `options.observed_after_action=true`. "
                "Otherwise delete the row",
                name,
            )
        return rows[: len(rows) - has_no_action[rows[-1]]]  # That row is the final observation.

    def _late_actions(self) -> list[str]:
        """Further columns that `action` names, where actions lie a row after their observations."""
        request = self.request
        return [
            name
            for name in (self._log.columns if self.options.observed_after_action else ())
            if _is_among(name, request.action) and not _is_among(name, request.observation)
        ]

    def _terminated(self, rows: np.ndarray, acted: np.ndarray, warnings: list[str]) -> bool:
        terminals, others = (flags[acted] for flags in self._log.endings)
        ended = terminals | others
        early, is_split = ended[:-1] & ~ended[1:], np.diff(acted) > 1
        if self._log.has_episode_ids:
            cells = self._log.columns[self._log.roles["episode"][0]]
            for row in np.flatnonzero(early & is_split)[:1]:
                raise BadSource(
                    f"It ends at {cells.place(acted[row])}, and its number comes back further "
                    "down. Give each episode its own number, or each log its own file"
                )
            if early.any() and not self.options.preset:
                warnings.append("It goes on after an end flag. Its id alone says where it ends")
            if is_split.any() and not is_split[0] and not self._log.roles["time"]:
                warnings.append(
                    "Its id comes back after other episodes' rows, and those rows are joined to it. "
                    "If a counter restarted, give each log its own file"
                )
        # The flag may stand beside the last action, or beside the final observation.
        return bool(terminals[-1:].any() or self._log.endings[0][rows[-1]])

    def _observed(self) -> list[str]:
        """A dataset that began by observing a clock must go on doing so."""
        roles = self._log.roles
        names = {*roles["observation"], *roles["camera"]}
        if not self.request.observation:
            earlier = {key.removeprefix("observation/") for key in self.request.earlier_fields}
            for role in ("clock", "other", "first", "timeout"):
                names |= earlier.intersection(roles[role])
        return [name for name in self._log.columns if name in names]

    def _stored_observation(self) -> list[str]:
        taken = self.request.exclude + self.request.action
        return [key for key in self._observed() if not _is_among(key, taken)]

    def _successors(self, name: str, warnings: list[str]) -> dict[str, str]:
        """The `next_` column of each observation, if these give the final observation."""
        log, rows, twins = self._log, self._episodes[name], self._twins
        if not twins:
            return {}
        if not self._follows(rows[:-1], rows[1:]).all():
            if self.options.split_at_jumps is None:
                warnings.append(
                    f"Its columns such as '{next(iter(twins.values()))}' differ from the rows that "
                    "follow, so rows are missing or a reset has no flag. To end an episode there, "
                    "set `options.split_at_jumps=true`; to keep the rows together, set it to false"
                )
            return {}
        is_blank = any(log.columns[twin].take(rows[-1:]).blanks()[0] for twin in twins.values())
        is_ended = any(flags[rows[-1]] for flags in log.endings)
        if (
            (is_ended and self._resets_at_once)
            or is_blank
            or any(map(self._is_asked, twins.values()))
            or self.request.earlier_fields
            or len(twins) < len(self._stored_observation())
        ):
            return {}
        return twins

    @functools.cached_property
    def _resets_at_once(self) -> bool:
        """Whether the next observation at an end flag is the next episode's start."""
        if self.options.autoreset or not self._restarts:
            return self.options.autoreset == "same_step"
        episodes = self._episodes
        lasts, firsts = np.array([(episodes[n][-1], row) for n, row in self._restarts.items()]).T
        return bool(self._follows(lasts, firsts).mean() >= 0.5)

    def _column(self, name: str, rows: np.ndarray) -> Any:
        cells = self._log.columns[name].take(rows)
        return Frames(len(rows), lambda: cells.values) if is_camera(cells) else cells

    def _is_asked(self, name: str) -> bool:
        request = self.request
        return _is_among(
            name, request.observation + request.action + request.keep + request.exclude
        )

    @functools.cached_property
    def _names(self) -> dict[str, list[str]]:
        """A column names its value, and a list column its values by their places."""
        actions = self._log.roles["action"]
        return {
            name: [name + "".join(f"[{i}]" for i in place) for place in np.ndindex(cells.shape[1:])]
            for name, cells in self._log.columns.items()
            if cells.is_numeric
            and len(cells.shape) <= 2
            and not (actions == [name] and name in _WHOLE_ACTIONS)
        }

    @functools.cached_property
    def _doubts(self) -> list[str]:
        """About the whole log. As each episode's own, they are shown once for all the files."""
        log, request, options = self._log, self.request, self.options
        episodes, taken = self._episodes, request.exclude + request.action
        observed = [n for n in log.roles["observation"] if not _is_among(n, taken)]
        actions = [n for n in log.roles["action"] if not _is_among(n, request.exclude)]
        texts = [self._clock.warning] if self._clock and self._clock.warning else []
        first = next(iter(episodes.values()))
        for role, names in (("observation", observed), ("action", actions)):
            if not getattr(request, role):
                texts += doubts.odd_columns({n: log.columns[n].take(first) for n in names}, role)
        if request.observation:
            observed = [name for name in log.columns if _is_among(name, request.observation)]
        texts += doubts.misleading_order(observed)
        if options.observed_after_action is None and actions and not request.action:
            texts += doubts.late_actions(log.matrix(actions), list(episodes.values()))
        if options.autoreset is None and self._pairs:
            pairs = [(episodes[name], episodes[following]) for name, following in self._pairs]
            rewards = log.matrix(log.roles["reward"][:1]) if log.roles["reward"] else None
            texts += doubts.reset_rows(log.matrix(observed), rewards, pairs)
        return texts

    def _check_order(self, rows: np.ndarray) -> None:
        for name in self._log.roles["time"][:1]:
            times = self._log.columns[name].take(rows)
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


def _is_among(name: str, patterns: Iterable[str]) -> bool:
    loose = [column_name(pattern, 0) for pattern in patterns]
    return name in loose or any(fnmatch.fnmatchcase(name, pattern) for pattern in loose)


def _joined(first: Cells, second: Cells, name: str) -> np.ndarray:
    try:
        return np.concatenate([first[:], second[:]])
    except BadSource as error:
        raise BadSource(str(error), name) from None
