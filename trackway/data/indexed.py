"""The `indexed` feed: any batch, on any process, straight from the shards."""

import collections
import functools
import itertools
import logging
import operator
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numba
import numpy as np

from trackway.buckets import is_remote
from trackway.data import direct, images, mixing, mixture, samples
from trackway.data.cameras import Cameras, Request
from trackway.data.config import DataConfig
from trackway.data.episodes import Episodes, check_exclusions
from trackway.data.measure import find_statistics
from trackway.data.resolve import resolve
from trackway.data.samples import Batch, Drawn
from trackway.data.scan import CannotIndex
from trackway.data.schema import find_dataset, read_splits
from trackway.data.shards import StoredSplit
from trackway.data.statistics import Statistics
from trackway.errors import TrackwayError
from trackway.trees import map_leaves

log = logging.getLogger(__name__)

_MEASURE_BLOCK = 8192


class Samples:
    """Numbers the samples of some episodes from 0, with one table entry for each episode."""

    def __init__(self, config: DataConfig, source: Episodes) -> None:
        self.source = source
        self.last = source.lengths - 1
        self.last_action = self.last - source.has_filler
        self.terminal = source.terminal() if config.transitions else np.zeros(len(self.last), bool)
        flags = source.has_filler.astype(int), self.terminal.astype(int)
        counts = samples.sample_counts(config, source.schema, source.lengths, *flags)
        self.ends = np.cumsum(counts)
        self.starts = self.ends - counts
        self.size = int(counts.sum())

    def locate(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return _locate(self.starts, numbers)

    def drawn(self, episodes: np.ndarray, steps: np.ndarray, goal_draw: np.ndarray | None) -> Drawn:
        def read(key: str, at: np.ndarray) -> np.ndarray:
            return self.source.numbers(key, episodes, at)

        bounds = self.last[episodes], self.last_action[episodes], self.terminal[episodes]
        return Drawn(read, steps, *bounds, goal_draw)

    def every_step(self) -> Iterator[tuple[Drawn, np.ndarray]]:
        """Each step once, the final observations too, some at a time and with episode ids."""
        ends = np.cumsum(self.source.lengths)
        for first in range(0, int(ends[-1]), _MEASURE_BLOCK):
            numbers = np.arange(first, min(first + _MEASURE_BLOCK, ends[-1]))
            episodes = ends.searchsorted(numbers, side="right")
            steps = numbers - (ends - self.source.lengths)[episodes]
            yield self.drawn(episodes, steps, None), self.source.ids[episodes]


class IndexedData(mixture.Mixture):
    def __init__(self, config: DataConfig, statistics: dict[str, Statistics] | None = None) -> None:
        """`statistics` replaces the datasets' own, as when a run resumes."""
        datasets = config.active_datasets()
        if remote := [dataset.path for dataset in datasets.values() if is_remote(dataset.path)]:
            raise CannotIndex(f"{remote[0]} is not on a local disk")
        self._folders = {n: find_dataset(Path(d.path).expanduser()) for n, d in datasets.items()}
        self._splits = {
            name: mixture.choose_splits(name, datasets[name], read_splits(folder))
            for name, folder in self._folders.items()
        }
        self.config = config
        self.train = {name: self._open(name, "train") for name in datasets}
        self._val: dict[str, Samples] = {}
        for name, train in self.train.items():
            mixture.refuse_empty(name, train.size)
            check_exclusions(name, datasets[name], self._folders[name])
        sources = {name: train.source for name, train in self.train.items()}
        schemas = {name: source.schema for name, source in sources.items()}
        structure = resolve(
            config,
            schemas,
            mixture.stored_delta_fields(self._folders.values()),
        )
        fingerprints = {name: source.fingerprint for name, source in sources.items()}
        statistics = statistics or {
            name: find_statistics(
                config,
                structure,
                name,
                content,
                mixture.stored_statistics(self._folders[name], content),
                self.train[name].every_step,
            )
            for name, content in fingerprints.items()
        }
        sizes = {name: train.size for name, train in self.train.items()}
        super().__init__(config, structure, statistics, sizes, fingerprints, schemas)
        self.cameras = Cameras(config, structure)
        self._dataset_ids = {name: config.dataset_id(name) for name in datasets}
        windows = [
            direct.plan_windows(config, self.codecs[name], train.source, train.last_action)
            for name, train in self.train.items()
        ]
        self._windows = [own for own in windows if own] if all(windows) else []

    def batch(self, step: int, process_index: int = 0, process_count: int = 1) -> Batch:
        """One process's rows of the global batch for `step`. Every step costs the same."""
        return self.consecutive(step, 1, process_index, process_count)

    def consecutive(
        self, step: int, count: int, process_index: int = 0, process_count: int = 1
    ) -> Batch:
        """`count` batches from `step` on, end to end. Small ones are quicker to make together."""
        step, size = operator.index(step), self.config.batch_size
        if step < 0:
            raise TrackwayError(f"There is no batch for step {step}. Steps count from 0.")
        rows = self.process_rows(process_index, process_count)
        steps = range(step, step + count)
        datasets, numbers = np.concatenate([self.mixer.draw(at, size)[:, rows] for at in steps], 1)
        if self._windows:
            return self._assemble_directly(datasets, numbers)
        keys = None
        if self.config.goal or self.config.images:
            keys = np.hstack([mixing.row_keys(self.mixer.step_key(at), size)[rows] for at in steps])
        return self._assemble(self.train, datasets, numbers, keys, augmented=True)

    def batches(
        self, start_step: int = 0, process_index: int = 0, process_count: int = 1
    ) -> Iterator[Batch]:
        """Batches from `start_step` on, made ahead by plain threads."""
        make = functools.partial(
            self.batch, process_index=process_index, process_count=process_count
        )
        steps = itertools.count(start_step)
        pool = ThreadPoolExecutor(1)
        try:
            ahead = collections.deque(pool.submit(make, next(steps)) for _ in range(2))
            while True:
                batch = ahead.popleft().result()
                ahead.append(pool.submit(make, next(steps)))
                yield batch
        finally:
            pool.shutdown(cancel_futures=True)

    def validation(
        self, dataset: str, process_index: int = 0, process_count: int = 1
    ) -> Iterator[Batch]:
        """Each sample of a dataset's validation split once, in a fixed shuffled order.

        Images are centre crops. The last batch is filled up with rows whose `valid` is false and
        whose masks are empty. A dataset with no validation split gives no batches.
        """
        rows = self.process_rows(process_index, process_count)
        if dataset not in self.names:
            raise TrackwayError(
                f"There is no dataset '{dataset}'. Choose from: {', '.join(self.names)}."
            )
        held_out = self._held_out(dataset)
        size, batch_size = held_out.size if held_out else 0, self.config.batch_size
        for first in range(0, size, batch_size):
            numbers = mixing.permuted(first, batch_size, size, mixing.make_key("val"))[rows]
            datasets = np.full(len(numbers), self.names.index(dataset))
            keys = mixing.row_keys(mixing.make_key("val", first), batch_size)[rows]
            batch = self._assemble(self._val, datasets, numbers, keys, augmented=False)
            yield samples.mark_valid(batch, np.arange(first, first + batch_size)[rows] < size)

    def columns(
        self, dataset: str, key: str, validation: bool = False
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Each selected episode's id, and the whole of one stored field [T, D] in raw units."""
        if chosen := self._held_out(dataset) if validation else self.train[dataset]:
            source = chosen.source
            for episode, length in enumerate(source.lengths):
                values = source.numbers(key, np.array([episode]), np.arange(length)[None])
                yield int(source.ids[episode]), values[0]

    def sample(self, dataset: str, episode_id: int, step_id: int) -> Batch:
        """A batch of one training sample, with centre crops: where a row's ids lead."""
        train = self.train[dataset]
        for episode in np.flatnonzero(train.source.ids == episode_id):
            numbers = np.arange(train.starts[episode], train.ends[episode])
            found = numbers[train.source.stored_steps(*train.locate(numbers)) == step_id][:1]
            if len(found):
                datasets = np.array([self.names.index(dataset)])
                keys = mixing.row_keys(mixing.make_key(episode_id, step_id), 1)
                return self._assemble(self.train, datasets, found, keys, augmented=False)
        raise TrackwayError(
            f"Dataset '{dataset}' has no training sample at episode {episode_id}, step {step_id}. "
            "Take the ids from a batch."
        )

    def trace(self, batch: Batch, row: int) -> dict[str, Any]:
        """Where a row came from: its dataset, shard and frame, and its episode's metadata."""
        name = sorted(self.config.datasets)[int(batch["dataset_id"][row])]
        episode_id = int(batch["episode_id"][row])
        for split in (self.train, self._val):
            if name in split and (origin := split[name].source.origin(episode_id)):
                return origin | {"dataset": name, "frame": int(batch["step_id"][row])}
        raise TrackwayError(
            f"Dataset '{name}' has no episode {episode_id}. Pass one of its batches."
        )

    def __reduce__(self) -> tuple:
        """Another process opens the shards for itself: mapped addresses mean nothing there."""
        return type(self), (self.config, self.statistics)

    def example(self, dataset: str) -> tuple[dict[str, np.ndarray], Batch]:
        """The first training step: its stored fields by key, and the batch of one that it makes."""
        train, layout = self.train[dataset], self.structure.layouts[dataset]
        source, first = train.source, np.zeros(1, np.int64)
        episodes, steps = train.locate(first)
        batch = self.sample(
            dataset, source.ids[episodes[0]], source.stored_steps(episodes, steps)[0]
        )
        raw = {
            s.key: source.numbers(s.key, episodes, steps[:, None])[0, 0]
            for s in layout.state.values()
        }
        for camera in layout.cameras.values():
            raw[camera.key] = images.decode(source.frames(camera.key, episodes, steps)[0])
        return raw, batch

    def _held_out(self, name: str) -> Samples | None:
        if name not in self._val and "val" in self._splits[name]:
            self._val[name] = self._open(name, "val")
        return self._val.get(name)

    def _open(self, name: str, role: str) -> Samples:
        stored = StoredSplit(self._folders[name], self._splits[name][role])
        chosen = Episodes(stored, self.config.datasets[name])
        if len(chosen.ids) < (total := len(stored.lengths)):
            split = self._splits[name][role]
            log.info(
                "Dataset '%s': %d of %d episodes of %s are left out.",
                name,
                total - len(chosen.ids),
                total,
                split,
            )
        return Samples(self.config, chosen)

    def _assemble_directly(self, datasets: np.ndarray, numbers: np.ndarray) -> Batch:
        config, count, structure = self.config, len(numbers), self.structure
        state = np.empty((count, config.n_obs, sum(structure.state.values())), np.float32)
        action = np.empty((count, config.n_action, sum(structure.action.values())), np.float32)
        ids, left = np.empty((3, count), np.int64), np.empty(count, np.int64)
        for number, (name, train) in enumerate(self.train.items()):
            own: Any = (datasets == number).nonzero()[0] if len(self.train) > 1 else slice(None)
            rows, (episodes, steps) = np.arange(count)[own], train.locate(numbers[own])
            for window, out in zip(self._windows[number], (state, action), strict=True):
                window.fill(out, rows, episodes, steps)
            ids[0, own], ids[2, own] = self._dataset_ids[name], steps
            ids[1, own], left[own] = train.source.ids[episodes], train.last_action[episodes] - steps
        mask = samples.chunk_masks(config, self.codecs[name], np.minimum(left, config.n_action - 1))
        batch = {"observation": {"state": state}, "action": action, "action_mask": mask}
        return batch | dict(zip(("dataset_id", "episode_id", "step_id"), ids, strict=True))

    def _assemble(
        self,
        split: dict[str, Samples],
        datasets: np.ndarray,
        numbers: np.ndarray,
        keys: np.ndarray | None,
        augmented: bool,
    ) -> Batch:
        config, parts, requests = self.config, [], []
        for number, name in enumerate(self.names):
            rows = np.flatnonzero(datasets == number)
            if not len(rows):
                continue
            source = split[name].source
            episodes, steps = split[name].locate(numbers[rows])
            goal_draw = (
                mixing.uniform(keys[rows], [0]) if config.goal and keys is not None else None
            )
            drawn = split[name].drawn(episodes, steps, goal_draw)
            part, frames = samples.build(config, self.codecs[name], drawn)
            part["dataset_id"] = np.full(len(rows), self._dataset_ids[name])
            part["episode_id"] = source.ids[episodes]
            part["step_id"] = source.stored_steps(episodes, steps)
            if config.goal:
                part["goal"]["step_id"] = source.stored_steps(episodes, part["goal"]["step_id"])
            if config.language:
                key = self.structure.layouts[name].language
                blank = np.full(len(rows), "", object)
                part["language_instruction"] = source.texts(key, episodes, steps) if key else blank
            parts.append(part)
            requests.append(Request(name, source, rows, episodes, frames))
        batch = parts[0]
        if len(parts) > 1:
            order = np.concatenate([request.rows for request in requests]).argsort()
            batch = map_leaves(lambda *leaves: np.concatenate(leaves).take(order, axis=0), *parts)
        if config.images:
            self.cameras.fill(batch, requests, keys if augmented else None)
        return batch


@numba.njit(cache=True, nogil=True)
def _locate(starts: np.ndarray, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A binary search of all rows in step, which has no branch to mispredict."""
    episodes, span = np.zeros(len(numbers), np.int64), len(starts)
    while span > 1:
        half = span // 2
        for row in range(len(numbers)):
            episodes[row] += half * (starts[episodes[row] + half] <= numbers[row])
        span -= half
    return episodes, numbers - starts[episodes]
