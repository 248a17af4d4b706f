"""Lines up every dataset's fields in the one structure that batches have."""

import contextlib
import dataclasses
import itertools
import logging
from collections.abc import Iterable, Iterator, Mapping

from trackway.data.config import DataConfig
from trackway.data.fields import rates
from trackway.data.fields.cameras import check_cameras
from trackway.data.fields.field_spec import FieldSpec
from trackway.data.fields.layout import anchored, find_layout
from trackway.data.fields.names import aligned
from trackway.data.fields.structure import BatchSpec, Layout
from trackway.data.stats.statistics import Statistics
from trackway.data.storage.description import Description, shared_delta_fields
from trackway.data.storage.schema import Schema, default_delta_fields
from trackway.errors import TrackwayError
from trackway.text import counted, first_few

log = logging.getLogger(__name__)

_NAMES_SHOWN = 3


def resolve(
    config: DataConfig,
    schemas: Mapping[str, Schema],
    stored_delta_fields: Iterable[str] = (),
    saved_statistics: Mapping[str, Statistics] | None = None,
    descriptions: Mapping[str, Description] | None = None,
) -> BatchSpec:
    """A field with `saved_statistics` stays in the default state, since a run was trained on it."""
    layouts, descriptions = {}, descriptions or {}
    for name, schema in schemas.items():
        in_use, description = (saved_statistics or {}).get(name, {}), descriptions.get(name)
        with _naming(name):
            layouts[name] = find_layout(config, name, schema, in_use, description or Description())
    layouts = aligned(config, layouts)
    for name, layout in layouts.items():
        with _naming(name):
            anchored_state = anchored(layout.state, config.state or {}, layout.state)
            anchored_action = anchored(layout.action, config.action or {}, anchored_state)
        layouts[name] = dataclasses.replace(layout, state=anchored_state, action=anchored_action)
    state = _widths(config, "state", {name: layout.state for name, layout in layouts.items()})
    action = _widths(config, "action", {name: layout.action for name, layout in layouts.items()})
    layouts = {
        name: dataclasses.replace(
            layout,
            state=_in_order(layout.state, state),
            action=_in_order(layout.action, action),
        )
        for name, layout in layouts.items()
    }
    _check_found(config, schemas, layouts, state, action)
    check_cameras(config, {name: layout.cameras for name, layout in layouts.items()})
    _check_extra(config.extra, schemas)
    _report_gaps(config, layouts, state, action)
    rates.report_rates(config, layouts, descriptions)

    goal_fields: Iterable[str] = ()
    observed = state
    if config.goal:
        recorded = config.goal.source == "recorded"
        usual_goal = ["goal"] if recorded else list(state)
        goal_fields = usual_goal if config.goal.fields is None else config.goal.fields
        if recorded:
            observed = {name: width for name, width in state.items() if name not in goal_fields}
    delta_fields: Iterable[str] = ()
    if config.scales:
        stored = list(stored_delta_fields) or shared_delta_fields(descriptions.values())
        usual = stored if stored and set(stored) <= set(observed) else None
        delta_fields = config.delta_fields or usual or default_delta_fields(list(observed))
        if not delta_fields:
            raise TrackwayError("`scales` needs a numeric observation field, and there is none.")
    if unknown := [name for name in (*goal_fields, *delta_fields) if name not in state]:
        raise TrackwayError(
            f"'{unknown[0]}' is named for goals or deltas but is no state field. "
            f"Set `goal.fields` or `delta_fields` to some of: {', '.join(state)}."
        )
    for name in (*goal_fields, *delta_fields):
        if (field := (config.state or {}).get(name)) and (field.relative_to or field.heading):
            raise TrackwayError(
                f"'{name}' is seen from another field, so it can be neither a goal nor a delta. "
                "Name others in `goal.fields` or `delta_fields`."
            )
    delta = {
        name: max(lay.state[name].delta_width for lay in layouts.values() if name in lay.state)
        for name in state
        if name in delta_fields
    }
    goal = {name: width for name, width in state.items() if name in goal_fields}
    absent = [c for c in config.images if not any(c in lay.cameras for lay in layouts.values())]
    return BatchSpec(observed, action, delta, goal, layouts, tuple(absent))


@contextlib.contextmanager
def _naming(dataset: str) -> Iterator[None]:
    try:
        yield
    except TrackwayError as error:
        raise TrackwayError(f"Dataset '{dataset}': {error}") from None


def _joining_order(config: DataConfig, group: str, present: set[str]) -> list[str]:
    """The config's own declaration comes first, and then each dataset's mapping."""
    mappings = [getattr(dataset, group) for dataset in config.datasets.values() if dataset.weight]
    named = itertools.chain(getattr(config, group) or (), *mappings)
    declared = [name for name in dict.fromkeys(named) if name in present]
    if config.field_order == "declared":
        return declared + sorted(present.difference(declared))
    if config.field_order is None and declared != sorted(declared):
        log.warning(
            "The %s's fields are joined in sorted order (%s), and not as they were declared (%s). "
            'Set `field_order` to "declared", or to "sorted" to keep this.',
            *(group, ", ".join(sorted(present)), ", ".join(declared)),
        )
    return sorted(present)


