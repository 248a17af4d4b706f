"""Makes environments by their Gymnasium id, and shows them to a policy under its own names."""

import contextlib
import functools
import os
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from trackway.data.transforms import RETURN_TO_GO
from trackway.errors import TrackwayError
from train.envs.config import EnvConfig
from train.envs.inertia import InertialMaze, without_inertia
from train.envs.maze import GoalMaze
from train.envs.ogbench_tasks import SeededTasks, is_ogbench


def make_env(
    env_id: str, options: Mapping[str, Any] | None = None, render: bool = False
) -> gymnasium.Env:
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    if env_id not in gymnasium.registry and ":" not in env_id:
        with contextlib.suppress(ModuleNotFoundError):
            import ogbench  # noqa: F401 - registers its environments
    make = functools.partial(gymnasium.make, without_inertia(env_id), disable_env_checker=True)
    try:
        env = make(**(options or {}))
        is_maze = hasattr(env.unwrapped, "maze_map")
        can_film = "rgb_array" in env.metadata.get("render_modes", ())
        if render and can_film and not is_maze and env.render_mode != "rgb_array":
            env.close()
            env = make(**{**(options or {}), "render_mode": "rgb_array"})
    except (gymnasium.error.Error, ModuleNotFoundError, TypeError) as error:
        raise TrackwayError(
            f"Cannot make the environment '{env_id}': {error} Install its package, and give a "
            "Gymnasium id, as `module:id` if the package registers it."
        ) from None
    if env.spec is None or env.spec.max_episode_steps is None:
        raise TrackwayError(
            f"'{env_id}' has no time limit, so an episode might never end. "
            "Set `env_options.max_episode_steps`."
        )
    if is_maze:
        return GoalMaze(env) if without_inertia(env_id) == env_id else InertialMaze(env)
    return SeededTasks(env) if is_ogbench(env) else env


@contextlib.contextmanager
def vectorised(make: Callable[[], Any], count: int, subprocesses: bool) -> Iterator[Any]:
    """Whoever steps these resets them: an automatic reset would hide the last observation."""
    mode = gymnasium.vector.AutoresetMode.DISABLED
    envs: Any
    if subprocesses:  # Spawned, because a fork would copy JAX's locked threads.
        makers = [functools.partial(_in_worker, make, os.getpid())] * count
        # Gymnasium reads a text from shared memory only once, before any has been written.
        envs = gymnasium.vector.AsyncVectorEnv(
            makers, shared_memory=False, context="spawn", autoreset_mode=mode
        )
    else:
        envs = gymnasium.vector.SyncVectorEnv([make] * count, autoreset_mode=mode)
    try:
        yield envs
    finally:
        for process in getattr(envs, "processes", ()):
            process.kill()
        envs.close(terminate=True)


def _in_worker(make: Callable[[], Any], owner: int) -> Any:
    """A scheduler signals the whole process group, and the owner needs its workers until it has saved."""
    if os.getpid() != owner:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, signal.SIG_IGN)
    return make()


def time_limit(env: gymnasium.Env) -> int:
    return (env.spec and env.spec.max_episode_steps) or 0


def reported_success(info: Mapping[str, Any]) -> bool | None:
    """What a step's info says of success, or None if it says nothing."""
    success = info.get("success", info.get("is_success"))
    return None if success is None else bool(success)


def fit_action(action: Any, space: Any) -> Any:
    if hasattr(space, "low"):
        return np.clip(np.reshape(action, space.shape), space.low, space.high).astype(space.dtype)
    if isinstance(space, gymnasium.spaces.Discrete):
        return int(np.clip(np.rint(np.ravel(action)[0]), space.start, space.start + space.n - 1))
    return action


class Named(gymnasium.Wrapper):
    """Observes a dict of the policy's fields, and clips actions to the action space.

    Args:
        env: What `make_env` gives.
        config: The fields to rename or add, and whether the reward is sparse.
        needed: The policy's observation fields. A lone observation takes the first one's name.
        longest_episode: The policy's. With it, `return_to_go` stays at the target over that many
            steps. Without it, it is what is left of the target over the steps that are left.
    """

    def __init__(
        self,
        env: gymnasium.Env,
        config: EnvConfig,
        needed: Sequence[str],
        longest_episode: int | None = None,
    ) -> None:
        super().__init__(env)
        self._config, self._longest_episode = config, longest_episode
        self.has_sparse_reward = config.sparse_reward
        self._added = {name: np.asarray(value, float) for name, value in config.constants.items()}
        if config.target_return is not None:
            self._added[RETURN_TO_GO] = np.zeros(())
        space = env.observation_space
        if isinstance(space, gymnasium.spaces.Dict):
            self._lone, spaces = None, dict(space.spaces)
        else:
            self._lone = next((name for name in needed if name not in self._added), "state")
            spaces = {self._lone: space}
        if unknown := set(config.fields.values()) - set(spaces):
            raise TrackwayError(
                f"'{config.env}' does not observe '{min(unknown)}'. In `fields`, choose from: "
                f"{', '.join(spaces)}."
            )
        boxes = {
            name: gymnasium.spaces.Box(-np.inf, np.inf, value.shape, np.float64)
            for name, value in self._added.items()
        }
        self._stated = {"language_instruction": config.instruction} if config.instruction else {}
        texts = {name: gymnasium.spaces.Text(len(text)) for name, text in self._stated.items()}
        self.observation_space = gymnasium.spaces.Dict(self._renamed(spaces) | boxes | texts)
        self._collected, self._steps = 0.0, 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        observation, info = self.env.reset(seed=seed, options=options or self._config.reset_options)
        self._collected, self._steps = 0.0, 0
        return self._observed(observation), info

    def step(self, action: Any) -> Any:
        observation, reward, *ends, info = self.env.step(fit_action(action, self.action_space))
        if self.has_sparse_reward:
            if (success := reported_success(info)) is None:
                raise TrackwayError(
                    f"'{self._config.env}' reports neither `success` nor `is_success`, so it has no "
                    "sparse reward. Drop `sparse_reward`."
                )
            reward = float(success)
        self._collected, self._steps = self._collected + float(reward), self._steps + 1
        return self._observed(observation), reward, *ends, info

    def stated_goal(self, observation: Mapping[str, Any], info: Mapping[str, Any]) -> Any:
        """The goal observation that `reset` states, or None where the observed `goal` stands for it."""
        stated: Any = info.get("goal")
        if "goal" not in observation:
            return stated
        is_replaced = "goal" in self._config.fields | self._config.constants
        if is_replaced or not isinstance(self.env, GoalMaze):
            return None
        if np.shape(stated) != self.env.env.observation_space.shape:  # with `use_oracle_rep`
            return None
        at_rest = {"velocity": np.zeros(2)} if isinstance(self.env, InertialMaze) else {}
        return self._renamed({"state": stated, "goal": observation["goal"]} | at_rest) | self._added

    def _observed(self, observation: Any) -> dict[str, Any]:
        if (target := self._config.target_return) is not None:
            if self._longest_episode:
                rate = target / self._longest_episode
            else:
                rate = (target - self._collected) / max(1, time_limit(self.env) - self._steps)
            self._added[RETURN_TO_GO] = np.array(rate)
        observed = self._renamed({self._lone: observation} if self._lone else observation)
        return observed | self._added | self._stated

    def _renamed(self, observed: Mapping[str, Any]) -> dict[str, Any]:
        return {
            **observed,
            **{name: observed[source] for name, source in self._config.fields.items()},
        }
