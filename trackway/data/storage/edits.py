"""What a person decided about each episode, kept in one JSON file beside unchanged shards."""

import collections
import dataclasses
import json
import logging
import os
import re
import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import NonNegativeInt, StringConstraints

from trackway.buckets import is_remote
from trackway.config import Config, changed_settings, parse, to_json_data
from trackway.data.storage.manifest import Manifest
from trackway.data.storage.records import FOOTER_BYTES
from trackway.data.storage.schema import (
    DATASET_VERSION,
    Shard,
    first_episode_ids,
    read_schema,
    read_splits,
)
from trackway.data.storage.stores import locate_folder
from trackway.errors import TrackwayError
from trackway.files import AnyPath, atomic_path, check_version, exclusive, fingerprint

log = logging.getLogger(__name__)

EDITS_FILE = "edits.json"
EDITS_VERSION = 1

_SURROGATE = re.compile("[\ud800-\udfff]")  # JSON can spell one alone, and UTF-8 cannot.

T = TypeVar("T")
Label = Annotated[str, StringConstraints(strip_whitespace=True)]


class EditsChanged(TrackwayError):
    """Somebody else has written the file since it was read."""


@dataclass(frozen=True)
class Edit(Config):
    """Of one episode. The default changes nothing."""

    exclude: bool | None = None  # False is a person's decision, which no finding overrules.
    keep: tuple[NonNegativeInt, NonNegativeInt] | None = None  # stored steps, as [start, stop)
    instruction: str | None = None  # for every step
    labels: tuple[Label, ...] = ()
    note: str = ""

    def __post_init__(self) -> None:
        if self.keep and self.keep[0] >= self.keep[1]:
            raise ValueError(
                f"`keep` is {list(self.keep)}, which holds no step. Give [start, stop] with the "
                "start first, or `exclude` the episode."
            )
        if half := _SURROGATE.search("".join([self.instruction or "", self.note, *self.labels])):
            raise ValueError(
                f"Its text holds {half[0]!a}, which is half of a character. Delete or complete it."
            )

    def is_selected(self, labels: Collection[str], exclude_labels: Collection[str]) -> bool:
        """It needs one of `labels`, if any are given, and none of `exclude_labels`."""
        has_label = not labels or not set(labels).isdisjoint(self.labels)
        return has_label and set(exclude_labels).isdisjoint(self.labels) and not self.exclude

    def as_json(self) -> dict[str, Any]:
        return {name: to_json_data(getattr(self, name)) for name in changed_settings(self)}


@dataclass(frozen=True)
class DatasetStamp(Config):
    """Tells a dataset from others, wherever it is moved and whatever is appended to it."""

    name: str  # for people alone
    shards: dict[str, str]  # a fingerprint of the first and the last shard of each split

    @classmethod
    def of(cls, folder: AnyPath) -> "DatasetStamp":
        splits = read_splits(folder)
        ends = {shard.name for shards in splits.values() for shard in (*shards[:1], *shards[-1:])}
        name = folder.parent.name if folder.name == DATASET_VERSION else folder.name
        marks = _shard_marks(folder, splits, ends)
        return cls(name, {shard: mark for shard, mark in marks if mark})

    def fits(self, folder: AnyPath, splits: Mapping[str, list[Shard]]) -> bool:
        """A shard that is listed and not downloaded proves nothing."""
        marks = dict(_shard_marks(folder, splits, self.shards))
        return all(marks.get(shard, "") in (mark, None) for shard, mark in self.shards.items())


