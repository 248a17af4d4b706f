"""Watch a dataset's episodes in a browser, and exclude, trim, label or reword them.

The changes are saved in an edits file. The shards stay as they are.
"""

import argparse
import contextlib
import logging
import math
import signal
from typing import TYPE_CHECKING

from trackway.extras import check_installed
from trackway.text import counted, in_bytes

if TYPE_CHECKING:
    from trackway.viewer.viewer import Viewer

log = logging.getLogger("trackway.viewer")

_PORT = 8100


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dataset", metavar="DATASET", help="its folder, on a disk or in a bucket")
    parser.add_argument(
        "--edits",
        metavar="FILE",
        help="where changes are saved (default: DATASET/edits.json, or else NAME-edits.json here)",
    )
    parser.add_argument(
        "--port",
        metavar="N",
        type=int,
        default=_PORT,
        help=f"0 takes a free one (default: {_PORT})",
    )
    parser.add_argument("--index", metavar="DIR", help="what `trackway index --out` wrote")
    parser.add_argument(
        "--fps", metavar="N", type=_rate, help="steps a second (default: the dataset's own)"
    )
    parser.add_argument(
        "--scan",
        choices=("all", "instructions", "none"),
        help="what to read in the background (default: all, but instructions for a large bucket)",
    )


def run(parsed: argparse.Namespace) -> None:
    check_installed(["plotly", "starlette", "uvicorn"], "view")
    earlier_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            _serve(parsed)
    finally:
        signal.signal(signal.SIGTERM, earlier_handler)


def _serve(parsed: argparse.Namespace) -> None:
    from trackway.viewer.server import HOST, listen, make_server
    from trackway.viewer.viewer import Viewer

    with (
        listen(parsed.port) as listener,
        contextlib.closing(
            Viewer(parsed.dataset, parsed.edits, parsed.index, parsed.fps, parsed.scan)
        ) as viewer,
    ):
        server = make_server(viewer)
        viewer.warm_up()
        _warn(viewer)
        dataset = viewer.dataset
        print(
            f"{dataset.folder} has {counted(len(dataset), 'episode')}, {in_bytes(dataset.bytes)}."
        )
        print(f"Changes are saved in {viewer.editor.path}")
        print(f"To train with them, add {viewer.training_flag}")
        print(f"Open http://{HOST}:{listener.getsockname()[1]}/ (Ctrl-C stops it)", flush=True)
        viewer.scan.start()
        server.run([listener])


def _warn(viewer: "Viewer") -> None:
    from trackway.buckets import is_remote
    from trackway.data.storage.edits import EDITS_FILE
    from trackway.data.storage.scan import is_writable

    folder, path = viewer.dataset.folder, viewer.editor.path
    if not path.exists() and (folder / EDITS_FILE).is_file():
        log.warning("%s is not shown. To go on from it, copy it to %s.", folder / EDITS_FILE, path)
    if not is_writable(parent := next(parent for parent in path.parents if parent.exists())):
        log.warning("%s is read-only, so changes cannot be saved. Give another --edits.", parent)
    if is_remote(folder) and not viewer.dataset.is_indexed:
        log.warning(
            "Without an index, each episode is downloaded whole before it is shown. "
            "`trackway index %s --out DIR` makes one, for --index.",
            folder,
        )


def _rate(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"'{text}' is not a number above 0")
