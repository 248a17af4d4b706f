"""What a stored dataset holds, read from TFDS's own metadata without TFDS."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from trackway.errors import TrackwayError
from trackway.files import AnyPath, read_json, read_own_json

INFO_FILE = "dataset_info.json"
FEATURES_FILE = "features.json"
MANIFEST_FILE = "manifest.json"
MANIFEST_VERSION = 1
DATASET_VERSION = "1.0.0"  # as TFDS numbers a dataset

# Clocks drift and loggers jitter, so rates that differ by no more than this share are one rate.
RATE_TOLERANCE = 0.05

OBSERVATION = "observation/"
TIMESTAMP = "timestamp"
EPISODE_ID = "episode_metadata/episode_id"
HAS_FILLER = "episode_metadata/has_filler"
SEQUENCE_VALUES = "/ragged_flat_values"  # ends the name of the list of a step's `Sequence`

FLAGS = ("is_first", "is_last", "is_terminal")
FILLER_GROUPS = ("action", "reward", "discount")  # what has no meaning at a filler's step
LANGUAGE_KEYS = (
    "language_instruction",
    "observation/natural_language_instruction",
    "natural_language_instruction",
    "observation/instruction",
    "episode_metadata/language_instruction",
)
_DEFAULT_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"


@dataclasses.dataclass(frozen=True)
class Field:
    """One value of a step or an episode."""

    shape: tuple[int, ...]  # -1 where a size varies
    dtype: str
    # Tensors: "none", "bytes" or "zlib". Images: "jpeg" or "png". Also "text" and "unsupported".
    encoding: str = "none"

    @classmethod
    def tensor(cls, shape: Iterable[int], dtype: Any) -> "Field":
        name = np.dtype(dtype).name
        # TFDS's default encoding rounds float64 to float32.
        return cls(tuple(shape), name, "bytes" if name == "float64" else "none")

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_image(self) -> bool:
        return self.encoding in ("jpeg", "png")

    @property
    def is_numeric(self) -> bool:
        return self.encoding in ("none", "bytes", "zlib")

    @property
    def varies_in_size(self) -> bool:
        """Whether each step takes its own number of bytes, so that the index must list them."""
        return self.encoding in ("jpeg", "png", "zlib", "text")

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


TEXT = Field((), "string", "text")
_UNSUPPORTED = Field((), "unknown", "unsupported")
OWN_METADATA = {
    EPISODE_ID: Field((), "int64"),
    HAS_FILLER: Field((), "bool"),
    "episode_metadata/source_file": TEXT,
    "episode_metadata/source_episode": TEXT,
}


@dataclasses.dataclass(frozen=True)
class Schema:
    """Fields by path, such as `observation/state` or `episode_metadata/episode_id`."""

    steps: dict[str, Field]
    episode: dict[str, Field]
    sequences: tuple[str, ...] = ()  # the keys that TFDS stores as a `Sequence` of a fixed length

    def without_sequences(self) -> "Schema":
        """As earlier versions read it, and so as their indexes and conversions have it."""
        steps, episode = (
            {k: _UNSUPPORTED if k in self.sequences else field for k, field in fields.items()}
            for fields in (self.steps, self.episode)
        )
        return Schema(steps, episode)

    @functools.cached_property
    def fields(self) -> dict[str, Field]:
        """All of them. An episode's field is hidden by a step's of the same name."""
        return self.steps | {k: f for k, f in self.episode.items() if k not in self.steps}

    @property
    def is_converted(self) -> bool:
        """Whether Trackway wrote the ids. Another tool's metadata may share a name or two with ours."""
        return all(self.episode.get(key) == field for key, field in OWN_METADATA.items())

    @property
    def state_fields(self) -> list[str]:
        """Names of the numeric observation fields, in the order that batches concatenate them."""
        return [name for name, field in self._observation() if field.is_numeric]

    @property
    def has_actions(self) -> bool:
        return any(key.startswith("action") for key in self.steps)

    @property
    def cameras(self) -> list[str]:
        return [name for name, field in self._observation() if field.is_image]

    def _observation(self) -> Iterator[tuple[str, Field]]:
        for key, field in sorted(self.steps.items()):
            if key.startswith(OBSERVATION):
                yield key.removeprefix(OBSERVATION), field


@dataclasses.dataclass(frozen=True)
class Shard:
    name: str
    episodes: int


def default_delta_fields(state_fields: list[str]) -> list[str]:
    return ["state"] if "state" in state_fields else state_fields


def read_schema(folder: AnyPath) -> Schema:
    path = folder / FEATURES_FILE
    try:
        features = dict(read_json(path)["featuresDict"]["features"])
        steps = features.pop("steps")["sequence"]["feature"]["featuresDict"]["features"]
        sequences: list[str] = []
        fields = dict(_flatten(steps, sequences)), dict(_flatten(features, sequences))
        return Schema(*fields, tuple(sequences))
    except KeyError as error:
        raise TrackwayError(
            f"{path} does not describe episodes of RLDS steps (it lacks {error}). "
            "Give an RLDS dataset written by TFDS 4.5 or later."
        ) from None


def read_splits(folder: AnyPath) -> dict[str, list[Shard]]:
    return _listed_shards(folder, read_json(folder / INFO_FILE))


