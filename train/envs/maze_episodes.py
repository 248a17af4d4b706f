"""OGBench's navigate and stitch episodes in a point maze.

All episodes advance together. The point moves by 0.2 times its action and has no momentum, so
MuJoCo is needed only in the few steps that touch a wall.
"""

import itertools
from typing import Any

import mujoco
import numpy as np

from trackway.errors import TrackwayError
from trackway.progress import progress_bar
from train.envs.config import RecordConfig
from train.envs.inertia import InertialMaze
from train.envs.maze import POINT_STEP, GoalMaze
from train.envs.registry import make_env

_START_SPEED = 0.1  # the deviation of `qvel` after a reset
_STITCH_CELLS = 4  # from the start to the goal, by path
_AROUND = np.array(list(itertools.product((-1, 0, 1), repeat=2)))


def point_maze(config: RecordConfig) -> GoalMaze:
    """The environment that `config` names, provided that it is a point maze."""
    env = None if config.env == "quadruped" else make_env(config.env)
    if not isinstance(env, GoalMaze) or env.action_space.shape != (2,):
        remedy = "Use a point maze" + ("" if config.behaviour else ", or `quadruped`")
        raise TrackwayError(f"'{config.env}' has no oracle to record. {remedy}.")
    if config.behaviour and isinstance(env, InertialMaze):
        raise TrackwayError(
            f"OGBench's datasets have no inertia. Record '{config.env}' with `wander`."
        )
    return env


class _Maze:
    """OGBench's oracle and dynamics for many points. Free cells go by their number."""

    def __init__(self, env: GoalMaze) -> None:
        self._env, simulator = env, env.maze
        cells, self._is_wall = env.free_cells(), simulator.maze_map == 1
        self._numbers = np.zeros(self._is_wall.shape, int)
        self._numbers[~self._is_wall] = np.arange(len(cells))
        self._cell_size, self.goal_radius = simulator._maze_unit, simulator._goal_tol
        self._radius = simulator.model.geom("pointbody").size[0]
        self.centres = np.array([simulator.ij_to_xy(cell) for cell in cells], float)
        answers = [[simulator.get_oracle_subgoal(a, b) for b in self.centres] for a in self.centres]
        self._subgoals = np.array([[subgoal for subgoal, _ in row] for row in answers])
        self.distances = np.array([by_path[~self._is_wall] for _, by_path in answers[0]])
        self.vertices = np.flatnonzero([not self._is_corridor(*cell) for cell in cells])

    def place_in(self, cell: int, rng: np.random.Generator) -> np.ndarray:
        return self.centres[cell] + rng.uniform(-1, 1, 2) * self._cell_size / 4

    def directions(self, positions: np.ndarray, goal_cells: np.ndarray) -> np.ndarray:
        """In the goal's own cell, the oracle steers for the centre and not for the goal."""
        cells = self._numbers[tuple(self._env.to_cells(positions).astype(int).T)]
        offsets = self._subgoals[cells, goal_cells] - positions
        return offsets / (np.linalg.norm(offsets, axis=1, keepdims=True) + 1e-6)

    def step(self, positions: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The next positions and velocities."""
        simulator = self._env.maze
        model, data = simulator.model, simulator.data
        positions, velocities = positions + POINT_STEP * actions, np.zeros_like(positions)
        for row in np.flatnonzero(self._touch_walls(positions)):
            data.qpos, data.qvel, data.qacc_warmstart = positions[row], 0, 0
            mujoco.mj_step(model, data, simulator.frame_skip)
            positions[row], velocities[row] = data.qpos, data.qvel
        return positions, velocities

    def teleport(self, positions: np.ndarray, rngs: list[np.random.Generator]) -> np.ndarray:
        if not (portals := self._env.maze._teleport_info):
            return positions
        gaps = np.linalg.norm(positions[:, None] - portals["teleport_in_xys"], axis=2).min(axis=1)
        moved = positions.copy()
        for row in np.flatnonzero(gaps <= 1.5 * portals["teleport_radius"]):
            moved[row] = rngs[row].choice(portals["teleport_out_xys"])
        return moved

    def _touch_walls(self, positions: np.ndarray) -> np.ndarray:
        places = self._env.to_cells(positions)[:, None]
        cells = places.astype(int) + _AROUND
        gaps = np.maximum(np.abs(places - cells - 0.5) - 0.5, 0) * self._cell_size
        is_near = (gaps**2).sum(axis=2) <= (self._radius + 1e-6) ** 2
        return (is_near & self._is_wall[cells[..., 0], cells[..., 1]]).any(axis=1)

    def _is_corridor(self, i: int, j: int) -> bool:
        up, down, left, right = self._is_wall[[i - 1, i + 1, i, i], [j, j, j - 1, j + 1]]
        return bool(up == down != left == right)


def collect(config: RecordConfig, count: int, steps: int) -> dict[str, np.ndarray]:
    """Play `count` episodes of `steps` steps. Each depends only on the seed and its number.

    Returns:
        OGBench's arrays, each float32 [count, steps, 2], without `terminals`.
    """
    maze, navigates = _Maze(point_maze(config)), config.behaviour == "navigate"
    rngs = [np.random.default_rng([config.seed, number]) for number in range(count)]
    positions, velocities, goals = np.zeros((3, count, 2))
    goal_cells = np.zeros(count, int)

    def draw_goal(row: int, cells: Any) -> None:
        goal_cells[row] = rngs[row].choice(cells)
        goals[row] = maze.place_in(goal_cells[row], rngs[row])

    for row, rng in enumerate(rngs):
        start = int(rng.integers(len(maze.centres)))
        positions[row], velocities[row] = maze.place_in(start, rng), rng.normal(0, _START_SPEED, 2)
        nearby = np.flatnonzero(maze.distances[start] == _STITCH_CELLS).tolist() or [start]
        draw_goal(row, maze.vertices if navigates else nearby)
    noise = np.stack([rng.normal(0, config.noise, (steps, 2)) for rng in rngs], axis=1)
    names = "observations", "actions", "qpos", "qvel"
    columns = {name: np.empty((count, steps, 2), np.float32) for name in names}
    observations = positions
    with progress_bar("Recording", count * steps, unit="step") as bar:
        for step in range(steps):
            actions = np.clip(maze.directions(positions, goal_cells) + noise[step], -1, 1)
            for name, values in zip(
                names, (observations, actions, positions, velocities), strict=True
            ):
                columns[name][:, step] = values
            # OGBench observes the point, and tests for arrival, before it teleports.
            observations, velocities = maze.step(positions, actions)
            positions = maze.teleport(observations, rngs)
            if navigates:
                has_arrived = np.linalg.norm(observations - goals, axis=1) <= maze.goal_radius
                for row in np.flatnonzero(has_arrived).tolist():
                    draw_goal(row, maze.vertices)
            bar.update(count)
    return columns
