"""Fills a batch's images: only the frames that were drawn, on every core."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from trackway.data.config import DataConfig
from trackway.data.fields.cameras import Camera
from trackway.data.fields.structure import BatchSpec
from trackway.data.images import augment, depth, frames
from trackway.data.images.buffers import BufferPool
from trackway.data.images.cache import FrameCache
from trackway.data.images.padding import picture_in
from trackway.data.sampling.episodes import Episodes
from trackway.data.sampling.features import NO_FRAME, Batch
from trackway.errors import TrackwayError
from trackway.machine import usable_cores

_MAX_THREADS = 16  # Past this, the Python between native calls is what limits.
_ROWS_PER_JOB = 16
# A kind of camera's key in the batch, its type, and the bytes of a pixel.
_COLOUR, _DEPTH = ("image", "uint8", 3), ("depth", "float32", 4)

# A frame's part of the batch, its slot there, its (episode, step), and its stored form.
_Frame = tuple[str, int, tuple[int, int], np.ndarray]


class Request(NamedTuple):
    """The frames that one dataset owes to a batch."""

    dataset: str
    source: Episodes
    rows: np.ndarray  # [b] places in the batch
    episodes: np.ndarray  # [b]
    steps: dict[str, np.ndarray]  # part of the batch -> [b, K]
    goal_episodes: np.ndarray | None = None  # [b], if they may be others


class AugmentParams(NamedTuple):
    """One camera's crop and colour change, for each row."""

    crops: np.ndarray  # [B, 4]
    colours: Any  # [B, 3, 4], or a None for each row
    is_whole: bool = False  # neither cropped nor coloured


class _Job(NamedTuple):
    """Some of a request's rows, for one camera."""

    request: Request
    samples: slice
    camera: str
    augments: Mapping[str, AugmentParams]  # by part of the batch
    outputs: Mapping[str, np.ndarray]  # likewise, [B, K, H, W, C]


def delivered_size(config: DataConfig, structure: BatchSpec, camera: str) -> tuple[int, int]:
    """The size of frames that the accelerator will crop: the largest that any dataset gives."""
    sizes = [
        layout.cameras[camera].decoded_size
        for layout in structure.layouts.values()
        if camera in layout.cameras
    ]
    if None in sizes or not sizes:
        height, width = config.images[camera]
        scale = config.augment.scale_range[0]
        return round(height / scale), round(width / scale)
    heights, widths = zip(*filter(None, sizes), strict=True)
    return max(heights), max(widths)


def stored_frames(
    source: Episodes, camera: Camera, episodes: np.ndarray, steps: np.ndarray
) -> Sequence[np.ndarray]:
    """Each one's encoded bytes, or its values [H, W] where depth is stored as a tensor."""
    if camera.stored.is_image:
        return source.frames(camera.key, episodes, steps)
    values = source.values(camera.key, episodes, steps[:, None])
    return list(values.reshape(-1, *camera.stored.shape[:2]))


