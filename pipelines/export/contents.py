"""The fields of an exported episode, from the dataset's own and from the settings."""

import fnmatch
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pipelines.conversion.columns import SECONDS
from pipelines.conversion.settings import LANGUAGE
from pipelines.export.settings import ExportSettings
from trackway.config import Config
from trackway.data.fields.instructions import may_hold_codes
from trackway.data.fields.lookup import find_key
from trackway.data.storage.edits import Edits
from trackway.data.storage.manifest import Manifest
from trackway.data.storage.schema import (
    FLAGS,
    LANGUAGE_KEYS,
    OWN_METADATA,
    TEXT,
    TIMESTAMP,
    Field,
    Schema,
    read_schema,
)
from trackway.errors import TrackwayError
from trackway.files import AnyPath

LABELS, NOTE = "episode_metadata/labels", "episode_metadata/note"
CHUNK_KEYS, DELTA_KEYS = ("action_chunk", "action_chunk_mask"), ("delta", "delta_mask")
_ABOUT_LANGUAGE = re.compile(r"language|instruction")


@dataclass(frozen=True)
class Contents(Config):
    stored: Schema
    schema: Schema  # of an edited episode
    origins: dict[str, str]  # the stored key behind each of its keys, unless the export makes it
    language: str | None  # the stored key of the instruction, as text or as byte codes
    reworded: list[str]  # the keys that take a new instruction
    fps: float | None
    recorded_fps: float | None
    names: dict[str, list[str]]
    action_fields: dict[str, int]
    chunk: int | None
    scales: list[int]
    delta_fields: list[str]
    left_out: list[str]

    @property
    def has_timestamps(self) -> bool:
        """Another tool's field of that name has an unknown unit."""
        return self.stored.is_converted and self.schema.steps.get(TIMESTAMP) == SECONDS

    @property
    def derived_keys(self) -> list[str]:
        """Those that look ahead, and so are computed again."""
        return [*CHUNK_KEYS * bool(self.chunk), *DELTA_KEYS * bool(self.scales)]

    def stale_language(self) -> list[str]:
        """Fields that go on describing the old instruction of a reworded episode."""
        return [
            key
            for key, field in self.schema.fields.items()
            if field.dtype != "bool" and key not in self.reworded
            if _ABOUT_LANGUAGE.search(key) or key == self.language
        ]


def is_under(group: str, key: str) -> bool:
    """Whether a key is that of a group, such as `action`, or of one of its members."""
    return key.partition("/")[0] == group


def matching(patterns: Iterable[str], keys: Collection[str], flag: str) -> list[str]:
    """In the order of the patterns. One may be a glob or a group, and leave out the first folder."""
    matches: list[str] = []
    spellings = {key: (key, key.partition("/")[2] or key) for key in keys}
    for pattern in patterns:
        members = [
            key
            for key, names in spellings.items()
            if any(n.startswith(f"{pattern}/") or fnmatch.fnmatchcase(n, pattern) for n in names)
        ]
        exact = [pattern] if pattern in keys else [k for k in keys if pattern in spellings[k]]
        if not (exact or members):
            raise TrackwayError(
                f"{flag} names '{pattern}', which matches no field. "
                f"Choose from: {', '.join(keys) or 'none'}."
            )
        matches += exact or members
    return list(dict.fromkeys(matches))


