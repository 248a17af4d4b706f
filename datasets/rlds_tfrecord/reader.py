"""An existing RLDS dataset, to resize its images or add chunks and deltas. Other fields are kept."""

import functools
from collections.abc import Iterator, Mapping
from typing import IO, Any

import cv2
import numpy as np

from pipelines.conversion.columns import DERIVED_KEYS
from pipelines.sources import BadSource, Entry, Episode, Frames, Numbers, Reader
from pipelines.sources.encoded import decode_unchanged
from pipelines.sources.exported import EXPORT_FORMAT
from pipelines.sources.flat import group
from trackway.data.storage import examples, records, schema
from trackway.data.storage.indexer import indexed_lists
from trackway.data.storage.manifest import Manifest
from trackway.data.storage.scan import miscounted_shard, missing_shard
from trackway.errors import TrackwayError

from .unlisted import with_unlisted


class RldsReader(Reader):
    markers = (schema.INFO_FILE,)
    keeps_extra = True

    _shard: tuple[str, IO[bytes], list[tuple[int, int]], TrackwayError] | None = None

    @functools.cached_property
    def _schema(self) -> schema.Schema:
        return schema.read_schema(self.path)

    @functools.cached_property
    def _manifest(self) -> Mapping[str, Any]:
        """The format, the rate and the names, if Trackway wrote any."""
        manifest = Manifest(self.path) if self._schema.is_converted else {}
        return {key: manifest[key] for key in ("format", "fps", "names") if key in manifest}

    @functools.cached_property
    def _splits(self) -> dict[str, list[schema.Shard]]:
        return with_unlisted(self.path, self._schema.is_converted, self.warnings)

    @functools.cached_property
    def _places(self) -> dict[str, tuple[schema.Shard, int]]:
        """Episode name -> its shard, and its place there."""
        places: dict[str, tuple[schema.Shard, int]] = {}
        for split, shards in sorted(self._splits.items(), key=lambda s: s[0] != "train"):
            flat = [(shard, place) for shard in shards for place in range(shard.episodes)]
            places |= {f"{split}/{number}": place for number, place in enumerate(flat)}
        return places

    def recognises(self) -> bool:
        # Hugging Face's datasets have a dataset_info.json too.
        has_features = (self.path / schema.FEATURES_FILE).exists()
        return has_features or any(".tfrecord" in path.name for path in self.path.iterdir())

    def entries(self) -> Iterator[Entry]:
        entries = [Entry(name, split=name.split("/")[0]) for name in self._places]
        fields = self._schema.fields
        if lost := sorted(key for key, field in fields.items() if field.encoding == "unsupported"):
            self.warnings.append(
                "These are no single image, text or tensor of a fixed shape, and are not stored: "
                f"{', '.join(lost)}."
            )
        return iter(entries)

    def read(self, name: str) -> Episode:
        # A dataset that an earlier version began has no place for sequences.
        is_earlier = bool(self.request.earlier_fields)
        stored = self._schema.without_sequences() if is_earlier else self._schema
        steps, metadata = _decode(self._record(*self._places[name]), stored)
        not_stored = [key for key in stored.fields if key not in steps and key not in metadata]
        not_stored += [f"the source's {k}" for k in DERIVED_KEYS if steps.pop(k, None) is not None]
        is_export = self._manifest.get("format") == EXPORT_FORMAT
        for key in steps if is_export else ():  # No tensor of it is to be taken for a camera.
            if stored.steps[key].is_numeric and len(stored.steps[key].shape) > 1:
                steps[key] = Numbers(steps[key])
        is_first, is_last, is_terminal = (
            np.ravel(steps.pop(key, [False])) for key in ("is_first", "is_last", "is_terminal")
        )
        observation, action = (
            {
                key.removeprefix(f"{role}/"): steps.pop(key)
                for key in sorted(group(steps, role).values())
            }
            for role in ("observation", "action")
        )
        outcomes: dict[str, Any] = {
            key: steps.pop(key) for key in ("reward", "discount") if key in steps
        }
        warnings = list(_odd_flags(is_first, is_last, is_terminal))
        if stored.is_converted:
            has_filler = bool(metadata[schema.HAS_FILLER])
            episode_id = metadata[schema.EPISODE_ID]
            metadata = {k: v for k, v in metadata.items() if k not in schema.OWN_METADATA}
            # Under its own name, it does not replace a `source_episode_id` that the export has.
            id_key = schema.EPISODE_ID if is_export else "episode_metadata/source_episode_id"
            metadata[id_key] = episode_id
        else:
            # envlogger ends an episode that was cut off with zeros too, but without `is_last`.
            is_cut_off = (
                "is_last" in stored.steps and "discount" in outcomes and not is_terminal[-1]
            )
            has_filler = bool(is_last[-1]) or (is_cut_off and _end_in_zeros(action | outcomes))
            if has_filler:
                action, outcomes = _with_finite_fillers(action), _with_finite_fillers(outcomes)
            if has_filler and not _end_in_zeros(action):
                warnings.append(
                    "Its action at `is_last` is not zero, and counts as a filler, as RLDS says. "
                    'If it is real, as in Open X-Embodiment, give the loader `last_action` "real"'
                )
        timestamps = steps.pop(schema.TIMESTAMP) if self._has_our_timestamps(steps) else None
        names = self._manifest.get("names", {})
        if lone := stored.steps.get("observation"):
            observation = {"image" if lone.is_image else "state": observation["observation"]}
        return Episode(
            observation,
            action or None,
            outcomes.get("reward"),
            terminated=bool(is_terminal[-1]),
            has_final_observation=has_filler and bool(action),
            includes_filler=has_filler and bool(action),
            discount=outcomes.get("discount"),
            language_instruction=steps.pop("language_instruction", None),
            extra=steps,
            metadata={_metadata_name(key, metadata): value for key, value in metadata.items()},
            fps=self._manifest.get("fps"),
            timestamps=timestamps,
            names={key.removeprefix(schema.OBSERVATION): names[key] for key in names},
            not_stored=not_stored,
            warnings=warnings,
        )

    def _has_our_timestamps(self, steps: Mapping[str, Any]) -> bool:
        """Any other field of that name has an unknown unit, and is kept as it is."""
        field = self._schema.steps.get(schema.TIMESTAMP)
        if field != schema.Field.tensor((), "float64") or "fps" not in self._manifest:
            return False
        return bool(self._manifest["fps"]) or bool(np.isnan(steps[schema.TIMESTAMP]).any())

    def _record(self, shard: schema.Shard, place: int) -> bytes:
        path = self.path / shard.name
        if self._shard is None or self._shard[0] != shard.name:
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
            self._shard = shard.name, file, places, fault
        _, file, places, fault = self._shard
        if place >= len(places):
            raise fault
        if place == shard.episodes - 1 < len(places) - 1:
            raise miscounted_shard(path, len(places), shard.episodes)
        return records.read_record(file, path, *places[place])[0]


