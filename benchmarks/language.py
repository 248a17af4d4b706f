"""Following instructions, beside one-hot and blind policies: `python -m benchmarks.language`.

It records the demonstrations of benchmarks/scene.py into runs/data, and trains into runs/.
Finished runs are kept, so repeating the command only evaluates.
"""

import argparse
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import trackway
from benchmarks import scene
from benchmarks.harness import mean_and_each, print_machine, print_table
from pipelines.conversion import convert
from trackway.config import merged, parse
from trackway.errors import run_command
from train import bc
from train.common.cli import cache_compiled_code
from train.envs.config import EvalConfig
from train.envs.rollouts import Simulator

RUNS = Path("runs")
SEEDS = (10, 11, 12)  # Settings were chosen on seeds from 100 on, and on other episodes.
CONFIG = {
    "steps": 6_000,
    "save_freq": 0,
    "curves": False,
    "log_freq": 1_000,
    "data": {"state": ["state"], "language": True, "feed": "device"},
    "network": {"hidden_dims": [256, 256, 256]},
}
POLICIES: dict[str, dict[str, Any]] = {
    "words": {"network": {"language_noise": 1.5}},  # chosen by holding out trained wordings
    "one-hot": {"data": {"state": ["state", "task"], "language": False}},
    "blind": {"data": {"language": False}},
}


def demonstrations() -> str:
    """The converted dataset, recorded if it is missing."""
    folder = RUNS / "data" / "scene"
    if not (folder / "dataset_info.json").exists():
        rate = scene.record(folder.with_suffix(".hdf5"), attempts=1_400)
        print(f"The oracles succeed in {rate:.1%} of their episodes.")
        convert(folder.with_suffix(".hdf5"), folder)
    return str(folder)


def trained(
    name: str, dataset: str, seed: int, changes: dict[str, Any], exclude: Sequence[int] = ()
) -> Path:
    datasets = {"scene": {"path": dataset, "exclude": exclude}}
    settings = {"seed": seed, "data": {"seed": seed, "datasets": datasets}}
    bc.train(parse(bc.BCConfig, merged(merged(CONFIG, settings), changes)), RUNS / name)
    return RUNS / name


def success(run: Path, episodes: int, first_seed: int = 1_000_000, **options: Any) -> float:
    policy = trackway.load_policy(run)
    config = EvalConfig(
        scene.ENV, options, episodes=episodes, seed=first_seed, parallel=7, videos=0
    )
    rollouts = Simulator(config, config, policy.observation_fields).roll_out(policy)
    return float(np.mean([bool(rollout.success) for rollout in rollouts]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS)
    parser.add_argument("--episodes", type=int, default=350)
    parser.add_argument("--policies", nargs="+", choices=POLICIES, default=list(POLICIES))
    parsed = parser.parse_args()
    cache_compiled_code()
    start, dataset, rows = time.perf_counter(), demonstrations(), []
    print(f"The data took {time.perf_counter() - start:.0f} s.")
    for name in parsed.policies:
        start, changes = time.perf_counter(), POLICIES[name]
        runs = [trained(f"scene-{name}-{seed}", dataset, seed, changes) for seed in parsed.seeds]
        for unseen in (False, True) if name == "words" else (False,):
            rates = [success(run, parsed.episodes, unseen=unseen) for run in runs]
            seconds = (time.perf_counter() - start) / len(runs)
            rows.append((f"{'unseen ' * unseen}{name}", *mean_and_each(rates), f"{seconds:.0f} s"))
    print_machine()
    listed = f"Seeds {', '.join(map(str, parsed.seeds))}"
    print_table(("Is told", "Success", listed, "For each seed"), rows)


if __name__ == "__main__":
    run_command(main)
