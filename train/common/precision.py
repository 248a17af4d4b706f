"""Devices hold 32 bits, and JAX narrows wider arrays without a word."""

import numpy as np

from trackway.data.sampling.measure import FLOAT32_TOLERANCE


def in_32_bits(values: np.ndarray) -> np.ndarray:
    if values.itemsize <= 4:
        return values
    fits = values.dtype.kind in "iu" and np.array_equal(values.astype(np.int32), values)
    return values.astype(np.int32 if fits else np.float32)


def is_resolved(values: np.ndarray, narrowed: np.ndarray) -> bool:
    """Whether integers are kept exactly, and floats to a small share of their spread."""
    if values.dtype.kind != "f":
        return narrowed.dtype.kind != "f"
    spread = values.std(axis=0)
    return not ((np.abs(values - narrowed) > FLOAT32_TOLERANCE * spread) & (spread > 0)).any()
