"""Finds the statistics that a config needs: stored with the dataset, cached, or computed."""

import contextlib
import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from trackway.config import plain
from trackway.data import codec, windows
from trackway.data.config import DataConfig
from trackway.data.samples import Drawn
from trackway.data.schema import OBSERVATION
from trackway.data.slots import Slot
from trackway.data.statistics import (
    STATISTICS_VERSION,
    Accumulator,
    Statistics,
    degenerate_columns,
    delta_key,
)
from trackway.data.structure import Structure
from trackway.errors import TrackwayError
from trackway.files import cache_folder, fingerprint, read_json, write_json

log = logging.getLogger(__name__)

# Every step of the training split, some at a time, each with its episode id.
Blocks = Callable[[], Iterable[tuple[Drawn, np.ndarray]]]


class _Need(NamedTuple):
    role: str  # "state", "action" or "delta"
    slot: Slot
    reach: int = 0  # a delta's scale, or the chunk length of a relative action
    flag: str | None = None  # the stored key that marks usable actions


def find_statistics(
    config: DataConfig,
    structure: Structure,
    dataset: str,
    content: str,
    stored: Statistics,
    blocks: Blocks,
) -> Statistics:
    """Statistics of each declared field, after its transforms.

    `content` is the fingerprint of the selected training episodes, and `stored` holds whatever
    the converter measured on exactly those.
    """
    needs = _needs(config, structure, dataset)
    found = {key: entry for key, need in needs.items() if (entry := _from_stored(need, stored))}
    missing = {key: need for key, need in needs.items() if key not in found}
    if missing:
        path = cache_folder() / "statistics" / f"{fingerprint([content, plain(missing)])}.json"
        if path.exists():
            found |= read_json(path, STATISTICS_VERSION)["fields"]
        else:
            log.info("Measuring %s of dataset '%s' once.", ", ".join(missing), dataset)
            measured = _measure(missing, dataset, blocks)
            with contextlib.suppress(OSError):  # Without a cache, the next start is only slower.
                path.parent.mkdir(parents=True, exist_ok=True)
                write_json(path, {"fields": measured}, STATISTICS_VERSION)
            found |= measured
    found = dict(sorted(found.items()))
    _report_degenerate(dataset, found)
    return found


def _needs(config: DataConfig, structure: Structure, dataset: str) -> dict[str, _Need]:
    layout = structure.layouts[dataset]
    needs = {codec.state_key(name): _Need("state", slot) for name, slot in layout.state.items()}
    for name, slot in layout.action.items():
        reach = config.n_action if slot.origin or slot.heading else 1
        needs[codec.action_key(name)] = _Need("action", slot, reach, layout.action_mask)
    for name in sorted(structure.delta.keys() & layout.state.keys()):
        for scale in config.scales:
            needs[delta_key(scale, name)] = _Need("delta", layout.state[name], scale)
    return needs


def _from_stored(need: _Need, stored: Statistics) -> dict[str, Any] | None:
    slot = need.slot
    # Stored observations count the final one and stored actions omit the filler: no crossing over.
    same_rows = slot.key.startswith(OBSERVATION) == (need.role != "action")
    if (
        need.flag
        or not (slot.is_untransformed and same_rows)
        or (need.role == "delta" and slot.kind != "vector")
    ):
        return None
    name = slot.key.removeprefix(OBSERVATION)
    entry = stored.get(delta_key(need.reach, name) if need.role == "delta" else slot.key)
    return entry if entry is None or slot.columns is None else _take(entry, slot.columns)


def _take(entry: Any, columns: tuple[int, ...]) -> Any:
    if isinstance(entry, dict):
        return {key: _take(item, columns) for key, item in entry.items()}
    return [entry[column] for column in columns] if isinstance(entry, list) else entry


def _measure(needs: Mapping[str, _Need], dataset: str, blocks: Blocks) -> Statistics:
    accumulator = Accumulator()
    for drawn, episode_ids in blocks():
        for key, need in needs.items():
            with np.errstate(invalid="ignore"):
                values, real = _values(need, drawn)
            if not np.isfinite(values[real]).all():
                row = np.flatnonzero((real & ~np.isfinite(values).all(axis=2)).any(axis=1))[0]
                raise TrackwayError(
                    f"Dataset '{dataset}' has a non-finite {need.slot.key} in episode "
                    f"{episode_ids[row]}. Add that episode to `exclude`."
                )
            accumulator.add(key, values[real])
    measured = accumulator.result()
    for key in needs.keys() - measured.keys():
        if flag := needs[key].flag:
            raise TrackwayError(
                f"Dataset '{dataset}' has no usable action: {flag} is never set. "
                "Name another `action_mask`."
            )
        log.warning("Dataset '%s' has no episode long enough for %s: all are masked.", dataset, key)
        zeros = [0.0] * needs[key].slot.delta_width
        measured[key] = {"count": 0, "mean": zeros, "std": zeros, "min": zeros, "max": zeros}
    return measured


def _values(need: _Need, drawn: Drawn) -> tuple[np.ndarray, np.ndarray]:
    """Values [B, K, D] before normalisation, and which of them [B, K] are real."""
    now = drawn.step[:, None]
    if need.role == "state":
        return codec.values(need.slot, drawn.read, now, now), np.ones(now.shape, bool)
    if need.role == "delta":
        steps, real = windows.ahead(drawn.step, [need.reach], drawn.last)
        return codec.delta_values(need.slot, drawn.read, steps, now), real
    steps, real = windows.ahead(drawn.step, np.arange(need.reach), drawn.last_action)
    steps = np.maximum(steps, 0)
    if need.flag:
        real &= drawn.read(need.flag, steps)[..., 0] > 0
    return codec.values(need.slot, drawn.read, steps, now), real


def _report_degenerate(dataset: str, statistics: Statistics) -> None:
    for key, entry in statistics.items():
        if key.startswith("delta/"):
            continue
        for how, columns in degenerate_columns(entry).items():
            shown = str(columns[:8])[:-1] + (", ...]" if len(columns) > 8 else "]")
            log.warning("Dataset '%s': %s%s is %s.", dataset, key, shown, how)
