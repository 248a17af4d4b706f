"""Tells a backup from another recording. LeRobot's upgrade and editing tools leave NAME_old."""

import re

from pipelines.sources.arrow import to_array
from trackway.errors import TrackwayError
from trackway.files import AnyPath

from . import roles
from .meta import Listed, Meta
from .rows import Rows

_COPY = re.compile(r"(.+?)([ ._-]+(old|bak|backup|copy|orig|v2[01]|v30)[ _]?\d*| \(\d+\))+", re.I)


def namesake(folder: AnyPath) -> AnyPath | None:
    """The dataset beside it, of which its name makes it a copy."""
    match = _COPY.fullmatch(folder.name)
    if match and (folder.parent / match[1] / "meta/info.json").exists():
        return folder.parent / match[1]
    return None


def share_an_episode(original: AnyPath, copy: AnyPath) -> bool:
    """Whether the copy has the original's first episode. Editing may have renumbered it."""
    try:
        ours, theirs = Meta(original), Meta(copy)
        keys = [*roles.actions(ours.features), *roles.observations(ours.features, ()).values()]
        keys = [
            key
            for key in keys
            if key in theirs.features and ours.features[key]["dtype"].startswith(("float", "int"))
        ]
        first, rows = next(iter(ours.episodes.values())), Rows(theirs)
        values = _values(Rows(ours), first, keys)
        alike = (e for e in theirs.episodes.values() if e.get("length") == first.get("length"))
        return bool(values) and any(_values(rows, episode, keys) == values for episode in alike)
    except TrackwayError:
        return False  # Whichever is damaged is refused when it is read.


def _values(rows: Rows, episode: Listed, keys: list[str]) -> list[bytes]:
    table = rows.of(episode, [])
    return [to_array(table[k], k).astype("f4").tobytes() for k in keys if k in table.column_names]
