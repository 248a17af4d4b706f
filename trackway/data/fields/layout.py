"""Finds the fields, cameras and instruction that a config asks of one dataset."""

import dataclasses
import logging
from collections.abc import Collection, Iterable, Mapping

from trackway.data.config import DataConfig, DatasetConfig, FieldConfig, Mode, Source
from trackway.data.fields import default_state, rates, rotations
from trackway.data.fields.cameras import Camera, describe_camera
from trackway.data.fields.codec import state_key
from trackway.data.fields.derivation import derive
from trackway.data.fields.field_spec import FieldSpec
from trackway.data.fields.instructions import find_instruction
from trackway.data.fields.lookup import find_key
from trackway.data.fields.names import in_order_of, is_misplaced
from trackway.data.fields.structure import Layout
from trackway.data.storage.description import Description
from trackway.data.storage.schema import TEXT, Schema
from trackway.errors import TrackwayError

log = logging.getLogger(__name__)


def find_layout(
    config: DataConfig, name: str, schema: Schema, in_use: Collection[str], description: Description
) -> Layout:
    """Its fields are not yet `anchored`. `in_use` holds the keys of a run's saved statistics."""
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


def anchored(
    specs: Mapping[str, FieldSpec],
    declared: Mapping[str, FieldConfig],
    state: Mapping[str, FieldSpec],
) -> dict[str, FieldSpec]:
    """Give each field the state fields that it is seen from."""
    result = {}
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
            origin = in_order_of(dataclasses.replace(origin, order=spec.order), spec.batch_names)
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
        result[name] = dataclasses.replace(spec, origin=origin, heading=heading)
    return result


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
    derived = derive(source, group, schema)
    meaning = source.kind, source.degrees, source.gripper, declared.encoding
    if derived.key and derived.stored and not source.is_derived:
        spec = FieldSpec(derived.key, derived.stored, derived.columns, *meaning)
    else:
        spec = FieldSpec(derived.name, derived.field, None, *meaning, derivation=derived)
    if spec.is_rotation and spec.stored_width != rotations.WIDTHS[spec.kind]:
        raise TrackwayError(
            f"'{source.key or derived.name}' has {spec.stored_width} values and a {spec.kind} has "
            f"{rotations.WIDTHS[spec.kind]}. Select the rotation's columns."
        )
    if spec.encoding and not (
        spec.kind == "angle" if spec.encoding == "sincos" else spec.is_rotation
    ):
        raise TrackwayError(
            f"'{name}' is of kind '{spec.kind}', which cannot be encoded as {spec.encoding}. "
            "Give its `kind` in the dataset's own `state` or `action`."
        )
    names = derived.column_names(description.names)
    return dataclasses.replace(spec, increment=source.is_increment, names=names)


def _mode(config: DataConfig, keys: Iterable[str], fallback: Mode | None = None) -> Mode:
    modes = config.normalize
    if isinstance(modes, str):
        return modes
    default = fallback or modes.get("default", "gaussian")
    return next((modes[key] for key in keys if key in modes), default)