@dataclass(frozen=True)
class Edits(Config):
    """A file's content. `edits[episode_id]` is an `Edit`, also for an episode that has none."""

    episodes: dict[NonNegativeInt, Edit] = field(default_factory=dict)
    dataset: DatasetStamp | None = None  # A file that a person wrote may lack it.

    __iter__ = None  # Or Python would iterate through `__getitem__`, for ever.

    def __getitem__(self, episode_id: int) -> Edit:
        return self.episodes.get(episode_id, _NO_EDIT)

    def updated(self, changes: Mapping[int, Edit]) -> "Edits":
        """With these in place of their episodes' edits."""
        episodes = {**self.episodes, **changes}
        return dataclasses.replace(
            self, episodes={number: edit for number, edit in episodes.items() if edit != _NO_EDIT}
        )

    def kept_steps(self, episode_id: int, length: int) -> range:
        """Of an episode that has `length` stored steps."""
        keep = self[episode_id].keep or (0, length)
        check_kept(keep, episode_id, length)
        return range(*keep)

    def check_labels(self, labels: Sequence[str]) -> None:
        """One that no episode has is a misspelling."""
        known = {label for edit in self.episodes.values() for label in edit.labels}
        if unknown := [label for label in labels if label not in known]:
            raise TrackwayError(
                f"No episode has the label '{unknown[0]}'. "
                f"The edits have: {', '.join(sorted(known)) or 'no labels'}."
            )

    def counts(self) -> dict[str, int]:
        """How many episodes are `excluded`, and of the rest `trimmed`, `reworded` and `labelled`."""
        kept = [edit for edit in self.episodes.values() if not edit.exclude]
        return {
            "excluded": len(self.episodes) - len(kept),
            "trimmed": sum(bool(edit.keep) for edit in kept),
            "reworded": sum(edit.instruction is not None for edit in kept),
            "labelled": sum(bool(edit.labels) for edit in kept),
        }

    def summary(self) -> str:
        """Such as `2 excluded, 1 trimmed`."""
        return ", ".join(f"{n:,} {how}" for how, n in self.counts().items() if n) or "none changed"

    def as_text(self) -> str:
        """JSON with a line for each episode, so that it can be read, edited and compared."""
        head = [f' "format_version": {EDITS_VERSION}']
        if self.dataset:
            head.append(f' "dataset": {json.dumps(to_json_data(self.dataset), ensure_ascii=False)}')
        lines = ",".join(
            f'\n  "{number}": {json.dumps(edit.as_json(), ensure_ascii=False)}'
            for number, edit in sorted(self.episodes.items())
        )
        return "{\n" + ",\n".join([*head, f' "episodes": {{{lines}\n }}']) + "\n}\n"


@dataclass(frozen=True)
class _Header(Config):
    format_version: int


_NO_EDIT = Edit()


def check_kept(keep: tuple[int, int], episode_id: int, length: int) -> None:
    if keep[1] > length:
        raise TrackwayError(
            f"The edits keep steps {list(keep)} of episode {episode_id}, which has {length}. "
            f"Lower the second number to {length} at most."
        )


def read_edits(
    name: str | os.PathLike[str] | None, folder: AnyPath, setting: str = "the dataset's `edits`"
) -> Edits:
    """The edits that a user names for the dataset in `folder`. None and "" are no edits.

    A relative name may be of a file in the working folder, or in the dataset's.
    `setting` is where the user gives that name.
    """
    if name is None and (folder / EDITS_FILE).is_file():
        log.warning(
            '%s is not applied. To apply it, give that path as %s. To go without, give "".',
            *(folder / EDITS_FILE, setting),
        )
    if not name:
        return Edits()
    path = locate_edits(name, folder)
    try:
        return _parse(path.read_bytes(), path, folder)
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        raise TrackwayError(
            f"There is no edits file {name}. Correct the path, or make one with `trackway view`."
        ) from None


def locate_edits(name: str | os.PathLike[str], folder: AnyPath) -> AnyPath:
    """Where the file is, or else where it would be made."""
    if is_remote(name := os.fspath(name)):
        parent, _, file = name.rpartition("/")
        return locate_folder(parent) / file
    path = Path(name).expanduser()
    if path.is_absolute() or ".." in path.parts or not (beside := folder / name).is_file():
        return path
    if path.is_file() and path.read_bytes() != beside.read_bytes():
        raise TrackwayError(
            f"The edits '{name}' may be {path.absolute()} or {beside}, which differ. "
            "Give the whole path of one."
        )
    return path if path.is_file() else beside


