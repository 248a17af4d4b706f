"""Rollouts that are stepped from the host."""

import pytest

from tests.support.hosts import run_two

ROLLOUTS_AFTER_COLLECTIVES = """
import os
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])  # XLA then has no thread to spare.

import collections, sys, types
import jax, jax.numpy as jnp, numpy as np
from train.distributed import hosts
from train.distributed.sharding import Placement
from train.tracking.simulator import Rollout, Simulator

Episode = collections.namedtuple("Episode", "position action")
Outcome = collections.namedtuple("Outcome", "reward")

def step(clips, episode, action):
    slow = jnp.sin(action * jnp.arange(50_000)).sum()  # so that the host runs ahead
    return Episode(episode.position + action, action), Outcome(slow)

def control(clips, episodes, outcomes, number, speed):
    return episodes, jnp.full(4, speed), outcomes.reward

@jax.jit
def learn(episodes):
    return jax.lax.fori_loop(0, 20, lambda _, speed: (episodes.action + speed > 0).mean(), 1.0)

coordinator, count, index = sys.argv[2::2]
with hosts.joined(coordinator, int(count), int(index)):
    placement = Placement()
    simulator = Simulator(types.SimpleNamespace(reset=step, step=step), 0, 4, placement)
    rollout = Rollout(simulator, control, 40)
    episodes = placement.shard(Episode(*np.zeros((2, 2), np.float32)))
    for _ in range(100):
        episodes, _ = rollout(simulator.clips, episodes, learn(episodes))
    assert episodes.position.min() == episodes.position.max() == 100 * 40
"""


@pytest.mark.long
def test_rollouts_on_two_hosts_do_not_deadlock_behind_a_collective(tmp_path):
    (tmp_path / "rollouts.py").write_text(ROLLOUTS_AFTER_COLLECTIVES)
    run_two(tmp_path / "rollouts.py", devices=2, timeout=180)
