"""What runs in a loader's own environment: `python -m benchmarks.peers.trial WORK LOADER REQUEST`."""

import functools
import importlib
import itertools
import json
import os
import sys
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import rate
from benchmarks.peers.source import Source, Tuning

TUNING_SECONDS = 1.0


def stored_folder(work: Path, loader: str, storage: str) -> Path:
    return work / f"{loader}-{storage}"


def search(choices: dict[str, list[Any]], measure: Callable[[Tuning], float]) -> Tuning:
    """From each setting's first value, vary one setting at a time and keep what is faster."""
    best = {name: values[0] for name, values in choices.items()}
    for name, values in choices.items():
        # The best so far is timed again, or one lucky timing would outlast every better setting.
        best = max((best | {name: value} for value in values), key=measure)
    return best


class Trial:
    """Each public method is a request, with JSON arguments and a JSON answer."""

    def __init__(self, work: Path, loader: str) -> None:
        self._work, self._source = work, Source(work / "source")
        self._folder = functools.partial(stored_folder, work, loader)
        self._loader = importlib.import_module(f"benchmarks.peers.with_{loader}")

    def prepare(self, storages: list[str], choices: dict[str, list[Any]]) -> dict[str, Any]:
        """Write the data in each format, and find the fastest settings on the first."""
        for storage in storages:
            self._loader.write(self._source, self._folder(storage), storage)
        os.sync()
        tried = []

        def measure(tuning: Tuning) -> float:
            tried.append((tuning, self.measure(tuning | {"storage": storages[0]}, TUNING_SECONDS)))
            return tried[-1][1]

        return {"best": search(choices, measure), "tried": tried}

    def measure(self, tuning: Tuning, seconds: float, save: bool = False) -> float:
        """Samples per second. `save` leaves the next batch in batch.npz, to be checked."""
        # Workers that each make whole batches finish them in bursts, so only whole bursts count.
        burst = tuning["workers"][1] if "workers" in tuning else 1
        folder = self._folder(tuning["storage"])
        with closing(self._loader.batches(self._source, folder, tuning)) as batches:
            bursts = itertools.islice(batches, burst - 1, None, burst)
            result = rate(bursts, burst * self._source.batch_size, seconds, seconds / 4)
            if save:
                np.savez(self._work / "batch.npz", **next(batches)._asdict())
        return result


if __name__ == "__main__":
    work, (method, arguments) = Path(sys.argv[1]), json.loads(sys.argv[3])
    answer = getattr(Trial(work, sys.argv[2]), method)(**arguments)
    (work / "answer.json").write_text(json.dumps(answer))  # The encoders write to stdout.
