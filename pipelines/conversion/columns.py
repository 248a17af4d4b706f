"""An episode's columns, and how they are made to match those of the dataset that it joins."""

from collections.abc import Mapping

import numpy as np

from pipelines.conversion import naming
from pipelines.conversion.settings import LANGUAGE
from pipelines.sources.reader import BadSource
from trackway.data.storage.examples import Column
from trackway.data.storage.schema import OWN_METADATA, TEXT, TIMESTAMP, Field, Schema

DERIVED_KEYS = ("action_chunk", "action_chunk_mask", "delta", "delta_mask")
SECONDS = Field.tensor((), "float64")
_WHOLE_ACTIONS = {"action", "actions", "act", "acts"}


class Columns:
    """What is stored of one episode, by its keys in the dataset. `Steps` fills it."""

    def __init__(self, length: int, unused: list[str]) -> None:
        self.length, self.unused = length, unused
        self.fields: dict[str, Field] = {}
        self.columns: dict[str, Column] = {}
        self.metadata: dict[str, tuple[Field, Column]] = {}
        self.source_names: dict[str, str] = {}
        self.action_fields: dict[str, int] = {}
        self.names: dict[str, list[str]] = {}
        self.warnings: list[str] = []
        self._has_timestamps = False

    @property
    def numbers(self) -> dict[str, np.ndarray]:
        return {key: c for key, c in self.columns.items() if isinstance(c, np.ndarray)}

    def conform(self, schema: Schema, action_fields: Mapping[str, int]) -> None:
        """Match the dataset's fields, casting numbers only where no value changes."""
        self._order_actions(action_fields)
        self._match_instructions(schema)
        self._match_timestamps(schema)
        actual = self.fields | {key: field for key, (field, _) in self.metadata.items()}
        expected = {k: f for k, f in schema.steps.items() if k not in DERIVED_KEYS}
        expected |= {k: f for k, f in schema.episode.items() if k not in OWN_METADATA}
        if actual == expected:
            return
        for key in sorted(actual.keys() | expected.keys()):
            mine, theirs = actual.get(key), expected.get(key)
            if mine == theirs:
                continue
            if key in self.fields and mine and theirs and mine.is_numeric and theirs.is_numeric:
                values = np.asarray(self.columns[key])
                cast = values.astype(theirs.dtype)
                if mine.shape == theirs.shape and np.array_equal(cast, values):
                    self.fields[key], self.columns[key] = theirs, cast
                    continue
            raise BadSource(
                f"It is {describe(mine)} here and {describe(theirs)} in the other episodes. "
                "Repair or remove the episode, or exclude the field",
                self.source_names.get(key, key),
            )

    def align(self, expected: Mapping[str, list[str]]) -> None:
        """Put named columns into the dataset's order. Call it after `conform`."""
        for key in sorted(expected.keys() - self.names.keys()):
            self.warnings.append(
                f"{self.source_names.get(key, key)}: its columns have no names, unlike the other "
                "episodes'. They are paired by position"
            )
        for key in sorted(self.names.keys() & expected.keys()):
            names, source_name = self.names[key], self.source_names.get(key, key)
            if (order := naming.alignment(names, expected[key], source_name)) is None:
                disagreement = naming.disagreement(names, expected[key])
                self.warnings.append(f"{source_name}: {disagreement}. They are paired by position")
            elif names != expected[key]:
                values = self.numbers[key]
                self.columns[key] = values.reshape(len(values), -1)[:, order].reshape(values.shape)
                self.warnings.append(f"{source_name}: its columns were put in order by their names")
                self._warn_of_unnamed(source_name, len(names))

    def _warn_of_unnamed(self, reordered: str, width: int) -> None:
        for key, values in self.numbers.items():
            if key not in self.names and values.shape[1:] == (width,):
                self.warnings.append(
                    f"{self.source_names.get(key, key)} has no names, so it was not reordered as "
                    f"{reordered} was. If it lists the same joints, name its columns too"
                )

    def _match_instructions(self, schema: Schema) -> None:
        if LANGUAGE in schema.steps and LANGUAGE not in self.fields:
            self.fields[LANGUAGE], self.columns[LANGUAGE] = TEXT, [b""] * self.length
        elif LANGUAGE in self.fields and LANGUAGE not in schema.steps:
            del self.fields[LANGUAGE]
            if any(self.columns.pop(LANGUAGE)):
                self.unused.append(LANGUAGE)
                self.warnings.append(
                    "Its instruction is not stored, since the dataset began with episodes that have "
                    f"none. To store it, convert into a new folder with --config.keep={LANGUAGE}"
                )

    def _match_timestamps(self, schema: Schema) -> None:
        if self._has_timestamps and TIMESTAMP not in schema.steps:
            del self.fields[TIMESTAMP], self.columns[TIMESTAMP]
            self.warnings.append(
                "Its timestamps are not stored, since the first episodes have none"
            )
        elif schema.steps.get(TIMESTAMP) == SECONDS and TIMESTAMP not in self.fields:
            self.fields[TIMESTAMP], self.columns[TIMESTAMP] = SECONDS, np.full(self.length, np.nan)
            self.warnings.append("It has no timestamps, unlike the other episodes. NaN is stored")

    def _order_actions(self, expected: Mapping[str, int]) -> None:
        """Files may list the same action columns in different orders."""
        mine = self.action_fields
        if list(mine) == list(expected) or {*mine, *expected} <= _WHOLE_ACTIONS:
            return
        if mine != expected:
            raise BadSource(
                f"Its actions are {', '.join(mine) or 'absent'}, and the other episodes' are "
                f"{', '.join(expected) or 'absent'}. Name the common ones with `action`"
            )
        ends = np.cumsum(list(mine.values()))[:-1]
        parts = dict(zip(mine, np.hsplit(self.numbers["action"], ends), strict=True))
        self.columns["action"] = np.hstack([parts[name] for name in expected])
        if "action" in self.names:
            names = dict(zip(mine, np.split(np.array(self.names["action"]), ends), strict=True))
            self.names["action"] = np.hstack([names[name] for name in expected]).tolist()


def describe(field: Field | None) -> str:
    """A field's type and shape, for a message."""
    if field is None:
        return "absent"
    return f"{field.encoding} {field}" if field.is_image else str(field)
