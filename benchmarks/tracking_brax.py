"""Intention PPO beside Brax's PPO: `python -m benchmarks.tracking_brax [--seeds N ...] FLAGS`.

FLAGS are those of `train.ppo`. Both trainers get that environment, those batch settings and that
number of steps, and are scored on the same held-out clips. Each run has a process of its own, one
after the other, and writes nothing. Brax is no dependency, so install it apart:

    uv pip install --no-deps --target .venv-brax -r benchmarks/brax_requirements.txt
    PYTHONPATH=.venv-brax python -m benchmarks.tracking_brax --config configs/ppo/quadruped.py
"""

import argparse
import functools
import importlib.util
import json
import math
import sys
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness import isolated, print_machine, print_table
from train import ppo
from train.common.cli import cache_compiled_code, parse_command
from train.common.optimizer import OptimizerConfig, make_schedule
from train.tracking.moments import network_state

# The best of the settings tried for Brax on the quadruped, on seed 100.
BRAX_TUNED: dict[str, Any] = {"discounting": 0.8, "learning_rate": 2e-3}
UNTIMED_CALLS = 2  # Brax may compile in both.


class Result(NamedTuple):
    steps_per_second: float
    reward: float
    joint_error: float
    joint_error_holding_still: float


def with_trackway(flags: Sequence[str], _: dict[str, Any]) -> Result:
    config, task, evaluator = _open(flags)
    learner = ppo.PPO(config, task)
    evaluator.join_training(learner.simulator, [], lambda: learner.step)
    state, step, times = learner.placed(learner.initial_state()), 0, []
    while step < config.steps:
        state, step = jax.block_until_ready(learner.advance(state, step, config.steps))[:2]
        times.append((step, time.perf_counter()))

    def act(state: ppo.State, observation: Any, keys: jax.Array) -> jax.Array:
        features = network_state(state.moments, observation)
        return learner.apply(state.params, "act", features, keys, True)

    return _result(times, evaluator.score(evaluator.play(act, state)))


def with_brax(flags: Sequence[str], changes: dict[str, Any]) -> Result:
    from brax.training.agents.ppo import networks, train

    config, task, evaluator = _open(flags)
    jax.device_put_replicated = _replicated  # type: ignore[assignment]
    steps_per_call = config.scan_steps * config.steps_per_iteration
    calls, sizes, times = math.ceil(config.steps / steps_per_call), config.network, []
    settings: dict[str, Any] = {
        "policy_hidden_layer_sizes": (*sizes.encoder_dims, *sizes.decoder_dims),
        "learning_rate": config.learning_rate,
        "schedule": config.schedule,
        "max_grad_norm": config.clip_gradient,
        "entropy_cost": config.entropy_cost,
        "discounting": config.discount,
        "gae_lambda": config.gae_lambda,
        "clipping_epsilon": config.clipping_epsilon,
        "reward_scaling": config.reward_scale,
    } | changes
    adam = OptimizerConfig(
        "adam", settings["learning_rate"], settings.pop("schedule"), warmup_steps=0
    )
    schedule = make_schedule(adam, config.total_updates)

    class Rate(float):
        """Brax has no such schedule, but hands its rate to Optax, which calls it if it can."""

        def __call__(self, update: jax.Array) -> Any:
            return schedule(update)

    settings["learning_rate"] = Rate(adam.learning_rate)
    make_policy, params, _ = train.train(
        BraxEnv(task),
        calls * steps_per_call,
        wrap_env=False,
        num_envs=config.num_envs,
        episode_length=1,  # Only its own evaluator, which never runs, reads this.
        action_repeat=config.env.action_repeat,
        unroll_length=config.unroll_length,
        batch_size=config.batch_size,
        num_minibatches=config.num_minibatches,
        num_updates_per_batch=config.epochs,
        normalize_observations=config.normalize_observations,
        normalize_advantage=config.normalize_advantages,
        network_factory=functools.partial(
            networks.make_ppo_networks,
            policy_hidden_layer_sizes=settings.pop("policy_hidden_layer_sizes"),
            value_hidden_layer_sizes=sizes.value_dims,
        ),
        seed=config.seed,
        num_evals=calls + 1,
        run_evals=False,
        progress_fn=lambda step, _: times.append((step, time.perf_counter())),
        **settings,
    )

    def act(params: Any, observation: Any, _: jax.Array) -> jax.Array:
        return make_policy(params, deterministic=True)(_joined(observation), jax.random.key(0))[0]

    return _result(times, evaluator.score(evaluator.play(act, jax.device_get(params))))


