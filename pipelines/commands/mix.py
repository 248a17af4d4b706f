"""Show a mixture's shares, sizes and repeats, and what reading it will cost."""

import argparse
import sys
from pathlib import Path

from trackway import flags


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.epilog = flags.OVERRIDES_HELP
    parser.set_defaults(overrides={})
    parser.add_argument(
        "config",
        metavar="CONFIG",
        nargs="?",
        help="a mixture's or a trainer's config, or a run's folder",
    )
    flags.add_data_flag(parser)
    parser.add_argument(
        "--steps", metavar="N", type=flags.positive_int, help="the length of the run"
    )
    parser.add_argument(
        "--steps-per-second",
        metavar="N",
        type=flags.positive_int,
        default=10,
        help="the speed of training, for the requests to a bucket (default: 10)",
    )
    parser.add_argument(
        "--html",
        metavar="FILE",
        type=flags.output_file,
        help="write a page with one batch as the model sees it",
    )
    parser.add_argument(
        "--batch", metavar="STEP", type=int, default=0, help="that batch (default: 0)"
    )


def run(parsed: argparse.Namespace) -> None:
    from pipelines import mix

    config, datasets = parsed.config, parsed.data
    is_dataset = config and Path(config, "dataset_info.json").is_file()
    if config and Path(config, "config.json").is_file() and not is_dataset:  # a run
        config = str(Path(config, "config.json"))
    elif config and Path(config).is_dir():  # a dataset
        config, datasets = None, [config, *(datasets or ())]
    data, steps = mix.open_config(flags.read_config(config), datasets, parsed.overrides)
    steps = parsed.steps or steps
    print(mix.describe_mixture(data, steps), flush=True)
    if reading := mix.describe_reading(data, parsed.steps_per_second):
        print(f"\n{reading}", flush=True)
    if parsed.html:
        mix.write_page(
            parsed.html, parsed.config or " + ".join(data.names), data, steps, parsed.batch
        )
        print(f"Wrote {parsed.html}", file=sys.stderr)