def choose_contents(folder: AnyPath, settings: ExportSettings, edits: Edits) -> Contents:
    stored = read_schema(folder)
    manifest: Mapping[str, Any] = Manifest(folder) if stored.is_converted else {}
    converted_with, delta_fields = manifest.get("settings", {}), manifest.get("delta_fields", [])
    left_out = dict(_left_out(stored, settings, converted_with, delta_fields))
    steps, episode = (
        {key: field for key, field in sorted(fields.items()) if key not in left_out}
        for fields in (stored.steps, stored.episode)
    )
    origins = {key: key for key in (*steps, *episode)}

    def add(fields: dict[str, Field], key: str, field: Field) -> None:
        """As in a conversion, the source's own field of that name gets `source_` before it."""
        group, slash, name = key.rpartition("/")
        for other in [k for k in fields if f"{k}/".startswith(f"{key}/")]:
            moved, rest = name, other.removeprefix(key)
            while (new := f"{group}{slash}{moved}{rest}") in fields:
                moved = f"source_{moved}"
            fields[new], origins[new] = fields.pop(other), origins.pop(other)
        fields[key] = field

    language = _find_language(Schema(steps, episode), settings.language)
    texts = {key for key, field in (steps | episode).items() if field == TEXT}
    reworded = [key for key in dict.fromkeys((language, *LANGUAGE_KEYS)) if key and key in texts]
    labels = settings.labels, settings.exclude_labels
    kept = [edit for edit in edits.episodes.values() if edit.is_selected(*labels)]
    if not reworded and any(edit.instruction is not None for edit in kept):
        add(steps, LANGUAGE, TEXT)
        reworded = [LANGUAGE]
    for key in FLAGS:
        if key not in steps or not steps[key].is_numeric:
            add(steps, key, Field((), "bool"))
    for key, field in OWN_METADATA.items() if not stored.is_converted else ():
        add(episode, key, field)
    if any(edit.labels for edit in kept):
        add(episode, LABELS, TEXT)
    if any(edit.note for edit in kept):
        add(episode, NOTE, TEXT)
    actions = {key: field.size for key, field in steps.items() if is_under("action", key)}
    has_chunks, has_deltas = (keys[0] in steps for keys in (CHUNK_KEYS, DELTA_KEYS))
    return Contents(
        stored,
        Schema(steps, episode),
        origins,
        language,
        reworded,
        settings.fps or manifest.get("fps"),
        manifest.get("fps"),
        {key: names for key, names in manifest.get("names", {}).items() if key in steps},
        manifest.get("action_fields", actions) if "action" in actions else actions,
        converted_with.get("chunk") if has_chunks else None,
        converted_with.get("scales", []) if has_deltas else [],
        delta_fields if has_deltas else [],
        [f"{key} ({reason})" for key, reason in left_out.items()],
    )


def _left_out(
    stored: Schema,
    settings: ExportSettings,
    converted_with: Mapping[str, Any],
    delta_fields: list[str],
) -> Iterator[tuple[str, str]]:
    """Keys, each with the reason."""
    needed = {*FLAGS, *(OWN_METADATA if stored.is_converted else ())}
    excluded = matching(settings.exclude, sorted(stored.fields.keys() - needed), "--exclude")
    yield from ((key, "excluded") for key in excluded)
    for key, field in sorted(stored.fields.items()):
        if field.encoding == "unsupported" and key not in excluded:
            yield key, "no single image, text or tensor of a fixed shape"
    for keys, setting, sources in (
        (CHUNK_KEYS, "chunk", ["action"]),
        (DELTA_KEYS, "scales", [f"observation/{name}" for name in delta_fields]),
    ):
        if not stored.is_converted or keys[0] not in stored.steps:
            continue
        if not converted_with.get(setting):
            reason = "manifest.json does not say how it was made"
        elif {*keys, *sources} & set(excluded):
            reason = "it goes with an excluded field"
        else:
            continue
        yield from ((key, reason) for key in keys if key not in excluded)


def _find_language(schema: Schema, name: str | None) -> str | None:
    if name is None:
        return next((key for key in LANGUAGE_KEYS if schema.fields.get(key) == TEXT), None)
    keys = [key for key, field in schema.fields.items() if field == TEXT or may_hold_codes(field)]
    if (key := find_key(name, "episode_metadata", schema)) not in keys:
        raise TrackwayError(
            f"--language names '{name}', which is neither text nor a row of bytes. "
            f"Choose from: {', '.join(keys) or 'none'}."
        )
    return key