def _listed_shards(folder: AnyPath, info: Mapping[str, Any]) -> dict[str, list[Shard]]:
    if (file_format := info.get("fileFormat", "tfrecord")) != "tfrecord":
        raise TrackwayError(f"{folder} holds {file_format} shards. Build it as tfrecord.")
    splits = {}
    for split in info.get("splits", []):
        lengths = split.get("shardLengths", [])
        digits = max(5, len(str(len(lengths))))
        template = split.get("filepathTemplate", _DEFAULT_TEMPLATE)
        splits[split["name"]] = [
            Shard(
                template.format(
                    DATASET=info["name"],
                    SPLIT=split["name"],
                    FILEFORMAT=file_format,
                    SHARD_INDEX=f"{index:0{digits}}",
                    NUM_SHARDS=f"{len(lengths):0{digits}}",
                    SHARD_X_OF_Y=f"{index:0{digits}}-of-{len(lengths):0{digits}}",
                ),
                int(length),
            )
            for index, length in enumerate(lengths)
        ]
    return splits


def read_manifest(folder: AnyPath) -> Mapping[str, Any]:
    """All of it, with every episode; `Manifest` reads less. Empty if another tool wrote the dataset."""
    return read_own_json(folder / MANIFEST_FILE, MANIFEST_VERSION)


def first_episode_ids(splits: Mapping[str, list[Shard]]) -> dict[str, int]:
    """Episodes that carry no id are numbered through the splits, `train` first."""
    first, total = {}, 0
    for name in sorted(splits, key=lambda name: (name != "train", name)):
        first[name] = total
        total += sum(shard.episodes for shard in splits[name])
    return first


def find_dataset(path: AnyPath) -> AnyPath:
    """Return the TFDS folder at `path`, or the only one in its version or config folders."""
    folder = _folder_with_info(path)
    return folder.parent if is_version_link(folder) else folder


def find_splits(path: AnyPath) -> tuple[AnyPath, dict[str, list[Shard]]]:
    """`find_dataset` and its `read_splits`, without reading any file twice."""
    folder = _folder_with_info(path)
    info = read_json(folder / INFO_FILE)
    if folder.name == DATASET_VERSION and _points_up(info):
        return folder.parent, read_splits(folder.parent)
    return folder, _listed_shards(folder, info)


def _folder_with_info(path: AnyPath) -> AnyPath:
    if not path.exists():
        raise TrackwayError(f"{path} does not exist. Give the folder of an RLDS dataset.")
    level = [path] if path.is_dir() else []
    for depth in range(3):
        if depth:
            level = [child for folder in level for child in folder.iterdir() if child.is_dir()]
        datasets = sorted((folder for folder in level if (folder / INFO_FILE).exists()), key=str)
        if len(datasets) == 1:
            return datasets[0]
        if datasets:
            raise TrackwayError(
                f"{path} holds {len(datasets)} datasets. Name one, such as {datasets[-1]}."
            )
    raise TrackwayError(
        f"{path} is not a finished RLDS dataset: it has no {INFO_FILE}. "
        "Run `trackway convert` to make it, or to finish it."
    )


def is_version_link(folder: AnyPath) -> bool:
    """Whether this is the folder by which `tfds.load` finds the converted dataset above it."""
    if folder.name != DATASET_VERSION or not (folder / INFO_FILE).exists():
        return False
    return _points_up(read_json(folder / INFO_FILE))


def _points_up(info: Mapping[str, Any]) -> bool:
    return any(s.get("filepathTemplate", "").startswith("../") for s in info.get("splits", []))


def _flatten(
    features: Mapping[str, Any], sequences: list[str], prefix: str = ""
) -> Iterator[tuple[str, Field]]:
    for name, feature in features.items():
        if "featuresDict" in feature:
            members = feature["featuresDict"].get("features", {})
            yield from _flatten(members, sequences, f"{prefix}{name}/")
        elif (length := int(feature.get("sequence", {}).get("length", 0))) > 0:
            for key, item in _flatten({name: feature["sequence"]["feature"]}, [], prefix):
                # Other encodings give each item a string of its own, and so several to a step.
                encoding = "none" if item.encoding == "none" else "unsupported"
                sequences += [key] * (encoding == "none")
                yield key, Field((length, *item.shape), item.dtype, encoding)
        else:
            yield prefix + name, _field(feature)


def _field(feature: Mapping[str, Any]) -> Field:
    if "text" in feature:
        return TEXT
    if "classLabel" in feature:
        return Field((), "int64")
    spec = feature.get("tensor") or feature.get("image")
    if spec is None:
        return _UNSUPPORTED
    shape = tuple(int(size) for size in spec.get("shape", {}).get("dimensions", []))
    if "image" in feature:
        return Field(shape, spec["dtype"], spec.get("encodingFormat") or "png")
    if spec["dtype"] in ("string", "str", "object"):
        return Field(shape, "string", "unsupported") if shape else TEXT
    fixed = all(size > 0 for size in shape) and not spec.get("optional")
    encoding = spec.get("encoding", "none") if fixed else "unsupported"
    return Field(shape, spec["dtype"], encoding)
