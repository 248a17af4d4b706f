"""Lines up every dataset's fields in the one structure that batches have."""

import contextlib
import dataclasses
import itertools
import logging
from collections.abc import Collection, Iterable, Iterator, Mapping

from trackway.data.config import DataConfig, DatasetConfig, FieldConfig, Mode, Source
from trackway.data.fields import default_state, rates, rotations
from trackway.data.fields.cameras import Camera, check_cameras, describe_camera
from trackway.data.fields.codec import state_key
from trackway.data.fields.derivation import derive
from trackway.data.fields.field_spec import FieldSpec
from trackway.data.fields.instructions import find_instruction
from trackway.data.fields.lookup import find_key
from trackway.data.fields.names import aligned, in_order_of, is_misplaced
from trackway.data.fields.structure import BatchSpec, Layout
from trackway.data.stats.statistics import Statistics
from trackway.data.storage.description import Description, shared_delta_fields
from trackway.data.storage.schema import (
    TEXT,
    Schema,
    default_delta_fields,
)
from trackway.errors import TrackwayError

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
            layouts[name] = _layout(config, name, schema, in_use, description or Description())
    states = aligned(config, "state", {name: lay.state for name, lay in layouts.items()})
    actions = aligned(config, "action", {name: lay.action for name, lay in layouts.items()})
    for name, layout in layouts.items():
        with _naming(name):
            anchored_state = _anchored(states[name], config.state or {}, states[name])
            anchored_action = _anchored(actions[name], config.action or {}, anchored_state)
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


def _layout(
    config: DataConfig, name: str, schema: Schema, in_use: Collection[str], description: Description
) -> Layout:
    dataset = config.datasets[name]
    state = _field_specs(config, "observation", config.state, dataset.state, schema, description)
    flag, cameras = _action_flag(dataset, schema), _cameras(config, dataset, schema)
    instruction = find_instruction(dataset, schema)
    if config.state is None and not dataset.state:
        # The flag describes the data, not the robot, and a depth tensor is seen as an image.
        others = {flag, *(camera.key for camera in cameras.values())}
        if instruction:
            others.add(instruction.key)
        if in_use and not dataset.statistics:  # The run may predate the reading of sequences.
            unseen = (spec.key for field, spec in state.items() if state_key(field) not in in_use)
            others.update(key for key in unseen if key in schema.sequences)
        state = {field: spec for field, spec in state.items() if spec.key not in others}
        state = _fit_for_state(name, state, in_use)
    action = _field_specs(config, "action", config.action, dataset.action, schema, description)
    if config.transitions and "reward" not in schema.steps:
        raise TrackwayError("transitions need a `reward` field. Add one with `transform`.")
    if config.fps:
        rates.refuse_mixed_increments(dataset.action)
    read = {key for spec in (*state.values(), *action.values()) for key in spec.inputs}
    return Layout(
        state,
        action,
        cameras,
        instruction.name if instruction else None,
        flag,
        rates.stored_rate(config, name, description),
        config.fps,
        {key: tuple(columns) for key, columns in description.names.items() if key in read},
    )


def _fit_for_state(
    dataset: str, state: Mapping[str, FieldSpec], in_use: Collection[str]
) -> dict[str, FieldSpec]:
    """Of every numeric observation, those that are taken when a config names none."""
    unfit = {
        name: kind
        for name, spec in state.items()
        if (kind := default_state.unfit_as(name, spec.stored)) and state_key(name) not in in_use
    }
    kept = {name: spec for name, spec in state.items() if name not in unfit}
    if unfit:
        log.warning(
            "Dataset '%s': the state leaves out %s. Name the fields in `state` to choose for "
            "yourself, and depth in `images`.",
            *(dataset, ", ".join(f"{name} ({kind})" for name, kind in unfit.items())),
        )
    doubtful = [
        f"{n} {s.stored}" for n, s in kept.items() if default_state.is_doubtful(n, s.stored)
    ]
    if doubtful:
        log.warning(
            "Dataset '%s': the state takes in %s, which may be depth, an embedding or text codes. "
            "Name the fields in `state` to leave that out, or to confirm it.",
            *(dataset, ", ".join(doubtful)),
        )
    return kept


def _cameras(config: DataConfig, dataset: DatasetConfig, schema: Schema) -> dict[str, Camera]:
    cameras, known = {}, ", ".join(schema.cameras) or "none"
    for name in config.images:
        if (stored_name := dataset.images.get(name, name)) is None:
            continue
        key = find_key(stored_name, "observation", schema) or ""
        stored = schema.steps.get(key, TEXT)
        if camera := describe_camera(config, name, key, stored, dataset.depth_units):
            cameras[name] = camera
        # In a mixture, a tensor may only happen to have the name of another dataset's camera.
        elif stored.is_image or (len(stored.shape) > 1 and len(config.active_datasets()) == 1):
            raise TrackwayError(
                f"'{stored_name}' is {stored}, which is no camera. `images` takes 8-bit JPEGs and "
                f"PNGs, and depth of one channel and 16 bits or more. Its images are: {known}."
            )
        elif name in dataset.images:
            raise TrackwayError(f"there is no camera '{stored_name}'. It has: {known}.")
    return cameras


