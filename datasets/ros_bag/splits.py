"""Which files of a folder are the parts of one recording."""

import contextlib
import functools
import os
import re
from pathlib import Path
from typing import NamedTuple

from ruamel.yaml import YAML, YAMLError

from pipelines.sources import BadSource
from trackway.files import AnyPath

from .containers import SUFFIXES, container_of, open_part
from .options import BagOptions
from .part import SECOND

METADATA = "metadata.yaml"

# `rosbag record -o` puts the time at which it began each part before the part's number.
_NUMBERED = re.compile(r"(.*?)(?:_?\d{4}(?:-\d\d){5})?_(\d+)\.[a-zA-Z3.]+")
# Changing files takes a recorder less time than this, and restarting takes more.
_SEAM = SECOND // 4


class _Span(NamedTuple):
    start: int
    end: int
    messages: int
    topics: frozenset[str]


def listed_parts(folder: AnyPath) -> list[str]:
    """The names that a rosbag2 folder's metadata gives, in order. Empty if it has no such file."""
    try:
        # The other entries are long, and the parser is slow.
        text = (folder / METADATA).read_text("utf-8", "replace")
        entry = re.search(r"^( +)relative_file_paths:.*\n?(?:\1[ -].*\n?)*", text, re.M)
        names = YAML(typ="safe").load(entry[0])["relative_file_paths"] if entry else None
    except (FileNotFoundError, YAMLError):
        return []
    return [Path(name).name for name in names or ()]


def names_in(folder: AnyPath) -> list[str]:
    names = os.listdir(folder) if isinstance(folder, Path) else [p.name for p in folder.iterdir()]
    return [name for name in names if name.lower().endswith(SUFFIXES) and name[0] != "."]


class Split:
    """The recording that one file belongs to."""

    def __init__(self, path: AnyPath, options: BagOptions) -> None:
        self._folder, self._name, self._options = path.parent, path.name, options
        self._span = functools.cache(self._read_span)
        self._listed = [] if container_of(path.name) == ".bag" else self._read_listed()
        self.is_listed = path.name in (METADATA, *self._listed)
        self._series: dict[int, str] = {}
        self._number, self._stem = 0, ""
        numbered = _NUMBERED.fullmatch(path.name)
        if numbered and not self.is_listed and options.join_parts is not False:
            self._stem, self._number = numbered[1], int(numbered[2])
            self._series = self._read_series()

    @property
    def is_first(self) -> bool:
        """Whether this file stands for the recording."""
        if self.is_listed:
            present = (name for name in self._listed if (self._folder / name).exists())
            return bool(self._listed) and self._name == next(present, METADATA)
        return not self._continues(self._number)

    def parts(self) -> tuple[list[AnyPath], list[str]]:
        """The recording's files, and the names of any that it lacks."""
        if self.is_listed:
            missing = [name for name in self._listed if not (self._folder / name).exists()]
            return [self._folder / name for name in self._listed if name not in missing], missing
        if not self._series:
            return [self._folder / self._name], []
        numbers = sorted(self._series)
        first = last = numbers.index(self._number)
        while self._continues(numbers[first]):
            first -= 1
        while last + 1 < len(numbers) and self._continues(numbers[last + 1]):
            last += 1
        numbers = numbers[first : last + 1]
        is_split = len(numbers) > 1 or self._is_rosbag2_folder
        expected = range(0 if is_split and not first else numbers[0], numbers[-1])
        missing = [f"part {number}" for number in expected if number not in numbers]
        return [self._folder / self._series[number] for number in numbers], missing

    @property
    def _is_rosbag2_folder(self) -> bool:
        return self._stem == self._folder.name and container_of(self._name) != ".bag"

    def _read_listed(self) -> list[str]:
        def on_disk(name: str) -> str:  # It may have been packed or unpacked since.
            others = (name, f"{name}.zstd", name.removesuffix(".zstd"))
            return next((other for other in others if (self._folder / other).exists()), name)

        return [on_disk(name) for name in listed_parts(self._folder)]

    def _read_series(self) -> dict[int, str]:
        """The unlisted files that are named as this one is, by their numbers."""
        alike = [
            (int(numbered[2]), name)
            for name in sorted(names_in(self._folder))
            if name.startswith(self._stem) and name not in self._listed
            if (numbered := _NUMBERED.fullmatch(name)) and numbered[1] == self._stem
            if container_of(name) == container_of(self._name)
        ]
        if len(series := dict(alike)) == len(alike):
            return series
        # Where recordings differ only by their dates, each is a run of rising numbers.
        run: dict[int, str] = {}
        for number, name in alike:
            if run and number <= max(run):
                if self._name in run.values():
                    break
                run = {}
            run[number] = name
        return run

    def _continues(self, number: int) -> bool:
        """Whether this file goes on from the one before it, even if parts between them are lost."""
        previous = max((other for other in self._series if other < number), default=None)
        if previous is None or self._options.join_parts:
            return previous is not None
        before, after = self._span(previous), self._span(number)
        if not (before and after):  # One is damaged or empty, and only the names can tell.
            return self._is_rosbag2_folder
        pause = after.start - before.end
        if self._is_rosbag2_folder:
            return pause > -_SEAM
        if previous == number - 1:
            return self._is_seamless(number)
        # Lost parts: the others join up, or else the pause is just as long as they would have been.
        neighbours = [n for n in (previous, number + 1) if {n - 1, n} <= self._series.keys()]
        if neighbours:
            return any(map(self._is_seamless, neighbours))
        lost = (number - previous - 1) * (before.end - before.start)
        return abs(pause - lost) < lost / 10

    def _is_seamless(self, number: int) -> bool:
        before, after = self._span(number - 1), self._span(number)
        if not (before and after and before.topics & after.topics) or after.start <= before.start:
            return False
        usual = (before.end - before.start) * len(before.topics) // before.messages
        return -_SEAM < after.start - before.end < max(_SEAM, min(2 * usual, 2 * SECOND))

    def _read_span(self, number: int) -> _Span | None:
        with contextlib.ExitStack() as resources, contextlib.suppress(BadSource):
            path = self._folder / self._series[number]
            part, _ = open_part(path, resources, self._options.salvage, only_summary=True)
            topics = frozenset(part.topics[n].name for n, count in part.counts.items() if count)
            if topics:
                return _Span(part.start, part.end, sum(part.counts.values()), topics)
        return None
