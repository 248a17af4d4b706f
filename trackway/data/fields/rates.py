"""Each dataset's rate, and what the loader's `fps` will do to it."""

import logging
import math
import re
from collections.abc import Mapping

from trackway.data.config import DataConfig, Source
from trackway.data.fields.structure import Layout
from trackway.data.storage.description import Description
from trackway.data.stride import SAME_RATE, Stride
from trackway.errors import TrackwayError

log = logging.getLogger(__name__)

_SUGGESTS_INCREMENTS = re.compile(r"delta|residual|increment|(^|[_/])rel(ative)?(_|$)")


def stored_rate(config: DataConfig, name: str, description: Description) -> float | None:
    return config.datasets[name].fps or description.fps


def find_stride(config: DataConfig, name: str, description: Description) -> Stride:
    rate = stored_rate(config, name, description)
    if config.fps and not rate:
        raise TrackwayError(
            f"Dataset '{name}' does not record its rate, so it cannot be spaced at {config.fps:g} "
            "Hz. Give its steps in a second as its own `fps`."
        )
    stride = Stride.between(rate, config.fps)
    if stride.repeats_steps and (config.transitions or config.sequences):
        raise TrackwayError(
            f"Dataset '{name}' has {rate:g} Hz, so at an `fps` of {config.fps:g} some actions "
            f"would lead to no new observation. Lower `fps` to {rate:g}, or leave the dataset out."
        )
    return stride


def refuse_mixed_increments(actions: Mapping[str, Source]) -> None:
    for name, source in actions.items():
        if source.increment is None and source.uses("reached") and not source.is_increment:
            raise TrackwayError(
                f"'{name}' joins `reached` differences, which `fps` adds up, with values that it "
                "samples. Declare them as two fields."
            )


def report_rates(
    config: DataConfig, layouts: Mapping[str, Layout], descriptions: Mapping[str, Description]
) -> None:
    for name, layout in layouts.items():
        _report_source_of_rate(config, name, descriptions.get(name, Description()))
        if not layout.stride.is_one:
            _report_spacing(name, layout)
            _report_sampled_actions(name, layout, config.datasets[name].action)
    rates = {name: layout.stored_fps for name, layout in layouts.items() if layout.stored_fps}
    if rates and not config.fps and not _is_same(min(rates.values()), max(rates.values())):
        slowest, fastest = min(rates, key=rates.__getitem__), max(rates, key=rates.__getitem__)
        log.warning(
            "The datasets have different rates, from %g Hz in '%s' to %g Hz in '%s', so a step "
            "lasts longer in some. Set `fps` to space them all alike.",
            *(rates[slowest], slowest, rates[fastest], fastest),
        )


def _is_same(rate: float, other: float) -> bool:
    return math.isclose(rate, other, rel_tol=SAME_RATE)


def _report_source_of_rate(config: DataConfig, name: str, description: Description) -> None:
    dataset, recorded = config.datasets[name], description.fps
    if dataset.transform:
        if config.fps and not dataset.fps:
            log.warning(
                "Dataset '%s' is taken for %g Hz, as it records. Its `transform` may drop steps, so "
                "give the rate after that as its own `fps`.",
                *(name, recorded),
            )
    elif dataset.fps and recorded and not _is_same(dataset.fps, recorded):
        log.warning(
            "Dataset '%s' records %g Hz, and its `fps` of %g is used in place of that.",
            *(name, recorded, dataset.fps),
        )


def _report_spacing(name: str, layout: Layout) -> None:
    stride, rates = layout.stride, (name, layout.stored_fps, layout.fps)
    if stride.repeats_steps:
        log.warning(
            "Dataset '%s' has %g Hz, which is slower than the `fps` of %g. Its steps repeat in "
            "histories and chunks, and a delta within one of them is masked.",
            *rates,
        )
    elif stride.model > 1:
        log.warning(
            "Dataset '%s' has %g Hz, which is no whole multiple of the `fps` of %g. The nearest "
            "stored steps are taken, up to %.0f ms off.",
            *(*rates, 1000 * (stride.model // 2) / stride.model / (layout.stored_fps or 1)),
        )


def _report_sampled_actions(name: str, layout: Layout, sources: Mapping[str, Source]) -> None:
    unsaid = {
        field: spec.key
        for field, spec in layout.action.items()
        if not (spec.increment or spec.gripper or spec.origin)
        and (field not in sources or sources[field].increment is None)
    }
    doubtful = [
        field for field, key in unsaid.items() if _SUGGESTS_INCREMENTS.search(f"{field}/{key}")
    ]
    if doubtful or (unsaid and not layout.has_increments):
        log.log(
            logging.WARNING if doubtful else logging.INFO,
            "Dataset '%s': %s is taken for an absolute value, and sampled at %g Hz. If it is the "
            'change over one step, give it "increment": true, so that the steps between count.',
            *(name, ", ".join(doubtful or unsaid), layout.fps),
        )
