"""An existing RLDS dataset, to resize its images or add chunks and deltas. Other fields are kept."""

import functools
from collections.abc import Iterator
from typing import IO, Any

import cv2
import numpy as np

from pipelines.conversion.steps import DERIVED_KEYS
from pipelines.sources import BadSource, Entry, Episode, Frames, Reader
from pipelines.sources.flat import group
from trackway.data.storage import examples, records, schema
from trackway.data.storage.indexer import indexed_lists
from trackway.data.storage.scan import missing_shard
from trackway.errors import TrackwayError


class RldsReader(Reader):
    markers = (schema.INFO_FILE,)
    keeps_extra = True

    _shard: tuple[str, IO[bytes], list[tuple[int, int]], TrackwayError] | None = None

    @functools.cached_property
    def _schema(self) -> schema.Schema:
        return schema.read_schema(self.path)

    @functools.cached_property
    def _places(self) -> dict[str, tuple[str, int]]:
        """Episode name -> its shard, and its place there."""
        places: dict[str, tuple[str, int]] = {}
        for split, shards in sorted(
            schema.read_splits(self.path).items(), key=lambda s: s[0] != "train"
        ):
            flat = [(shard.name, place) for shard in shards for place in range(shard.episodes)]
            places |= {f"{split}/{number}": place for number, place in enumerate(flat)}
        return places

    def recognises(self) -> bool:
        return (self.path / schema.FEATURES_FILE).exists()

    def entries(self) -> Iterator[Entry]:
        fields = self._schema.fields
        if lost := sorted(key for key, field in fields.items() if field.encoding == "unsupported"):
            self.warnings.append(
                f"These have no fixed shape, and are not stored: {', '.join(lost)}."
            )
        return (Entry(name, split=name.split("/")[0]) for name in self._places)

    def read(self, name: str) -> Episode:
        record = self._record(*self._places[name])
        spans = examples.locate_lists(record)
        steps, metadata = {}, {}
        for key, field in indexed_lists(self._schema).items():
            if key not in spans:
                raise BadSource(f"The record lacks it, though {schema.FEATURES_FILE} lists it", key)
            values = examples.decode_column(record, spans[key], field)
            if key.startswith("steps/"):
                steps[key.removeprefix("steps/")] = _column(values, field)
            elif not field.is_image:
                metadata[key] = values[0]

        is_last = steps.pop("is_last", [False])
        has_filler = bool(metadata[schema.HAS_FILLER] if self._schema.is_converted else is_last[-1])
        if self._schema.is_converted:
            metadata["episode_metadata/source_episode_id"] = metadata[schema.EPISODE_ID]
        ours = schema.OWN_METADATA if self._schema.is_converted else ()
        for key in ("is_first", *DERIVED_KEYS):
            steps.pop(key, None)
        observation, action = (
            {
                key.removeprefix(f"{role}/"): steps.pop(key)
                for key in sorted(group(steps, role).values())
            }
            for role in ("observation", "action")
        )
        return Episode(
            observation["observation"] if "observation" in self._schema.steps else observation,
            action or None,
            steps.pop("reward", None),
            terminated=bool(steps.pop("is_terminal", [False])[-1]),
            has_final_observation=has_filler and bool(action),
            includes_filler=has_filler and bool(action),
            discount=steps.pop("discount", None),
            language_instruction=steps.pop("language_instruction", None),
            extra=steps,
            metadata={
                key.removeprefix("episode_metadata/"): value
                for key, value in metadata.items()
                if key not in ours
            },
        )

    def _record(self, shard: str, place: int) -> bytes:
        path = self.path / shard
        if self._shard is None or self._shard[0] != shard:
            self.resources.close()
            if not path.exists():
                raise missing_shard(path)
            file: IO[bytes] = self.resources.enter_context(path.open("rb"))
            places = []
            fault = records.damaged(path, f"it holds fewer episodes than {schema.INFO_FILE} lists")
            try:  # The episodes before any damage are still sound.
                for bounds in records.find_records(file, path):
                    places.append(bounds)
            except TrackwayError as error:
                fault = error
            self._shard = shard, file, places, fault
        _, file, places, fault = self._shard
        if place >= len(places):
            raise fault
        return records.read_record(file, path, *places[place])[0]


def _column(values: Any, field: schema.Field) -> Any:
    if field.is_image and field.dtype == "float32":
        return Frames(len(values), lambda: map(_decode_floats, values))
    if field.is_image:
        return Frames(len(values), lambda: values)
    return values if field.is_numeric else np.array(values, object)


def _decode_floats(png: bytes) -> np.ndarray:
    """TFDS keeps each float's four bytes as an RGBA pixel."""
    pixels = cv2.imdecode(np.frombuffer(png, np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        raise BadSource("A frame cannot be decoded. Repair or remove the episode")
    return cv2.cvtColor(pixels, cv2.COLOR_BGRA2RGBA).view(np.float32)
