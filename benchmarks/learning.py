"""Learning results in the mazes, over seeds: `python -m benchmarks.learning EXPERIMENT`.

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

from benchmarks.harness import print_machine, print_table
from trackway.checkpoints import PROGRESS_FILE, list_checkpoints
from trackway.files import read_json, write_json

RUNS = Path("runs")


class Variant(NamedTuple):
    name: str
    label: str
    trainer: str
    preset: str
    settings: tuple[str, ...] = ()  # `{seed}` stands for the seed


_NO_RND = ("rnd_online=false", "rnd_offline=false")
_SKILLS, _NO_DATA = "skills=runs/supe-{seed}-skills", "offline_ratio=0"
_PLAIN_SAC = ("use_skills=false", _NO_DATA, "sac.backup_entropy=true", *_NO_RND)
_SACS_BUDGET = ("steps=200000", "updates_per_skill=0.25")
_TWO_PERCENT = "data.datasets.pointmaze.fraction=0.02"
_RUNS, _BYTES = "data.order=runs", "data.shuffle_bytes="

EXPERIMENTS = {
    "few_actions": [
        Variant("few-planner", "Planner", "tseq", "few_actions"),
        Variant("few-bc", "BC on the labelled episodes", "bc", "pointmaze", (_TWO_PERCENT,)),
    ],
    "hindsight": [
        Variant("hindsight-planner", "Planner", "tseq", "hindsight"),
        Variant("hindsight-bc", "BC", "bc", "pointmaze_hindsight"),
    ],
    # The maze's data would fit the default memory, and then be shuffled fully.
    "orders": [
        Variant("order-global", "`global`", "bc", "pointmaze"),
        Variant("order-runs-4", "`runs`, 4 lanes", "bc", "pointmaze", (_RUNS, _BYTES + "8500000")),
        Variant("order-runs-1", "`runs`, 1 lane", "bc", "pointmaze", (_RUNS, _BYTES + "2200000")),
    ],
    "skills": [
        Variant("supe", "SUPE", "supe", "pointmaze"),
        Variant("spirl", "SPiRL", "spirl", "pointmaze"),
        Variant(
            "supe-online", "SUPE without offline data", "supe", "pointmaze", (_SKILLS, _NO_DATA)
        ),
        Variant("supe-no-rnd", "SUPE without RND", "supe", "pointmaze", (_SKILLS, *_NO_RND)),
        Variant("sac", "SAC without skills", "supe", "pointmaze", (*_PLAIN_SAC, *_SACS_BUDGET)),
    ],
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
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--first", type=int, metavar="N", help="only the first N variants")
    parsed = parser.parse_args()
    variants, episodes = (
        EXPERIMENTS[parsed.experiment],
        50 if parsed.experiment == "skills" else 100,
    )
    variants, rows = variants[: parsed.first], []
    for variant in variants:
        results = [result(variant, seed, episodes) for seed in parsed.seeds]
        rates = [result["success"] for result in results]
        by_seed, slowest = ", ".join(f"{r:.0%}" for r in rates), max(r["seconds"] for r in results)
        rows.append((variant.label, f"{np.mean(rates):.0%}", by_seed, f"{slowest:.0f} s"))
    print_machine()
    print_table(("", f"Success over {episodes} episodes", "By seed", "Slowest run"), rows)
    if parsed.experiment == "orders":  # Every run may succeed, so the loss tells more.
        print_table(("", "Last validation loss, by seed", "Runs"), _losses(variants, parsed.seeds))
    if parsed.experiment == "skills":
        draw_curves(variants, parsed.seeds, RUNS / "skills.png")


if __name__ == "__main__":
    main()
