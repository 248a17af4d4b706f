"""The stored steps in one step of a model that runs at another rate than its data."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

SAME_RATE = 0.01  # as a share of the rate, so that 29.97 Hz is three times 10 Hz
_LARGEST_DENOMINATOR = 50  # It moves no ratio by more than that.


@dataclass(frozen=True)
class Stride:
    """`stored` steps of a dataset last as long as `model` steps of the model.

    The arithmetic is in integers, so that every feed finds the same steps.
    """

    stored: int = 1
    model: int = 1

    @classmethod
    def between(cls, stored_fps: float | None, model_fps: float | None) -> "Stride":
        """One to one unless both rates are known."""
        if not (stored_fps and model_fps):
            return cls()
        slower, faster = sorted((stored_fps, model_fps))
        ratio = Fraction(faster / slower).limit_denominator(_LARGEST_DENOMINATOR)
        if math.isclose(faster / slower, round(ratio), rel_tol=SAME_RATE):
            ratio = Fraction(round(ratio))
        return cls(*(ratio if stored_fps > model_fps else 1 / ratio).as_integer_ratio())

    @property
    def is_one(self) -> bool:
        return self.stored == self.model

    @property
    def repeats_steps(self) -> bool:
        """Whether the data is slower than the model."""
        return self.stored < self.model

    def offset(self, steps: Any) -> Any:
        """The stored steps in so many of the model's: to the nearest, or held if the data is slower."""
        return (2 * steps * self.stored + self._rounding) // (2 * self.model)

    def covering(self, stored_steps: Any) -> Any:
        """The fewest of the model's steps whose `offset` reaches `stored_steps`."""
        return -((self._rounding - 2 * stored_steps * self.model) // (2 * self.stored))

    def elapsed(self, stored_steps: Any) -> Any:
        """The model's whole steps in so many stored ones."""
        return stored_steps * self.model // self.stored

    def overlaps(self, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The offsets [K, M] that pass during each of the model's `steps` [K], and the share of each."""
        begin = steps[:, None] * self.stored  # in ticks, of which a stored step has `model`
        most = math.ceil((self.stored + self.model - 1) / self.model)
        offsets = begin // self.model + np.arange(most)
        ends = np.minimum(begin + self.stored, (offsets + 1) * self.model)
        shares = (ends - np.maximum(begin, offsets * self.model)).clip(0) / self.model
        # A step that has no share is not read, since it may be unusable.
        return np.minimum(offsets, (begin + self.stored - 1) // self.model), shares

    @property
    def _rounding(self) -> int:
        return 0 if self.repeats_steps else self.model


ONE_TO_ONE = Stride()
