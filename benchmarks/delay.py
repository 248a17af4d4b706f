"""PushT when a chunk takes some steps to arrive: `python -m benchmarks.delay RUN`.

RUN is a `flow` policy, such as that of configs/bc/pusht.py. Every strategy has the same episodes, and
300 steps for each. While it blocks, the robot repeats its last command, and those steps count.
"""

import argparse
from typing import Any

import numpy as np

import trackway
from benchmarks.harness import print_machine, print_table
from trackway import checkpoints, flags
from trackway.config import parse
from train.envs.config import EvalConfig
from train.envs.rollouts import Simulator
from train.envs.scores import score


class Delayed:
    """A policy whose chunks arrive `delay` steps after their observation, except an episode's first."""

    def __init__(self, policy: trackway.Policy, strategy: str, delay: int) -> None:
        self._policy, self._strategy, self._delay = policy, strategy, delay
        self._steps = policy.spec.execution.steps_per_plan(policy.spec.n_action)
        self.goal_fields = policy.goal_fields

    def reset_batch(self, seeds: list[int]) -> None:
        self._policy.reset_batch(seeds)
        self._queue: list[np.ndarray] = []  # the commands for this step and those after it
        self._step = 0

    def act_batch(self, observations: Any, goals: Any) -> np.ndarray:
        self._policy.observe_batch(observations, goals)
        steps, delay = self._steps, self._delay
        if not self._step:
            self._queue = self._chunk()
        elif self._strategy == "blocking":
            if (self._step + delay) % (steps + delay) == 0:
                self._queue = [self._last] * delay + self._chunk()
        elif self._step % steps == 0:
            is_guided = self._strategy == "real-time chunking"
            chunk = self._chunk(steps, delay) if is_guided else self._chunk()
            self._queue = self._queue[:delay] + chunk[delay:]
        self._step += 1
        self._last: np.ndarray = self._queue.pop(0)
        return self._last

    def _chunk(self, *timing: int) -> list[np.ndarray]:
        return list(np.asarray(self._policy.chunk_batch(*timing)).swapaxes(0, 1))


def jerk(commands: Any) -> np.ndarray:
    """The size of each third difference of a commanded position."""
    return np.linalg.norm(np.diff(commands, 3, axis=0), axis=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", metavar="RUN")
    parser.add_argument("--delay", type=flags.positive_int, default=3)
    parser.add_argument(
        "--steps", type=flags.positive_int, help="of each chunk; by default the delay"
    )
    parser.add_argument("--episodes", type=flags.positive_int, default=500)
    parser.add_argument("--first-episode", type=int, default=1_000_000)
    parsed = parser.parse_args()
    policy = trackway.load_policy(
        parsed.run, execution={"steps": max(parsed.steps or 0, parsed.delay)}
    )
    saved = checkpoints.read_config(checkpoints.find_checkpoint(parsed.run))["eval"]
    config = parse(
        EvalConfig, saved | {"episodes": parsed.episodes, "seed": parsed.first_episode, "videos": 0}
    )
    simulator, rows = Simulator(config, config, policy.observation_fields), []
    for strategy in ("no delay", "blocking", "naive asynchronous", "real-time chunking"):
        player = Delayed(policy, strategy, 0 if strategy == "no delay" else parsed.delay)
        rollouts = list(simulator.roll_out(player, keep_steps=True))
        scores, jerks = score(rollouts, None), np.concatenate([jerk(r.actions) for r in rollouts])
        success = "{:.1%} ({:.0%} to {:.0%})".format(scores["success"], *scores["success_interval"])
        sizes = (f"{size:.1f}" for size in (jerks.mean(), np.quantile(jerks, 0.99)))
        rows.append((strategy, success, f"{scores['length']:.0f}", *sizes))
    print_machine()
    print_table(("", "Success", "Steps", "Mean jerk", "99th percentile"), rows)


if __name__ == "__main__":
    main()