class EditsFile:
    """A local file that is saved whole or not at all, and never over a change that it has not read."""

    def __init__(self, path: AnyPath, folder: AnyPath) -> None:
        """`path` need not exist. `folder` is the dataset's."""
        if not isinstance(path, Path):
            raise TrackwayError(
                f"Edits are saved on a local disk, and {path} is not. Name a local file, and "
                "upload it when you have finished."
            )
        self.path, self._folder = path.resolve(), folder
        self._stamp = DatasetStamp.of(folder)
        self.reload()

    def reload(self) -> None:
        """Take `edits` from the file as it is now."""
        content = self._content()
        self.edits = Edits() if content is None else _parse(content, self.path, self._folder)
        self._seen = content

    def has_changed(self) -> bool:
        return self._content() != self._seen

    def save(self, edits: Edits) -> None:
        """Raises `EditsChanged` if the file is not as it was last read or saved."""
        edits = dataclasses.replace(edits, dataset=self._stamp)
        content = edits.as_text().encode()
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with exclusive(self.path.parent), atomic_path(self.path) as partial:
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            if self.has_changed():
                raise EditsChanged(
                    f"{self.path} has changed since it was read, and was left as it is. "
                    "Read it again, and repeat the change."
                )
            if self._seen is not None:
                shutil.copymode(self.path, partial)
        self.edits, self._seen = edits, content

    def _content(self) -> bytes | None:
        return self.path.read_bytes() if self.path.exists() else None


def _parse(content: bytes, path: AnyPath, folder: AnyPath) -> Edits:
    try:
        values = json.loads(content, object_pairs_hook=_stated)
    except ValueError as error:
        raise TrackwayError(f"{path} cannot be read as JSON ({error}). Repair it.") from None
    if not isinstance(values, dict):
        raise TrackwayError(
            f'{path} holds no edits, which are as {{"episodes": {{"7": {{"exclude": true}}}}}}. '
            "Give a plain list of episodes as the dataset's `exclude`."
        )
    header = _parsed(_Header, {"format_version": values.pop("format_version", 1)}, path)
    check_version(path, header.format_version, EDITS_VERSION)
    edits = _parsed(Edits, values, path)
    if len(edits.episodes) < len(values.get("episodes", ())):
        raise TrackwayError(f"{path} spells one episode's id in two ways. Join the two entries.")
    _check_dataset(edits, path, folder)
    return edits


def _parsed(cls: type[T], values: Any, path: AnyPath) -> T:
    try:
        return parse(cls, values)
    except TrackwayError as error:
        raise TrackwayError(f"In the edits {path}: {error}") from None


def _stated(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A null says nothing. Of a repeated key, JSON's own rule would lose an edit without a word."""
    if len(values := dict(pairs)) < len(pairs):
        [(key, _)] = collections.Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f'"{key}" is given twice')
    return {key: value for key, value in values.items() if value is not None}


def _check_dataset(edits: Edits, path: AnyPath, folder: AnyPath) -> None:
    splits = read_splits(folder)
    if edits.dataset and not edits.dataset.fits(folder, splits):
        raise TrackwayError(
            f"{path} holds the edits of another dataset, '{edits.dataset.name}', and not of "
            f"{folder}. If both have the same episodes under the same ids, delete its "
            '"dataset" entry.'
        )
    total = sum(shard.episodes for shards in splits.values() for shard in shards)
    if unknown := Manifest(folder).unknown_ids(edits.episodes, total):
        raise TrackwayError(
            f"{path} edits episode {min(unknown)}, which {folder} does not have. Correct the id, "
            "or give that dataset's own edits."
        )


def _shard_marks(
    folder: AnyPath, splits: Mapping[str, list[Shard]], names: Collection[str]
) -> Iterator[tuple[str, str | None]]:
    """Each named shard's place, size and last checksum, as a fingerprint. None if it is absent."""
    # Another tool's episodes are numbered through the splits, so earlier splits move their ids.
    firsts = {} if read_schema(folder).is_converted else first_episode_ids(splits)
    for split, shards in splits.items():
        first = firsts.get(split, 0)
        for shard in shards:
            if shard.name in names:
                ending = _ending(folder / shard.name)
                yield shard.name, ending and fingerprint([first, shard.episodes, ending])
            first += shard.episodes


def _ending(path: AnyPath) -> str | None:
    if not path.is_file():
        return None
    with path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(0, size - FOOTER_BYTES))
        return f"{size} {file.read(FOOTER_BYTES).hex()}"
