"""The frozen skills that an online run starts from, and offline data in their units."""

import dataclasses
import logging
from collections.abc import Iterable, Mapping
from typing import Any

import jax

from trackway import checkpoints
from trackway.config import merged, parse, to_json_data
from trackway.data.fields.field_spec import FieldSpec
from trackway.data.fields.names import misplaced_fields
from trackway.data.loader import Loader
from trackway.data.stats.statistics import Statistics
from trackway.errors import TrackwayError
from trackway.policies import checkpoint
from trackway.policies.execution import ExecutionConfig
from trackway.policies.networks.hierarchy import HierarchyConfig
from trackway.policies.probe import Examples, read_example
from trackway.policies.spec import PolicySpec
from train import skills
from train.common.data import open_training_data, require_actions, require_state_alone
from train.online.config import OnlineConfig
from train.online.execution import open_simulator
from train.runs.run import Run

log = logging.getLogger("trackway.train")

_FIXED_BY_SKILLS = ("state", "action", "n_action", "normalize")


@dataclasses.dataclass(frozen=True)
class Pretrained:
    """Cut down to the one dataset whose units the environment has."""

    spec: PolicySpec
    weights: dict[str, Any]  # {"vae": ...}, or empty without skills
    statistics: dict[str, Statistics]
    examples: Examples
    origin: str

    @property
    def dataset(self) -> str:
        return next(iter(self.statistics))

    def with_chooser(self, **changes: Any) -> PolicySpec:
        return dataclasses.replace(
            self.spec, network=dataclasses.replace(self.spec.network, **changes)
        )


def find_skills(run: Run, config: OnlineConfig, usual: dict[str, Any]) -> Pretrained:
    """A resumed run has its own copy. `usual` is how this algorithm pretrains by default."""
    place = run.latest or config.skills or _pretrain(run, config, usual)
    with checkpoints.open_checkpoint(place) as folder:
        spec = checkpoint.read_spec(folder)
        network = spec.network
        if not (isinstance(network, HierarchyConfig) and network.skills):
            raise TrackwayError(f"{place} holds no skills. Give a run of train.skills.")
        policy = checkpoint.load_policy(folder, _whose_units(config, spec))
        name, example = policy.dataset, read_example(folder, policy)
        statistics = {name: checkpoints.read_statistics(folder)[name]}
    weights = {"vae": jax.device_get(policy.params["vae"])}
    return Pretrained(
        _narrowed(policy.spec, name), weights, statistics, {name: example}, str(place)
    )


def without_skills(run: Run, config: OnlineConfig) -> Pretrained:
    """Single actions, in the units of the data."""
    one_step = dataclasses.replace(config.data, n_action=1, normalize={"action": "bounds"})
    statistics = None
    if (saved := run.saved_statistics()) and any(d.statistics for d in one_step.datasets.values()):
        # Their file may be gone. Only the dataset that gives the units counts here.
        statistics = dict.fromkeys(one_step.datasets, next(iter(saved.values())))
    data = open_training_data(one_step, config.record, statistics, run, "units")
    require_actions(data)
    require_state_alone(data, "supe")
    spec = PolicySpec.for_data(data, HierarchyConfig(None), ExecutionConfig(steps=1))
    name = _whose_units(config, spec)
    run.check_same_data(data.fingerprints)
    statistics = {name: data.statistics[name]}
    return Pretrained(_narrowed(spec, name), {}, statistics, {name: data.example(name)}, "the data")


