"""PPO's training rate as a share of bare MJX stepping: `python -m benchmarks.tracking FLAGS`.

It takes the flags of `train.ppo`, and writes no run.
"""

import sys
import time
from typing import Any

import jax

from benchmarks.harness import print_machine, print_table
from train import ppo
from train.common.cli import cache_compiled_code, parse_command

ROUNDS = 3


def main() -> None:
    config, _ = parse_command("ppo", ppo.PPOConfig, sys.argv[1:])
    cache_compiled_code()
    task, _ = ppo.open_task(config)
    learner = ppo.PPO(config, task)
    state = learner.placed(learner.initial_state())
    steps = config.scan_steps * config.steps_per_iteration

    @jax.jit
    def bare(episodes: Any) -> Any:
        """The same environments and number of steps, under random controls."""

        def step(episodes: Any, key: jax.Array) -> tuple[Any, None]:
            actions = jax.random.uniform(key, episodes.action.shape, minval=-1)
            return episodes._replace(physics=jax.vmap(task.env.simulate)(episodes, actions)), None

        keys = jax.random.split(jax.random.key(0), steps // config.num_envs)
        return jax.lax.scan(step, episodes, keys)[0]

    seconds = []
    for _ in range(1 + ROUNDS):  # The first compiles.
        start = time.perf_counter()
        state = jax.block_until_ready(learner.advance(state, 0, steps).state)
        middle = time.perf_counter()
        jax.block_until_ready(bare(state.episodes))
        seconds.append((middle - start, time.perf_counter() - middle))
    training, stepping = (
        ROUNDS * steps / sum(durations) for durations in zip(*seconds[1:], strict=True)
    )
    print_machine()
    print_table(
        ("Model", "Training, control steps/s", "Bare MJX", "Share"),
        [
            (
                task.env.body.path.stem,
                f"{training:,.0f}",
                f"{stepping:,.0f}",
                f"{training / stepping:.0%}",
            )
        ],
    )


if __name__ == "__main__":
    main()
