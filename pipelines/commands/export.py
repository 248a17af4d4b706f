"""Write a dataset as LeRobot v3 or RLDS, with its edits applied. Repeat the command to resume."""

import argparse
from typing import TYPE_CHECKING

from trackway import flags
from trackway.extras import check_installed, needs_extra
from trackway.text import printable, split_totals

if TYPE_CHECKING:
    from pipelines.export import Exported

_SETTING_FLAGS = {
    "splits": ("NAMES", "the splits to export, comma-separated (default: all)"),
    "labels": ("LABELS", "keep the episodes that have any of these labels"),
    "exclude_labels": ("LABELS", "leave out the episodes that have any of these"),
    "exclude": ("KEYS", "fields or cameras to leave out: comma-separated names or globs"),
    "fps": ("HZ", "the steps in a second, if the dataset does not say"),
    "language": ("KEY", "the field that holds the instruction, if it has no usual name"),
    "last_action": ("real|filler", "what each episode's last action is (default: as recorded)"),
    "shard_bytes": ("N", "the size of a file of episodes (default: 8 to 100 MB)"),
}
_LEROBOT_FLAGS = {
    "state": ("KEYS", "fields to join into observation.state"),
    "environment_state": ("KEYS", "fields to join into observation.environment_state"),
    "action": ("KEYS", "the parts of a nested action to join, in this order"),
    "task": ("TEXT", "the task of steps that have no instruction"),
}


def add_flags(parser: flags.Parser) -> None:
    parser.hint = "Beam options follow a lone `--`"
    parser.epilog = f"{parser.hint}."
    parser.set_defaults(beam_options=[])
    parser.add_argument("dataset", help="an RLDS dataset's folder, on a disk or in a bucket")
    parser.add_argument("out", help="a new folder, on a disk or in a bucket")
    parser.add_argument("--format", required=True, choices=("lerobot", "rlds"))
    parser.add_argument("--edits", metavar="FILE", help="the edits to apply")
    parser.add_argument(
        "--workers", metavar="N", type=flags.positive_int, help="default: all cores"
    )
    lerobot = parser.add_argument_group("for LeRobot")
    for group, described in ((parser, _SETTING_FLAGS), (lerobot, _LEROBOT_FLAGS)):
        for name, (metavar, text) in described.items():
            group.add_argument(f"--{name.replace('_', '-')}", metavar=metavar, help=text)
    lerobot.add_argument(
        "--video", action="store_true", help="colour cameras as H.264, which is smaller and lossy"
    )


def run(parsed: argparse.Namespace) -> None:
    check_installed(("apache_beam", "tensorflow_datasets", "av", "pyarrow"), "convert")
    with needs_extra("convert"):
        from pipelines.export import export
    values = {n: getattr(parsed, n) for n in ("format", "video", *_SETTING_FLAGS, *_LEROBOT_FLAGS)}
    exported = export(
        parsed.dataset,
        parsed.out,
        {name: value for name, value in values.items() if value is not None},
        edits=parsed.edits,
        workers=parsed.workers,
        beam_options=parsed.beam_options,
    )
    if exported:
        print(_summary(parsed.out, parsed.format, exported))


def _summary(out: str, format_name: str, exported: "Exported") -> str:
    splits = split_totals(exported.splits, "frame" if format_name == "lerobot" else "step")
    rate = f" at {exported.fps:g} fps" if exported.fps else ""
    lines = [f"{out} ({format_name}) holds {splits}{rate}."]
    if changes := [f"{n:,} {how.replace('_', ' ')}" for how, n in exported.episodes.items() if n]:
        lines.append(f"Episodes: {', '.join(changes)}.")
    lines += [f"{remark}." for remark in exported.remarks]
    if exported.left_out:
        lines.append(f"Not exported: {', '.join(exported.left_out)}.")
    return "\n".join(map(printable, lines))
