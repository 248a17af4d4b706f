"""Runs a policy on fixed seeds in vectorised environments, and keeps what each episode did."""

import copy
import dataclasses
import functools
import math
from collections.abc import Generator, Iterable, Sequence
from typing import Any

import gymnasium
import numpy as np

from trackway.errors import TrackwayError
from trackway.trees import map_leaves
from train.envs import video
from train.envs.config import EnvConfig, EvalConfig
from train.envs.maze import GoalMaze
from train.envs.ogbench_tasks import is_ogbench
from train.envs.registry import (
    Named,
    fit_action,
    make_env,
    reported_success,
    time_limit,
    vectorised,
)

_MOST_FRAMES = 300  # of one episode's video
_STEPS_BETWEEN_PLANS = 25  # that are kept for the picture


@dataclasses.dataclass
class Rollout:
    rewards: list[float] = dataclasses.field(default_factory=list)
    observations: list[Any] = dataclasses.field(default_factory=list)  # on request; one more
    actions: list[Any] = dataclasses.field(default_factory=list)  # on request
    frames: list[np.ndarray] = dataclasses.field(default_factory=list)  # on request
    is_over: bool = False
    terminated: bool = False
    success: bool | None = None  # None where the environment does not say
    # In a maze:
    task: int | None = None
    goal: np.ndarray | None = None
    positions: list[np.ndarray] = dataclasses.field(default_factory=list)
    # Each is the position, and then its waypoints.
    plans: list[np.ndarray] = dataclasses.field(default_factory=list)


class Recorded(gymnasium.Wrapper):
    """Plays one episode after each reset and then stands still, so no episode counts twice.

    `rollout` keeps the rewards to report. `step` returns those to learn from, which are 1 less
    with `sparse_reward`.
    """

    def __init__(self, env: Named) -> None:
        super().__init__(env)
        self._maze = env.env.maze if isinstance(env.env, GoalMaze) else None
        self._named, self._last_step_decides = env, is_ogbench(env)
        self.keeps_steps, self.frame_every = False, 0
        self.rollout, self.stated_goal = Rollout(), None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        observation, info = self.env.reset(seed=seed, options=options)
        self.rollout = Rollout(task=info.get("task"))
        self.stated_goal = self._named.stated_goal(observation, info)
        if self._maze:
            self.rollout.goal = np.array(self._maze.cur_goal_xy)
        return self._seen(observation), {}

    def step(self, action: Any) -> Any:
        rollout, earned = self.rollout, 0.0
        if has_moved := not rollout.is_over:
            observation, reward, terminated, truncated, info = self.env.step(action)
            rollout.rewards.append(float(reward))
            earned = float(reward) - self._named.has_sparse_reward
            rollout.terminated, rollout.is_over = bool(terminated), bool(terminated or truncated)
            if (success := reported_success(info)) is not None:
                succeeded_before = rollout.success and not self._last_step_decides
                rollout.success = bool(success or succeeded_before)
            if self.keeps_steps:
                rollout.actions.append(fit_action(action, self.action_space))
            self._seen(observation)
        info = {
            "has_moved": has_moved,
            "is_over": rollout.is_over,
            "terminated": rollout.terminated,
        }
        info |= {"position": rollout.positions[-1]} if self._maze else {}
        return self._latest, earned, False, False, info

    def _seen(self, observation: Any) -> Any:
        rollout, self._latest = self.rollout, observation
        if self._maze:
            rollout.positions.append(self._maze.get_xy())
        if self.keeps_steps:  # Copies, because an environment may reuse its buffers.
            rollout.observations.append(copy.deepcopy(observation))
        if self.frame_every and len(rollout.rewards) % self.frame_every == 0:
            if (frame := video.render(self.env)) is None:
                self.frame_every = 0
            else:
                rollout.frames.append(frame.copy())
        return observation


def make_recorded(
    config: EnvConfig, needed: Sequence[str], render: bool, longest_episode: int | None = None
) -> Recorded:
    env = make_env(config.env or "", config.env_options, render)
    return Recorded(Named(env, config, needed, longest_episode))


