"""Fills a batch's images: only the frames that were drawn, on every core."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from trackway.data.config import DataConfig
from trackway.data.fields.cameras import Camera
from trackway.data.fields.structure import BatchSpec
from trackway.data.images import augment, frames
from trackway.data.images.buffers import BufferPool
from trackway.data.images.cache import FrameCache
from trackway.data.sampling import mixing
from trackway.data.sampling.episodes import Episodes
from trackway.data.sampling.features import Batch
from trackway.errors import TrackwayError
from trackway.machine import usable_cores

_MAX_THREADS = 16  # Past this, the Python between native calls is what limits.
_ROWS_PER_JOB = 16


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


def delivered_size(config: DataConfig, structure: BatchSpec, camera: str) -> tuple[int, int]:
    """The size of frames that the accelerator will crop: the largest that any dataset gives."""
    sizes = [
        layout.cameras[camera].decoded_size
        for layout in structure.layouts.values()
        if camera in layout.cameras
    ]
    if None in sizes:
        height, width = config.images[camera]
        scale = config.augment.scale_range[0]
        return round(height / scale), round(width / scale)
    heights, widths = zip(*filter(None, sizes), strict=True)
    return max(heights), max(widths)


class Cameras:
    def __init__(self, config: DataConfig, structure: BatchSpec) -> None:
        self._config = config
        self._structure = structure
        self.cache = FrameCache(config.image_cache_bytes)
        self._buffers: dict[tuple[str, str], BufferPool] = defaultdict(BufferPool)

    def fill(self, batch: Batch, requests: Sequence[Request], keys: np.ndarray | None) -> None:
        """Add images to `batch`. `keys` [B] fix the augmentation; None gives centre crops."""
        config = self._config
        count = len(batch["step_id"])
        deferred = config.augment.on_device and keys is not None
        jobs = []
        for camera, size in config.images.items():
            augments = {
                part: self._augment_params(camera, part, keys, count) for part in requests[0].steps
            }
            if deferred:
                size = delivered_size(config, self._structure, camera)
                for part, params in augments.items():
                    batch[part].setdefault("augment", {})[camera] = self._for_device(params, size)
                whole = AugmentParams(
                    augment.centre_crops(1.0, count), [None] * count, is_whole=True
                )
                augments = dict.fromkeys(augments, whole)
            outputs = {
                part: self._buffers[camera, part].empty((count, steps.shape[1], *size, 3))
                for part, steps in requests[0].steps.items()
            }
            present = np.zeros(count, bool)
            for request in requests:
                if camera in self._structure.layouts[request.dataset].cameras:
                    present[request.rows] = True
                    jobs += [
                        (request, slice(start, start + _ROWS_PER_JOB), camera, augments, outputs)
                        for start in range(0, len(request.rows), _ROWS_PER_JOB)
                    ]
            for part, output in outputs.items():
                output[~present] = 0
                batch[part].setdefault("image", {})[camera] = (
                    output[:, 0] if part == "goal" else output
                )
        # A pool for each batch costs little beside decoding, and survives a fork.
        with ThreadPoolExecutor(min(usable_cores(), _MAX_THREADS)) as pool:
            list(pool.map(lambda job: self._fill_rows(*job), jobs))

    def _augment_params(
        self, camera: str, part: str, keys: np.ndarray | None, count: int
    ) -> AugmentParams:
        settings, goal = self._config.augment, self._config.goal
        if keys is None:
            return AugmentParams(augment.centre_crops(settings.centre_scale, count), [None] * count)
        apart = part == "goal" and goal is not None and not goal.aligned
        camera_keys = mixing.fold(keys, np.array([mixing.make_key(camera, apart)]))
        draws = mixing.uniform(camera_keys[:, None], np.arange(augment.DRAWS))
        colours = (
            augment.colour_matrices(settings, draws) if settings.changes_colour else [None] * count
        )
        return AugmentParams(augment.random_crops(settings, draws), colours)

    def _for_device(self, params: AugmentParams, size: tuple[int, int]) -> Batch:
        box = {augment.BOX_KEYS[self._config.resize]: augment.pixel_boxes(params.crops, size)}
        return box | {"colour": params.colours} if self._config.augment.changes_colour else box

    def _fill_rows(
        self,
        request: Request,
        part_of_rows: slice,
        camera: str,
        augments: Mapping[str, AugmentParams],
        outputs: Mapping[str, np.ndarray],
    ) -> None:
        stored = self._structure.layouts[request.dataset].cameras[camera]
        rows = request.rows[part_of_rows]
        decoded: dict[tuple[int, int], np.ndarray] = {}
        for part, all_steps in request.steps.items():
            steps, (crops, colours, is_whole) = all_steps[part_of_rows], augments[part]
            episodes = request.goal_episodes if part == "goal" else None
            owners = np.repeat(
                (request.episodes if episodes is None else episodes)[part_of_rows], steps.shape[1]
            )
            places = list(zip(owners.tolist(), steps.ravel().tolist(), strict=True))
            encoded = request.source.frames(stored.key, owners, steps.ravel())
            boxes: dict[tuple[int, ...], list[list[int]]] = {}
            for index, place in enumerate(places):
                sample, slot = divmod(index, steps.shape[1])
                out = outputs[part][rows[sample], slot]
                if (
                    is_whole
                    and not self._config.image_cache_bytes
                    and frames.decode_into(out, encoded[index], stored.reduction)
                ):
                    continue
                if slot == 0 and len(request.steps) == 1:
                    decoded.clear()  # Its memory is still in the processor's cache for the next.
                if place not in decoded:
                    decoded[place] = self._decode(request, stored, place, encoded[index])
                frame = decoded[place]
                if frame.shape not in boxes:
                    boxes[frame.shape] = augment.pixel_boxes(crops[rows], frame.shape[:2]).tolist()
                frames.crop_into(
                    out,
                    frame,
                    boxes[frame.shape][sample],
                    colours[rows[sample]],
                    self._config.resize,
                )

    def _decode(
        self, request: Request, camera: Camera, place: tuple[int, int], encoded: np.ndarray
    ) -> np.ndarray:
        name = (request.source.fingerprint, camera.key, camera.reduction, *place)
        frame = self.cache.get(name)
        if frame is None:
            frame = frames.decode(encoded, camera.reduction)
            if frame is None:
                raise TrackwayError(
                    f"Dataset '{request.dataset}', episode {request.source.ids[place[0]]}, step "
                    f"{place[1]}: {camera.key} is not an image. Add that episode to `exclude`."
                )
            self.cache.offer(name, frame)
        return frame
