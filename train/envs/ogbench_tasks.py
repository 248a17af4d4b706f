"""OGBench's tasks: episodes that depend on their seed alone."""

import contextlib
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np


def is_ogbench(env: gymnasium.Env) -> bool:
    """Whether the simulator under any wrappers is one of OGBench's, or a subclass of one."""
    return any(cls.__module__.startswith("ogbench.") for cls in type(env.unwrapped).__mro__)


class SeededTasks(gymnasium.Wrapper):
    """Seed n plays task n mod 5 + 1, unless the options or a `singletask` id name the task.

    OGBench draws tasks, starts, goals and teleports from NumPy's global generator, and settles
    the goal observation with samples of its action space. Here each episode has its own of both,
    and the global generator is left as it was. `reset`'s info gains `task`, the task's id or None.
    """

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        simulator: Any = env.unwrapped
        cls = type(simulator)
        if isinstance(getattr(cls, "action_space", None), property):
            # The arms build a new, unseeded space at each access. Only a class can hide a property.
            kept = {"action_space": simulator.action_space}
            simulator.__class__ = type(cls.__name__, (cls,), kept)
        self._numpy_state = np.random.RandomState(0).get_state()
        # Swapping the generator would add a third to a step of a maze that never uses it.
        self._draws_in_steps = getattr(simulator, "_teleport_info", True) is not None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        simulator, options = self.env.unwrapped, dict(options or {})
        if seed is None:
            seed = int(self.np_random.integers(1 << 31))
        tasks = getattr(simulator, "num_tasks", None)
        if tasks and not options.keys() & {"task_id", "task_info"}:
            options["task_id"] = seed % tasks + 1
        simulator.action_space.seed(seed)
        self._numpy_state = np.random.RandomState(seed % (1 << 32)).get_state()
        with self.episode_generator():
            observation, info = self.env.reset(seed=seed, options=options)
        return observation, info | {"task": getattr(simulator, "cur_task_id", None)}

    def step(self, action: Any) -> Any:
        with self.episode_generator() if self._draws_in_steps else contextlib.nullcontext():
            return self.env.step(action)

    @contextlib.contextmanager
    def episode_generator(self) -> Iterator[None]:
        """Make NumPy's global generator the episode's own. Within, step the unwrapped simulator."""
        outer_state = np.random.get_state()
        np.random.set_state(self._numpy_state)
        try:
            yield
        finally:
            self._numpy_state = np.random.get_state()
            np.random.set_state(outer_state)
