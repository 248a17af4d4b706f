"""List the shipped builders and presets, or print where one is installed."""

import argparse

from trackway.errors import TrackwayError
from trackway.files import shipped_folder


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "name", metavar="NAME", nargs="?", help="such as datasets/d4rl_hdf5, or configs/bc/pusht.py"
    )


def run(parsed: argparse.Namespace) -> None:
    builders = [reader.parent for reader in shipped_folder("datasets").glob("*/reader.py")]
    presets = shipped_folder("configs").glob("*/*.py")
    root = shipped_folder("datasets").parent
    shipped = {path.relative_to(root).as_posix(): path for path in sorted([*builders, *presets])}
    if parsed.name is None:
        print(*shipped, sep="\n")
    elif path := shipped.get(parsed.name.rstrip("/")):
        print(path)
    else:
        raise TrackwayError(
            f"Trackway ships no '{parsed.name}'. `trackway where` lists what it does."
        )
