"""The table's rows, and the settings that are tried for each."""

from typing import Any, NamedTuple

from trackway.machine import usable_cores

CORES = usable_cores()


class Contender(NamedTuple):
    loader: str  # names its environment, and its module `with_<loader>`
    storages: dict[str, str]  # each row's title, by the format that the loader writes for it
    choices: dict[str, list[Any]]  # The search starts from the first values, on the first storage.


TRACKWAY = Contender("trackway", {"jpeg": "Trackway, `data.batches`"}, {})
GRAIN = Contender(
    "grain",
    {"jpeg": "Grain 0.2.19, JPEGs in ArrayRecord"},
    {
        "workers": [
            ("threads", CORES),
            ("threads", 2 * CORES),
            ("processes", CORES),
            ("processes", 2 * CORES),
        ],
        "maps": ["batches", "samples"],
        "decoder": ["simplejpeg", "simplejpeg, fast DCT", "cv2.imdecode"],
        "resizer": ["cv2.warpAffine", "cv2.resize"],
        "ahead": [2, 8],  # batches for each worker
    },
)
LEROBOT = Contender(
    "lerobot",
    {"h264": "LeRobot 0.4.4, H.264", "libsvtav1": "LeRobot 0.4.4, AV1 (its default)"},
    {
        "workers": [("processes", CORES), ("processes", 2 * CORES)],
        "decoder": ["torchcodec", "pyav"],
        "resizer": ["cv2.resize", "torchvision"],
    },
)
PEERS = (GRAIN, LEROBOT)
