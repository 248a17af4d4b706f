"""Applies an update to a run's batches: one by one from the host, or many in a scan."""

import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from trackway.data.loader import Loader
from trackway.data.sampling.features import Batch
from trackway.errors import TrackwayError
from trackway.policies.pretrained.text import TextEncoder
from train.common.device_feed import DeviceFeed, Update
from train.common.loop import Advance
from train.common.precision import in_32_bits, is_resolved
from train.distributed import hosts
from train.distributed.sharding import Placement

_EPISODES_NAMED = 256  # for each dataset


class HostFeeding:
    def __init__(
        self,
        data: Loader,
        update: Update,
        placement: Placement,
        text_encoder: TextEncoder | None = None,
    ) -> None:
        self._data, self._placement, self._text_encoder = data, placement, text_encoder
        self._batches: Iterator[Batch] | None = None
        self.update = jax.jit(update, donate_argnums=0, out_shardings=placement.replicated)

    def advance(self, state: Any, step: int, until: int) -> Advance:
        from pipelines.feeds import batches

        start = time.perf_counter()
        self._batches = self._batches or batches(
            self._data, step, jax.process_index(), jax.process_count()
        )
        batch = next(self._batches)
        waited = time.perf_counter() - start
        state, metrics = self.update(state, on_devices(batch, self._placement, self._text_encoder))
        ids = np.stack([batch["dataset_id"], batch["episode_id"]], axis=1)

        def describe(_: int) -> str:
            return _episodes(self._data, *hosts.gather(ids).reshape(-1, 2).T)

        return Advance(state, step + 1, metrics, self._data.config.batch_size, waited, describe)


class ScannedFeeding:
    def __init__(self, data: Loader, update: Update, feed: DeviceFeed, most: int) -> None:
        self._data, self._update, self._feed, self._most = data, update, feed, most

    def advance(self, state: Any, step: int, until: int) -> Advance:
        # Ends on a multiple, so that few different lengths are compiled.
        stop = min(until, (step // self._most + 1) * self._most)
        state, metrics = self._feed.scan(self._update, state, step, stop - step)

        def describe(update: int) -> str:
            batch = self._data.batch(range(step, stop)[update])
            return _episodes(self._data, batch["dataset_id"], batch["episode_id"])

        samples = (stop - step) * self._data.config.batch_size
        return Advance(state, stop, metrics, samples, describe_batch=describe)


def on_devices(
    batch: Batch, placement: Placement, text_encoder: TextEncoder | None = None
) -> Batch:
    if text_encoder:
        batch = batch | {"language": text_encoder.embed(batch["language_instruction"])}
    for key, values in batch.get("extra", {}).items():
        if not is_resolved(values, in_32_bits(values)):
            raise TrackwayError(
                f"32 bits cannot hold the `extra` field {key}, and training has no wider type. "
                "Remove its offset with `transform`."
            )
    return placement.shard(
        {key: part for key, part in batch.items() if key != "language_instruction"}
    )


def _episodes(data: Loader, dataset_ids: np.ndarray, episode_ids: np.ndarray) -> str:
    parts = []
    for name in data.names:
        ids = np.unique(episode_ids[dataset_ids == data.config.dataset_id(name)]).tolist()
        more = f" and {len(ids) - _EPISODES_NAMED} more" if len(ids) > _EPISODES_NAMED else ""
        parts += [f"episodes {ids[:_EPISODES_NAMED]}{more} of '{name}'"] if ids else []
    return ", ".join(parts)
