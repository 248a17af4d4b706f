"""A shortcut for the commonest batch: histories and chunks of stored floats, and nothing else.

It gives what `samples.build` gives, bit for bit. That spends more than half its time in Python and
on temporary arrays, which one kernel that copies and normalises each sample does without.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numba
import numpy as np

from trackway.config import changed_settings
from trackway.data.config import DataConfig
from trackway.data.fields.codec import Codec
from trackway.data.fields.field_spec import FieldSpec
from trackway.data.sampling.episodes import Episodes
from trackway.data.sampling.features import Chunk, History, Ids
from trackway.data.sampling.samples import features
from trackway.data.stats.normalization import Normalizer, normalize_row
from trackway.data.storage import examples
from trackway.data.storage.intrinsics import CACHE_LINE, copy_bytes, prefetch

_SAMPLES_AHEAD, _MOST_PREFETCHED = 4, 1024

# All that the shortcut serves. Anything else, and so anything new, takes the general path.
_FEATURES = {History, Chunk, Ids}
_SETTINGS = {
    *("datasets", "weight_by_size", "batch_size", "seed", "feed"),
    *("order", "shuffle_bytes", "disk_cache_bytes"),
    *("n_obs", "n_action", "state", "action", "normalize", "field_order"),
}
_DATASET_SETTINGS = {
    *("path", "weight", "split", "val_split", "state", "action", "last_action", "statistics_of"),
    *("fraction", "min_length", "exclude", "filter", "cache_key", "index"),
    *("require_language", "statistics", "fps", "edits", "labels", "exclude_labels"),
}


class Window(NamedTuple):
    """The fields of the state, or of the action, at some steps around each sample's own."""

    addresses: np.ndarray  # [E, F]: of each field's first step
    layout: np.ndarray  # [F, 2]: the bytes from one step to the next, and those to copy
    table: np.ndarray  # the normalisation of one sample's values, end to end
    dtype: np.dtype
    first: int  # the first step's offset from the sample's
    last: np.ndarray  # [E]: the step at which it stops

    def fill(
        self, out: np.ndarray, rows: np.ndarray, episodes: np.ndarray, steps: np.ndarray
    ) -> None:
        """Write `rows` of `out` [B, K, D]."""
        scratch = np.empty(self.table.shape[1], self.dtype)
        _fill(
            self.addresses,
            self.layout,
            self.table,
            self.first,
            self.last,
            episodes,
            steps,
            scratch,
            rows,
            out,
        )


def serves(config: DataConfig) -> bool:
    return (
        {type(feature) for feature in features(config)} <= _FEATURES
        and set(changed_settings(config)) <= _SETTINGS
        and all(
            set(changed_settings(d)) <= _DATASET_SETTINGS
            for d in config.datasets.values()
            if d.weight
        )
    )


def is_ready(codec: Codec, source: Episodes) -> bool:
    """The kernel verifies nothing, so it waits until all that it could read has been checked."""
    specs = (*codec.layout.state.values(), *codec.layout.action.values())
    return all(source.is_checked(spec.key) for spec in specs)


def plan_windows(
    config: DataConfig, codec: Codec, source: Episodes, last_action: np.ndarray
) -> tuple[Window, Window] | None:
    """The state's and the action's, or None where the batch needs more than the shortcut does."""
    layout = codec.layout
    if not serves(config) or codec.structure.is_padded:
        return None
    state = _window(
        layout.state,
        codec.state_normalizers,
        source,
        1 - config.n_obs,
        config.n_obs,
        source.lengths - 1,
    )
    action = _window(
        layout.action, codec.action_normalizers, source, 0, config.n_action, last_action
    )
    return (state, action) if state and action else None


def _window(
    specs: Mapping[str, FieldSpec],
    normalizers: Mapping[str, Normalizer],
    source: Episodes,
    first: int,
    length: int,
    last: np.ndarray,
) -> Window | None:
    addresses, layout, dtypes = [], [], set()
    for spec in specs.values():
        field, columns = spec.stored, spec.columns or range(spec.stored.size)
        is_run = list(columns) == list(range(columns[0], columns[0] + len(columns)))
        is_float = (field.dtype, field.encoding) in (("float32", "none"), ("float64", "bytes"))
        is_plain = is_run and is_float and spec.is_untransformed
        starts = source.addresses(spec.key) if is_plain else None
        if starts is None:
            return None
        (skip, width), size = examples.row_layout(field), np.dtype(field.dtype).itemsize
        addresses.append(starts + skip + columns[0] * size)
        layout.append((skip + width, len(columns) * size))
        dtypes.add(np.dtype(field.dtype))
    if len(dtypes) != 1:
        return None
    table = np.tile(np.hstack([normalizers[name].forward for name in specs]), length)
    return Window(np.stack(addresses, axis=1), np.array(layout), table, dtypes.pop(), first, last)


@numba.njit(cache=True, nogil=True)
def fill_ids(
    dataset_id: int,
    episode_ids: np.ndarray,
    last_action: np.ndarray,
    n_action: int,
    episodes: np.ndarray,
    steps: np.ndarray,
    rows: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write `rows` of `out` [4, B]: the three ids, and the place in the chunk of its last real action."""
    for sample, row in enumerate(rows):
        episode, step = episodes[sample], steps[sample]
        out[0, row], out[1, row], out[2, row] = dataset_id, episode_ids[episode], step
        out[3, row] = min(last_action[episode] - step, n_action - 1)


@numba.njit(cache=True, nogil=True)
def _fill(
    addresses: np.ndarray,
    layout: np.ndarray,
    table: np.ndarray,
    first: int,
    last: np.ndarray,
    episodes: np.ndarray,
    steps: np.ndarray,
    scratch: np.ndarray,
    rows: np.ndarray,
    out: np.ndarray,
) -> None:
    length = out.shape[1]
    step_bytes = scratch.nbytes // length
    assert layout[:, 1].sum() == step_bytes and length * out.shape[2] == len(scratch)
    flat, target = out.reshape(len(out), len(scratch)), np.intp(scratch.ctypes.data)
    is_contiguous = len(layout) == 1 and layout[0, 0] == step_bytes
    # Each sample lies in another page. In a tight loop, the processor looks many up at once.
    for sample in range(len(rows)):
        assert 0 <= episodes[sample] < len(last) and 0 <= rows[sample] < len(out)
        for field in range(len(layout)):
            prefetch(
                addresses[episodes[sample], field] + (steps[sample] + first) * layout[field, 0]
            )
    for sample in range(-_SAMPLES_AHEAD, len(rows)):
        # Each sample misses the processor's caches, so ask for later ones while copying this one.
        later = sample + _SAMPLES_AHEAD
        if later < len(rows):
            for field in range(len(layout)):
                start = (
                    addresses[episodes[later], field] + (steps[later] + first) * layout[field, 0]
                )
                stop = start + min(length * layout[field, 0], _MOST_PREFETCHED)
                for line in range(start - start % CACHE_LINE, stop, CACHE_LINE):
                    prefetch(line)
        if sample < 0:
            continue
        episode, begin = episodes[sample], steps[sample] + first
        if is_contiguous and 0 <= begin <= last[episode] - length + 1:
            copy_bytes(target, addresses[episode, 0] + begin * step_bytes, scratch.nbytes)
        else:
            at = target
            for unclamped in range(begin, begin + length):
                step = max(min(unclamped, last[episode]), 0)
                for field in range(len(layout)):
                    copy_bytes(
                        at, addresses[episode, field] + step * layout[field, 0], layout[field, 1]
                    )
                    at += layout[field, 1]
        normalize_row(scratch, table, flat[rows[sample]])
