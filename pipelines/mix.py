"""`trackway mix`: what a mixture will deliver."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pipelines.feeds import batches, open_data
from trackway.data.config import DataConfig
from trackway.data.flags import with_data
from trackway.data.indexed import IndexedData
from trackway.data.loader import Loader
from trackway.data.sampling.features import Batch
from trackway.data.sampling.forecast import WINDOW_STEPS, requests_per_sample, shuffle_quality
from trackway.data.sampling.orders import GlobalOrder
from trackway.errors import TrackwayError
from trackway.flags import typed
from trackway.pages.mixture import write_mixture_page
from trackway.text import counted, printable, table
from trackway.trees import flatten, map_leaves


def open_config(
    config: Mapping[str, Any], paths: Sequence[str] | None, overrides: Mapping[str, Any]
) -> tuple[Loader, int | None]:
    """The data of a loader's config or a trainer's, and the number of steps that it names."""
    is_a_trainers = "data" in config or "steps" in config
    outside_data = ("data", "steps", "seed") if is_a_trainers else ("data", "steps")
    # Any other key is the loader's, so that a misspelt one is refused and not passed over.
    overrides = typed(typed(overrides, DataConfig), DataConfig, "data.")
    overrides = {
        k if k.split(".")[0] in outside_data else f"data.{k}": v for k, v in overrides.items()
    }
    config = config if is_a_trainers else {"data": config}
    values = with_data(config, paths, overrides)
    if code := [
        key
        for key, value in flatten(values).items()
        if key.endswith(("/filter", "/transform"))
        and str(value).startswith("<function ")
        and not callable(value)
    ]:
        raise TrackwayError(
            f"A run saves only the name of {code[0]}. Give the config it was trained with."
        )
    steps = values.get("steps")
    if steps is not None and not (isinstance(steps, int) and steps > 0):
        raise TrackwayError(f"Config key 'steps' cannot be {steps!r}. Give a whole number above 0.")
    return open_data(values["data"]), steps


def describe_mixture(data: Loader, steps: int | None) -> str:
    span = (
        f"{steps:,} steps of {data.config.batch_size} samples"
        if steps
        else f"{sum(data.sizes.values()):,} samples, the size of all datasets together (see --steps)"
    )
    lines = [table(_shares(data, steps)), f"Repeats are passes over each dataset in {span}."]
    if fps := data.config.fps:
        lasts = data.config.n_action / fps
        lines.append(f"Steps are spaced at {fps:g} Hz, so a chunk lasts {lasts:.3g} s.")
    lines += _column_names(data)
    lines += [
        printable(f"The edits of {name}, in episodes of all splits: {edits.summary()}.")
        for name, edits in data.edits.items()
        if data.config.datasets[name].edits
    ]
    if skipped := [name for name in sorted(data.config.datasets) if name not in data.sizes]:
        lines.append(f"Skipped for a weight of 0: {', '.join(skipped)}.")
    return "\n".join(lines)


def _column_names(data: Loader) -> list[str]:
    """A line for each way in which datasets name a field's columns, in a batch's order."""
    datasets: dict[tuple[str, str, tuple[str, ...]], list[str]] = {}
    for dataset, layout in data.structure.layouts.items():
        for group, specs in (("state", layout.state), ("action", layout.action)):
            for name, spec in specs.items():
                if spec.batch_names and spec.batch_names != (name,):
                    datasets.setdefault((group, name, spec.batch_names), []).append(dataset)
    return [
        printable(f"The {group} field '{name}' of {', '.join(owners)}: {', '.join(names)}.")
        for (group, name, names), owners in datasets.items()
    ]


def describe_reading(data: Loader, steps_per_second: float) -> str | None:
    """The memory, the requests and the shuffle. None in the `global` order on a local disk."""
    if not isinstance(data, IndexedData) or not (budget := data.schedule.budget):
        return None
    size, footprints = data.config.batch_size, data.schedule.footprints
    rows: list[tuple[str, ...]] = [("dataset", "run", "memory", "requests/s", "MB/s")]
    for name, length in budget.shape.run_lengths.items():
        is_whole, samples = name in budget.kept_whole, size * data.shares[name] * steps_per_second
        requests = 0 if is_whole else samples * requests_per_sample(budget.streamed[name], length)
        traffic = budget.bytes_per_step(name) * steps_per_second / 1e6
        run, memory = "all of it" if is_whole else str(length), _megabytes(budget.memory[name])
        rows.append((name, run, memory, f"{requests:,.0f}", f"{traffic:,.1f}"))
    ours, best = (
        shuffle_quality(order, footprints, size)
        for order in (data.schedule.order, GlobalOrder(data.mixer, size))
    )
    lanes = f", with {counted(budget.shape.lanes, 'lane')} for each row" * bool(data.schedule.shape)
    return "\n".join(
        [
            f"The order is `{data.config.order}`{lanes}.",
            table(rows),
            f"Requests are those to a bucket at {steps_per_second:g} steps per second "
            "(see --steps-per-second).",
            f"Memory: {_megabytes(budget.playing_bytes)}, and up to {_megabytes(budget.ahead_bytes)} "
            "read ahead, over all processes. `shuffle_bytes` sets it.",
            f"Shuffle: a batch of {size} has {ours.in_a_batch:,.0f} different episodes, and "
            f"{WINDOW_STEPS} batches have {ours.in_a_window:,.0f}. "
            f"The `global` order gives {best.in_a_batch:,.0f} and {best.in_a_window:,.0f}.",
        ]
    )


def _megabytes(size: float) -> str:
    return f"{size / 1e6:,.1f} MB"


def write_page(path: Path, title: str, data: Loader, steps: int | None, step: int) -> None:
    write_mixture_page(
        path, title, data, _shares(data, steps), _as_the_model_sees(data, step), step
    )


def _shares(data: Loader, steps: int | None) -> list[tuple[str, ...]]:
    total = steps * data.config.batch_size if steps else sum(data.sizes.values())
    rows: list[tuple[str, ...]] = [("dataset", "weight", "share", "samples", "repeats")]
    for name, size in data.sizes.items():
        share, weight = data.shares[name], data.config.datasets[name].weight
        rows.append(
            (name, f"{weight:g}", f"{share:.1%}", f"{size:,}", f"{total * share / size:,.2f}")
        )
    if any(rates := [data.structure.layouts[name].stored_fps for name in data.sizes]):
        cells = ["fps", *(f"{rate:g}" if rate else "?" for rate in rates)]
        return [(*row, cell) for row, cell in zip(rows, cells, strict=True)]
    return rows


def _as_the_model_sees(data: Loader, step: int) -> Batch:
    batch = data.batch(step) if isinstance(data, IndexedData) else next(batches(data, step))
    if not data.config.augment.on_device:
        return batch
    from trackway.policies.augment import augment_batch  # Only this needs JAX.

    batch = augment_batch(batch, data.config.images)
    for part in batch.values():
        if isinstance(part, dict) and "image" in part:
            part["image"] = map_leaves(
                lambda pixels: np.rint(pixels).astype(np.uint8), part["image"]
            )
    return batch
