"""OGBench's navigate and stitch data for a point maze, in the npz files that OGBench publishes.

All episodes advance together. The point moves by 0.2 times its action and has no momentum, so
MuJoCo is needed only in the few steps that touch a wall.
"""

import itertools
from pathlib import Path
from typing import Any

import mujoco
import numpy as np

from trackway.errors import TrackwayError
from trackway.files import atomic_file
from trackway.progress import progress_bar
from train.envs.config import RecordConfig
from train.envs.maze import GoalMaze

_STEP_SIZE = 0.2  # of a unit action
_START_SPEED = 0.1  # the deviation of `qvel` after a reset
_STITCH_CELLS = 4  # from the start to the goal, by path
_AROUND = np.array(list(itertools.product((-1, 0, 1), repeat=2)))


def record(config: RecordConfig, env: GoalMaze, path: Path) -> int:
    """Write `path`, and a tenth as many episodes again to its `-val.npz`.

    Args:
        config: Its `behaviour`, sizes, noise and seed.
        env: A point maze.
        path: The file for training.

    Returns:
        The number of rows in `path`. Each has float32 `observations`, `actions`, `qpos` and `qvel`
        [2], and `terminals`, which marks an episode's last row.
    """
    val_path = validation_path(path)
    if path.suffix != ".npz" or path.stem.endswith("-val"):
        raise TrackwayError(
            f"{path} would hold OGBench's training arrays. End its name with .npz, without -val."
        )
    for taken in filter(Path.exists, (path, val_path)):
        raise TrackwayError(f"{taken} exists already. Delete it, or choose another name.")
    columns = _play(config, _Maze(env), config.episodes + config.episodes // 10)
    path.parent.mkdir(parents=True, exist_ok=True)
    # The training file comes last, since it marks the recording as whole.
    for target, part in ((val_path, slice(config.episodes, None)), (path, slice(config.episodes))):
        arrays: Any = {k: v[part].reshape(-1, *v.shape[2:]) for k, v in columns.items()}
        if len(arrays["terminals"]):
            with atomic_file(target) as file:
                np.savez(file, **arrays)
    return len(arrays["terminals"])


def validation_path(path: Path) -> Path:
    """Where OGBench keeps the validation episodes of the dataset in `path`."""
    return path.with_name(f"{path.stem}-val.npz")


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
        positions, velocities = positions + _STEP_SIZE * actions, np.zeros_like(positions)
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


def _play(config: RecordConfig, maze: _Maze, count: int) -> dict[str, np.ndarray]:
    """Arrays [count, steps, ...]. An episode depends only on the seed and its number."""
    steps, navigates = config.steps or 0, config.behaviour == "navigate"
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
    return columns | {"terminals": np.tile(np.arange(steps) == steps - 1, (count, 1))}
