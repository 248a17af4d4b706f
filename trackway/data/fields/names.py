"""Lines up the named dimensions of a mixture's fields, so that one column holds one joint."""

import dataclasses
import itertools
import logging
from collections.abc import Mapping

from trackway.data.config import DataConfig
from trackway.data.fields.field_spec import FieldSpec, Names
from trackway.data.fields.structure import Layout

log = logging.getLogger(__name__)


def in_order_of(spec: FieldSpec, expected: Names) -> FieldSpec:
    """With its columns in the `expected` order, if they have just those names."""
    names = spec.names
    if not _is_reordered(names, expected) or spec.is_rotation:
        return spec
    order = tuple(map(names.index, expected))
    return dataclasses.replace(spec, order=None if list(order) == sorted(order) else order)


def is_misplaced(names: Names, other: Names) -> bool:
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


def aligned(
    config: DataConfig, group: str, specs: Mapping[str, Mapping[str, FieldSpec]]
) -> dict[str, dict[str, FieldSpec]]:
    """Each dataset's "state" or "action" fields, in the order of the first that has their names.

    Columns that the config chose, or that a `transform` may have moved, stay as they are.
    """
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


def _is_reordered(names: Names, expected: Names) -> bool:
    return sorted(names) == sorted(expected) and len(set(names)) == len(names)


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
