"""Records a policy's episodes as an HDF5 file in robomimic's layout, which `trackway convert` reads."""

import contextlib
import dataclasses
import json
import logging
from typing import Any

import h5py
import numpy as np

from trackway import buckets, checkpoints
from trackway.data.observations import INSTRUCTION_KEYS
from trackway.errors import TrackwayError
from trackway.files import AnyPath, atomic_path
from trackway.policies.checkpoint import load_policy
from trackway.progress import progress_bar
from trackway.trees import flatten
from train.envs.config import EvalConfig, RolloutConfig
from train.envs.recording import check_new_hdf5
from train.envs.rollouts import Rollout, Simulator
from train.runs.results import writing_to

log = logging.getLogger("trackway.train")


def record_policy(run: str | AnyPath, env: EvalConfig, config: RolloutConfig) -> None:
    """Play the policy of `run` in `env`, write the episodes to `config.path`, and print the success rate.

    If the attempts run out before enough episodes have succeeded, those that have are kept, with
    a warning.
    """
    path = buckets.as_path(config.path or "")
    check_new_hdf5(path)
    if not env.env:
        raise TrackwayError(f"{run} names no environment. Pass one, such as --env Pendulum-v1.")
    with checkpoints.open_checkpoint(run) as checkpoint, checkpoints.naming_earlier(run):
        policy = load_policy(checkpoint, env.dataset)
    settings = dataclasses.replace(
        env,
        episodes=config.attempts,
        seed=config.seed,
        videos=config.images,
        parallel=min(env.parallel, config.episodes),
    )
    simulator = Simulator(env, settings, policy.observation_fields, policy.longest_episode)
    simulator.check_fits(policy)
    # HDF5 seeks as it writes, and a bucket cannot.
    with writing_to(path.parent) as folder, atomic_path(folder / path.name) as written:
        outcomes = []
        with (
            h5py.File(written, "w") as file,
            progress_bar("Recording", config.episodes, unit="episode") as bar,
            contextlib.closing(simulator.roll_out(policy, True, config.images)) as rollouts,
        ):
            episodes = file.create_group("data")
            for rollout in rollouts:
                outcomes.append(rollout.success)
                if rollout.success or not config.only_successful:
                    _write(episodes.create_group(f"demo_{len(episodes)}"), rollout)
                    bar.update()
                is_hopeless = len(outcomes) >= config.episodes and set(outcomes) == {None}
                if len(episodes) == config.episodes or is_hopeless:
                    break
            kept = len(episodes)
        rate = f"{sum(map(bool, outcomes))} of {len(outcomes)} episodes succeeded"
        rate += f" ({np.mean(list(map(bool, outcomes))):.0%})"
        if all(outcome is None for outcome in outcomes):
            rate = f"'{env.env}' does not report success"
        if not kept:
            raise TrackwayError(f"{rate}, so there is nothing to keep. Train further, or keep all.")
    print(f"{rate}. {path} holds {kept}.")
    if missing := config.episodes - kept:
        log.warning(
            "That is %d fewer than asked for, since the %d attempts ran out. To play on, record another "
            "file with --episodes %d --seed %d and a higher --max-attempts.",
            *(missing, len(outcomes), missing, config.seed + len(outcomes)),
        )


def _write(group: Any, rollout: Rollout) -> None:
    steps = [flatten(observation) for observation in rollout.observations]
    columns = {name: np.array([step[name] for step in steps]) for name in steps[0]}
    for key in columns.keys() & INSTRUCTION_KEYS:  # As RoboCasa keeps it.
        group.attrs["ep_meta"] = json.dumps({"lang": str(columns.pop(key)[0])})
    if len(rollout.frames) == len(steps):
        columns["rendered_image" if "image" in columns else "image"] = np.array(rollout.frames)
    for name, values in columns.items():
        group[f"obs/{name}"], group[f"next_obs/{name}"] = values[:-1], values[1:]
    group["actions"] = np.array(rollout.actions)
    group["rewards"] = np.array(rollout.rewards, np.float32)
    group["dones"] = (np.arange(len(steps) - 1) == len(steps) - 2) & rollout.terminated