def _in_order(specs: Mapping[str, FieldSpec], order: Iterable[str]) -> dict[str, FieldSpec]:
    return {name: specs[name] for name in order if name in specs}


def _widths(
    config: DataConfig, group: str, specs: Mapping[str, Mapping[str, FieldSpec]]
) -> dict[str, int]:
    widths: dict[str, int] = {}
    for name in _joining_order(config, group, {n for by_name in specs.values() for n in by_name}):
        variants = [by_name[name] for by_name in specs.values() if name in by_name]
        forms = {spec.encoding or spec.kind for spec in variants}
        if len(forms) > 1:
            raise TrackwayError(
                f"The datasets give {group} field '{name}' as {' and '.join(sorted(forms))}. "
                "Give each its `kind`, and declare one `encoding`."
            )
        if len(modes := {spec.mode for spec in variants}) > 1:
            log.warning(
                "The datasets normalise %s field '%s' as %s, because `state` in `normalize` means "
                "every state field only where none has that name. Write `observation` for all of "
                "them, or `observation/state` for that one.",
                *(group, name, " and ".join(sorted(modes))),
            )
        widths[name] = max(spec.width for spec in variants)
    return widths


def _report_gaps(
    config: DataConfig,
    layouts: Mapping[str, Layout],
    state: Mapping[str, int],
    action: Mapping[str, int],
) -> None:
    lacking: dict[str, list[str]] = {}
    for name, layout in layouts.items():
        expected = [c for c in config.images if config.datasets[name].images.get(c, c)]
        if gaps := _gaps(layout, state, action, expected):
            lacking.setdefault(", ".join(gaps), []).append(f"'{name}'")
    for lacked, names in lacking.items():
        subject = f"Dataset {names[0]} lacks"
        if len(names) > 1:
            subject = f"Datasets {first_few(names, _NAMES_SHOWN)} lack"
        log.warning("%s %s: padded with zeros and masked.", subject, lacked)


def _gaps(
    layout: Layout, state: Mapping[str, int], action: Mapping[str, int], cameras: Iterable[str]
) -> list[str]:
    gaps = [f"camera '{name}'" for name in cameras if name not in layout.cameras]
    for group, widths, specs in (("state", state, layout.state), ("action", action, layout.action)):
        for name, width in widths.items():
            if name not in specs:
                gaps.append(f"{group} field '{name}'")
            elif specs[name].width < width:
                columns = counted(width - specs[name].width, "column")
                gaps.append(f"{columns} of {group} field '{name}'")
    return gaps


def _check_found(
    config: DataConfig,
    schemas: Mapping[str, Schema],
    layouts: Mapping[str, Layout],
    state: Mapping[str, int],
    action: Mapping[str, int],
) -> None:
    """A name that no dataset has is a typing mistake, not an absent field."""
    cameras = {name for layout in layouts.values() for name in layout.cameras}
    cameras |= {name for dataset in layouts for name in config.datasets[dataset].images}
    keys = {"default", "observation", "state", "action", "delta", *state, *action}
    keys |= {f"{group}/{name}" for group in ("observation", "delta") for name in state}
    keys |= {f"action/{name}" for name in action}
    modes = () if isinstance(config.normalize, str) else config.normalize
    stored = list(schemas.values())
    checks: list[tuple[str, Iterable[str], Iterable[str], Iterable[str]]] = [
        ("state", config.state or (), state, {n for s in stored for n in s.state_fields}),
        (
            "action",
            config.action or (),
            action,
            {k for s in stored for k in s.steps if "action" in k},
        ),
        ("images", config.images, cameras, {n for s in stored for n in s.cameras}),
        ("normalize", modes, keys, {*state, *action, "delta", "default"}),
    ]
    for setting, named, present, known in checks:
        if missing := set(named) - set(present):
            raise TrackwayError(
                f"`{setting}` names '{min(missing)}', which no dataset has. "
                f"They have: {', '.join(sorted(known)) or 'none'}."
            )
    if config.language and not any(layout.language for layout in layouts.values()):
        raise TrackwayError("No dataset has language. Name its text field with `language`.")


def _check_extra(keys: Iterable[str], schemas: Mapping[str, Schema]) -> None:
    for key in keys:
        for name, schema in schemas.items():
            numeric = sorted(key for key, field in schema.fields.items() if field.is_numeric)
            if key not in numeric:
                raise TrackwayError(
                    f"`extra` names '{key}', which is no numeric field of dataset '{name}'. "
                    f"Add it with a `transform`, or choose from: {', '.join(numeric)}."
                )
        if len(forms := {str(schema.fields[key]) for schema in schemas.values()}) > 1:
            raise TrackwayError(
                f"`extra` names '{key}', which the datasets store as {' and '.join(sorted(forms))}. "
                "Make them alike with a `transform`."
            )
