"""Times the writer of LeRobot, in its environment. The arguments are SOURCE, REQUEST and ANSWER.

It gets its frames decoded, since it takes no JPEGs, and that costs it nothing here.
"""

import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.peers.source import Source, Tuning
from benchmarks.peers.with_lerobot import record

TUNING_EPISODES = 2


def seconds(source: Source, folder: Path, tuning: Tuning, episodes: int | None = None) -> float:
    start = time.perf_counter()
    record(source, folder, episodes or source.episodes, **tuning)
    return time.perf_counter() - start


def fastest(source: Source, choices: list[Tuning]) -> Tuning:
    def trial(tuning: Tuning) -> float:
        with tempfile.TemporaryDirectory() as name:
            return seconds(source, Path(name, "dataset"), tuning, TUNING_EPISODES)

    return min(choices, key=trial)


def answer(source: Source, request: dict[str, Any]) -> Any:
    if "choices" in request:
        with tempfile.TemporaryDirectory() as name:  # The first write loads more of the package.
            seconds(source, Path(name, "dataset"), request["choices"][0][0], 1)
        return [fastest(source, choices) for choices in request["choices"]]
    return seconds(source, Path(request["out"]), request["tuning"])


if __name__ == "__main__":
    result = answer(Source(Path(sys.argv[1])), json.loads(sys.argv[2]))
    Path(sys.argv[3]).write_text(json.dumps(result))  # The encoders write to stdout.
