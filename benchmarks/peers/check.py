"""Holds a batch against the source, so that no loader is faster for delivering something else."""

import numpy as np

from benchmarks.peers.crops import crop_into
from benchmarks.peers.source import PlainBatch, Source, normalised

PICTURED_ROWS = 16
# In levels of 255, on average over a frame. Another episode's frame differs by about 45.
MAX_PIXEL_ERROR = 6.0


class WrongBatch(Exception):
    pass


def require(condition: bool | np.bool_, complaint: str) -> None:
    if not condition:
        raise WrongBatch(complaint)


def check(source: Source, batch: PlainBatch) -> float:
    """Raise `WrongBatch`, or return the mean pixel error, which is what the format loses."""
    shape = (source.batch_size, source.n_obs, source.height, source.width, 3)
    require(batch.image.shape == shape, f"The images are {batch.image.shape}, not {shape}.")
    require(batch.image.dtype == np.uint8, f"The images are {batch.image.dtype}, not uint8.")
    history, chunk, mask = source.windows(batch.step)
    for name, steps in (("state", history), ("action", chunk)):
        values = getattr(batch, name)
        expected = normalised(source.array(name))[batch.episode[:, None], steps]
        is_alike = values.shape == expected.shape and values.dtype == np.float32
        require(is_alike and np.allclose(values, expected, atol=1e-3), f"The {name} differs.")
    masks = batch.action_mask.reshape(*mask.shape, -1)
    require((masks == mask[..., None]).all(), "The action mask differs.")

    # A random order changes episode at nearly every row.
    require(np.mean(np.diff(batch.episode) != 0) > 0.5, "The rows are not shuffled.")
    numbers = batch.episode * source.length + batch.step
    require(len(set(numbers)) > 0.75 * len(numbers), "The rows repeat.")

    # The earliest steps have padded histories, and the rest are spread over the batch.
    spread = np.linspace(0, source.batch_size - 1, PICTURED_ROWS - 1, dtype=int)
    boxes, errors = [], []
    for row in {int(batch.step.argmin()), *spread.tolist()}:
        film = source.array("image")[batch.episode[row]]
        box = find_box(source, film[batch.step[row]], batch.image[row, -1])
        boxes.append(box)
        for step, image in zip(history[row], batch.image[row], strict=True):
            errors.append(check_frame(film, step, image, box))
    require(all(len(set(part)) > 2 for part in zip(*boxes, strict=True)), "The crops do not vary.")
    return float(np.mean(errors))


def check_frame(film: np.ndarray, step: int, image: np.ndarray, box: tuple[int, int, int]) -> float:
    error = pixel_error(film[step], image, box)
    require(error < MAX_PIXEL_ERROR, f"A frame is {error:.1f} levels from its source.")
    # Neighbours differ by little more than video loses, so no fixed limit would tell them apart.
    for other in {max(step - 1, 0), min(step + 1, len(film) - 1)} - {step}:
        is_nearest = error < pixel_error(film[other], image, box)
        require(is_nearest, f"The frame for step {step} looks more like step {other}.")
    return error


def pixel_error(frame: np.ndarray, image: np.ndarray, box: tuple[int, int, int]) -> float:
    expected = np.empty(image.shape, np.uint8)
    crop_into(expected, frame, box, "cv2.resize")
    return float(np.abs(expected.astype(np.int16) - image).mean())


def find_box(source: Source, frame: np.ndarray, image: np.ndarray) -> tuple[int, int, int]:
    """The allowed crop of `frame` nearest to `image`. Loaders do not say which one they took."""
    low, high = (round(source.side * scale) for scale in source.scale_range)
    ys, xs = (np.linspace(0, size - 1, 12, dtype=int) for size in image.shape[:2])
    green, probes = frame[..., 1].astype(np.int16), image[ys[:, None], xs, 1]
    scored = []
    for side in range(low, high + 1):  # A grid of probes ranks every corner for each side.
        corners = np.arange(source.side - side + 1)[:, None]
        rows = corners + ((ys + 0.5) * side / image.shape[0]).astype(int)
        columns = corners + ((xs + 0.5) * side / image.shape[1]).astype(int)
        errors = np.abs(green[rows[:, None, :, None], columns[:, None]] - probes).sum((2, 3))
        top, left = divmod(int(errors.argmin()), len(corners))
        scored.append((errors.min(), (side, top, left)))
    return min((box for _, box in sorted(scored)[:5]), key=lambda b: pixel_error(frame, image, b))
