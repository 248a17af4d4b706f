"""The frozen skills that an online run starts from, and offline data in their units."""

import dataclasses
import logging
from collections.abc import Iterable, Mapping
from typing import Any

import jax

from trackway.config import merged, parse, plain
from trackway.data.slots import Slot
from trackway.data.statistics import Statistics
from trackway.errors import TrackwayError
from trackway.policies import checkpoint
from trackway.policies.execution import ExecutionConfig
from trackway.policies.hierarchy import HierarchyConfig
from trackway.policies.probe import Examples, read_example
from trackway.policies.spec import PolicySpec
from train import skills
from train.common.data import open_training_data, require_actions, require_state_alone
from train.common.run import Run
from train.online.config import OnlineConfig
from train.online.execution import open_simulator

log = logging.getLogger("trackway.train")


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
    with checkpoint.open_checkpoint(place) as folder:
        spec = checkpoint.read_spec(folder)
        network = spec.network
        if not (isinstance(network, HierarchyConfig) and network.skills):
            raise TrackwayError(f"{place} holds no skills. Give a run of train.skills.")
        policy = checkpoint.load_policy(folder, _whose_units(config, spec))
        name, example = policy.dataset, read_example(folder, policy)
        statistics = {name: checkpoint.read_statistics(folder)[name]}
    weights = {"vae": jax.device_get(policy.params["vae"])}
    return Pretrained(
        _narrowed(policy.spec, name), weights, statistics, {name: example}, str(place)
    )


def without_skills(run: Run, config: OnlineConfig) -> Pretrained:
    """Single actions, in the units of the data."""
    one_step = dataclasses.replace(config.data, n_action=1, normalize={"action": "bounds"})
    data = open_training_data(one_step, config.record, None)
    require_actions(data)
    require_state_alone(data, "supe")
    spec = PolicySpec.for_data(data, HierarchyConfig(None), ExecutionConfig(steps=1))
    name = _whose_units(config, spec)
    run.check_same_data(data.fingerprints)
    statistics = {name: data.statistics[name]}
    return Pretrained(_narrowed(spec, name), {}, statistics, {name: data.example(name)}, "the data")


def open_windows(config: OnlineConfig, found: Pretrained) -> Any:
    """Skill-long windows. They share critics with the environment, so all take its statistics."""
    if not config.data.datasets:
        raise TrackwayError("There is no offline data. Pass --data, or --config.offline_ratio=0.")
    layout = found.spec.structure.layouts[found.dataset]
    slots = {"observation": layout.state, "action": layout.action}
    declared = {
        group: {name: _declaration(slot, layout.state) for name, slot in own.items()}
        for group, own in slots.items()
    }
    windows = plain(config.data) | {
        "state": declared["observation"],
        "action": declared["action"],
        "normalize": {
            f"{g}/{name}": slot.mode for g, own in slots.items() for name, slot in own.items()
        },
        "n_action": found.spec.n_action,
        "sequences": True,
        "transitions": True,
        "batch_size": 4096,
    }
    statistics = dict.fromkeys(config.data.datasets, found.statistics[found.dataset])
    try:
        data = open_training_data(parse(type(config.data), windows), config.record, statistics)
    except TrackwayError as error:
        raise TrackwayError(f"Opening the data for the skills in {found.origin}: {error}") from None
    for name, own in data.structure.layouts.items():
        if _widths(own) != _widths(layout):
            raise TrackwayError(
                f"The skills in {found.origin} do not fit dataset '{name}': they take "
                f"{_widths(layout)}, and it has {_widths(own)}. Pretrain skills on this data."
            )
    return data


def _pretrain(run: Run, config: OnlineConfig, usual: dict[str, Any]) -> Any:
    if not config.data.datasets:
        raise TrackwayError(
            "There are no skills. Pass --config.skills=RUN, or --data to learn some."
        )
    # Mistakes that would otherwise show only after pretraining.
    open_simulator(config.env)
    robots = [name for name, own in config.data.active_datasets().items() if not own.statistics_of]
    if config.eval.dataset not in (robots if len(robots) > 1 else [None, *config.data.datasets]):
        raise _units_unclear(robots)
    unset = plain(type(config.data)())
    data = {key: value for key, value in plain(config.data).items() if value != unset[key]}
    shared = {"seed": config.seed, "data": data, "record": plain(config.record)}
    settings = merged(merged(usual, shared), config.pretrain)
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


def _declaration(slot: Slot, state: Mapping[str, Slot]) -> dict[str, Any]:
    def name_of(anchor: Slot | None) -> str | None:
        bare = {n: dataclasses.replace(s, origin=None, heading=None) for n, s in state.items()}
        return next((name for name, own in bare.items() if own == anchor), None)

    anchors = {"relative_to": name_of(slot.origin), "heading": name_of(slot.heading)}
    return {"encoding": slot.encoding, **anchors}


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
        group: {name: slot.width for name, slot in own.items()} for group, own in groups.items()
    }