class BraxEnv:
    """Trackway's environment as a batched one of Brax's. It restarts on fresh clips by itself."""

    def __init__(self, task: Any) -> None:
        self._env, self._clips = task.env, jax.device_put(task.clips.train)
        self.action_size = task.env.body.model.nu

    def reset(self, keys: jax.Array) -> Any:
        def reset(key: jax.Array) -> Any:
            keys, zero = jax.random.split(key, 3), jnp.float32(0)
            episode = self._env.reset(self._clips, keys[0], self._env.draw_factors(keys[1]))
            return self._state(episode, keys[2], zero, zero, zero)

        return jax.vmap(reset)(keys)

    def step(self, states: Any, actions: jax.Array) -> Any:
        def step(state: Any, action: jax.Array) -> Any:
            keys = jax.random.split(state.info["key"])
            episode, outcome = self._env.step_and_restart(
                self._clips, state.pipeline_state, action, keys[0]
            )
            done, truncation = map(
                jnp.float32, (outcome.terminated | outcome.truncated, outcome.truncated)
            )
            return self._state(episode, keys[1], outcome.reward, done, truncation)

        return jax.vmap(step)(states, actions)

    def _state(self, episode: Any, key: Any, reward: Any, done: Any, truncation: Any) -> Any:
        from brax.envs.base import State

        info = {"key": key, "truncation": truncation, "episode_done": done, "episode_metrics": {}}
        observation = _joined(self._env.observe(self._clips, episode))
        return State(episode, observation, reward, done, {}, info)


def _joined(observation: dict[str, jax.Array]) -> jax.Array:
    return jnp.concatenate([observation[name] for name in sorted(observation)], axis=-1)


def _replicated(tree: Any, devices: Sequence[Any]) -> Any:
    """Brax calls `jax.device_put_replicated`, which JAX lacks."""
    sharding = jax.NamedSharding(jax.sharding.Mesh(np.array(devices), ("i",)), jax.P("i"))
    return jax.device_put(
        jax.tree.map(lambda leaf: jnp.stack([leaf] * len(devices)), tree), sharding
    )


def _open(flags: Sequence[str]) -> tuple[ppo.PPOConfig, Any, Any]:
    config, _ = parse_command("ppo", ppo.PPOConfig, flags)
    least = UNTIMED_CALLS * config.scan_steps * config.steps_per_iteration
    if config.steps <= least:
        raise SystemExit(f"The first {least} steps are not timed. Give more with --config.steps.")
    cache_compiled_code()
    return config, *ppo.open_task(config)


def _result(times: Sequence[tuple[int, float]], scores: dict[str, Any]) -> Result:
    steps, seconds = np.subtract(times[-1], times[UNTIMED_CALLS - 1])
    return Result(steps / seconds, *(scores[name] for name in Result._fields[1:]))


def _cells(result: Sequence[float]) -> list[str]:
    return [f"{result[0]:,.0f}", *(f"{value:.3f}" for value in result[1:])]


TRAINERS = {"Trackway": with_trackway, "Brax": with_brax}


def parse_arguments(words: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    """This script's own options, and the flags that are left for `trackway train ppo`."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--seeds", type=int, nargs="+", default=[10, 11, 12])
    parser.add_argument("--trainers", nargs="+", choices=TRAINERS, default=list(TRAINERS))
    parser.add_argument(
        "--brax", type=json.loads, default={}, help="arguments of Brax's `train`, as JSON"
    )
    return parser.parse_known_args(words)


def main() -> None:
    options, flags = parse_arguments(sys.argv[1:])
    if "Brax" in options.trainers and not importlib.util.find_spec("brax"):
        raise SystemExit("Brax is not installed. --help says how, or give --trainers Trackway.")
    results: dict[str, list[Result]] = {name: [] for name in options.trainers}
    for seed in options.seeds:
        for name, runs in results.items():
            arguments = [*flags, f"--config.seed={seed}"], BRAX_TUNED | options.brax
            runs.append(isolated(TRAINERS[name], *arguments).value)
    rows = []
    for name, runs in results.items():
        rows += [(name, seed, *_cells(run)) for seed, run in zip(options.seeds, runs, strict=True)]
        rows.append((name, "mean", *_cells(np.mean(runs, axis=0))))
    print_machine()
    print_table(
        ("Trainer", "Seed", "Steps/s", "Reward for each step", "Joint error", "Holding still"), rows
    )


if __name__ == "__main__":
    main()
