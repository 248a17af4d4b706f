"""A frozen pretrained ResNet-18 beside a frozen random one: `python -m benchmarks.encoders DATASET`.

DATASET is the converted PushT, with its frames. Finished runs are kept in runs/.
"""

import argparse
from pathlib import Path
from typing import Any

from benchmarks.harness import print_machine, print_table
from benchmarks.learning import curve
from trackway.config import merged, parse
from trackway.errors import run_command
from trackway.files import read_json
from trackway.flags import read_preset
from train import bc
from train.common.cli import cache_compiled_code

CHANGES: dict[str, Any] = {
    "steps": 1_500,
    "val_freq": 0,
    "data": {"batch_size": 32, "images": {"img": (64, 64)}},
    "eval": {"episodes": 100, "videos": 0},
}
# The random one has GroupNorm, which keeps its features in scale without any learned statistics.
ENCODERS: dict[str, tuple[dict[str, Any], list[str]]] = {
    "pretrained": ({"kind": "resnet18_imagenet", "pooling": "flatten"}, []),
    "random": ({"kind": "resnet18", "pooling": "flatten"}, ["encoder.img.resnet"]),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", metavar="DATASET")
    parser.add_argument("--seeds", type=int, nargs="+", default=[10])
    parsed = parser.parse_args()
    cache_compiled_code()
    preset, rows = merged(read_preset("configs/bc/pusht_pixels.py"), CHANGES), []
    dataset = {"path": parsed.dataset, "split": "train[:90%]", "val_split": "train[90%:]"}
    for name, (encoder, freeze) in ENCODERS.items():
        for seed in parsed.seeds:
            data = {"seed": seed, "datasets": {"pusht": dataset}}
            values = merged(preset, {"seed": seed, "freeze": freeze, "data": data})
            values["network"] = values["network"] | {"encoder": encoder}
            folder = Path("runs") / f"frozen-{name}-{seed}"
            bc.train(parse(bc.BCConfig, values), folder)
            scores, error = (
                read_json(folder / "eval.json"),
                curve(folder, "val/pusht/action_rmse")[1, -1],
            )
            overlap = "{:.2f} ({:.2f} to {:.2f})".format(
                scores["best_reward"], *scores["best_reward_interval"]
            )
            rows.append((name, seed, f"{error:.1f}", overlap, f"{scores['success']:.0%}"))
    print_machine()
    print_table(("Encoder", "Seed", "Held-out action error", "Overlap", "Success"), rows)


if __name__ == "__main__":
    run_command(main)