def _anchored(
    specs: Mapping[str, FieldSpec],
    declared: Mapping[str, FieldConfig],
    state: Mapping[str, FieldSpec],
) -> dict[str, FieldSpec]:
    """Give each field the state fields that it is seen from."""
    anchored = {}
    for name, spec in specs.items():
        field = declared.get(name, FieldConfig())
        origin, heading = state.get(field.relative_to or ""), state.get(field.heading or "")
        form = spec.is_rotation, spec.delta_width
        if field.relative_to and not (origin and (origin.is_rotation, origin.delta_width) == form):
            raise TrackwayError(
                f"'{name}' cannot be relative to '{field.relative_to}'. "
                "Name a state field of the same kind and width."
            )
        if origin and spec.increment:
            raise TrackwayError(
                f"'{name}' is an increment, and so already relative. Drop its `relative_to`."
            )
        if origin:  # A robot may list the joints of its commands and of its state differently.
            origin = in_order_of(origin, spec.batch_names)
            if is_misplaced(spec.batch_names, origin.batch_names):
                raise TrackwayError(
                    f"'{name}' has {', '.join(spec.batch_names)}, and cannot be relative to "
                    f"{', '.join(origin.batch_names)}. Select the same joints in both."
                )
        is_angle = heading and (heading.kind, heading.stored_width) == ("angle", 1)
        if field.heading and not (is_angle and (spec.kind, spec.width) == ("vector", 2)):
            raise TrackwayError(
                f"'{name}' cannot take the heading '{field.heading}'. "
                "It must be an (x, y), and the heading one state value of the kind 'angle'."
            )
        anchored[name] = dataclasses.replace(spec, origin=origin, heading=heading)
    return anchored


def _action_flag(dataset: DatasetConfig, schema: Schema) -> str | None:
    if dataset.action_mask is None:
        return None
    flags = [key for key, field in schema.steps.items() if field.is_numeric and field.size == 1]
    key = find_key(dataset.action_mask, "observation", schema)
    if key not in flags:
        raise TrackwayError(
            f"`action_mask` needs one number for each step, and '{dataset.action_mask}' is none. "
            f"Choose from: {', '.join(flags)}."
        )
    return key


def _field_specs(
    config: DataConfig,
    group: str,
    declared: Mapping[str, FieldConfig] | None,
    sources: Mapping[str, Source],
    schema: Schema,
    description: Description,
) -> dict[str, FieldSpec]:
    stored = {
        key.removeprefix(f"{group}/"): Source(key)
        for key, field in schema.steps.items()
        if field.is_numeric and (key == group or key.startswith(f"{group}/"))
    }
    available = sources or stored
    if declared is None:
        declared = dict.fromkeys(available, FieldConfig())
    elif declared and (undeclared := sources.keys() - declared.keys()):
        raise TrackwayError(
            f"it maps '{min(undeclared)}', which the structure does not declare. "
            f"Declared: {', '.join(declared)}."
        )
    # In `normalize`, "state" means the field of that name, or else every state field.
    group_keys = [group, "state"] if group == "observation" and "state" not in declared else [group]
    specs = {}
    for name in sorted(declared.keys() & available.keys()):
        mode = _mode(config, [f"{group}/{name}", name, *group_keys])
        delta_mode = _mode(config, [f"delta/{name}", "delta"], mode)
        spec = _field_spec(name, available[name], declared[name], group, schema, description)
        specs[name] = dataclasses.replace(spec, mode=mode, delta_mode=delta_mode)
    return specs


def _field_spec(
    name: str,
    source: Source,
    declared: FieldConfig,
    group: str,
    schema: Schema,
    description: Description,
) -> FieldSpec:
    origin = derive(source, group, schema)
    meaning = source.kind, source.degrees, source.gripper, declared.encoding
    if origin.key and origin.stored and not source.is_derived:
        spec = FieldSpec(origin.key, origin.stored, origin.columns, *meaning)
    else:
        spec = FieldSpec(origin.name, origin.field, None, *meaning, derivation=origin)
    if spec.is_rotation and spec.stored_width != rotations.WIDTHS[spec.kind]:
        raise TrackwayError(
            f"'{source.key or origin.name}' has {spec.stored_width} values and a {spec.kind} has "
            f"{rotations.WIDTHS[spec.kind]}. Select the rotation's columns."
        )
    if spec.encoding and not (
        spec.kind == "angle" if spec.encoding == "sincos" else spec.is_rotation
    ):
        raise TrackwayError(
            f"'{name}' is of kind '{spec.kind}', which cannot be encoded as {spec.encoding}. "
            "Give its `kind` in the dataset's own `state` or `action`."
        )
    columns = origin.column_names(description.names)
    return dataclasses.replace(spec, increment=source.is_increment, names=columns)


def _mode(config: DataConfig, keys: Iterable[str], fallback: Mode | None = None) -> Mode:
    modes = config.normalize
    if isinstance(modes, str):
        return modes
    default = fallback or modes.get("default", "gaussian")
    return next((modes[key] for key in keys if key in modes), default)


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
            more = f" and {len(names) - _NAMES_SHOWN} more" * (len(names) > _NAMES_SHOWN)
            subject = f"Datasets {', '.join(names[:_NAMES_SHOWN])}{more} lack"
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
                gaps.append(f"{width - specs[name].width} columns of {group} field '{name}'")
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
