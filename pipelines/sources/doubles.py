"""Sources that a folder holds twice, and files in it that no source takes."""

import collections
import contextlib
import logging
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from pipelines.sources.listing import Listing, is_hidden
from pipelines.sources.reader import Reader

log = logging.getLogger("trackway.convert")

# What file managers, editors and sync programs add to the name of a copy.
_COPY_MARK = re.compile(
    r"(\.sync-conflict-[\w-]+| \([^()/]*conflict[^()/]*\)|( - | |_)\(?copy\)?( \(?\d+\)?)?"
    r"|[ ._-](bak|backup|old|orig))(?=[./]|$)|(?<![^/])(copy of |(backups?|old)/)",
    re.IGNORECASE,
)
_DATA = (
    *(".csv", ".tsv", ".parquet", ".xlsx", ".csv.gz", ".h5", ".hdf5", ".npz", ".pkl"),
    *(".bag", ".mcap", ".db3"),
)
_MEDIA = (".mp4", ".avi", ".mkv", ".mov", ".jpg", ".jpeg", ".png")
_NAMES_SHOWN = 3


def distinct_sources(
    listing: Listing, stamps: Mapping[str, str], converted: Collection[str] = ()
) -> dict[str, str]:
    """Each source once, however many links lead to it. Those in `converted` always stay."""
    left_out: dict[str, str] = {}
    doubled: dict[str, str] = {}
    for names in _linked(listing, list(stamps)):
        first, *others = sorted(
            names, key=lambda name: (name not in converted, _is_behind_a_link(listing, name))
        )
        doubled |= {name: first for name in others if name in converted}
        left_out |= {name: first for name in others if name not in converted}
    _warn("Links lead to the same data twice, and it is read once: %s.", left_out, "is")
    _warn(
        "The dataset holds these twice, because links lead to the same data: %s. "
        "To have each once, convert into a new folder.",
        doubled,
        "is",
    )
    stamps = {name: stamp for name, stamp in stamps.items() if name not in left_out}
    originals = {name: _COPY_MARK.sub("", name) for name in stamps}
    _warn(
        "These are named like copies: %s. Move a copy out of the source.",
        {name: plain for name, plain in originals.items() if plain != name and plain in stamps},
        "beside",
    )
    return stamps


def report_unread(listing: Listing, reader: type[Reader], format_name: str) -> None:
    """Name what could not be followed, and the data files that are no part of any source."""
    sources = listing.sources(reader)
    lost = [
        f"{name} {why}"
        for name, why in sorted(listing.unreachable.items())
        if name not in sources and not is_hidden(name)
    ]
    if lost:
        log.warning("Not read: %s.", _first_few(lost))
    taken = {file for name in sources for file in listing.files_of(name)}
    beside = {str(path) for name in sources for path in reader.companions(listing.locate(name))}
    # A specific format may find its cameras' files by itself.
    suffixes = (*_DATA, *_MEDIA) if reader.generic else _DATA
    if others := [
        name
        for name in listing.names
        if name.lower().endswith(suffixes) and name not in taken and not is_hidden(name)
        if str(listing.locate(name)) not in beside
    ]:
        log.warning("Not read, as no part of %s: %s.", format_name, _first_few(others))


def _linked(listing: Listing, names: Sequence[str]) -> list[list[str]]:
    """Groups of sources that are the same files on the disk, by symbolic or hard links."""
    if not isinstance(listing.root, Path) or len(names) < 2:
        return []
    groups = collections.defaultdict(list)
    for name in names:
        with contextlib.suppress(OSError):  # A broken link is named when it is read.
            statuses = [listing.locate(file).stat() for file in listing.files_of(name)]
            # Some network drives number no file, or many alike.
            if all(status.st_ino for status in statuses):
                identity = ((s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns) for s in statuses)
                groups[tuple(identity)].append(name)
    return [group for group in groups.values() if len(group) > 1]


def _is_behind_a_link(listing: Listing, name: str) -> bool:
    root = Path(str(listing.root)).resolve()
    return (root / name).resolve() != root / name


def _warn(text: str, pairs: Mapping[str, str], relation: str) -> None:
    if pairs:
        log.warning(text, _first_few([f"{a} {relation} {b}" for a, b in pairs.items()]))


def _first_few(items: Sequence[str]) -> str:
    more = len(items) - _NAMES_SHOWN
    return "; ".join(items[:_NAMES_SHOWN]) + f"; and {more} more" * (more > 0)
