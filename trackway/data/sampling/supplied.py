"""Fits the statistics that a config supplies to one dataset's fields, or says why they do not fit."""

import functools
import logging
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from trackway.config import parse
from trackway.data.config import DataConfig, DatasetConfig, StatisticsSource
from trackway.data.fields.field_spec import FieldSpec
from trackway.data.fields.joined import Part, declared_constant, joined_parts
from trackway.data.fields.names import is_misplaced
from trackway.data.fields.structure import BatchSpec, Layout
from trackway.data.sampling.needs import Need
from trackway.data.stats.foreign import ForeignStatistics
from trackway.data.stats.normalization import missing_quantities
from trackway.data.stats.saved import Saved, SavedFields, entry_named_for, read_saved
from trackway.data.stats.statistics import Statistics, as_entry, quantities
from trackway.data.stride import Stride
from trackway.errors import TrackwayError

log = logging.getLogger(__name__)

_MEASURE = "drop `statistics` to measure them"
_readers: dict[int, Callable[[str], Saved]] = {}


def supplied_statistics(
    config: DataConfig, structure: BatchSpec, dataset: str, needs: Mapping[str, Need]
) -> Statistics:
    """An entry for each need. One that is not normalised may have none."""
    settings = config.datasets[dataset]
    if settings.statistics_of:
        raise TrackwayError(
            f"Dataset '{dataset}' has both `statistics` and `statistics_of`. Drop one."
        )
    path = _source(settings).path
    try:
        saved = _reader_for(structure)(path)
        entry = saved[_choose_entry(config, dataset, saved)]
        if isinstance(entry, SavedFields):
            statistics = _from_fields(entry, structure.layouts[dataset], needs)
        else:
            statistics = _split(entry, structure, dataset, "action")
            statistics |= _split(entry, structure, dataset, "state")
            if respaced := [
                k for k, n in needs.items() if not n.stride.is_one and n.mode != "none"
            ]:
                log.warning(
                    "Dataset '%s': `fps` changes the size of %s, and %s does not say which rate it "
                    "was measured at. Unless that was %g Hz, %s.",
                    *(dataset, ", ".join(respaced), path, config.fps, _MEASURE),
                )
        for key, need in needs.items():
            _check(key, need, statistics)
    except TrackwayError as error:
        raise TrackwayError(
            f"Dataset '{dataset}' cannot take its statistics from {path}: {error}"
        ) from None
    return statistics


def _source(settings: DatasetConfig) -> StatisticsSource:
    source = settings.statistics or ""
    return StatisticsSource(source) if isinstance(source, str) else source


def _reader_for(structure: BatchSpec) -> Callable[[str], Saved]:
    """A mixture reads a source once, so its datasets all see the same checkpoint of a live run."""
    if id(structure) not in _readers:
        _readers[id(structure)] = functools.cache(read_saved)
        weakref.finalize(structure, _readers.pop, id(structure))
    return _readers[id(structure)]


def _choose_entry(config: DataConfig, dataset: str, saved: Saved) -> str:
    settings = config.datasets[dataset]
    source, listed = _source(settings), ", ".join(sorted(saved))
    if source.dataset:
        if source.dataset not in saved:
            remedy = f"Choose from: {listed}" if listed else "It names none, so drop `dataset`"
            raise TrackwayError(f"it has no dataset '{source.dataset}'. {remedy}.")
        return source.dataset
    if name := entry_named_for(saved, dataset, settings.path):
        return name
    sharing = [name for name, other in config.active_datasets().items() if _source(other) == source]
    if "" in saved:
        if len(sharing) > 1 and dataset == sharing[0]:
            log.warning(
                "%s holds one dataset's statistics, and all of %s take them. That suits only "
                "datasets of one robot.",
                *(source.path, ", ".join(sharing)),
            )
        return ""
    if len(saved) == len(sharing) == 1:
        log.info("Dataset '%s' takes the statistics of '%s' in %s.", dataset, listed, source.path)
        return listed
    raise TrackwayError(
        f'it has none of that name. Write `statistics` as {{"path": ..., "dataset": ...}} with '
        f"one of: {listed}. Or {_MEASURE}."
    )


def _from_fields(saved: SavedFields, layout: Layout, needs: Mapping[str, Need]) -> Statistics:
    saved_layout = saved.layout and parse(Layout, saved.layout)
    statistics = {}
    for key, need in needs.items():
        if (entry := saved.statistics.get(key)) is None:
            continue
        width, fault = len(entry["mean"]), None
        if saved_layout:
            group = saved_layout.action if need.role == "action" else saved_layout.state
            there, here = group[need.name], need.spec
            meanings = _meaning(there, saved_layout, here), _meaning(here, layout, there)
            if meanings[0] == meanings[1] and is_misplaced(there.batch_names, here.batch_names):
                meanings = ", ".join(there.batch_names), ", ".join(here.batch_names)
            if meanings[0] == meanings[1] and _spans_other_times(need, there, saved_layout, layout):
                meanings = f"for {saved_layout.model_fps:g} Hz", f"for {layout.model_fps:g} Hz"
            if meanings[0] != meanings[1]:
                fault = "its {} is {}, and the dataset's is {}".format(key, *meanings)
        if not fault and width != need.width:
            fault = f"its {key} has {width} columns, and the dataset's has {need.width}"
        if not fault:
            statistics[key] = entry
        elif need.mode != "none":
            raise TrackwayError(f"{fault}. Declare '{need.name}' as it was there, or {_MEASURE}.")
    return statistics


