"""Fine-tuning on 10 demonstrations, beside training on them alone: `python -m benchmarks.finetuning`.

A policy learns six tasks of benchmarks/scene.py, and then the seventh from 10 demonstrations. Each task
is held out in turn. Finished runs are kept in runs/, so repeating the command only evaluates.
"""

import argparse
from typing import Any

import numpy as np

import trackway
from benchmarks import language, scene
from benchmarks.harness import mean_and_each, print_machine, print_table
from trackway.errors import run_command
from train.common.cli import cache_compiled_code

DEMONSTRATIONS = 10
BRIEF: dict[str, Any] = {"steps": 1_000, "data": {"batch_size": 128}}


def episodes_of(dataset: str, task: str) -> list[int]:
    column = scene.TASKS.index(task)
    episodes = trackway.episodes(dataset)
    return [e.id for e in episodes if e["observation"]["task"][0, column]]


def compare(dataset: str, task: str, seed: int, episodes: int, first_seed: int) -> list[float]:
    """The success from scratch, and fine-tuned with new and with old statistics."""
    held_out = episodes_of(dataset, task)
    shown = set(
        np.random.default_rng(seed).choice(held_out, DEMONSTRATIONS, replace=False).tolist()
    )
    others = sorted({i for t in scene.TASKS for i in episodes_of(dataset, t)} - shown)
    six = language.trained(f"without-{task}-{seed}", dataset, seed, {"steps": 3_000}, held_out)
    rates = []
    for statistics in (None, "new", "old"):
        init = {"init": {"run": str(six), "statistics": statistics}} if statistics else {}
        name = f"only-{task}-{statistics or 'scratch'}-{seed}"
        run = language.trained(name, dataset, seed, BRIEF | init, others)
        rates.append(language.success(run, episodes, first_seed, tasks=[task]))
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=language.SEEDS)
    parser.add_argument("--tasks", nargs="+", choices=scene.TASKS, default=scene.TASKS)
    parser.add_argument("--episodes", type=int, default=21, help="for each task and seed")
    parser.add_argument("--first-episode", type=int, default=1_000_000)
    parsed = parser.parse_args()
    cache_compiled_code()
    dataset, playing = language.demonstrations(), (parsed.episodes, parsed.first_episode)
    rates = np.array(
        [[compare(dataset, t, s, *playing) for s in parsed.seeds] for t in parsed.tasks]
    )
    print_machine()
    rows = [
        (task, *(f"{r:.0%}" for r in row))
        for task, row in zip(parsed.tasks, rates.mean(1), strict=True)
    ]
    rows.append(("all", *(f"{r:.0%}" for r in rates.mean((0, 1)))))
    by_seed = (mean_and_each(column.tolist())[1] for column in rates.mean(0).T)
    rows.append((f"all, for seeds {', '.join(map(str, parsed.seeds))}", *by_seed))
    print_table(("New task", "From scratch", "Fine-tuned", "With the old statistics"), rows)


if __name__ == "__main__":
    run_command(main)
