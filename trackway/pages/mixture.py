"""The page of `trackway mix --html`: the shares, and one batch as the model gets it."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trackway.data.loader import Loader
from trackway.data.sampling.features import Batch
from trackway.pages.page import data_url, histogram, numbers, shortened, write_page
from trackway.trees import flatten

_VALUES, _IMAGE_BYTES, _HISTOGRAMS = 400_000, 6 << 20, 64
_IDS = ("dataset_id", "episode_id", "step_id")
_CAMERA = re.compile(r"(\w+/)?image/|(observation|task)/image_(?!mask/)")
_STATES = ("observation/state", "observation/proprio", "state")  # as each layout names them


def write_mixture_page(
    path: Path, title: str, data: Loader, shares: Sequence[Sequence[str]], batch: Batch, step: int
) -> None:
    """`shares` is a table with a heading. Values are float32 in full, and frames are lossless."""
    flat = {key: np.asarray(values) for key, values in flatten(batch).items()}
    names, size = sorted(data.config.datasets), len(flat["step_id"])
    owners = np.array([names[number] for number in flat["dataset_id"]], object)
    content = {
        "title": title,
        "table": shares,
        "datasets": [[n, data.shares[n], int((owners == n).sum())] for n in data.names],
        "step": step,
        "size": size,
        "arrays": [
            [key, "text" if leaf.dtype == object else f"{leaf.dtype}{list(leaf.shape)}"]
            for key, leaf in flat.items()
        ],
        "fields": _fields(data),
        "histograms": _histograms(data, flat),
        "rows": _rows(data, _without_padding(data, flat), owners),
    }
    write_page(path, f"Trackway: {title}", "mixture.js", content)


def _columns(data: Loader, key: str) -> list[str] | None:
    """The declared name of each column of one of a batch's arrays."""
    structure = data.structure
    widths = {
        **dict.fromkeys(_STATES, structure.state),
        "next_observation/state": structure.state,
        "state_sequence": structure.state,
        "goal/state": structure.goal,
        "value_goal/state": structure.goal,
        "task/proprio": structure.goal,
        "action": structure.action,
        "actions": structure.action,
        "delta": structure.delta,
    }.get(key)
    if widths is None:
        return None
    return [f"{n}[{at}]" if width > 1 else n for n, width in widths.items() for at in range(width)]


def _without_padding(data: Loader, flat: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """openpi's columns past the declared ones are always zeros."""
    return {
        key: leaf if (names := _columns(data, key)) is None else leaf[..., : len(names)]
        for key, leaf in flat.items()
    }


def _pad_mask(flat: Mapping[str, np.ndarray], key: str) -> np.ndarray | None:
    """Octo's mask of an entry of the observation or the task."""
    part, _, name = key.partition("/")
    return flat.get(f"{part}/pad_mask_dict/{name}")


def _is_present(flat: Mapping[str, np.ndarray], camera: str) -> np.ndarray:
    everywhere = np.ones(len(flat[camera]), bool)
    if (mask := _pad_mask(flat, camera)) is not None:
        return mask.reshape(len(mask), -1)[:, -1]
    return flat.get(camera.replace("image/", "image_mask/", 1), everywhere)


def _mask(flat: Mapping[str, np.ndarray], key: str) -> np.ndarray:
    """Which of an array's values are real."""
    mask = np.ones(flat[key].shape, bool)
    if key == "delta":
        return (
            mask & flat["delta_mask"][..., None] & flat.get("delta_state_mask", mask[:, 0])[:, None]
        )
    if key == "action" and "action_pad_mask" in flat:
        return flat["action_pad_mask"] & flat["observation/timestep_pad_mask"][..., None, None]
    if (pad_mask := _pad_mask(flat, key)) is not None:
        return mask & pad_mask[..., None]
    leaf_mask = flat.get(
        "observation/state_mask" if key == "state_sequence" else f"{key}_mask", mask
    )
    return mask & (leaf_mask if leaf_mask.ndim == mask.ndim else leaf_mask[:, None])


def _fields(data: Loader) -> list[list[str]]:
    return [
        [
            dataset,
            f"{group}/{name}",
            spec.key
            + (str(list(spec.columns)) if spec.columns else "")
            + (f": {', '.join(spec.batch_names)}" if spec.batch_names else ""),
            spec.mode,
        ]
        for dataset, layout in data.structure.layouts.items()
        for group, specs in (("state", layout.state), ("action", layout.action))
        for name, spec in specs.items()
    ]


def _histograms(data: Loader, flat: Mapping[str, np.ndarray]) -> list[tuple[str, Any]]:
    histograms = []
    for key in [key for key in ("action", "actions", *_STATES) if key in flat]:
        values, mask = flat[key], _mask(flat, key)
        for at, name in enumerate((_columns(data, key) or [])[: _HISTOGRAMS // 2]):
            histograms.append((f"{key}: {name}", histogram(values[..., at][mask[..., at]])))
    return histograms


def _rows(data: Loader, flat: Mapping[str, np.ndarray], owners: np.ndarray) -> dict[str, Any]:
    """As many as the budgets allow, taking the datasets in turn so that each is seen."""
    cameras = [key for key in flat if _CAMERA.match(key)]
    tables = {key: names for key in flat if (names := _columns(data, key))}
    scalars = [
        k for k, leaf in flat.items() if leaf.ndim == 1 and k not in _IDS and "_mask" not in k
    ]
    masks = {key: _mask(flat, key) for key in tables}
    is_present = {key: _is_present(flat, key) for key in cameras}
    turns = np.zeros(len(owners), int)
    for name in data.names:
        turns[owners == name] = np.arange((owners == name).sum())
    rows, image_bytes = [], 0
    most = max(1, _VALUES // max(1, sum(flat[key][0].size for key in tables)))
    for row in turns.argsort(kind="stable")[:most].tolist():
        if image_bytes > _IMAGE_BYTES:
            break
        frames = {
            key: [
                data_url(one, lossless=True)
                for one in flat[key][row].reshape(-1, *flat[key].shape[-3:])
            ]
            for key in cameras
        }
        image_bytes += sum(len(url) for urls in frames.values() for url in urls)
        rows.append(
            {
                "row": row,
                "dataset": owners[row],
                "episode": int(flat["episode_id"][row]),
                "step": int(flat["step_id"][row]),
                "scalars": [[key, _as_text(flat[key][row])] for key in scalars],
                "cameras": [
                    [key, urls, bool(is_present[key][row])] for key, urls in frames.items()
                ],
                "values": [
                    numbers(flat[key][row].reshape(-1, len(names)), digits=9)
                    for key, names in tables.items()
                ],
                "masked": [np.flatnonzero(~masks[key][row]).tolist() for key in tables],
            }
        )
    return {"tables": list(tables.items()), "shown": sorted(rows, key=lambda shown: shown["row"])}


def _as_text(value: Any) -> str:
    return shortened(value.decode(errors="replace") if isinstance(value, bytes) else str(value))
