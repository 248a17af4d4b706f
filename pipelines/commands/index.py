"""Index and measure an RLDS dataset that another tool wrote. Repeat the command to resume."""

import argparse
import json
from typing import TYPE_CHECKING

from trackway import flags
from trackway.extras import check_installed, needs_extra
from trackway.text import counted, split_totals

if TYPE_CHECKING:
    from pipelines.indexing import Indexed


def add_flags(parser: flags.Parser) -> None:
    parser.hint = "Beam options follow a lone `--`"
    parser.epilog = f"{parser.hint}."
    parser.set_defaults(beam_options=[])
    parser.add_argument("dataset", help="the dataset's folder, on a disk or in a bucket")
    parser.add_argument(
        "--out", metavar="DIR", help="a folder or a bucket to write into (default: the dataset's)"
    )
    parser.add_argument(
        "--workers",
        metavar="N",
        type=flags.positive_int,
        help="default: all cores; on Dataflow, the most machines",
    )


def run(parsed: argparse.Namespace) -> None:
    check_installed(("apache_beam", "psutil"), "convert")
    with needs_extra("convert"):
        from pipelines.indexing import index
    indexed = index(
        parsed.dataset, parsed.out, workers=parsed.workers, beam_options=parsed.beam_options
    )
    if indexed:
        print(_summary(indexed))


def _summary(indexed: "Indexed") -> str:
    splits = split_totals(indexed.splits)
    config = json.dumps({"datasets": {"a": indexed.config}}, ensure_ascii=False)
    return (
        f"{indexed.config['path']} holds {splits}.\n"
        f"Read {indexed.shards_read} of {counted(indexed.shards, 'shard')}. To load it:\n"
        f"  trackway.load({config})"
    )
