"""Cold reads, and opening up to a billion steps: `python -m benchmarks.scale`."""

import argparse
import resource
import shutil
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import psutil

from benchmarks import workload
from benchmarks.harness import (
    drop_from_page_cache,
    isolated,
    megabytes,
    print_machine,
    print_table,
    private_bytes,
)
from benchmarks.workload import load
from trackway.data.storage.index import index_name, write_index
from trackway.data.storage.indexer import ShardIndexer, ShardStamp
from trackway.data.storage.scan import scan_shard
from trackway.data.storage.schema import INFO_FILE, read_schema, read_splits
from trackway.data.storage.stores import MmapStore
from trackway.files import read_json, write_json

COLD_FRAMES, COLD_BATCHES = 100_000, 10
SHARD_FRAMES, ROUNDS = 100_000, 9

CAMERA: dict[str, Any] = {"n_obs": 2, "n_action": 16, "images": {"camera": [224, 224]}}
THUMBNAIL = CAMERA | {"images": {"camera": [16, 16]}}


def prepare(root: Path) -> None:
    from pipelines.conversion import convert

    convert(workload.write_images(root / "images", COLD_FRAMES), root / "cold")
    rng, length = np.random.default_rng(0), workload.IMAGE_EPISODE
    pictures = workload.photographs(length)[:, ::16, ::16]
    with h5py.File(root / "thumbnails.hdf5", "w") as file:
        for number in range(SHARD_FRAMES // length):
            demo = file.create_group(f"data/demo_{number}")
            demo["obs/camera"] = pictures
            demo["obs/state"] = rng.standard_normal((length, workload.STATE), np.float32)
            demo["actions"] = rng.standard_normal((length, workload.ACTION), np.float32)
    convert(root / "thumbnails.hdf5", root / "one", {"shard_bytes": 1 << 30})
    load(root / "one", THUMBNAIL).batch(0)  # Compiles the kernels, once for an installation.


def multiply(one: Path, folder: Path, frames: int) -> Path:
    """A dataset with a real index of its own, whose shards are all links to the shard of `one`."""
    shutil.copytree(one, folder, ignore=shutil.ignore_patterns("*.tfrecord*", "receipts", "1.0.0"))
    (shard,), schema = read_splits(one)["train"], read_schema(one)
    info, indexer = read_json(one / INFO_FILE), ShardIndexer(schema)
    info["splits"][0]["shardLengths"] *= frames // SHARD_FRAMES
    write_json(folder / INFO_FILE, info)
    stamp = ShardStamp.of(one / shard.name, shard.episodes)
    for _ in scan_shard(one, MmapStore(one), stamp, indexer, 0):
        pass
    arrays = indexer.arrays()

    def links() -> Iterator[tuple[ShardStamp, dict[str, np.ndarray]]]:
        for number, link in enumerate(read_splits(folder)["train"]):
            (folder / link.name).symlink_to(one / shard.name)
            ids = {"episode_ids": arrays["episode_ids"] + number * shard.episodes}
            yield ShardStamp.of(folder / link.name, link.episodes), arrays | ids

    content = {"fingerprint": write_index(folder / index_name("train"), schema, links())}
    write_json(folder / "statistics.json", read_json(one / "statistics.json") | content)
    return folder


def read_cold(folder: Path, config: dict[str, Any]) -> tuple[float, float]:
    """The disk's bytes over the drawn frames' bytes, counting opening, and samples a second."""
    data = load(folder, config)
    frame_bytes = data.train["d"].source.bytes_per_step("observation/camera")
    data.batch(10**6)
    del data
    drop_from_page_cache(folder)
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_inblock, time.perf_counter()
    data = load(folder, config)
    steps = np.concatenate([data.batch(step)["step_id"] for step in range(COLD_BATCHES)])
    seconds = time.perf_counter() - start
    blocks = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
    frames = np.minimum(steps + 1, config["n_obs"]).sum()
    return 512 * (blocks - before) / (frames * frame_bytes), len(steps) / seconds


def first_batch(folder: Path, config: dict[str, Any]) -> tuple[float, float]:
    """Seconds to open, and to the first batch, in a new process and counting `load`'s imports."""
    start = time.perf_counter()
    data = load(folder, config)
    opened = time.perf_counter()
    data.batch(0)
    return opened - start, time.perf_counter() - start


def settled_memory(folder: Path) -> int:
    """After enough batches to have drawn from nearly every episode."""
    data = load(folder, THUMBNAIL)
    for step in range(200):
        data.batch(step)
    return private_bytes(psutil.Process())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10**9, help="a billion takes 9 GB of disk")
    parser.add_argument("--folder", type=Path, default=Path(), help="on a real disk, for scratch")
    options = parser.parse_args()
    print_machine()
    with tempfile.TemporaryDirectory(dir=options.folder.resolve()) as name:
        root, rows = Path(name), []
        isolated(prepare, root)
        for history in (1, 2):
            ratio, rate = isolated(read_cold, root / "cold", CAMERA | {"n_obs": history}).value
            label = f"Cold bytes over the drawn frames', with `n_obs` {history}"
            rows.append((label, f"{ratio:.2f}, at {rate:,.0f} samples/s"))

        sizes = 200_000, 2_000_000
        pair = [multiply(root / "one", root / str(frames), frames) for frames in sizes]
        memory = np.median(
            [[isolated(settled_memory, f).value for f in pair] for _ in range(3)], axis=0
        )
        growth = np.diff(memory)[0] / np.diff(sizes)[0]
        rows.append(("Private bytes for each frame from 0.2 to 2 million", f"{growth:.2f}"))
        times = [
            [isolated(first_batch, f, THUMBNAIL).value[1] for f in pair] for _ in range(ROUNDS)
        ]
        later = statistics.median(large / small for small, large in times)
        seconds = statistics.median(small for small, _ in times)
        rows.append(("The first batch, likewise", f"{later - 1:+.0%} of {seconds:.2f} s"))

        huge = isolated(multiply, root / "one", root / "huge", options.steps).value
        for order in ("global", "runs"):
            measured = isolated(first_batch, huge, THUMBNAIL | {"order": order})
            timing = "{:.1f} s, first batch at {:.1f} s".format(*measured.value)
            label = f"Opening {options.steps:,} steps, `{order}`"
            rows.append((label, f"{timing}, {megabytes(measured)}"))
    print_table(("Measure", "Result"), rows)


if __name__ == "__main__":
    main()
