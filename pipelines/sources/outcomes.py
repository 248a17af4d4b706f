"""What a reader may raise from `entries` that is no fault of the file."""

import shlex
from collections.abc import Sequence

from trackway.errors import TrackwayError


class PartOfAnother(TrackwayError):
    """The file has no episodes to itself: another file of its folder gives them."""


class IncompleteRequest(TrackwayError):
    """The settings lack something that every file of the format needs, so no other file is tried.

    `contents` shows what there is to choose from, and `flags` would complete the command.
    """

    def __init__(self, reason: str, contents: str = "", flags: Sequence[str] = ()) -> None:
        example = f"For example: {shlex.join(flags)}" if flags else ""
        super().__init__("\n\n".join(filter(None, (reason, contents, example))))
        self.reason, self.contents, self.flags = reason, contents, flags
