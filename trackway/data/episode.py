"""One stored episode as nested mappings, whose fields are read when they are asked for."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import numpy as np

from trackway.data.images.stored_frames import Frames
from trackway.data.storage.examples import Column, as_array
from trackway.data.storage.schema import Field, Schema
from trackway.errors import TrackwayError


class EpisodeBytes(Protocol):
    """Where an episode's values come from: its whole record, or ranges that an index locates."""

    id: int
    length: int
    has_filler: bool

    def whole_list(self, name: str) -> Column: ...
    def frames(self, key: str, steps: np.ndarray) -> list[np.ndarray]: ...


class Fields(Mapping[str, Any]):
    """Fields by name. `fields["a"]["b"]` is `fields["a/b"]`."""

    def __init__(self, fields: Mapping[str, Field], read: Callable[[str], Any]) -> None:
        self._fields, self._read = fields, read

    def __getitem__(self, key: str) -> Any:
        if key in self._fields:
            return self._read(key)
        prefix = f"{key}/"
        inner = {k.removeprefix(prefix): f for k, f in self._fields.items() if k.startswith(prefix)}
        if not inner:
            raise KeyError(f"There is no field '{key}'. Choose from: {', '.join(self)}.")
        return Fields(inner, lambda name: self._read(prefix + name))

    def __contains__(self, key: object) -> bool:
        return any(name == key or name.startswith(f"{key}/") for name in self._readable())

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys(name.partition("/")[0] for name in self._readable()))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}: {self._fields[name]}" for name in self._readable())
        return f"{type(self).__name__}({fields})"

    def _readable(self) -> list[str]:
        return sorted(name for name, f in self._fields.items() if f.encoding != "unsupported")


class Episode(Fields):
    """What `trackway.episodes` yields. Its docstring describes the fields."""

    def __init__(self, schema: Schema, locate: Callable[[], EpisodeBytes], folder: str) -> None:
        self._values = _Values(schema, locate, folder)
        super().__init__(schema.fields, self._values.field)

    @property
    def id(self) -> int:
        """The `episode_id` of its rows in a batch."""
        return self._values.source.id

    @property
    def length(self) -> int:
        """Its stored steps, with any filler."""
        return self._values.source.length

    @property
    def has_filler(self) -> bool:
        """Whether the dataset marks the last step's action and reward as mere placeholders."""
        return self._values.source.has_filler

    @property
    def metadata(self) -> Mapping[str, Any]:
        """The fields that have one value for the whole episode, in `episode_metadata` or not."""
        values = self._values
        keys = {key.removeprefix("episode_metadata/"): key for key in values.schema.episode}
        fields = {name: values.schema.episode[key] for name, key in keys.items()}
        return Fields(fields, lambda name: values.of_episode(keys[name]))


class _Values:
    """Nothing here refers back to the episode, so its memory is freed as soon as it is dropped."""

    def __init__(self, schema: Schema, locate: Callable[[], EpisodeBytes], folder: str) -> None:
        self.schema, self._locate, self._folder = schema, locate, folder
        self._columns: dict[str, np.ndarray] = {}

    @functools.cached_property
    def source(self) -> EpisodeBytes:
        return self._locate()

    def field(self, key: str) -> Any:
        if key not in self.schema.steps:
            return self.of_episode(key)
        field, source = self.schema.steps[key], self.source
        if field.is_image:
            read = functools.partial(source.frames, key)
            return Frames(field, source.length, read, self._where(key))
        return self._column(f"steps/{key}", field)

    def of_episode(self, key: str) -> Any:
        if (field := self.schema.episode[key]).is_image:
            encoded = [np.frombuffer(image, np.uint8) for image in self.source.whole_list(key)]
            return Frames(field, 1, lambda _: encoded, self._where(key))[0]
        return self._column(key, field)[0]

    def _column(self, name: str, field: Field) -> np.ndarray:
        if field.encoding == "unsupported":
            raise TrackwayError(
                f"{self._where(name.removeprefix('steps/'))} is not a number, a text, an image or "
                "a tensor of fixed shape. Read it with TFDS."
            )
        if name not in self._columns:
            values = as_array(self.source.whole_list(name))
            self._columns[name] = np.require(values, requirements="W")
        return self._columns[name]

    def _where(self, key: str) -> str:
        return f"'{key}' in episode {self.source.id} of {self._folder}"
