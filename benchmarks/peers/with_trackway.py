"""Trackway's `data.batches`, which has nothing to tune."""

from collections.abc import Generator
from pathlib import Path

import trackway
from benchmarks.peers.source import PlainBatch, Source, Tuning


def write(source: Source, folder: Path, storage: str) -> None:
    from pipelines.conversion import convert

    convert(source.robomimic_file, folder)


def batches(source: Source, folder: Path, tuning: Tuning) -> Generator[PlainBatch]:
    for batch in trackway.load({"datasets": {"d": {"path": folder}}, **source.config}).batches():
        yield PlainBatch(
            batch["observation"]["image"]["camera"],
            batch["observation"]["state"],
            batch["action"],
            batch["action_mask"],
            batch["episode_id"],
            batch["step_id"],
        )
