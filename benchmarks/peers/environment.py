"""Sends requests to `trial` in one loader's own Python."""

import json
import os
import subprocess
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).parents[2]


def offline(work: Path) -> dict[str, str]:
    """The variables for a peer's process."""
    return os.environ | {
        "HF_HUB_OFFLINE": "1",
        "HF_DATASETS_OFFLINE": "1",
        "HF_HOME": str(work / "huggingface"),  # It caches a copy of each Parquet file.
        "PYTHONPATH": str(ROOT),
    }


class Environment(NamedTuple):
    python: Path
    loader: str
    work: Path

    def ask(self, method: str, **arguments: Any) -> Any:
        """In a new process, so that no loader's workers are left to take from the next."""
        request = json.dumps([method, arguments])
        result = subprocess.run(
            [self.python, "-m", "benchmarks.peers.trial", self.work, self.loader, request],
            env=offline(self.work),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        if result.returncode:
            raise SystemExit(f"{result.stdout[-6000:]}\n{self.loader} failed at {request}.")
        return json.loads((self.work / "answer.json").read_text())
