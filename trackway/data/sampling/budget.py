"""Spends `shuffle_bytes`: on runs long enough to read cheaply, on lanes, and on reading ahead."""

from collections.abc import Mapping

from trackway.data.config import DataConfig
from trackway.data.sampling.footprint import Footprint
from trackway.data.sampling.mixing import Mixer
from trackway.data.sampling.orders import RunShape, track_widths

WAVES_AHEAD = 3
COLUMNS_SHARE = 0.125  # of the memory at most, out of the part for playing

_PLAYING = 0.75  # of the memory. The rest is for runs that have not begun.
_RUN_BYTES, _SHORTEST_RUN, _LONGEST_RUN = 64 << 10, 32, 256
_MOST_LANES = 16


class Budget:
    """It follows from the config and the index alone, so that every machine draws the same batches.

    Args:
        shape: An earlier loader's, to keep. Without one, the `runs` order gets the best that fits.
    """

    def __init__(
        self,
        config: DataConfig,
        mixer: Mixer,
        footprints: Mapping[str, Footprint],
        shape: RunShape | None = None,
    ) -> None:
        self._config, self._shares = config, mixer.shares
        self.kept_columns: dict[str, Footprint] = {}
        """Beside cameras, columns are tiny, yet each costs a request. These stay once they are read."""
        self.streamed = dict(footprints)
        """The rest of each dataset, which is read by runs."""
        self._limit = _PLAYING * config.shuffle_bytes - self._keep_columns()
        widths = track_widths(mixer.exact_shares, config.batch_size)
        self._tracks = dict(zip(mixer.shares, map(len, widths), strict=True))
        single = RunShape(1, dict.fromkeys(footprints, 1))
        self.shape = shape or (self._choose_shape() if config.order == "runs" else single)
        self.kept_whole = self._fitting(self.shape)
        """The datasets that are read once, and stay in memory."""

        per_step = sum(map(self.bytes_per_step, footprints))
        spare = config.shuffle_bytes - self.playing_bytes
        life = self.shape.lanes * max(self.shape.run_lengths.values())
        # Besides those ahead, one wave is being played and one waits for stragglers.
        affordable = spare / (WAVES_AHEAD + 2) / max(per_step, 1)
        self.wave_steps = int(max(1, min(affordable, max(life // 4, 8))))
        """The runs that begin within so many steps are read together."""
        self.ahead_bytes = per_step * self.wave_steps * (WAVES_AHEAD + 2)

    @property
    def playing_bytes(self) -> float:
        return sum(self.memory.values())

    @property
    def memory(self) -> dict[str, float]:
        """The bytes of each dataset's playing runs, over all processes."""
        memory = self._memory(self.shape, self.kept_whole)
        return memory | {
            name: memory[name] + f.total_bytes for name, f in self.kept_columns.items()
        }

    def bytes_per_step(self, name: str) -> float:
        """What one batch reads of a dataset, on average."""
        if name in self.kept_whole:
            return 0.0
        length, footprint = self.shape.run_lengths[name], self.streamed[name]
        per_sample = footprint.run_bytes(length) / length + footprint.goal_bytes
        return self._config.batch_size * self._shares[name] * per_sample

    def _keep_columns(self) -> float:
        """The smallest first. Return their bytes."""
        parts, total = {name: footprint.split() for name, footprint in self.streamed.items()}, 0.0
        for name, (frames, columns) in sorted(
            parts.items(), key=lambda part: part[1][1].total_bytes
        ):
            fits = total + columns.total_bytes <= COLUMNS_SHARE * self._config.shuffle_bytes
            if fits and frames.step_bytes and columns.step_bytes:
                self.streamed[name], self.kept_columns[name] = frames, columns
                total += columns.total_bytes
        return total

    def _choose_shape(self) -> RunShape:
        lengths = {
            name: int(min(max(_RUN_BYTES / max(f.step_bytes, 1), _SHORTEST_RUN), _LONGEST_RUN))
            for name, f in self.streamed.items()
        }
        # Lanes go first, since shorter runs cost requests.
        shapes = [RunShape(lanes, lengths) for lanes in range(_MOST_LANES, 1, -1)]
        for longest in range(max(lengths.values()), 0, -1):
            shapes.append(RunShape(1, {n: min(length, longest) for n, length in lengths.items()}))
        shape = next((shape for shape in shapes if self._fits(shape)), shapes[-1])
        # What stays in memory may as well be shuffled fully.
        return RunShape(shape.lanes, shape.run_lengths | dict.fromkeys(self._fitting(shape), 1))

    def _fits(self, shape: RunShape) -> bool:
        memory = self._memory(shape, set())
        return sum(min(memory[n], f.total_bytes) for n, f in self.streamed.items()) <= self._limit

    def _fitting(self, shape: RunShape) -> set[str]:
        memory, whole = self._memory(shape, set()), set()
        extra = {name: f.total_bytes - memory[name] for name, f in self.streamed.items()}
        total = sum(memory.values())
        for name in sorted(extra, key=lambda name: (shape.run_lengths[name] > 1, extra[name])):
            total += extra[name]
            if extra[name] <= 0 or total <= self._limit:
                whole.add(name)
        return whole

    def _memory(self, shape: RunShape, whole: set[str]) -> dict[str, float]:
        memory = {}
        for name, footprint in self.streamed.items():
            length = shape.run_lengths[name]
            runs = self._tracks[name] * (shape.lanes if length > 1 else 1)
            memory[name] = (
                footprint.total_bytes if name in whole else runs * footprint.run_bytes(length)
            )
        return memory
