"""Grain, over an ArrayRecord file of one JPEG for each step.

The numbers lie beside it in .npy files and are held in memory. Inside the records, each action
chunk would cost a read for each of its steps.
"""

from collections.abc import Generator
from pathlib import Path
from typing import Any

import cv2
import grain
import numpy as np
import simplejpeg
from absl import flags
from array_record.python.array_record_module import ArrayRecordWriter

from benchmarks.peers.crops import crop_into
from benchmarks.peers.source import PlainBatch, Source, Tuning, normalised

RECORDS = "frames.array_record"
QUALITY = 95  # with 4:2:0 chroma, as Trackway converts


def write(source: Source, folder: Path, storage: str) -> None:
    folder.mkdir()
    # Grain's guide asks for groups of one for random access, and JPEGs do not compress.
    writer = ArrayRecordWriter(str(folder / RECORDS), "group_size:1,uncompressed")
    for episode in source.array("image"):
        for frame in episode:
            writer.write(simplejpeg.encode_jpeg(frame, QUALITY, "RGB", "420", fastdct=False))
    writer.close()
    for name in ("state", "action"):
        np.save(folder / f"{name}.npy", source.array(name))


class Sampler:
    """Makes a sample from its number, or a whole batch from an array of numbers."""

    def __init__(self, source: Source, folder: Path, tuning: Tuning) -> None:
        self.source, self.decoder, self.resizer = source, tuning["decoder"], tuning["resizer"]
        self.records = grain.sources.ArrayRecordDataSource(str(folder / RECORDS))
        self.state = normalised(np.load(folder / "state.npy"))
        self.action = normalised(np.load(folder / "action.npy"))

    def decode(self, record: bytes) -> Any:
        if self.decoder == "cv2.imdecode":
            return cv2.imdecode(np.frombuffer(record, np.uint8), cv2.IMREAD_COLOR_RGB)
        return simplejpeg.decode_jpeg(record, fastdct=self.decoder == "simplejpeg, fast DCT")

    def __call__(self, numbers: Any, rng: np.random.Generator) -> PlainBatch:
        source = self.source
        episode, step = np.divmod(numbers, source.length)
        history, chunk, mask = source.windows(step)
        owner = episode[..., None]
        image = np.empty((*history.shape, source.height, source.width, 3), np.uint8)
        keys = (owner * source.length + history).reshape(-1, source.n_obs).tolist()
        rows = image.reshape(len(keys), *image.shape[-4:])
        for row, row_keys, draws in zip(rows, keys, rng.random((len(keys), 3)), strict=True):
            box = source.box(draws.tolist())
            for out, key in zip(row, row_keys, strict=True):
                crop_into(out, self.decode(self.records[key]), box, self.resizer)
        state, action = self.state[owner, history], self.action[owner, chunk]
        return PlainBatch(image, state, action, mask, episode, step)


def batches(source: Source, folder: Path, tuning: Tuning) -> Generator[PlainBatch]:
    flags.FLAGS.mark_as_parsed()  # Grain reads absl's flags when it starts processes.
    (kind, count), size = tuning["workers"], source.batch_size
    threads, ahead = (count, tuning["ahead"]) if kind == "threads" else (0, 0)
    sampler = Sampler(source, folder, tuning)
    numbers = grain.MapDataset.range(source.size).seed(0).shuffle().repeat()
    if tuning["maps"] == "batches":  # Frames go straight into the batch, which spares a copy.
        options = grain.ReadOptions(threads, ahead * threads)
        dataset = numbers.batch(size).random_map(sampler).to_iter_dataset(options)
    else:
        options = grain.ReadOptions(threads, ahead * size)
        dataset = numbers.random_map(sampler).to_iter_dataset(options).batch(size)
    if kind == "processes":
        dataset = dataset.mp_prefetch(grain.MultiprocessingOptions(count, tuning["ahead"]))
    yield from dataset  # Closing this generator closes Grain's iterator, and so its workers.
