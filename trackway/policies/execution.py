"""Which action of which chunk a policy takes at each step."""

from dataclasses import dataclass

import numpy as np
from pydantic import PositiveInt

from trackway.config import Config
from trackway.errors import TrackwayError


@dataclass(frozen=True)
class ExecutionConfig(Config):
    steps: PositiveInt | None = None  # actions taken between plans: half a chunk, or 1 to ensemble
    ensemble: bool = False  # average every chunk that covers the step
    ensemble_decay: float = 0.0  # m: the i-th oldest chunk weighs exp(-m i)
    denoising_steps: PositiveInt | None = None  # DDIM's for a `ddpm` head, or Euler's for `flow`

    def steps_per_plan(self, n_action: int) -> int:
        if (self.steps or 1) > n_action:
            raise TrackwayError(
                f"execution.steps={self.steps} is more than a chunk holds. Use at most {n_action}."
            )
        return self.steps or (1 if self.ensemble else max(1, n_action // 2))


Fields = dict[str, np.ndarray]


def overlap_weights(length: int, elapsed: int, delay: int) -> np.ndarray:
    """Real-time chunking's soft mask [length], for a chunk that starts `elapsed` steps after the last.

    It is 1 for the `delay` actions that run before the chunk arrives, and decays to 0 where the last ends.
    """
    overlap = max(length - elapsed, 0)
    ramp = np.clip((overlap - np.arange(length)) / (overlap - min(delay, overlap) + 1), 0, 1)
    return (ramp * np.expm1(ramp) / np.expm1(1)).astype(np.float32)


class Chunks:
    """The chunks that still cover the present step. Each maps fields to [N, T, A]."""

    def __init__(self, config: ExecutionConfig, n_action: int) -> None:
        self._config, self._n_action = config, n_action
        self._steps_per_plan = config.steps_per_plan(n_action)
        self._chunks: list[tuple[int, Fields]] = []  # each with the step at which it starts
        self.step = 0

    @property
    def needs_plan(self) -> bool:
        return self.step % self._steps_per_plan == 0

    def add(self, chunk: Fields) -> None:
        earlier = self._chunks if self._config.ensemble else []
        self._chunks = [*earlier, (self.step, chunk)]

    def take(self) -> tuple[Fields, np.ndarray]:
        """Every chunk's action for this step, [K, N, A] and oldest first, and their weights [K]."""
        live = self._chunks = [c for c in self._chunks if self.step - c[0] < self._n_action]
        actions = {
            name: np.stack([chunk[name][:, self.step - start] for start, chunk in live])
            for name in live[0][1]
        }
        self.step += 1
        logits = -self._config.ensemble_decay * np.arange(len(live))
        weights = np.exp(logits - logits.max())
        return actions, weights / weights.sum()
