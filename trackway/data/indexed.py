"""The `indexed` feed: any batch, on any process, straight from the shards."""

import collections
import dataclasses
import functools
import itertools
import logging
import operator
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from trackway.data.config import DataConfig, Order
from trackway.data.fields.rates import find_stride
from trackway.data.fields.resolve import resolve
from trackway.data.images import frames
from trackway.data.images.cameras import Cameras, Request, stored_frames
from trackway.data.opening import open_datasets
from trackway.data.pins import Pin
from trackway.data.processor import SavesProcessor
from trackway.data.sampling import direct, mixing, mixture, samples
from trackway.data.sampling.episodes import check_exclusions, warn_of_lost_terminals
from trackway.data.sampling.features import Batch
from trackway.data.sampling.footprint import numeric_keys
from trackway.data.sampling.goals import with_goals
from trackway.data.sampling.layouts import arrange, check_layout, for_layout
from trackway.data.sampling.measure import find_statistics
from trackway.data.sampling.sample_index import SampleIndex
from trackway.data.schedule import Schedule
from trackway.data.stats.statistics import Statistics
from trackway.data.storage.edits import Edits
from trackway.data.storage.mapping import arm_once
from trackway.data.storage.stores import OpenStore
from trackway.errors import TrackwayError
from trackway.threads import DaemonPool
from trackway.trees import map_leaves

log = logging.getLogger(__name__)


