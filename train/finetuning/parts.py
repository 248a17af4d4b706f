"""A network's parts, by the dotted names that settings and logs use, such as `encoder.wrist.backbone`."""

import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from flax import traverse_util

from trackway.errors import TrackwayError
from trackway.policies.spec import PolicySpec

Path = tuple[str, ...]
# Each layer's name, and its arrays by their paths in the network's parameters.
Layers = dict[Path, dict[Path, Any]]

ENCODER = "encoder"


def layers_of(params: Any, spec: PolicySpec) -> Layers:
    """An encoder goes by its camera's name, since its number depends on the other cameras."""
    cameras, layers = sorted(spec.images), Layers()
    for path, array in traverse_util.flatten_dict(params).items():
        name = path[:-1] or path
        if spec.head_kind and (number := re.fullmatch(r"encoder_(\d+)", name[0])):
            name = (ENCODER, cameras[int(number[1])], *name[1:])
        layers.setdefault(name, {})[path] = array
    return layers


def params_of(layers: Layers) -> dict[str, Any]:
    arrays = {path: array for layer in layers.values() for path, array in layer.items()}
    return traverse_util.unflatten_dict(arrays)


def select(layers: Collection[Path], parts: Sequence[str], setting: str) -> set[Path]:
    """The layers of the named parts. A part that the network lacks is refused."""
    selected = set()
    for part in parts:
        if not (inside := {name for name in layers if f"{'.'.join(name)}.".startswith(f"{part}.")}):
            depths = (1, 2, 3)
            known = {".".join(n[:d]) for n in layers for d in depths if d < 3 or n[0] == ENCODER}
            raise TrackwayError(
                f"`{setting}` names '{part}', which is no part of the network. "
                f"Choose from: {', '.join(sorted(known))}."
            )
        selected |= inside
    return selected


def summary(some: Iterable[Path], layers: Collection[Path]) -> str:
    """The fewest part names that cover `some` of the `layers`, and no others."""
    some = set(some)
    split = {name[:depth] for name in set(layers) - some for depth in range(1, len(name) + 1)}
    shortest = (
        next((name[:depth] for depth in range(1, len(name)) if name[:depth] not in split), name)
        for name in some
    )
    return ", ".join(sorted(set(map(".".join, shortest)))) or "nothing"
