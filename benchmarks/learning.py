"""Learning results, over seeds: `python -m benchmarks.learning EXPERIMENT`.

Runs go to runs/. Finished ones are kept, so repeating the command only reports.
"""

import argparse
import csv
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.harness import mean_and_each, print_machine, print_table
from trackway.checkpoints import PROGRESS_FILE, list_checkpoints
from trackway.files import read_json, write_json

RUNS = Path("runs")


class Variant(NamedTuple):
    name: str
    label: str
    trainer: str
    preset: str
    settings: tuple[str, ...] = ()  # `{seed}` stands for the seed


class Experiment(NamedTuple):
    variants: Sequence[Variant]
    episodes: int
    seeds: Sequence[int] = (10, 11, 12)  # Presets are tuned on seeds from 100 on.


_NO_RND = ("rnd_online=false", "rnd_offline=false")
_SKILLS, _NO_DATA = "skills=runs/supe-{seed}-skills", "offline_ratio=0"
_PLAIN_SAC = ("use_skills=false", _NO_DATA, "sac.backup_entropy=true", *_NO_RND)
_SAC = (*_PLAIN_SAC, "updates_per_skill=0.25")
_TWO_PERCENT = ("data.datasets.pointmaze.fraction=0.02",)
_RUNS, _BYTES = "data.order=runs", "data.shuffle_bytes="
_MIRRORED = ("data.datasets.pusht.path=data/pusht_mirrored",)
_UNIFORM_GOALS, _GEOMETRIC_GOALS = ("data.goal.discount=null",), ("data.goal.discount=0.99",)
_UNGUIDED = (*_UNIFORM_GOALS, "network.guidance=1")
_PUBLISHED = (*_UNGUIDED, "data.normalize=none", "network.deterministic=false")
_BLIND_ACTOR = (*_UNGUIDED, "data.scales=4,16,64", "network.actor_fields=[]")

_PLANNER = Variant("ogbench-planner", "Planner", "tseq", "ogbench")
_SUPE = Variant("supe", "SUPE", "supe", "pointmaze")

EXPERIMENTS = {
    "ogbench": Experiment(
        [
            _PLANNER,
            Variant("ogbench-bc", "Goal-conditioned BC", "bc", "ogbench"),
            Variant("ogbench-gciql", "GCIQL", "gciql", "ogbench"),
        ],
        episodes=250,
    ),
    "planner_forms": Experiment(
        [
            _PLANNER,
            Variant("form-no-plan", "No plan", "tseq", "ogbench", ("data.scales=[]",)),
            Variant("form-bc", "BC, with geometric goals", "bc", "ogbench", _GEOMETRIC_GOALS),
            Variant("form-uniform", "Uniform goals", "tseq", "ogbench", _UNIFORM_GOALS),
            Variant("form-unguided", "No guidance either", "tseq", "ogbench", _UNGUIDED),
            Variant("form-published", "The published form", "tseq", "ogbench", _PUBLISHED),
            Variant("form-blind", "An actor of deltas alone", "tseq", "ogbench", _BLIND_ACTOR),
        ],
        episodes=250,
    ),
    "few_actions": Experiment(
        [
            Variant("few-planner", "Planner", "tseq", "few_actions"),
            Variant("few-bc", "BC on those episodes", "bc", "pointmaze_inertia", _TWO_PERCENT),
        ],
        episodes=100,
    ),
    "hindsight": Experiment(
        [
            Variant("hindsight-planner", "Planner", "tseq", "hindsight"),
            Variant("hindsight-bc", "BC", "bc", "pointmaze_hindsight"),
        ],
        episodes=100,
    ),
    # The maze's data would fit the default memory, and then be shuffled fully.
    "orders": Experiment(
        [
            Variant("order-global", "`global`", "bc", "pointmaze"),
            Variant(
                "order-runs-4", "`runs`, 4 lanes", "bc", "pointmaze", (_RUNS, _BYTES + "8500000")
            ),
            Variant(
                "order-runs-1", "`runs`, 1 lane", "bc", "pointmaze", (_RUNS, _BYTES + "2200000")
            ),
        ],
        episodes=100,
        seeds=(0, 1, 2),
    ),
    "skills": Experiment(
        [_SUPE, Variant("spirl", "SPiRL", "spirl", "pointmaze")], episodes=50, seeds=range(10, 15)
    ),
    "supe_parts": Experiment(
        [
            _SUPE,
            Variant(
                "supe-online", "SUPE without offline data", "supe", "pointmaze", (_SKILLS, _NO_DATA)
            ),
            Variant("supe-no-rnd", "SUPE without RND", "supe", "pointmaze", (_SKILLS, *_NO_RND)),
            Variant("sac", "SAC without skills", "supe", "pointmaze", (*_SAC, "steps=200000")),
        ],
        episodes=50,
    ),
    "large_maze": Experiment(
        [
            Variant("large-supe", "SUPE", "supe", "large_maze"),
            Variant("large-spirl", "SPiRL", "spirl", "large_maze"),
            Variant(
                "large-sac", "SAC without skills", "supe", "large_maze", (*_SAC, "steps=500000")
            ),
            Variant("large-rnd", "SUPE with plain RND", "supe", "large_maze", ("rnd_frequency=0",)),
        ],
        episodes=50,
    ),
    # These read the converted demonstrations from data/pusht, and their doubles from beside it.
    "pusht": Experiment(
        [
            Variant("pusht-pixels", "From pixels", "bc", "pusht_pixels", _MIRRORED),
            Variant("pusht-state", "From state", "bc", "pusht"),
        ],
        episodes=200,
        seeds=(10,),
    ),
}


