"""A shortcut for the commonest batch: histories and chunks of stored floats, and nothing else.

It gives what `samples.build` gives, bit for bit. That spends more than half its time in Python and
on temporary arrays, which one kernel that copies and normalises each sample does without.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numba
import numpy as np

from trackway.data import examples
from trackway.data.codec import Codec
from trackway.data.config import DataConfig
from trackway.data.episodes import Episodes
from trackway.data.intrinsics import CACHE_LINE, copy_bytes, prefetch
from trackway.data.normalization import Normalizer, normalize_row
from trackway.data.slots import Slot

_SAMPLES_AHEAD, _MOST_PREFETCHED = 8, 1024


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


def plan_windows(
    config: DataConfig, codec: Codec, source: Episodes, last_action: np.ndarray
) -> tuple[Window, Window] | None:
    """The state's and the action's, or None where the batch needs more than the shortcut does."""
    layout, extras = codec.layout, (config.goal, config.scales, config.images, config.language)
    if any(
        [
            *extras,
            config.transitions,
            config.sequences,
            codec.structure.is_padded,
            layout.action_mask,
        ]
    ):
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
    slots: Mapping[str, Slot],
    normalizers: Mapping[str, Normalizer],
    source: Episodes,
    first: int,
    length: int,
    last: np.ndarray,
) -> Window | None:
    addresses, layout, dtypes = [], [], set()
    for _, slot in sorted(slots.items()):
        field, columns = slot.stored, slot.columns or range(slot.stored.size)
        is_run = list(columns) == list(range(columns[0], columns[0] + len(columns)))
        is_float = (field.dtype, field.encoding) in (("float32", "none"), ("float64", "bytes"))
        starts = (
            source.addresses(slot.key) if is_run and is_float and slot.is_untransformed else None
        )
        if starts is None:
            return None
        (skip, width), size = examples.row_layout(field), np.dtype(field.dtype).itemsize
        addresses.append(starts + skip + columns[0] * size)
        layout.append((skip + width, len(columns) * size))
        dtypes.add(np.dtype(field.dtype))
    if len(dtypes) != 1:
        return None
    table = np.tile(np.hstack([normalizers[name].forward for name in sorted(slots)]), length)
    return Window(np.stack(addresses, axis=1), np.array(layout), table, dtypes.pop(), first, last)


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
    for sample in range(-_SAMPLES_AHEAD, len(rows)):
        # Each sample misses the processor's caches, so ask for later ones while copying this one.
        later = sample + _SAMPLES_AHEAD
        if later < len(rows):
            assert 0 <= episodes[later] < len(last) and 0 <= rows[later] < len(out)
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
            for wanted in range(begin, begin + length):
                step = max(min(wanted, last[episode]), 0)
                for field in range(len(layout)):
                    copy_bytes(
                        at, addresses[episode, field] + step * layout[field, 0], layout[field, 1]
                    )
                    at += layout[field, 1]
        normalize_row(scratch, table, flat[rows[sample]])