def _spans_other_times(need: Need, there: FieldSpec, saved: Layout, layout: Layout) -> bool:
    """Whether an `fps` on either side makes the values changes over different lengths of time."""
    is_a_change = need.role == "delta" or need.reach > 1 or need.spec.increment or there.increment
    is_spaced = bool(saved.fps or layout.fps)
    return (
        is_a_change and is_spaced and not Stride.between(saved.model_fps, layout.model_fps).is_one
    )


def _meaning(spec: FieldSpec, layout: Layout, other: FieldSpec) -> str:
    """What its numbers stand for, as far as `other` may contradict that."""
    is_unsaid = "vector" in (spec.kind, other.kind) and not spec.encoding
    words: list[str] = ["as stored" if is_unsaid else spec.encoding or spec.kind]
    names = {(field.key, field.columns): name for name, field in layout.state.items()}
    for phrase, anchor in (("relative to", spec.origin), ("with the heading", spec.heading)):
        if anchor:
            words.append(f"{phrase} '{names.get((anchor.key, anchor.columns), anchor.key)}'")
    return " ".join(words)


def _split(saved: ForeignStatistics, structure: BatchSpec, dataset: str, group: str) -> Statistics:
    """Cut the vectors of the whole "state" or "action" into its fields."""
    compact, padded = (joined_parts(structure, dataset, group, flag) for flag in (False, True))
    if not compact:
        return {}
    vectors, name = saved.vectors(group), saved.format.groups[group]
    is_used = (vectors["mean"] != 0) | (vectors["std"] != 0) if vectors else np.zeros(0, bool)
    fitting = [parts for parts in (compact, padded) if vectors and _fits(parts, is_used)]
    if not fitting:
        if all(part.spec.mode == "none" for part in compact):
            return {}
        raise TrackwayError(_mismatch(name, group, compact, is_used))
    parts = max(fitting, key=lambda parts: parts[-1].columns.stop == len(is_used))
    statistics = {}
    for part in parts:
        if part.spec.order and part.spec.mode != "none":
            raise TrackwayError(
                f"it does not name its joints, and the mixture reorders those of {part.key}. Select "
                f"the dataset's columns in the file's order, or {_MEASURE}."
            )
        columns = {quantity: values[part.columns] for quantity, values in vectors.items()}
        statistics[part.key] = as_entry(columns) | {"epsilon": saved.format.epsilon}
        if "mask" in columns:
            statistics[part.key]["mask"] = columns["mask"].astype(bool).tolist()
            if columns["mask"].any() and part.spec.mode == "none":
                log.warning(
                    "Dataset '%s': its supplied statistics mark %s as normalised, and the config "
                    "leaves it as it is. A model that was trained with them expects another mode.",
                    *(dataset, part.key),
                )
    return statistics


def _fits(parts: list[Part], is_used: np.ndarray) -> bool:
    """Columns that no field takes must be zero padding, and no field may take padding."""
    width, last = parts[-1].columns.stop, parts[-1].spec
    if width > len(is_used):
        return False
    if not is_used.any():  # Such as OpenVLA's `proprio` where it loaded none.
        return all(all(declared_constant(part.spec)) for part in parts)
    if width < len(is_used) and not (is_used[width - 1] or declared_constant(last)[-1]):
        return False
    return sum(is_used[part.columns].sum() for part in parts) == is_used.sum()


def _mismatch(name: str, group: str, parts: list[Part], is_used: np.ndarray) -> str:
    fields = ", ".join(f"{part.name} {part.spec.width}" for part in parts)
    needed = f"the dataset's {group} has {parts[-1].columns.stop} columns ({fields})"
    if not is_used.any():
        cause = f"its '{name}' is all zeros" if len(is_used) else f"it has no '{name}'"
        return f'{cause}, and {needed}. Set "{group}": [] to load none, or {_MEASURE}.'
    width, remedy = np.flatnonzero(is_used)[-1] + 1, f"Declare in `{group}` what it describes"
    padding = f", then {len(is_used) - width} of zeros" if width < len(is_used) else ""
    if width < parts[-1].columns.stop < len(is_used):
        remedy += ", cut its vectors to the dataset's width if those zeros are real"
    return f"its '{name}' has {width} columns{padding}, and {needed}. {remedy}, or {_MEASURE}."


def _check(key: str, need: Need, statistics: Statistics) -> None:
    entry: Any = statistics.get(key)
    if entry is None:
        if need.mode == "none":
            return
        setting = "delta" if need.role == "delta" else need.name
        remedy = "Drop `scales`" if need.role == "delta" else "Name the fields as they are there"
        raise TrackwayError(
            f"it has no {key}, only {', '.join(statistics) or 'other fields'}. {remedy}, give "
            f"'{setting}' the mode \"none\" in `normalize`, or {_MEASURE}."
        )
    values = quantities(entry)
    faults = [f"a non-finite {name}" for name, row in values.items() if not np.isfinite(row).all()]
    faults += ["a negative std"] * bool((values["std"] < 0).any())
    for low, high in (("min", "max"), ("q01", "q99")):
        if {low, high} <= values.keys() and (values[low] > values[high]).any():
            faults.append(f"a {low} above its {high}")
    if faults:
        raise TrackwayError(f"its {key} has {faults[0]}. Repair the file, or {_MEASURE}.")
    if missing := missing_quantities(entry, need.mode):
        raise TrackwayError(
            f"its {key} has no {' or '.join(missing)}, which the mode '{need.mode}' needs. "
            f"Choose another in `normalize`, or {_MEASURE}."
        )
