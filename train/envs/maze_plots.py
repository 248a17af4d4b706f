"""Pictures of a maze."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from train.envs.maze import GoalMaze
from train.runs.figures import grid_of_axes, save_figure


def maze_panels(env: GoalMaze, count: int, title: str) -> tuple[Figure, list[Any]]:
    walls, width = env.maze.maze_map, 4.2 if count > 1 else 7
    figure, panels = grid_of_axes(count, 3, (width, width * walls.shape[0] / walls.shape[1]))
    figure.suptitle(title)
    left, bottom = env.maze.ij_to_xy((-0.5, -0.5))
    right, top = env.maze.ij_to_xy(np.array(walls.shape) - 0.5)
    for axes in panels:
        axes.imshow(
            walls, cmap="Greys", vmax=2.5, origin="lower", extent=(left, right, bottom, top)
        )
        axes.set(xticks=[], yticks=[], xlim=(left, right), ylim=(bottom, top))
    return figure, panels


def draw_rollouts(env: GoalMaze, rollouts: Sequence[Any], title: str, path: Path) -> None:
    """One panel for each task, with the plans of its first episode. Failed episodes are red."""
    tasks = sorted({rollout.task for rollout in rollouts})
    figure, panels = maze_panels(env, len(tasks), title)
    for axes, task in zip(panels, tasks, strict=True):
        of_task = [rollout for rollout in rollouts if rollout.task == task]
        for rollout in of_task:
            colour = "tab:blue" if rollout.success else "tab:red"
            axes.plot(*np.transpose(rollout.positions), color=colour, alpha=0.6, linewidth=1)
        for number, plan in enumerate(of_task[0].plans):
            label = None if number else "plan"
            axes.plot(*plan.T, ".-", color="tab:green", markersize=4, linewidth=1, label=label)
        starts, goals = np.array([(r.positions[0], r.goal) for r in of_task]).transpose(1, 2, 0)
        axes.plot(starts[0], starts[1], "k.", label="start")
        axes.plot(goals[0], goals[1], "*", color="tab:orange", label="goal")
        reached = f"{sum(bool(r.success) for r in of_task)} of {len(of_task)} reached"
        axes.set_title(f"Task {task}: {reached}" if task else reached)
    handles = panels[-1].get_legend_handles_labels()
    figure.legend(*handles, loc="outside lower center", ncols=3, frameon=False)
    save_figure(figure, path)


def draw_exploration(
    env: GoalMaze,
    paths: Sequence[Any],
    data_name: str,
    starts: np.ndarray,
    ends: np.ndarray,
    maps: Mapping[str, Any],
    path: Path,
) -> None:
    """Recent episodes; where the data's skills start and head; and each of `maps` at those starts."""
    figure, (recent, where, whither, *others) = maze_panels(env, 3 + len(maps), "Exploration")
    recent.set_title(f"The last {len(paths)} training episodes")
    for positions in paths:
        recent.plot(*np.transpose(positions), alpha=0.6, linewidth=1)
    where.set_title(f"{data_name}: positions")
    where.scatter(*starts.T, s=2, alpha=0.4)
    whither.set_title(f"{data_name}: mean displacement")
    bins = np.unique((2 * env.to_cells(starts)).astype(int), axis=0, return_inverse=True)[1].ravel()
    columns = np.hstack([starts, ends - starts]).T
    whither.quiver(
        *(np.bincount(bins, column) / np.bincount(bins) for column in columns), angles="xy"
    )
    for axes, (name, values) in zip(others, maps.items(), strict=True):
        axes.set_title(name)
        figure.colorbar(axes.scatter(*starts.T, c=values, s=5), ax=axes, shrink=0.7)
    save_figure(figure, path)
