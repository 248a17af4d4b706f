"""One stored episode, as its edit leaves it."""

import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from pipelines.conversion.settings import LANGUAGE
from pipelines.export.contents import LABELS, NOTE, Contents, is_under
from pipelines.indexing.measuring import MAX_WIDTH
from trackway.data import windows
from trackway.data.fields.instructions import decode_codes
from trackway.data.sampling.edited import at_boundaries
from trackway.data.storage.edits import Edits
from trackway.data.storage.examples import Column
from trackway.data.storage.schema import (
    EPISODE_ID,
    FILLER_GROUPS,
    FLAGS,
    HAS_FILLER,
    OBSERVATION,
    TEXT,
)
from trackway.data.storage.whole_records import WholeRecord
from trackway.errors import TrackwayError


class EditedEpisode:
    """Columns are decoded when they are asked for, by their keys in `Contents.schema`.

    Attributes:
        steps: The stored steps that are kept.
        length: How many those are, with any filler.
        taken: How many of them have a real action.
    """

    def __init__(
        self,
        record: WholeRecord,
        contents: Contents,
        edits: Edits,
        last_action: str,
        provenance: Mapping[str, str],
    ) -> None:
        """`provenance` has the metadata that says where another tool's episode lay."""
        self._record, self._contents, self._provenance = record, contents, provenance
        self.id, self.edit = record.id, edits[record.id]
        self.steps = edits.kept_steps(record.id, record.length)
        self.length = len(self.steps)
        self.is_trimmed = self.length < record.length
        self._is_truncated = self.steps.stop < record.length
        has_filler = record.has_filler if last_action == "recorded" else last_action == "filler"
        has_actions = any(is_under("action", key) for key in contents.stored.steps)
        self.has_filler = has_filler and has_actions and not self._is_truncated
        self.taken = self.length - self.has_filler
        self._is_filler_assumed = last_action == "recorded" and not contents.stored.is_converted
        self._numbers: dict[str, np.ndarray] = {}

    @property
    def terminated(self) -> bool:
        return bool(self.numbers("is_terminal")[-1].any())

    @functools.cached_property
    def instructions(self) -> list[bytes]:
        """One for each step, which is blank where there is none."""
        if self.edit.instruction is not None:
            return [self.edit.instruction.encode()] * self.length
        if (key := self._contents.language) is None:
            return [b""] * self.length
        is_per_step = key in self._contents.stored.steps
        texts = self._stored(key) if is_per_step else self._record.whole_list(key)
        if isinstance(texts, np.ndarray):
            texts = [text.encode() for text in decode_codes(texts, key)]
        return list(texts) * (1 if is_per_step else self.length)

    def column(self, key: str) -> Column:
        """Any step field. Frames stay encoded."""
        field = self._contents.schema.steps[key]
        if field.is_image:
            return [frame.data for frame in self.frames(key)]  # type: ignore[misc]
        return self.texts(key) if field == TEXT else self.numbers(key)

    def numbers(self, key: str) -> np.ndarray:
        if key not in self._numbers:
            self._numbers |= self._computed(key)
        return self._numbers[key]

    def texts(self, key: str) -> Sequence[bytes]:
        is_reworded = self.edit.instruction is not None and key in self._contents.reworded
        if is_reworded or (key == LANGUAGE and key not in self._contents.origins):
            return self.instructions
        return self._stored(self._contents.origins[key])

    def frames(self, key: str) -> list[np.ndarray]:
        """Encoded, as views of the record."""
        return self._record.frames(self._contents.origins[key], np.array(self.steps))

    def metadata(self, key: str) -> Column:
        """An episode's field, as a column of one value."""
        if key in (EPISODE_ID, HAS_FILLER):
            return np.array([self.id if key == EPISODE_ID else self.has_filler])
        if self.edit.instruction is not None and key in self._contents.reworded:
            return self.instructions[:1]
        if key in self._contents.origins:
            return self._record.whole_list(self._contents.origins[key])
        labels = json.dumps(self.edit.labels, ensure_ascii=False)
        return [{LABELS: labels, NOTE: self.edit.note, **self._provenance}[key].encode()]

    def measured(self) -> Iterator[tuple[str, np.ndarray]]:
        """The fields that have statistics. Only observations count a filler's step."""
        for key, field in self._contents.schema.steps.items():
            if field.is_numeric and field.size <= MAX_WIDTH:
                if is_under("observation", key):
                    yield key, self.numbers(key)
                elif is_under("action", key) or key == "reward":
                    yield key, self.numbers(key)[: self.taken]

    def check_finite(self) -> None:
        """One NaN would spoil its field's statistics, and so all training on it."""
        for key, values in self.measured():
            if values.dtype.kind == "f" and not (is_finite := np.isfinite(values)).all():
                step = self.steps[np.argwhere(~is_finite)[0, 0]]
                raise TrackwayError(
                    f"Step {step} of {key} is not finite (NaN or infinity). Exclude or trim the "
                    f"episode in the edits, or pass --exclude {key}"
                )

    def warnings(self) -> Iterator[str]:
        steps = self._contents.schema.steps
        actions = (key for key in steps if is_under("action", key) and steps[key].is_numeric)
        is_assumed = self.has_filler and self._is_filler_assumed
        if is_assumed and any(self.numbers(key)[-1].any() for key in actions):
            yield (
                "The action at `is_last` is not zero, and counts as a filler, as RLDS says. If it "
                "is real, as in Open X-Embodiment, pass --last-action real"
            )

    def _stored(self, key: str) -> Any:
        return self._record.whole_list(f"steps/{key}")[self.steps.start : self.steps.stop]

    def _computed(self, key: str) -> dict[str, np.ndarray]:
        contents = self._contents
        if key in contents.derived_keys:
            return self._looking_ahead(key.removesuffix("_mask"))
        is_stored = key in contents.origins
        values = self._stored(contents.origins[key]) if is_stored else np.zeros(self.length, bool)
        if key in (*FLAGS, "discount"):
            place = np.arange(self.length).reshape(-1, *[1] * (values.ndim - 1))
            is_end = place == self.length - 1
            values = at_boundaries(key, values, place == 0, is_end, self._is_truncated)
            if key == "is_last":  # Some tools never set it.
                values[-1] = True
        if self.has_filler and key.partition("/")[0] in FILLER_GROUPS and values.dtype.kind == "f":
            # RLDS lets a filler be anything, and a conversion would refuse NaN.
            values = np.concatenate([values[:-1], np.nan_to_num(values[-1:], posinf=0, neginf=0)])
        return {key: values}

    def _looking_ahead(self, key: str) -> dict[str, np.ndarray]:
        contents = self._contents
        if key == "action_chunk":
            assert contents.chunk
            actions = self.numbers("action")[: self.taken]
            values, mask = windows.episode_chunks(actions, self.length, contents.chunk)
        else:
            parts = [
                self.numbers(OBSERVATION + name).reshape(self.length, -1)
                for name in contents.delta_fields
            ]
            state = np.hstack(parts, dtype=contents.schema.steps[key].dtype)
            values, mask = windows.episode_deltas(state, contents.scales)
        return {key: values, f"{key}_mask": mask}