class Simulator:
    """Plays a policy in one kind of environment.

    Args:
        env: The environment.
        config: How many episodes, their seeds, and how many at once.
        needed: The policy's `observation_fields`.
        longest_episode: The policy's, over which a `target_return` is spread.

    Attributes:
        maze: One of the environments, if they are OGBench mazes.
    """

    def __init__(
        self,
        env: EnvConfig,
        config: EvalConfig,
        needed: Iterable[str],
        longest_episode: int | None = None,
    ) -> None:
        self._config, self._name, self._is_sparse = config, env.env, env.sparse_reward
        self._make = functools.partial(
            make_recorded, env, list(needed), config.videos > 0, longest_episode
        )
        self._one = self._make()
        inner = self._one.env.env  # type: ignore[attr-defined]
        self.maze = inner if isinstance(inner, GoalMaze) else None
        self.action_space = self._one.action_space
        self.frame_every = math.ceil(time_limit(self._one) / _MOST_FRAMES)
        self.frames_per_second = self._one.metadata.get("render_fps") or 30

    def check_fits(self, policy: Any) -> None:
        """Take one step, so that a mismatch shows before training and not after."""
        observation, _ = self._one.reset(seed=self._config.seed)
        space = self._one.action_space
        try:
            action = policy.act(observation, self._goal(policy, self._one.stated_goal))
            if space.shape is not None and (
                isinstance(action, dict) or np.size(action) != np.prod(space.shape)
            ):
                output = list(action) if isinstance(action, dict) else f"{np.size(action)} values"
                raise TrackwayError(
                    f"The policy gives {output}, and the environment takes {space}."
                )
        except TrackwayError as error:
            raise TrackwayError(f"'{self._name}' does not fit the policy. {error}") from None
        if self._is_sparse:  # Only a step shows whether it reports success.
            self._one.step(action)

    def roll_out(
        self, policy: Any, keep_steps: bool = False, keep_images: bool = False
    ) -> Generator[Rollout, None, None]:
        """In the order of their seeds. How many run at once changes no episode."""
        config = self._config
        count = math.ceil(config.episodes / math.ceil(config.episodes / config.parallel))
        with vectorised(self._make, count, config.subprocesses) as envs:
            envs.set_attr("keeps_steps", keep_steps)
            for first in range(0, config.episodes, count):
                numbers = range(first, first + count)
                every = [keep_images or self.frame_every * (n < config.videos) for n in numbers]
                envs.set_attr("frame_every", every)
                wave = self._wave(envs, policy, [config.seed + number for number in numbers])
                yield from wave[: config.episodes - first]

    def _wave(self, envs: Any, policy: Any, seeds: list[int]) -> list[Rollout]:
        observations, _ = envs.reset(seed=seeds)
        policy.reset_batch(seeds)
        stated = map_leaves(lambda *rows: rows, *envs.get_attr("stated_goal"))
        goals = self._goal(policy, stated)
        plans: list[tuple[int, list[dict[str, np.ndarray]]]] = []
        step, is_over = 0, False
        while not is_over:
            actions = policy.act_batch(observations, goals)
            if self.maze and step % _STEPS_BETWEEN_PLANS == 0 and policy.plan():
                plans.append((step, [policy.plan(episode) for episode in range(len(seeds))]))
            observations, *_, infos = envs.step(actions)
            step, is_over = step + 1, infos["is_over"].all()
        rollouts = list(envs.get_attr("rollout"))
        for step, by_episode in plans:
            for rollout, plan in zip(rollouts, by_episode, strict=True):
                waypoints = plan.get("state", next(iter(plan.values())))
                if step < len(rollout.rewards) and waypoints.shape[1] >= 2:
                    ahead = waypoints[np.argsort(policy.spec.scales), :2]
                    rollout.plans.append(np.vstack([rollout.positions[step], ahead]))
        return rollouts

    def _goal(self, policy: Any, stated: Any) -> Any:
        """The goal to pass to the policy. With None, it takes the observation's `goal`."""
        sizes = [policy.goal_fields[name].size for name in policy.goal_fields]
        learned_from_positions = self.maze is not None and sizes == [2]
        if not sizes or learned_from_positions:
            return None
        return None if stated is None or np.ravel(stated)[0] is None else stated