class IndexedData(SavesProcessor):
    """The `Loader` of the `indexed` and `device` feeds."""

    def __init__(
        self,
        config: DataConfig,
        statistics: dict[str, Statistics] | None = None,
        open_store: OpenStore | None = None,
        pin: Pin | None = None,
        edits: dict[str, Edits] | None = None,
    ) -> None:
        """`statistics` replaces the datasets' own. `pin` and `edits` are an earlier loader's."""
        config, pin, self._open_store = for_layout(config), pin or Pin(), open_store
        self._datasets = datasets = open_datasets(config, open_store, pin, edits or {})
        self.edits = {name: dataset.edits for name, dataset in datasets.items()}
        usual: Order = "global" if all(d.is_local for d in datasets.values()) else "runs"
        config = dataclasses.replace(config, order=config.order or pin.order or usual)
        self.train: dict[str, SampleIndex] = {}
        self._val: dict[str, SampleIndex] = {}
        for name, dataset in datasets.items():
            if config.transitions:
                warn_of_lost_terminals(name, dataset.train.lost_terminals())
            stride = find_stride(config, name, dataset.description)
            self.train[name] = SampleIndex(config, dataset.train, config.dataset_id(name), stride)
            mixture.refuse_empty(name, self.train[name].size)
            check_exclusions(name, config.datasets[name], dataset.folder)
        schemas = {name: dataset.train.schema for name, dataset in datasets.items()}
        descriptions = {name: dataset.description for name, dataset in datasets.items()}
        structure = resolve(config, schemas, (), statistics, descriptions)
        layouts = {
            name: dataclasses.replace(layout, longest_episode=datasets[name].train.longest)
            for name, layout in structure.layouts.items()
        }
        structure = dataclasses.replace(structure, layouts=layouts)
        check_layout(config, structure)
        fingerprints = {name: dataset.train.fingerprint for name, dataset in datasets.items()}
        statistics = statistics or {
            name: find_statistics(
                config,
                structure,
                name,
                fingerprints[name],
                dataset.stored_statistics(),
                functools.partial(
                    self.train[name].every_step, numeric_keys(config, structure.layouts[name])
                ),
            )
            for name, dataset in datasets.items()
        }
        if config.has_instructions:
            fingerprints = {n: d.train.fingerprint_with_instructions for n, d in datasets.items()}
        sizes = {name: train.size for name, train in self.train.items()}
        super().__init__(
            config,
            structure,
            statistics,
            sizes,
            fingerprints,
            schemas,
            lambda name: datasets[name].total_steps(),
        )
        self.cameras = Cameras(config, structure)
        self.schedule = Schedule(config, structure, self.mixer, self.train, pin.runs)
        self.is_mapped = self.schedule.is_mapped
        pins = {name: dataset.pin for name, dataset in datasets.items()}
        self.pin = Pin(pins, config.order, self.schedule.shape)
        self._windows: list[tuple[direct.Window, direct.Window]] = []
        self._may_be_direct = direct.serves(config)
        self._plan_windows()

    def batch(self, step: int, process_index: int = 0, process_count: int = 1) -> Batch:
        """One process's rows of the global batch for `step`. Every step costs the same."""
        return self.consecutive(step, 1, process_index, process_count)

    def consecutive(
        self, step: int, count: int, process_index: int = 0, process_count: int = 1
    ) -> Batch:
        """`count` batches from `step` on, end to end. Small ones are quicker to make together."""
        arm_once(os.getpid())
        step = operator.index(step)
        if step < 0:
            raise TrackwayError(f"There is no batch for step {step}. Steps count from 0.")
        rows = self.process_rows(process_index, process_count)
        steps = range(step, step + count)
        datasets, numbers = self.schedule.order.draw(steps, rows)[:2]
        self._plan_windows()
        if self._windows:
            return self._assemble_directly(datasets, numbers)
        has_draws = self.config.goal or self.config.images
        keys = self.schedule.row_keys(steps, rows) if has_draws else None
        held = self.schedule.wait(steps, rows)
        return self._assemble(self.train, datasets, numbers, keys, augmented=True, held=held)

    def batches(
        self, start_step: int = 0, process_index: int = 0, process_count: int = 1
    ) -> Iterator[Batch]:
        """Batches from `start_step` on, made ahead by plain threads."""
        make = functools.partial(
            self.batch, process_index=process_index, process_count=process_count
        )
        steps = itertools.count(start_step)
        self.expect(start_step, process_index, process_count)
        threads = 2 if self.config.images else 1  # One decodes while the other is between batches.
        # An executor's thread is waited for, even while a dead server is tried again and again.
        pool = ThreadPoolExecutor(threads) if self.is_mapped else DaemonPool(threads)
        try:
            ahead = collections.deque(pool.submit(make, next(steps)) for _ in range(2))
            while True:
                batch = ahead.popleft().result()
                ahead.append(pool.submit(make, next(steps)))
                yield batch
        finally:
            pool.shutdown(cancel_futures=True)

    def expect(self, step: int, process_index: int = 0, process_count: int = 1) -> None:
        """A hint that batches will be drawn in order from `step`, so reading ahead can start there."""
        self.schedule.expect(step, self.process_rows(process_index, process_count))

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
            for episode in source.in_order([key]):
                steps = np.arange(source.lengths[episode])
                values = source.numbers(key, np.array([episode]), steps[None])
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
                keys = mixing.row_keys(mixing.make_key(int(episode_id), int(step_id)), 1)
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
        arguments = self.config, self.statistics, self._open_store, self.pin, self.edits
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
            key: source.numbers(key, episodes, steps[:, None])[0, 0]
            for spec in layout.state.values()
            for key in spec.inputs
        }
        for camera in layout.cameras.values():
            stored = stored_frames(source, camera, episodes, steps)[0]
            raw[camera.key] = frames.as_observed(stored, camera)
        return raw, batch

    def _held_out(self, name: str) -> SampleIndex | None:
        if name not in self._val and (episodes := self._datasets[name].validation()):
            train = self.train[name]
            self._val[name] = SampleIndex(self.config, episodes, train.dataset_id, train.stride)
        return self._val.get(name)

    def _plan_windows(self) -> None:
        """Take the shortcut from now on, if it serves this config and its columns are checked."""
        if not self._may_be_direct:
            return
        parts = [(self.codecs[name], t.source, t.last_action) for name, t in self.train.items()]
        if all(direct.is_ready(*part[:2]) for part in parts):
            windows = [direct.plan_windows(self.config, *part) for part in parts]
            self._windows = [pair for pair in windows if pair] if all(windows) else []
            self._may_be_direct = False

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
            train.source.confirm(episodes)
            tables = train.dataset_id, train.source.ids, train.last_action, config.n_action
            direct.fill_ids(*tables, episodes, steps, rows, ids)
            if train.source.is_trimmed:
                ids[2, rows] = train.stored_steps(episodes, steps)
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
        held: object | None = None,
    ) -> Batch:
        """`held` keeps the samples' bytes in memory. Without it they are fetched now."""
        config, parts, requests = self.config, [], []
        if held is None:
            held = self.schedule.fetch(split, datasets, numbers, keys)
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
            part, steps = samples.build(config, self.codecs[name], sample_rows, np, augmented)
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
        return arrange(config, batch)
