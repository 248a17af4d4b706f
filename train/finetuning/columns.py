"""What each input and output of the cloning network's outer layers stands for.

Another robot, history, chunk or set of cameras moves these about. Matched by meaning, a layer keeps
all that still applies, and nothing that merely has the same size.
"""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from trackway.data.fields.field_spec import FieldSpec
from trackway.data.fields.names import reordering
from trackway.policies.networks.denoisers import MLP_TIME_WIDTH
from trackway.policies.networks.encoders import ImageEncoder
from trackway.policies.spec import PolicySpec
from train.finetuning.parts import Path

Labels = Sequence[Hashable]
Arrays = Mapping[str, np.ndarray]


class Axes(NamedTuple):
    """The labels of a dense layer's inputs and outputs. None where only their number matters."""

    inputs: Labels | None = None
    outputs: Labels | None = None


class Columns:
    """A network's labels, in the order in which `CloningNetwork` joins its features.

    Args:
        spec: The network and its data.
        new: The network that these labels are matched with, which may be `spec` itself.
        cameras: The name in `new` of each camera whose features mean the same there.

    Attributes:
        features: Those that the head reads.
        masks: The state's mask, which is an input after a mixture alone.
    """

    def __init__(self, spec: PolicySpec, new: PolicySpec, cameras: Mapping[str, str]) -> None:
        config, ages = spec.network, range(spec.n_obs)[::-1]
        state, goal, action = (_fields(spec, new, group) for group in ("state", "goal", "action"))
        views = ((("camera", cameras.get(c)), _features(spec, c)) for c in sorted(spec.images))
        seen = [label for view in views for label in _numbered(*view)]
        step = [*state, *seen] if config.image_history else state
        self._axes: dict[Path, Axes] = {("dense",): Axes(step)}
        step = _numbered("dense", config.dense) if config.dense and step else step
        features: list[Any] = [(age, label) for age in ages for label in step]
        features += [("mask", label) for label in state if spec.structure.is_padded]
        features += [("goal", label) for label in goal if spec.goal]
        features += [
            (age, label, gain) for age in ages for label in state for gain in config.magnify
        ]
        features += _numbered("language", config.language_width if spec.instruction_width else 0)
        features += [(0, label) for label in seen if not config.image_history]
        if config.hidden_dims:
            self._axes["trunk", "layer_0"] = Axes(features)
            features = _numbered("trunk", config.hidden_dims[-1])
        chunk = [(time, label) for time in range(spec.n_action) for label in action]
        self._axes |= _head_axes(config.head, features, action, chunk)
        self.features, self.masks = features, [("mask", label) for label in state]

    def axes(self, layer: Path) -> Axes:
        return self._axes.get(layer, Axes())


def carried_over(
    old: Arrays, fresh: Arrays, theirs: Axes, ours: Axes, ones: Labels
) -> tuple[Arrays, bool] | None:
    """A dense layer's arrays, and whether all of them are the old ones. None if none would be.

    New inputs get zeros, so that at first they change nothing. New outputs stay random. Old inputs
    that are gone are dropped, but those in `ones` were always 1, and go into the bias.
    """
    sizes = zip(theirs, ours, old["kernel"].shape, fresh["kernel"].shape, strict=True)
    (old_rows, rows), (old_columns, columns) = (_matched(*axis) for axis in sizes)
    if not (rows and columns):
        return None
    kernel, bias = np.array(fresh["kernel"]), np.array(fresh["bias"])
    kernel[:, columns] = 0
    kernel[np.ix_(rows, columns)] = old["kernel"][np.ix_(old_rows, old_columns)]
    gone = set(ones) - set(ours.inputs or ())
    constant = [row for row, label in enumerate(theirs.inputs or ()) if label in gone]
    bias[columns] = (old["bias"] + old["kernel"][constant].sum(axis=0))[old_columns]
    return {"kernel": kernel, "bias": bias}, (len(rows), len(columns)) == kernel.shape


def _head_axes(head: Any, features: Labels, action: Labels, chunk: Labels) -> dict[Path, Axes]:
    if head.kind in ("l1", "l2", "discrete"):
        bins = _numbered(head.binning, head.bins) if head.kind == "discrete" else [0]
        return {("head", "output"): Axes(features, [(at, bin) for at in chunk for bin in bins])}
    if head.kind not in ("ddpm", "flow"):
        return {}
    if head.denoiser.kind == "unet":
        return {("head", "denoiser", "output"): Axes(None, action)}
    inputs = [*features, *chunk, *_numbered("time", MLP_TIME_WIDTH)]
    return {
        ("head", "denoiser", "input"): Axes(inputs),
        ("head", "denoiser", "output"): Axes(None, chunk),
    }


def _matched(
    theirs: Labels | None, ours: Labels | None, old_size: int, size: int
) -> tuple[list[int], list[int]]:
    """The old and the new places of the labels that both have."""
    theirs, ours = theirs or _numbered("", old_size), ours or _numbered("", size)
    assert (len(theirs), len(ours)) == (old_size, size), "`Columns` must follow `CloningNetwork`."
    places = {label: place for place, label in enumerate(theirs)}
    pairs = [(places[label], place) for place, label in enumerate(ours) if label in places]
    return [old for old, _ in pairs], [new for _, new in pairs]


def _numbered(name: Hashable, width: int) -> list[Any]:
    """With the width, since a part of another width has other features."""
    return [(name, width, number) for number in range(width)]


def _fields(spec: PolicySpec, new: PolicySpec, group: str) -> list[Any]:
    """In a mixture, a field's first columns are those of a robot that has fewer."""
    labels, role = [], "action" if group == "action" else "state"
    for name, width in getattr(spec.structure, group).items():
        theirs, ours = (_variants(s, role, name) for s in (spec, new))
        narrower = getattr(new.structure, group).get(name)
        known = narrower if narrower in [field.width for field in theirs] else width
        places = _new_places(theirs, ours)
        labels += [(role, name, known, places.get(n, n)) for n in range(width)]
    return labels


def _variants(spec: PolicySpec, role: str, name: str) -> list[FieldSpec]:
    """A field as each dataset that has it keeps it."""
    groups = (getattr(layout, role) for layout in spec.structure.layouts.values())
    return [fields[name] for fields in groups if name in fields]


def _new_places(theirs: list[FieldSpec], ours: list[FieldSpec]) -> dict[int, int]:
    """Where each old column has gone, if a new dataset lists an old one's joints in another order."""
    orders = []
    for old, new in itertools.product(theirs, ours):
        if old.width == new.width and (order := reordering(old.batch_names, new.batch_names)):
            cosines = [column + len(order) for column in order] * (new.encoding == "sincos")
            orders.append(order + cosines)
    # Where some pair agrees already, the least order is the one that moves nothing.
    return {old: new for new, old in enumerate(min(orders, default=[]))}


def _features(spec: PolicySpec, camera: str) -> int:
    channels = (2 if camera in spec.structure.depth_cameras else 3) * (1 + spec.has_goal_images)
    frames = np.zeros((1, *spec.images[camera], channels))
    encoder = ImageEncoder(spec.network.encoder)
    return jax.eval_shape(encoder.init_with_output, jax.random.key(0), frames)[0].shape[1]
