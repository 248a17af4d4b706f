"""LeRobot's `LeRobotDataset` over its own videos, in PyTorch's `DataLoader`."""

import functools
from collections.abc import Generator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from torch.utils.data import DataLoader, RandomSampler
from torchvision.transforms.v2.functional import resized_crop

from benchmarks.peers.crops import crop_into
from benchmarks.peers.source import PlainBatch, Source, Tuning

NAME, FPS = "local/benchmark", 10
KEYS = {"image": "observation.images.camera", "state": "observation.state", "action": "action"}


def write(source: Source, folder: Path, storage: str) -> None:
    """`storage` is the codec. The quality and the keyframe interval are LeRobot's own."""
    record(source, folder, source.episodes, vcodec=storage, streaming_encoding=True)


def record(source: Source, folder: Path, episodes: int, **options: Any) -> None:
    """The first `episodes`, as video if the options name a codec, and otherwise as images."""
    arrays = {key: source.array(name) for name, key in KEYS.items()}
    features: dict[str, Any] = {
        key: {"dtype": "float32", "shape": values.shape[2:], "names": None}
        for key, values in arrays.items()
    }
    kind = "video" if "vcodec" in options else "image"
    features[KEYS["image"]] |= {"dtype": kind, "names": ["height", "width", "channels"]}
    dataset = LeRobotDataset.create(
        NAME,
        FPS,
        features,
        folder,
        use_videos=kind == "video",
        encoder_queue_maxsize=source.length + 1,  # A full queue would drop frames.
        **options,
    )
    for episode in range(episodes):
        for step in range(source.length):
            frame = {key: np.array(values[episode, step]) for key, values in arrays.items()}
            dataset.add_frame(frame | {"task": "benchmark"})
        dataset.save_episode()
    dataset.finalize()


def crop(source: Source, resizer: str, frames: torch.Tensor) -> torch.Tensor:
    """Floats [n_obs, 3, H, W] to bytes [n_obs, h, w, 3], a quarter as much to send from a worker."""
    side, top, left = box = source.box(torch.rand(3).tolist())
    pixels = frames.mul_(255).round_().to(torch.uint8, memory_format=torch.channels_last)
    size = [source.height, source.width]
    if resizer == "torchvision":
        return resized_crop(pixels, top, left, side, side, size, antialias=False).movedim(1, -1)
    image = np.empty((len(frames), *size, 3), np.uint8)
    for out, frame in zip(image, pixels.movedim(1, -1).numpy(), strict=True):
        crop_into(out, frame, box, resizer)
    return torch.from_numpy(image)


def batches(source: Source, folder: Path, tuning: Tuning) -> Generator[PlainBatch]:
    history = [step / FPS for step in range(1 - source.n_obs, 1)]
    chunk = [step / FPS for step in range(source.n_action)]
    dataset = LeRobotDataset(
        NAME,
        folder,
        image_transforms=functools.partial(crop, source, tuning["resizer"]),
        delta_timestamps={KEYS["image"]: history, KEYS["state"]: history, KEYS["action"]: chunk},
        video_backend=tuning["decoder"],
    )
    loader = DataLoader(
        dataset,
        source.batch_size,
        # One endless epoch, so that the workers never run dry between shuffles.
        sampler=RandomSampler(dataset, num_samples=10**12),
        num_workers=tuning["workers"][1],
        prefetch_factor=2,  # as in LeRobot's trainer
    )

    def normalise(batch: dict[str, Any], name: str) -> np.ndarray:
        statistics = dataset.meta.stats[KEYS[name]]
        mean, std = (statistics[key].astype(np.float32) for key in ("mean", "std"))
        return (batch[KEYS[name]].numpy() - mean) / std

    for batch in loader:
        yield PlainBatch(
            batch[KEYS["image"]].numpy(),
            normalise(batch, "state"),
            normalise(batch, "action"),
            ~batch["action_is_pad"].numpy(),
            batch["episode_index"].numpy(),
            batch["frame_index"].numpy(),
        )
