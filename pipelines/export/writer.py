"""What an export needs of a format."""

from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Protocol

import numpy as np

from pipelines.conversion.work import Written
from pipelines.export.episode import EditedEpisode
from pipelines.export.lerobot.writer import LeRobotWriter
from pipelines.export.rlds import RldsWriter
from pipelines.export.work import Part, Plan, Work


class Writer(Protocol):
    """Making one refuses a plan that the format cannot follow.

    Attributes:
        markers: The files without which nothing opens the export.
        folders: Where the format's readers take whatever they find.
        left_out: The fields that the format cannot hold, each with the reason.
        remarks: How the fields were laid out, where the user could not tell.
        most_rows: Of a part that has several episodes.
    """

    markers: tuple[str, ...]
    folders: tuple[str, ...]
    left_out: list[str]
    remarks: list[str]
    most_rows: float

    def files(self, part: Part) -> dict[str, str]:
        """The paths of a part's files, by what they hold."""

    def instructions(self, episode: EditedEpisode) -> list[str]:
        """The texts that need a number before any episode is written."""

    def warnings(self, episode: EditedEpisode) -> Iterator[str]:
        """What the format loses of this episode."""

    def write(
        self, part: Part, episodes: Iterable[EditedEpisode], files: Mapping[str, IO[bytes]]
    ) -> tuple[list[Written], dict[str, np.ndarray]]:
        """Fill a part's files. Return what its receipt must hold for `publish`."""

    def publish(self, work: Work) -> None:
        """Write the metadata, with the markers last."""


def open_writer(plan: Plan) -> Writer:
    return LeRobotWriter(plan) if plan.settings.format == "lerobot" else RldsWriter(plan)
