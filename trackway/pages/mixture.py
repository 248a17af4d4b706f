"""The page of `trackway mix --html`: the shares, and one batch as the model gets it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trackway.data.mixture import Mixture
from trackway.data.samples import Batch
from trackway.pages.page import data_url, histogram, numbers, shortened, write_page
from trackway.trees import flatten

_VALUES, _IMAGE_BYTES, _HISTOGRAMS = 400_000, 6 << 20, 64
_IDS = ("dataset_id", "episode_id", "step_id")


def write_mixture_page(
    path: Path, title: str, data: Mixture, shares: Sequence[Sequence[str]], batch: Batch, step: int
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
            [key, "text" if own.dtype == object else f"{own.dtype}{list(own.shape)}"]
            for key, own in flat.items()
        ],
        "fields": _fields(data),
        "histograms": _histograms(data, flat),
        "rows": _rows(data, flat, owners),
    }
    write_page(path, f"Trackway: {title}", "mixture.js", content)


def _columns(data: Mixture, key: str) -> list[str] | None:
    """The declared name of each column of one of a batch's arrays."""
    structure = data.structure
    widths = {
        "observation/state": structure.state,
        "next_observation/state": structure.state,
        "state_sequence": structure.state,
        "goal/state": structure.goal,
        "action": structure.action,
        "delta": structure.delta,
    }.get(key)
    if widths is None:
        return None
    return [f"{n}[{at}]" if width > 1 else n for n, width in widths.items() for at in range(width)]


def _mask(flat: Mapping[str, np.ndarray], key: str) -> np.ndarray:
    """Which of an array's values are real."""
    mask = np.ones(flat[key].shape, bool)
    if key == "delta":
        return (
            mask & flat["delta_mask"][..., None] & flat.get("delta_state_mask", mask[:, 0])[:, None]
        )
    own = flat.get("observation/state_mask" if key == "state_sequence" else f"{key}_mask", mask)
    return mask & (own if own.ndim == mask.ndim else own[:, None])


def _fields(data: Mixture) -> list[list[str]]:
    return [
        [
            dataset,
            f"{group}/{name}",
            slot.key + (str(list(slot.columns)) if slot.columns else ""),
            slot.mode,
        ]
        for dataset, layout in data.structure.layouts.items()
        for group, slots in (("state", layout.state), ("action", layout.action))
        for name, slot in slots.items()
    ]


def _histograms(data: Mixture, flat: Mapping[str, np.ndarray]) -> list[tuple[str, Any]]:
    found = []
    for key in [key for key in ("action", "observation/state") if key in flat]:
        values, mask = flat[key], _mask(flat, key)
        for at, name in enumerate((_columns(data, key) or [])[: _HISTOGRAMS // 2]):
            found.append((f"{key}: {name}", histogram(values[..., at][mask[..., at]])))
    return found


def _rows(data: Mixture, flat: Mapping[str, np.ndarray], owners: np.ndarray) -> dict[str, Any]:
    """As many as the budgets allow, taking the datasets in turn so that each is seen."""
    cameras = [key for key in flat if "/image/" in key]
    tables = {key: names for key in flat if (names := _columns(data, key))}
    scalars = [k for k, own in flat.items() if own.ndim == 1 and k not in _IDS and "_mask" not in k]
    masks = {key: _mask(flat, key) for key in tables}
    everywhere = np.ones(len(owners), bool)
    is_present = {k: flat.get(k.replace("/image/", "/image_mask/"), everywhere) for k in cameras}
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
        image_bytes += sum(len(url) for own in frames.values() for url in own)
        rows.append(
            {
                "row": row,
                "dataset": owners[row],
                "episode": int(flat["episode_id"][row]),
                "step": int(flat["step_id"][row]),
                "scalars": [[key, _as_text(flat[key][row])] for key in scalars],
                "cameras": [[key, own, bool(is_present[key][row])] for key, own in frames.items()],
                "values": [numbers(np.atleast_2d(flat[key][row]), digits=9) for key in tables],
                "masked": [np.flatnonzero(~masks[key][row]).tolist() for key in tables],
            }
        )
    return {"tables": list(tables.items()), "shown": sorted(rows, key=lambda own: own["row"])}


def _as_text(value: Any) -> str:
    return shortened(value.decode(errors="replace") if isinstance(value, bytes) else str(value))
