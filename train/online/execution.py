"""Carries out skills in several environments at once, and sums up what they earned."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from trackway.data.sampling import mixing
from trackway.errors import TrackwayError
from trackway.extras import needs_extra
from trackway.policies.policy import Policy
from train.envs.config import EnvConfig, EvalConfig
from train.online.replay import Transitions

_RECENT_EPISODES = 20


class Windows(NamedTuple):
    """Up to H steps in each row. States and actions are normalised, and rewards are raw."""

    states: Any  # [B, H + 1, S]; past `length`, the last one repeats
    actions: Any  # [B, H, A]
    rewards: Any  # [B, H]
    length: Any  # [B]: below H where the episode ended first
    terminated: Any  # [B]; a time limit is no termination

    def as_transitions(
        self, skill: Any, discount: float, scale: float, shift: float
    ) -> Transitions:
        steps = jnp.arange(self.rewards.shape[1])
        earned = jnp.where(steps < self.length[:, None], scale * self.rewards + shift, 0)
        reward, mask = (earned * discount**steps).sum(axis=1), 1.0 - self.terminated
        return Transitions(self.states[:, 0], skill, reward, mask, self.states[:, -1])


class SkillExecution:
    """An environment whose episode ends within a skill waits for the others, and then restarts."""

    def __init__(self, envs: Any, policy: Policy) -> None:
        self._envs, self._policy, self._horizon = envs, policy, policy.spec.n_action
        self._observations: Any = None
        self.is_fresh = np.ones(envs.num_envs, bool)  # whether the next skill begins an episode
        self.finished: collections.deque[Any] = collections.deque(maxlen=_RECENT_EPISODES)

    def run(
        self, choose: Callable[[np.ndarray], Any], seeds: Sequence[int]
    ) -> tuple[Windows, np.ndarray, np.ndarray]:
        """One skill in each. Return the windows, the skills, and any maze positions [B, H, 2].

        `seeds` fix the decoder's noise, and the episodes that begin now.
        """
        if self.is_fresh.any():
            options = {"reset_mask": self.is_fresh}
            self._observations, _ = self._envs.reset(seed=list(seeds), options=options)
        policy, keys = self._policy, np.array(seeds, np.uint32)
        policy.reset_batch(seeds)
        inputs = policy.observe_batch(self._observations)
        states, actions, steps = [inputs["observation"]["state"]], [], []
        skill = np.asarray(choose(states[0][:, 0]))
        for age in range(self._horizon):
            keys = mixing.scramble(keys + np.uint32(1))
            action = np.asarray(
                policy.predict(inputs | {"skill": skill, "age": age}, keys)["action"]
            )
            self._observations, reward, *_, info = self._envs.step(policy.commands(action))
            inputs = policy.observe_batch(self._observations)
            states.append(inputs["observation"]["state"])
            actions.append(policy.codec.clip_action(action))
            steps.append(
                (reward, info["has_moved"], info.get("position", np.zeros((len(keys), 0))))
            )
        rewards, has_moved, positions = (
            np.stack(column, axis=1) for column in zip(*steps, strict=True)
        )
        self.is_fresh = info["is_over"]
        if self.is_fresh.any():
            episodes = self._envs.get_attr("rollout")
            self.finished.extend(episodes[number] for number in np.flatnonzero(self.is_fresh))
        windows = Windows(
            np.hstack(states),
            np.hstack(actions),
            np.float32(rewards),
            has_moved.sum(axis=1),
            info["terminated"],
        )
        return windows, skill, positions

    def recent_results(self) -> dict[str, float]:
        """Means over the last few episodes, with the environment's own rewards."""
        if not self.finished:
            return {}
        results = {
            "train/return": np.mean([sum(episode.rewards) for episode in self.finished]),
            "train/length": np.mean([len(episode.rewards) for episode in self.finished]),
        }
        if any(episode.success is not None for episode in self.finished):
            results["train/success"] = np.mean([bool(e.success) for e in self.finished])
        return {name: float(value) for name, value in results.items()}


@contextlib.contextmanager
def open_execution(
    env: EnvConfig, count: int, subprocesses: bool, policy: Policy
) -> Iterator[SkillExecution]:
    with needs_extra("sim"):
        from train.envs.registry import vectorised
        from train.envs.rollouts import make_recorded
    fields = list(policy.observation_fields)
    make = functools.partial(make_recorded, env, fields, False, policy.longest_episode)
    with vectorised(make, count, subprocesses) as envs:
        yield SkillExecution(envs, policy)


def open_simulator(env: EnvConfig, needed: Iterable[str] = ()) -> Any:
    """One environment, provided that skills can act in it."""
    with needs_extra("sim"):
        from train.envs.rollouts import Simulator
    simulator = Simulator(env, EvalConfig(videos=0), needed)
    if not np.issubdtype(simulator.action_space.dtype or object, np.floating):
        raise TrackwayError(
            f"'{env.env}' takes {simulator.action_space}, and skills need continuous actions. "
            "Choose another environment."
        )
    return simulator
