"""OGBench's mazes: observations with the goal, the oracle, and a top view."""

from typing import Any

import cv2
import gymnasium
import numpy as np

from train.envs.ogbench_tasks import SeededTasks

Cell = tuple[int, int]

_PIXELS_PER_CELL = 24

POINT_STEP = 0.2  # how far OGBench's point moves for a unit action


class GoalMaze(SeededTasks):
    """Observes `state`, and the goal's (x, y) as `goal`. `reset`'s info has its whole `state`."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self.maze: Any = env.unwrapped
        goal_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,), np.float64)
        self.observation_space = gymnasium.spaces.Dict(state=env.observation_space, goal=goal_space)
        self._subgoals: dict[tuple[Cell, Cell], np.ndarray] = {}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        observation, info = super().reset(seed=seed, options=options)
        return self._with_goal(observation), info

    def step(self, action: Any) -> Any:
        observation, *rest = super().step(action)
        return self._with_goal(observation), *rest

    @property
    def render_mode(self) -> str:  # type: ignore[override]
        return "rgb_array"

    def render(self) -> Any:
        """From above, and without OpenGL."""
        shades = np.where(self.maze.maze_map == 0, 255, 150).astype(np.uint8)
        frame = np.kron(
            shades[..., None], np.ones((_PIXELS_PER_CELL, _PIXELS_PER_CELL, 3), np.uint8)
        )
        for place, colour in (
            (self.maze.cur_goal_xy, (255, 127, 14)),
            (self.maze.get_xy(), (31, 119, 180)),
        ):
            row, column = (_PIXELS_PER_CELL * self.to_cells(np.array(place))).astype(int).tolist()
            cv2.circle(frame, (column, row), _PIXELS_PER_CELL // 5, colour, -1, cv2.LINE_AA)
        return frame[::-1]

    def to_cells(self, positions: np.ndarray) -> np.ndarray:
        """(x, y) to (row, column), with fractions: cell (i, j) spans i to i+1."""
        corner, opposite = (np.array(self.maze.ij_to_xy((at, at))) for at in (-0.5, 0.5))
        return ((positions - corner) / (opposite - corner))[..., ::-1]

    def cells_of(self, positions: np.ndarray) -> np.ndarray:
        """A map that is true wherever one of `positions` [..., 2] lies."""
        visited = np.zeros(self.maze.maze_map.shape, bool)
        visited[tuple(self.to_cells(positions).astype(int).reshape(-1, 2).T)] = True
        return visited

    def coverage(self, visited: np.ndarray) -> float:
        return float(visited[self.maze.maze_map == 0].mean())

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
