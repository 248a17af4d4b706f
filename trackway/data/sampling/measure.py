"""Finds the statistics that a config needs: supplied, stored with the dataset, cached or computed."""

import functools
import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from trackway.cache import cached
from trackway.config import to_json_data
from trackway.data import windows
from trackway.data.config import DataConfig
from trackway.data.fields import codec
from trackway.data.fields.joined import declared_constant
from trackway.data.fields.structure import BatchSpec
from trackway.data.sampling.chunks import action_steps
from trackway.data.sampling.needs import Need, find_needs
from trackway.data.sampling.rows import SampleRows
from trackway.data.sampling.supplied import supplied_statistics
from trackway.data.stats.normalization import erased_columns
from trackway.data.stats.statistics import (
    RARELY_CHANGING,
    STATISTICS_VERSION,
    Accumulator,
    Statistics,
    degenerate_columns,
    delta_key,
)
from trackway.data.storage.schema import OBSERVATION
from trackway.errors import TrackwayError

log = logging.getLogger(__name__)

FLOAT32_TOLERANCE = 0.005  # of a value's standard deviation
# Raise it when an operation's values change, so that their cached statistics are measured again.
_OPERATIONS_VERSION = 2

# Every step of the training split, some at a time, each with its episode id.
Blocks = Callable[[], Iterable[tuple[SampleRows, np.ndarray]]]


def find_statistics(
    config: DataConfig,
    structure: BatchSpec,
    dataset: str,
    content: str | None,
    stored: Statistics,
    blocks: Blocks,
) -> Statistics:
    """Statistics of each declared field, after its transforms.

    `content` is the fingerprint of the selected training episodes, or None where they cannot have
    one. `stored` holds whatever the converter measured on exactly those.
    """
    needs = find_needs(config, structure, dataset)
    if config.datasets[dataset].statistics:
        statistics = dict(sorted(supplied_statistics(config, structure, dataset, needs).items()))
        _report_degenerate(dataset, statistics, needs, " in the supplied statistics")
        return statistics
    statistics = {
        key: entry for key, need in needs.items() if (entry := _from_stored(need, stored))
    }
    missing = {key: need for key, need in needs.items() if key not in statistics}
    if missing:

        def measure() -> Statistics:
            log.info("Measuring %s of dataset '%s'.", ", ".join(missing), dataset)
            return _measure(missing, dataset, blocks)

        entry_key = [content, to_json_data(missing), STATISTICS_VERSION]
        if any(need.spec.derivation for need in missing.values()):
            entry_key.append(_OPERATIONS_VERSION)
        statistics |= cached("statistics", None if content is None else entry_key, measure)
    statistics = dict(sorted(statistics.items()))
    _report_degenerate(dataset, statistics, needs)
    return statistics


def lost_in_float32(
    config: DataConfig, structure: BatchSpec, dataset: str, statistics: Statistics, blocks: Blocks
) -> list[str]:
    """The stored keys whose rounding to float32 would show in a state, an action or a delta."""
    needs = find_needs(config, structure, dataset)
    lost = set()
    for rows, _ in blocks():
        rounded = rows._replace(read=functools.partial(_read_rounded, rows.read))
        for key in needs.keys() & statistics.keys():
            need = needs[key]
            (exact, real), (values, _) = _values(need, rows), _values(need, rounded)
            mean, unit = (np.abs(statistics[key][name]) for name in ("mean", "std"))
            if need.mode == "none":
                unit = np.maximum(unit, mean)
            if ((np.abs(values - exact)[real] > FLOAT32_TOLERANCE * unit) & (unit > 0)).any():
                lost.add(need.spec.key)
    return sorted(lost)


def _read_rounded(read: codec.Read, key: str, steps: np.ndarray) -> np.ndarray:
    values = read(key, steps)
    return values.astype(np.float32).astype(values.dtype)


def _from_stored(need: Need, stored: Statistics) -> dict[str, Any] | None:
    spec = need.spec
    # Stored observations count the final one and stored actions omit the filler: no crossing over.
    same_rows = f"{spec.key}/".startswith(OBSERVATION) == (need.role != "action")
    if (
        need.flag
        or not need.stride.is_one
        or not (spec.is_untransformed and same_rows)
        or (need.role == "delta" and spec.kind != "vector")
    ):
        return None
    name = spec.key.removeprefix(OBSERVATION)
    entry = stored.get(delta_key(need.reach, name) if need.role == "delta" else spec.key)
    return entry if entry is None or spec.columns is None else _take(entry, spec.columns)


def _take(entry: Any, columns: tuple[int, ...]) -> Any:
    if isinstance(entry, dict):
        return {key: _take(item, columns) for key, item in entry.items()}
    return [entry[column] for column in columns] if isinstance(entry, list) else entry


def _measure(needs: Mapping[str, Need], dataset: str, blocks: Blocks) -> Statistics:
    accumulator = Accumulator()
    for rows, episode_ids in blocks():
        for key, need in needs.items():
            with np.errstate(invalid="ignore"):
                values, real = _values(need, rows)
            if not np.isfinite(values[real]).all():
                row = np.flatnonzero((real & ~np.isfinite(values).all(axis=2)).any(axis=1))[0]
                raise TrackwayError(
                    f"Dataset '{dataset}' has a non-finite {need.spec.key} in episode "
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
        zeros = [0.0] * needs[key].spec.delta_width
        measured[key] = {"count": 0, "mean": zeros, "std": zeros, "min": zeros, "max": zeros}
    return measured


def _values(need: Need, rows: SampleRows) -> tuple[np.ndarray, np.ndarray]:
    """Values [B, K, D] before normalisation, and which of them [B, K] are real."""
    now = rows.step[:, None]
    if need.role == "state":
        return codec.values(need.spec, rows.read, now, now), np.ones(now.shape, bool)
    if need.role == "delta":
        steps, real = windows.ahead(rows.step, [need.reach], rows.last)
        return codec.delta_values(need.spec, rows.read, steps, now), real
    chunk = action_steps(rows, now, np.arange(need.reach), rows.last_action, need.spec.increment)
    real = chunk.targets <= rows.last_action[:, None]
    if need.flag:
        real &= chunk.are_flagged(rows, need.flag)[..., 0]
    return codec.values(need.spec, rows.read, chunk.steps, now, np, chunk.spans), real


def _report_degenerate(
    dataset: str, statistics: Statistics, needs: Mapping[str, Need], where: str = ""
) -> None:
    for key, entry in statistics.items():
        if (need := needs[key]).role == "delta":
            continue
        is_declared = declared_constant(need.spec)
        for how, flagged in degenerate_columns(entry).items():
            columns = [column for column in flagged if not is_declared[column]]
            # A gripper is often so, and without normalisation it does no harm.
            if columns and (how, need.mode) != (RARELY_CHANGING, "none"):
                log.warning(
                    "Dataset '%s': %s%s is %s%s.", dataset, key, _shown(columns), how, where
                )
        if columns := erased_columns(entry, need.mode):
            log.warning(
                "Dataset '%s': %s%s has rare values far beyond its 1st and 99th percentiles%s, and "
                "'%s' clips them to those. If they are signal, such as a gripper's closing, declare "
                "those columns as a field and give it the mode 'bounds'.",
                *(dataset, key, _shown(columns), where, need.mode),
            )


def _shown(columns: list[int]) -> str:
    return str(columns[:8])[:-1] + (", ...]" if len(columns) > 8 else "]")
