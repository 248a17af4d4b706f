"""The `indexed` feed: any batch, on any process, straight from the shards."""

import collections
import functools
import itertools
import logging
import operator
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from trackway.buckets import as_path, is_remote
from trackway.data.config import DataConfig
from trackway.data.fields.resolve import resolve
from trackway.data.images import frames
from trackway.data.images.cameras import Cameras, Request, stored_frames
from trackway.data.processor import SavesProcessor
from trackway.data.sampling import direct, mixing, mixture, samples
from trackway.data.sampling.episodes import Episodes, check_exclusions, warn_of_lost_terminals
from trackway.data.sampling.features import Batch
from trackway.data.sampling.goals import with_goals
from trackway.data.sampling.measure import find_statistics
from trackway.data.sampling.sample_index import SampleIndex
from trackway.data.stats.statistics import Statistics
from trackway.data.storage.scan import CannotIndex
from trackway.data.storage.schema import find_dataset, read_splits
from trackway.data.storage.shards import StoredSplit
from trackway.data.storage.stores import OpenStore, default_store
from trackway.errors import TrackwayError
from trackway.trees import map_leaves

log = logging.getLogger(__name__)


class IndexedData(SavesProcessor):
    """The `Loader` of the `indexed` and `device` feeds."""

    def __init__(
        self,
        config: DataConfig,
        statistics: dict[str, Statistics] | None = None,
        open_store: OpenStore | None = None,
    ) -> None:
        """`statistics` replaces the datasets' own, as when a run resumes."""
        datasets = config.active_datasets()
        remote = [dataset.path for dataset in datasets.values() if is_remote(dataset.path)]
        if remote and not open_store:
            raise CannotIndex(f"{remote[0]} is not on a local disk")
        self._folders = {n: find_dataset(as_path(d.path)) for n, d in datasets.items()}
        self._open_store = open_store
        self._stores = {n: (open_store or default_store)(f) for n, f in self._folders.items()}
        self._splits = {
            name: mixture.choose_splits(name, datasets[name], read_splits(folder))
            for name, folder in self._folders.items()
        }
        self.config = config
        self.train = {name: self._open(name, "train") for name in datasets}
        self._val: dict[str, SampleIndex] = {}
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
        windows = [
            direct.plan_windows(config, self.codecs[name], train.source, train.last_action)
            for name, train in self.train.items()
        ]
        self._windows = [pair for pair in windows if pair] if all(windows) else []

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
        draws = [self.mixer.draw(at, size)[:, rows] for at in steps]
        datasets, numbers = draws[0] if count == 1 else np.concatenate(draws, axis=1)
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
        self.check_name(dataset)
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
        if index := self._held_out(dataset) if validation else self.train[dataset]:
            source = index.source
            for episode, length in enumerate(source.lengths):
                values = source.numbers(key, np.array([episode]), np.arange(length)[None])
                yield int(source.ids[episode]), values[0]

    def sample(self, dataset: str, episode_id: int, step_id: int) -> Batch:
        """A batch of one training sample, with centre crops: where a row's ids lead."""
        self.check_name(dataset)
        train = self.train[dataset]
        for episode in np.flatnonzero(train.source.ids == episode_id):
            numbers = np.arange(train.starts[episode], train.ends[episode])
            matches = numbers[train.source.stored_steps(*train.locate(numbers)) == step_id][:1]
            if len(matches):
                datasets = np.array([self.names.index(dataset)])
                keys = mixing.row_keys(mixing.make_key(episode_id, step_id), 1)
                return self._assemble(self.train, datasets, matches, keys, augmented=False)
        raise TrackwayError(
            f"Dataset '{dataset}' has no training sample at episode {episode_id}, step {step_id}. "
            "Take the ids from a batch."
        )

    def trace(self, batch: Batch, row: int) -> dict[str, Any]:
        """Where a row came from. `metadata` is its episode's own, whatever names that uses."""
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
        arguments = self.config, self.statistics, self._open_store
        return type(self), arguments, self.fingerprints

    def __setstate__(self, fingerprints: dict[str, str]) -> None:
        if changed := [
            name for name in self.names if fingerprints[name] != self.fingerprints[name]
        ]:
            raise TrackwayError(
                f"Dataset '{changed[0]}' is not what the process that loaded it saw: it has changed, or its "
                "`filter` or `transform` is random. Load it again, and seed them or set `cache_key`."
            )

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
            stored = stored_frames(source, camera, episodes, steps)[0]
            raw[camera.key] = frames.as_observed(stored, camera)
        return raw, batch

    def _held_out(self, name: str) -> SampleIndex | None:
        if name not in self._val and "val" in self._splits[name]:
            self._val[name] = self._open(name, "val")
        return self._val.get(name)

    def _open(self, name: str, role: str) -> SampleIndex:
        stored = StoredSplit(self._folders[name], self._splits[name][role], self._stores[name])
        episodes = Episodes(stored, self.config.datasets[name])
        if len(episodes.ids) < (total := len(stored.lengths)):
            split = self._splits[name][role]
            log.info(
                "Dataset '%s': %d of %d episodes of %s are left out.",
                name,
                total - len(episodes.ids),
                total,
                split,
            )
        if self.config.transitions and role == "train":
            warn_of_lost_terminals(name, episodes.lost_terminals())
        return SampleIndex(self.config, episodes, self.config.dataset_id(name))

    def _assemble_directly(self, datasets: np.ndarray, numbers: np.ndarray) -> Batch:
        config, count, structure = self.config, len(numbers), self.structure
        state = np.empty((count, config.n_obs, sum(structure.state.values())), np.float32)
        action = np.empty((count, config.n_action, sum(structure.action.values())), np.float32)
        ids = np.empty((4, count), np.int64)
        for number, train in enumerate(self.train.values()):
            rows = (datasets == number).nonzero()[0]
            episodes, steps = train.locate(numbers if len(rows) == count else numbers[rows])
            for window, out in zip(self._windows[number], (state, action), strict=True):
                window.fill(out, rows, episodes, steps)
            tables = train.dataset_id, train.source.ids, train.last_action, config.n_action
            direct.fill_ids(*tables, episodes, steps, rows, ids)
        mask = samples.chunk_masks(config, self.codecs[self.names[0]], ids[3])
        batch = {"observation": {"state": state}, "action": action, "action_mask": mask}
        return batch | {"dataset_id": ids[0], "episode_id": ids[1], "step_id": ids[2]}

    def _assemble(
        self,
        split: dict[str, SampleIndex],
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
            index = split[name]
            sample_rows = index.rows(*index.locate(numbers[rows]))
            if config.goal and keys is not None:
                draw = index.uniform(keys[rows], 0)
                sample_rows = sample_rows._replace(keys=keys[rows], goal_draw=draw)
                sample_rows = with_goals(config.goal, sample_rows, np)
            part, steps = samples.build(config, self.codecs[name], sample_rows)
            parts.append(part)
            goal_episodes = sample_rows.goal.episode if config.goal else None
            requests.append(
                Request(name, index.source, rows, sample_rows.episode, steps, goal_episodes)
            )
        batch = parts[0]
        if len(parts) > 1:
            order = np.concatenate([request.rows for request in requests]).argsort()
            batch = map_leaves(lambda *leaves: np.concatenate(leaves).take(order, axis=0), *parts)
        if config.images:
            self.cameras.fill(batch, requests, keys if augmented else None)
        return batch