class Cameras:
    def __init__(self, config: DataConfig, structure: BatchSpec) -> None:
        self._config = config
        self._structure = structure
        self.cache = FrameCache(config.image_cache_bytes)
        self._buffers: dict[tuple[str, str], BufferPool] = defaultdict(BufferPool)

    def fill(self, batch: Batch, requests: Sequence[Request], keys: np.ndarray | None) -> None:
        """Add images to `batch`. `keys` [B] fix the augmentation; None gives centre crops."""
        jobs = [
            job for name in self._config.images for job in self._plan(batch, requests, keys, name)
        ]
        # A pool for each batch costs little beside decoding, and survives a fork.
        with ThreadPoolExecutor(_threads()) as pool:
            list(pool.map(self._run, jobs))
        for part in requests[0].steps:
            for camera, metres in batch[part].get("depth", {}).items():
                depth.put(batch[part], camera, metres)

    def _plan(
        self, batch: Batch, requests: Sequence[Request], keys: np.ndarray | None, camera: str
    ) -> list[_Job]:
        """Give `batch` a camera's arrays, and return the jobs that will fill them."""
        count, size, parts = len(batch["step_id"]), self._config.images[camera], requests[0].steps
        is_depth = camera in self._structure.depth_cameras
        augments = {part: self._augment_params(camera, part, keys, count) for part in parts}
        # Depth is always cropped here: that computes nothing, and leaves less to send.
        if self._config.augment.on_device and keys is not None and not is_depth:
            size = delivered_size(self._config, self._structure, camera)
            for part, params in augments.items():
                look = augment.for_device(self._config, params.crops, params.colours, size)
                batch[part].setdefault("augment", {})[camera] = look
            whole = AugmentParams(augment.centre_crops(1.0, count), [None] * count, is_whole=True)
            augments = dict.fromkeys(augments, whole)
        owing = [r for r in requests if camera in self._structure.layouts[r.dataset].cameras]
        is_absent = np.ones(count, bool)
        for request in owing:
            is_absent[request.rows] = False
        outputs, (key, dtype, pixel_bytes) = {}, _DEPTH if is_depth else _COLOUR
        for part, steps in parts.items():
            shape = (count, steps.shape[1], *size, pixel_bytes)
            outputs[part] = output = self._buffers[camera, part].empty(shape).view(dtype)
            output[is_absent] = 0
            for request in owing:
                output[request.rows[request.steps[part][:, 0] == NO_FRAME]] = 0
            batch[part].setdefault(key, {})[camera] = output[:, 0] if part == "goal" else output
        # A small batch gets smaller jobs, so that it too uses every core.
        share = min(_ROWS_PER_JOB, math.ceil(count / _threads()))
        return [
            _Job(request, slice(start, start + share), camera, augments, outputs)
            for request in owing
            for start in range(0, len(request.rows), share)
        ]

    def _augment_params(
        self, camera: str, part: str, keys: np.ndarray | None, count: int
    ) -> AugmentParams:
        if keys is None:
            crops, colours = augment.centre_crops(self._config.augment.centre_scale, count), None
        else:
            crops, colours = augment.draw(self._config, camera, part, keys)
        return AugmentParams(crops, [None] * count if colours is None else colours)

    def _run(self, job: _Job) -> None:
        camera = self._structure.layouts[job.request.dataset].cameras[job.camera]
        rows, method = job.request.rows[job.samples], self._config.resize
        cache = self.cache if self._config.image_cache_bytes else None
        is_padded = self._config.pads_frames
        boxes: dict[tuple[str, tuple[int, ...]], list[list[int]]] = {}
        # A sample at a time, so that a frame is still in the processor's cache when it is cropped.
        for sample, needs in enumerate(_frames_by_sample(job, camera, cache)):
            row = rows[sample]
            decoded: dict[tuple[int, int], np.ndarray] = {}
            for part, slot, place, stored in needs:
                out, (crops, colours, is_whole) = job.outputs[part][row, slot], job.augments[part]
                if is_whole and not cache and frames.decode_into(out, stored, camera.reduction):
                    continue
                if (frame := decoded.get(place)) is None:
                    frame = decoded[place] = self._decode(job.request, camera, place, stored)
                if (kind := (part, frame.shape)) not in boxes:
                    boxes[kind] = augment.pixel_boxes(crops[rows], frame.shape[:2]).tolist()
                box = boxes[kind][sample]
                with picture_in(out, frame) if is_padded else contextlib.nullcontext(out) as view:
                    if camera.depth_unit is None:
                        frames.crop_into(view, frame, box, colours[row], method)
                    else:
                        view[:] = depth.crop(frame, box, view.shape, camera.depth_unit)

    def _decode(
        self, request: Request, camera: Camera, place: tuple[int, int], stored: np.ndarray
    ) -> np.ndarray:
        if stored.ndim > 1:  # A tensor, or from the cache.
            return stored
        if camera.is_depth:
            frame = depth.decode(stored, camera.stored.dtype)
        else:
            frame = frames.decode(stored, camera.reduction)
        if frame is None:
            expected = f"a {camera.stored.dtype} depth image" if camera.is_depth else "an image"
            [step] = request.source.stored_steps(*np.array(place)[:, None])
            raise TrackwayError(
                f"Dataset '{request.dataset}', episode {request.source.ids[place[0]]}, step "
                f"{step}: {camera.key} is not {expected}. Add that episode to `exclude`."
            )
        if self._config.image_cache_bytes:
            self.cache.offer(_cache_key(request, camera, place), frame)
        return frame


def _threads() -> int:
    return min(usable_cores(), _MAX_THREADS)


def _cache_key(request: Request, camera: Camera, place: tuple[int, int]) -> tuple:
    return request.source.fingerprint, camera.key, camera.reduction, *place


def _frames_by_sample(job: _Job, camera: Camera, cache: FrameCache | None) -> list[list[_Frame]]:
    """Each as it is stored, or else decoded already, which spares reading it."""
    request = job.request
    samples: list[list[_Frame]] = [[] for _ in request.rows[job.samples]]
    for part, all_steps in request.steps.items():
        steps, slots = all_steps[job.samples].ravel(), all_steps.shape[1]
        episodes = request.goal_episodes if part == "goal" else None
        owners = np.repeat((request.episodes if episodes is None else episodes)[job.samples], slots)
        cells = np.flatnonzero(steps != NO_FRAME)
        owners, steps = owners[cells], steps[cells]
        places = list(zip(owners.tolist(), steps.tolist(), strict=True))
        stored: list[Any] = [cache and cache.get(_cache_key(request, camera, p)) for p in places]
        if missing := [index for index, frame in enumerate(stored) if frame is None]:
            read = stored_frames(request.source, camera, owners[missing], steps[missing])
            for index, frame in zip(missing, read, strict=True):
                stored[index] = frame
        for cell, place, frame in zip(cells.tolist(), places, stored, strict=True):
            samples[cell // slots].append((part, cell % slots, place, frame))
    return samples