def open_windows(config: OnlineConfig, pretrained: Pretrained, run: Run | None = None) -> Loader:
    """Skill-long windows. They share critics with the environment, so all take its statistics."""
    if not config.data.datasets:
        raise TrackwayError("There is no offline data. Pass --data, or --config.offline_ratio=0.")
    layout = pretrained.spec.structure.layouts[pretrained.dataset]
    field_specs = {"observation": layout.state, "action": layout.action}
    declared = {
        group: {name: declaration(field_spec, layout.state) for name, field_spec in by_name.items()}
        for group, by_name in field_specs.items()
    }
    windows = to_json_data(config.data) | {
        "state": declared["observation"],
        "action": declared["action"],
        "field_order": "declared",
        "normalize": {
            f"{g}/{name}": field_spec.mode
            for g, by_name in field_specs.items()
            for name, field_spec in by_name.items()
        },
        "n_action": pretrained.spec.n_action,
        "sequences": True,
        "transitions": True,
        "batch_size": 4096,
    }
    statistics = dict.fromkeys(config.data.datasets, pretrained.statistics[pretrained.dataset])
    try:
        data = open_training_data(parse(type(config.data), windows), config.record, statistics, run)
    except TrackwayError as error:
        raise TrackwayError(
            f"Opening the data for the skills in {pretrained.origin}: {error}"
        ) from None
    for name, other in data.structure.layouts.items():
        if _widths(other) != _widths(layout):
            raise TrackwayError(
                f"The skills in {pretrained.origin} do not fit dataset '{name}': they take "
                f"{_widths(layout)}, and it has {_widths(other)}. Pretrain skills on this data."
            )
        if fields := misplaced_fields(layout, other):
            raise TrackwayError(
                f"The skills in {pretrained.origin} have the joints of '{fields[0]}' in another "
                f"order than dataset '{name}'. Select its columns in their order."
            )
    return data


def _pretrain(run: Run, config: OnlineConfig, usual: dict[str, Any]) -> Any:
    if not config.data.datasets:
        raise TrackwayError(
            "There are no skills. Pass --config.skills=RUN, or --data to learn some."
        )
    # Mistakes that would otherwise show only after pretraining.
    open_simulator(config.env)
    robots = [
        name for name, dataset in config.data.active_datasets().items() if not dataset.statistics_of
    ]
    if config.eval.dataset not in (robots if len(robots) > 1 else [None, *config.data.datasets]):
        raise _units_unclear(robots)
    unset = to_json_data(type(config.data)())
    data = {key: value for key, value in to_json_data(config.data).items() if value != unset[key]}
    shared = {"seed": config.seed, "data": data, "record": to_json_data(config.record)}
    settings = merged(merged(usual, shared), config.pretrain)
    # The skills fix these for the run, so what it asks for outranks a preset's `pretrain`.
    settings["data"] |= {key: data[key] for key in _FIXED_BY_SKILLS if key in data}
    place = run.place.with_name(f"{run.place.name}-skills")
    if config.debug:
        place, settings = run.folder / "skills", settings | {"steps": 100}
    try:
        pretraining = parse(skills.SkillsConfig, settings)
    except TrackwayError as error:
        raise TrackwayError(f"In `pretrain`: {error}") from None
    log.info("Pretraining skills in %s.", place)
    skills.train(pretraining, place)
    return place


def declaration(field_spec: FieldSpec, state: Mapping[str, FieldSpec]) -> dict[str, Any]:
    def name_of(anchor: FieldSpec | None) -> str | None:
        bare = {n: dataclasses.replace(s, origin=None, heading=None) for n, s in state.items()}
        return next((name for name, field in bare.items() if field == anchor), None)

    anchors = {"relative_to": name_of(field_spec.origin), "heading": name_of(field_spec.heading)}
    return {"encoding": field_spec.encoding, **anchors}


def _whose_units(config: OnlineConfig, spec: PolicySpec) -> str:
    name = config.eval.dataset or spec.default_dataset
    if name is None or name not in spec.structure.layouts:
        raise _units_unclear(spec.structure.layouts)
    return name


def _units_unclear(names: Iterable[str]) -> TrackwayError:
    return TrackwayError(
        f"Set `eval.dataset` to the dataset whose units the environment has: {', '.join(names)}."
    )


def _narrowed(spec: PolicySpec, dataset: str) -> PolicySpec:
    layouts = {dataset: spec.structure.layouts[dataset]}
    return dataclasses.replace(
        spec,
        structure=dataclasses.replace(spec.structure, layouts=layouts),
        default_dataset=dataset,
    )


def _widths(layout: Any) -> dict[str, dict[str, int]]:
    groups = {"state": layout.state, "action": layout.action}
    return {
        group: {name: field_spec.width for name, field_spec in by_name.items()}
        for group, by_name in groups.items()
    }