def _decode(record: bytes, stored: schema.Schema) -> tuple[dict[str, Any], dict[str, Any]]:
    """The step columns and the episode's own values."""
    spans = examples.locate_lists(record)
    steps, metadata = {}, {}
    for key, field in indexed_lists(stored).items():
        if (span := spans.get(key)) is None:
            raise BadSource(f"The record lacks it, though {schema.FEATURES_FILE} lists it", key)
        values = examples.decode_column(record, span, field)
        if key.startswith("steps/"):
            if not len(values):
                raise BadSource("It has no steps. Remove it")
            steps[key.removeprefix("steps/")] = _column(values, field)
        elif not field.is_image:
            metadata[key] = values[0]
    return steps, metadata


def _metadata_name(key: str, keys: Mapping[str, Any]) -> str:
    """Values beside `steps` join those in `episode_metadata`, and may have the same names."""
    if f"episode_metadata/{key}" in keys:
        return f"episode_{key}"
    return key.removeprefix("episode_metadata/")


def _odd_flags(is_first: np.ndarray, is_last: np.ndarray, is_terminal: np.ndarray) -> Iterator[str]:
    if is_first[1:].any() or (is_last[:-1] > is_last[1:]).any():
        yield "`is_first` or `is_last` is set inside it, so it may hold several episodes"
    if is_terminal.any() and not is_terminal[-1]:
        yield "`is_terminal` is set before its last step and not on it, so it counts as cut off"


def _end_in_zeros(columns: Mapping[str, Any]) -> bool:
    return not any(np.any(c[-1]) for c in columns.values() if isinstance(c, np.ndarray))


def _with_finite_fillers(columns: Mapping[str, Any]) -> dict[str, Any]:
    """RLDS lets a filler be anything, and NaN would get the episode refused."""
    return {
        key: np.concatenate([column[:-1], np.nan_to_num(column[-1:], posinf=0, neginf=0)])
        if isinstance(column, np.ndarray) and column.dtype.kind == "f"
        else column
        for key, column in columns.items()
    }


def _column(values: Any, field: schema.Field) -> Any:
    if field.is_image and field.dtype == "float32":
        return Frames(len(values), lambda: map(_decode_floats, values))
    if field.is_image:
        return Frames(len(values), lambda: values)
    return values if field.is_numeric else np.array(values, object)


def _decode_floats(png: bytes) -> np.ndarray:
    """TFDS keeps each float's four bytes as an RGBA pixel."""
    return cv2.cvtColor(decode_unchanged(png), cv2.COLOR_BGRA2RGBA).view(np.float32)
