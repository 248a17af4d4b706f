"""Lines up the named dimensions of a mixture's fields, so that one column holds one joint."""

import dataclasses
import itertools
import logging
from collections.abc import Mapping, Sequence

from trackway.data.config import DataConfig
from trackway.data.fields.field_spec import FieldSpec, Names
from trackway.data.fields.structure import Layout

log = logging.getLogger(__name__)


def in_order_of(spec: FieldSpec, expected: Names) -> FieldSpec:
    """With its columns in the `expected` order, if they have just those names."""
    if spec.is_rotation or (order := reordering(spec.names, expected)) is None:
        return spec
    return dataclasses.replace(spec, order=None if order == sorted(order) else tuple(order))


def reordering(names: Sequence[str], expected: Sequence[str]) -> list[int] | None:
    """Where each expected name lies, if `names` are just those, each once."""
    if sorted(names) != sorted(expected) or len(set(names)) < len(names):
        return None
    return [names.index(name) for name in expected]


def is_misplaced(names: Sequence[str], other: Sequence[str]) -> bool:
    """Whether a name that both have stands in different columns."""
    pairs = itertools.zip_longest(names, other)
    return any(name != counterpart and name in other for name, counterpart in pairs)


def misplaced_fields(layout: Layout, other: Layout) -> list[str]:
    """The fields in which the two have a joint in different columns."""
    return [
        name
        for specs, others in ((layout.state, other.state), (layout.action, other.action))
        for name in specs
        if name in others and is_misplaced(specs[name].batch_names, others[name].batch_names)
    ]


def aligned(config: DataConfig, layouts: Mapping[str, Layout]) -> dict[str, Layout]:
    """With each field in the order of the first dataset that has its names.

    Those with actions come first, so that they keep their order when they are loaded alone.
    """
    datasets = sorted(layouts, key=lambda name: not layouts[name].action)
    states = _aligned_group(config, "state", {name: layouts[name].state for name in datasets})
    actions = _aligned_group(config, "action", {name: layouts[name].action for name in datasets})
    for name in layouts:
        _report_left_behind(name, [*states[name].values(), *actions[name].values()])
    return {
        name: dataclasses.replace(layout, state=states[name], action=actions[name])
        for name, layout in layouts.items()
    }


def _aligned_group(
    config: DataConfig, group: str, specs: Mapping[str, Mapping[str, FieldSpec]]
) -> dict[str, dict[str, FieldSpec]]:
    """Columns that the config chose, or that a `transform` may have moved, stay as they are."""
    result = {dataset: dict(fields) for dataset, fields in specs.items()}
    for field in sorted({name for fields in specs.values() for name in fields}):
        named = {d: fields[field] for d, fields in specs.items() if field in fields}
        named = {dataset: spec for dataset, spec in named.items() if spec.batch_names}
        trusted = [dataset for dataset in named if not config.datasets[dataset].transform]
        picked = [dataset for dataset in trusted if _is_picked(named[dataset])]
        models: dict[frozenset[str], str] = {}
        for dataset in dict.fromkeys(picked + trusted):
            model = models.setdefault(frozenset(named[dataset].names), dataset)
            spec = in_order_of(named[dataset], named[model].names)
            if spec.order and dataset not in picked:
                result[dataset][field] = named[dataset] = spec
                log.info(
                    "Dataset '%s': %s field '%s' is put in the order of '%s': %s.",
                    *(dataset, group, field, model, ", ".join(spec.batch_names)),
                )
        _report_disagreement(f"{group} field '{field}'", named)
    return result


def _is_picked(spec: FieldSpec) -> bool:
    """Whether the config gave the order of its columns, and not just a range of them."""
    columns = (spec.derivation or spec).columns or ()
    is_joined = bool(spec.derivation and spec.derivation.parts)
    return is_joined or any(after != before + 1 for before, after in itertools.pairwise(columns))


def _report_left_behind(dataset: str, specs: Sequence[FieldSpec]) -> None:
    moved = {spec.stored_width: spec.key for spec in specs if spec.order}
    for spec in specs:
        if spec.stored_width in moved and not (spec.names or spec.is_rotation or _is_picked(spec)):
            log.warning(
                "Dataset '%s': %s is reordered by its joints' names, and %s has no names, so it is "
                "not. If it lists the same joints, select its columns in the new order.",
                *(dataset, moved[spec.stored_width], spec.key),
            )


def _report_disagreement(field: str, specs: Mapping[str, FieldSpec]) -> None:
    datasets: dict[Names, str] = {}
    for dataset, spec in specs.items():
        datasets.setdefault(spec.batch_names, dataset)
    for (names, dataset), (other, second) in itertools.combinations(datasets.items(), 2):
        if is_misplaced(names, other):
            log.warning(
                "The %s has %s in dataset '%s', and %s in '%s', so one column holds different "
                'joints. Select each dataset\'s columns in one order, as in "state[1,0]".',
                *(field, ", ".join(names), dataset, ", ".join(other), second),
            )
            return