def result(variant: Variant, seed: int, episodes: int) -> dict[str, float]:
    """The success of the last checkpoint, and the seconds that the training command took."""
    folder = RUNS / f"{variant.name}-{seed}"
    if not (folder / "benchmark.json").exists():
        flags = [f"--config.{s.format(seed=seed)}" for s in ("seed={seed}", *variant.settings)]
        preset = f"configs/{variant.trainer}/{variant.preset}.py"
        start = time.perf_counter()
        _python(f"train.{variant.trainer}", "--config", preset, "--name", folder.name, *flags)
        seconds = time.perf_counter() - start
        if read_json(folder / "eval.json")["episodes"] != episodes:
            _python("train.evaluate", str(folder), "--episodes", str(episodes))
        success = read_json(folder / "eval.json")["success"]
        write_json(folder / "benchmark.json", {"success": success, "seconds": seconds})
    return read_json(folder / "benchmark.json")


def curve(folder: Path, metric: str) -> np.ndarray:
    with (folder / "metrics.csv").open() as file:
        rows = [(row["step"], row[metric]) for row in csv.DictReader(file) if row.get(metric)]
    return np.array(rows, float).T


def draw_curves(variants: Sequence[Variant], seeds: Sequence[int], path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter, PercentFormatter

    figure = Figure(figsize=(10, 4), layout="constrained")
    titles = {"eval/success": "Success", "train/coverage": "Cells visited in training"}
    for axes, (metric, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        for variant in variants:
            curves = [curve(RUNS / f"{variant.name}-{seed}", metric) for seed in seeds]
            steps = curves[0][0]
            values = np.array([np.interp(steps, *curve) for curve in curves])
            axes.plot(steps, values.mean(axis=0), label=variant.label)
            axes.fill_between(steps, values.min(axis=0), values.max(axis=0), alpha=0.15)
        axes.set(title=title, xlabel="Environment steps", xlim=(0, None), ylim=(-0.03, 1.03))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    handles = axes.get_legend_handles_labels()
    figure.legend(*handles, loc="outside lower center", ncols=len(variants), frameon=False)
    figure.savefig(path, dpi=90)


def _losses(variants: Sequence[Variant], seeds: Sequence[int]) -> Iterator[tuple[str, ...]]:
    for variant in variants:
        curves = (curve(RUNS / f"{variant.name}-{seed}", "val/pointmaze/loss") for seed in seeds)
        progress = read_json(
            list_checkpoints(RUNS / f"{variant.name}-{seeds[0]}")[-1] / PROGRESS_FILE
        )
        losses = ", ".join(f"{losses[-1]:.4f}" for _, losses in curves)
        yield variant.label, losses, progress["pins"]["training"]["runs"] or ""


def _python(module: str, *arguments: str) -> None:
    subprocess.run([sys.executable, "-m", module, *arguments], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", choices=EXPERIMENTS)
    parser.add_argument("--seeds", type=int, nargs="+", help="in place of the experiment's")
    parser.add_argument("--first", type=int, metavar="N", help="only the first N variants")
    parsed = parser.parse_args()
    variants, episodes, seeds = EXPERIMENTS[parsed.experiment]
    variants, seeds, rows = variants[: parsed.first], parsed.seeds or seeds, []
    for variant in variants:
        results = [result(variant, seed, episodes) for seed in seeds]
        rates = [result["success"] for result in results]
        slowest = max(result["seconds"] for result in results)
        rows.append((variant.label, *mean_and_each(rates), f"{slowest:.0f} s"))
    print_machine()
    listed = f"Seeds {', '.join(map(str, seeds))}"
    print_table(("", f"Success over {episodes} episodes", listed, "Slowest run"), rows)
    if parsed.experiment == "orders":  # Every run may succeed, so the loss tells more.
        print_table(("", "Last validation loss, by seed", "Runs"), _losses(variants, seeds))
    if variants[0].trainer == "supe":
        draw_curves(variants, seeds, RUNS / f"{parsed.experiment}.png")


if __name__ == "__main__":
    main()
