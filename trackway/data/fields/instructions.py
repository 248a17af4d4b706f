"""Where a dataset keeps its instruction: in a text field, in byte codes, or in the config."""

from typing import NamedTuple

import numpy as np

from trackway.data.config import DatasetConfig, TextSource
from trackway.data.fields.lookup import find_key
from trackway.data.storage.schema import LANGUAGE_KEYS, TEXT, Field, Schema
from trackway.errors import TrackwayError

BLANK = repr("")  # the name of a constant instruction that says nothing


class Instruction(NamedTuple):
    name: str  # the key under which feeds offer the text
    key: str | None = None  # the stored field
    is_coded: bool = False
    constant: str = ""


def find_instruction(dataset: DatasetConfig, schema: Schema) -> Instruction | None:
    source = dataset.language
    if isinstance(source, TextSource):
        if source.codes is None:
            return Instruction(repr(source.constant), constant=source.constant or "")
        coded = [key for key, field in schema.fields.items() if may_hold_codes(field)]
        if (key := find_key(source.codes, "observation", schema)) not in coded:
            raise TrackwayError(
                f"there is no row of integers '{source.codes}' to read as text. "
                f"It has: {', '.join(coded) or 'none'}."
            )
        return Instruction(f"text({key})", key, is_coded=True)
    texts = [key for key, field in schema.fields.items() if field == TEXT]
    candidates = [find_key(source, "observation", schema)] if source else LANGUAGE_KEYS
    key = next((key for key in candidates if key in texts), None)
    if source and not key:
        raise TrackwayError(
            f"there is no text '{source}'. It has: {', '.join(texts)}. "
            f'If that field holds bytes as integers, write {{"codes": "{source}"}}.'
        )
    return Instruction(key, key) if key else None


def may_hold_codes(field: Field) -> bool:
    return field.is_numeric and len(field.shape) == 1 and np.dtype(field.dtype).kind in "iu"


def decode_codes(codes: np.ndarray, key: str) -> np.ndarray:
    """Texts [N] from UTF-8 bytes [N, L], each of which ends at its first zero."""
    if codes.itemsize > 1 and (outside := codes[(codes < 0) | (codes > 255)]).size:
        raise TrackwayError(
            f"{key} holds {outside[0]}, which is no byte. Tokens need their tokeniser: "
            "turn them into text with a `transform`."
        )
    rows = (row.tobytes().partition(b"\0")[0] for row in codes.astype(np.uint8))
    return np.array([row.decode(errors="replace") for row in rows], object)
