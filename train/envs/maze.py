"""OGBench's mazes: observations with the goal, repeatable resets, the oracle, and a picture."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from trackway.files import atomic_file

Cell = tuple[int, int]


class GoalMaze(gymnasium.Wrapper):
    """Observes `state` and `goal`. Seed n plays task n mod 5, unless the options name one."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self.maze: Any = env.unwrapped
        goal_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,), np.float64)
        self.observation_space = gymnasium.spaces.Dict(state=env.observation_space, goal=goal_space)
        self._subgoals: dict[tuple[Cell, Cell], np.ndarray] = {}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        if seed is None:
            observation, info = self.env.reset(options=options)
            return self._with_goal(observation), info
        # OGBench places the start and the goal with NumPy's global generator.
        outer_state = np.random.get_state()
        np.random.seed(seed % (1 << 32))
        self.action_space.seed(seed)
        try:
            options = options or {"task_id": seed % self.maze.num_tasks + 1}
            observation, info = self.env.reset(seed=seed, options=options)
        finally:
            np.random.set_state(outer_state)
        return self._with_goal(observation), info | {"task": self.maze.cur_task_id}

    def step(self, action: Any) -> Any:
        observation, *rest = self.env.step(action)
        return self._with_goal(observation), *rest

    def free_cells(self) -> list[Cell]:
        return [(int(i), int(j)) for i, j in np.argwhere(self.maze.maze_map == 0)]

    def oracle_direction(self) -> np.ndarray:
        """The unit vector to the oracle's subgoal: the next cell's centre, and at last the goal."""
        position, goal = self.maze.get_xy(), np.asarray(self.maze.cur_goal_xy)
        cells = self.maze.xy_to_ij(position), self.maze.xy_to_ij(goal)
        if cells not in self._subgoals:  # The oracle searches the whole maze on every call.
            self._subgoals[cells] = self.maze.get_oracle_subgoal(position, goal)[0]
        offset = (goal if cells[0] == cells[1] else self._subgoals[cells]) - position
        return offset / (np.linalg.norm(offset) + 1e-6)

    def _with_goal(self, observation: np.ndarray) -> dict[str, np.ndarray]:
        return {"state": observation, "goal": np.array(self.maze.cur_goal_xy)}


def draw_rollouts(env: GoalMaze, rollouts: Sequence[Any], title: str, path: Path) -> None:
    """One panel for each task. Failed episodes are red."""
    from matplotlib.figure import Figure

    tasks = sorted({rollout.task for rollout in rollouts})
    columns = min(3, len(tasks))
    rows = -(-len(tasks) // columns)
    walls = env.maze.maze_map
    figure = Figure(
        figsize=(4.2 * columns, 4.2 * rows * walls.shape[0] / walls.shape[1] + 0.8),
        layout="constrained",
    )
    figure.suptitle(title)
    left, bottom = env.maze.ij_to_xy((-0.5, -0.5))
    right, top = env.maze.ij_to_xy(np.array(walls.shape) - 0.5)
    for number, task in enumerate(tasks, start=1):
        axes = figure.add_subplot(rows, columns, number)
        axes.imshow(
            walls, cmap="Greys", vmax=2.5, origin="lower", extent=(left, right, bottom, top)
        )
        own = [rollout for rollout in rollouts if rollout.task == task]
        for rollout in own:
            colour = "tab:blue" if rollout.success else "tab:red"
            axes.plot(*np.transpose(rollout.positions), color=colour, alpha=0.6, linewidth=1)
        starts, goals = np.array([(r.positions[0], r.goal) for r in own]).transpose(1, 2, 0)
        axes.plot(starts[0], starts[1], "k.", label="start")
        axes.plot(goals[0], goals[1], "*", color="tab:orange", label="goal")
        axes.set(
            title=f"Task {task}: {sum(r.success for r in own)} of {len(own)} reached",
            xticks=[],
            yticks=[],
        )
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False
    )
    with atomic_file(path) as file:
        figure.savefig(file, format="png", dpi=100)
