"""What runs in a loader's own environment: `python -m benchmarks.peers.trial WORK LOADER REQUEST`."""

import functools
import importlib
import itertools
import json
import shutil
import sys
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import rate
from benchmarks.peers.source import Source, Tuning

TUNING_SECONDS, TUNING_WARM_UP = 1.0, 0.3


def stored_folder(work: Path, loader: str, storage: str) -> Path:
    return work / f"{loader}-{storage}"


def search(choices: dict[str, list[Any]], measure: Callable[[Tuning], float]) -> Tuning:
    """From each setting's first value, vary one setting at a time and keep what is faster."""
    best = {name: values[0] for name, values in choices.items()}
    best_rate = measure(best)
    for name, values in choices.items():
        for value in values[1:]:
            tuning = best | {name: value}
            if (new_rate := measure(tuning)) > best_rate:
                best, best_rate = tuning, new_rate
    return best


class Trial:
    """Each public method is a request, with JSON arguments and a JSON answer."""

    def __init__(self, work: Path, loader: str) -> None:
        self._work, self._source = work, Source(work / "source")
        self._folder = functools.partial(stored_folder, work, loader)
        self._loader = importlib.import_module(f"benchmarks.peers.with_{loader}")

    def tune(self, choices: dict[str, list[Any]]) -> dict[str, Any]:
        tried = []

        def measure(tuning: Tuning) -> float:
            tried.append((tuning, self.measure(tuning, TUNING_SECONDS, TUNING_WARM_UP)))
            return tried[-1][1]

        return {"best": search(choices, measure), "tried": tried}

    def measure(self, tuning: Tuning, seconds: float, warm_up: float, save: bool = False) -> float:
        """Samples per second. `save` leaves the next batch in batch.npz, to be checked."""
        # Workers that each make whole batches finish them in bursts, so only whole bursts count.
        burst = tuning["workers"][1] if "workers" in tuning else 1
        folder = self._stored(tuning["storage"])
        with closing(self._loader.batches(self._source, folder, tuning)) as batches:
            bursts = itertools.islice(batches, burst - 1, None, burst)
            result = rate(bursts, burst * self._source.batch_size, seconds, warm_up)
            if save:
                np.savez(self._work / "batch.npz", **next(batches)._asdict())
        return result

    def _stored(self, storage: str) -> Path:
        folder = self._folder(storage)
        if not folder.exists():
            partial = folder.with_suffix(".partial")  # An interrupted write must not be reused.
            shutil.rmtree(partial, ignore_errors=True)
            self._loader.write(self._source, partial, storage)
            partial.rename(folder)
        return folder


if __name__ == "__main__":
    work, (method, arguments) = Path(sys.argv[1]), json.loads(sys.argv[3])
    answer = getattr(Trial(work, sys.argv[2]), method)(**arguments)
    (work / "answer.json").write_text(json.dumps(answer))  # The encoders write to stdout.
