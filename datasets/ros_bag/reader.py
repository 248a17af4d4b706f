"""ROS 1 bags and ROS 2 sqlite3 and MCAP recordings, sampled on a fixed grid. See docs/ros.md.

splits -> containers -> recording     which files, and their messages' times and bytes
definitions, layouts, images          what the bytes mean
fields -> streams -> timeline         what is chosen, when it was heard, and so the episodes
"""

import contextlib
import functools
from typing import Any

import numpy as np

from pipelines.sources import BadSource, Entry, Episode, Reader
from pipelines.sources.outcomes import PartOfAnother
from trackway.files import AnyPath

from . import overview
from .containers import SUFFIXES
from .fields import Choice, Field
from .options import BagOptions
from .part import SECOND
from .recording import Recording
from .splits import METADATA, Split, listed_parts, names_in
from .streams import Numbers
from .timeline import Timeline


class RosReader(Reader):
    """The first file of a recording gives all its episodes, and the other files give none."""

    patterns = (*(f"*{suffix}" for suffix in SUFFIXES), METADATA)
    keeps_extra = True
    selects_fields = True

    Options = BagOptions

    @classmethod
    def companions(cls, path: AnyPath) -> list[AnyPath]:
        with contextlib.suppress(Exception):  # Reading it will say what is wrong, and where.
            return Split(path, BagOptions()).parts()[0]
        return []

    def recognises(self) -> bool:
        folder = self.path.parent
        return self.path.name.lower() != METADATA or bool(listed_parts(folder) or names_in(folder))

    def entries(self) -> list[Entry]:
        episodes = self._timeline.episodes
        notes = [*self._recording.warnings, *self._timeline.warnings, *self._choice.warnings]
        self.warnings = list(dict.fromkeys([*notes, *self.warnings]))
        return [Entry(str(number), len(steps.numbers)) for number, steps in enumerate(episodes)]

    def read(self, name: str) -> Episode:
        choice, timeline = self._choice, self._timeline
        grid = timeline.grid(timeline.episodes[int(name)])
        numbers, warnings = {}, []
        for stream, paths in choice.paths.items():
            if isinstance(stream, Numbers):
                numbers[stream], notes = stream.read(grid, paths)
                warnings += notes

        def column(field: Field) -> Any:
            stream: Any = field.stream
            if not isinstance(stream, Numbers):
                return stream.read(grid)
            dtype = np.result_type(*{stream.values[path].dtype for path in field.paths})
            return np.column_stack([numbers[stream][path] for path in field.paths]).astype(
                dtype.name
            )

        instruction = choice.instruction
        observation, action, extra = (
            {f.name: column(f) for f in choice.fields if f.role == role and f is not instruction}
            for role in ("observation", "action", "keep")
        )
        return Episode(
            observation,
            action or None,
            language_instruction=instruction and list(column(instruction)),
            extra=extra,
            metadata={"clock": self.options.clock, "start_time_ns": grid[0]},
            source_names={field.name: field.source for field in choice.fields},
            fps=self.request.fps,
            timestamps=(grid - timeline.origin) / SECOND,
            names={field.name: names for field in choice.fields if (names := field.value_names)},
            not_stored=choice.not_stored,
            warnings=warnings,
            conventions=choice.quantities,
        )

    @functools.cached_property
    def _recording(self) -> Recording:
        split = Split(self.path, self.options)
        if not split.is_first:
            raise PartOfAnother("It belongs to a recording that another file begins")
        paths, missing = split.parts()
        if missing and not (self.options.salvage and paths):
            remedy = "If the files are separate recordings, pass --config.options.join_parts=false"
            raise BadSource(
                f"The recording lacks {', '.join(missing)}. Copy it again, or read the rest with "
                "--config.options.salvage=true" + f". {remedy}" * (not split.is_listed)
            )
        if missing:
            self.warnings.append(f"The recording lacks {', '.join(missing)}.")
        if len(paths) > 1 and not split.is_listed and self.options.join_parts is None:
            self.warnings.append(
                f"It and the files up to {paths[-1].name} are read as one recording. If they are "
                "not, pass --config.options.join_parts=false."
            )
        return Recording(paths, self.resources, self.options.salvage)

    @functools.cached_property
    def _choice(self) -> Choice:
        if not (self.request.observation and self.request.fps):
            raise overview.incomplete(self.path.name, self._recording, self.request, self.options)
        return Choice(self._recording, self.request, self.options)

    @functools.cached_property
    def _timeline(self) -> Timeline:
        choice = self._choice
        assert self.request.fps
        return Timeline(self._recording, choice, self.request.fps, self.options)
