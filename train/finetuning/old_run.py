"""The run that `--init` names, and which of its weights fit a new network."""

import logging
from typing import Any

import jax
import numpy as np

from trackway import checkpoints
from trackway.config import parse
from trackway.errors import TrackwayError
from trackway.policies import checkpoint
from trackway.policies.pretrained.text import TextEncoder, TextEncoderConfig
from trackway.policies.spec import PolicySpec
from train.finetuning.columns import Axes, Columns, carried_over
from train.finetuning.config import InitConfig
from train.finetuning.parts import ENCODER, Layers, Path, layers_of, select

log = logging.getLogger("trackway.train")

_HEADS = ("l1", "l2", "discrete", "ddpm", "flow")


class OldRun:
    """What a new run may take from a checkpoint.

    Attributes:
        step: The checkpoint's name.
        text_encoder: Its own, if that is the one that the new run asks for.
    """

    def __init__(self, place: str, text_encoder: TextEncoderConfig) -> None:
        self.text_encoder: TextEncoder | None = None
        with checkpoints.open_checkpoint(place) as folder, checkpoints.naming_earlier(place):
            checkpoints.verify_checksums(folder, checkpoints.POLICY_PARTS)
            self.step, self._spec = folder.name, checkpoint.read_spec(folder)
            self._layers = layers_of(checkpoint.read_params(folder, self._spec), self._spec)
            if self._spec.instruction_width:
                saved = checkpoints.read_config(folder)["text_encoder"]
                if parse(TextEncoderConfig, saved) == text_encoder:
                    self.text_encoder = checkpoint.read_text_encoder(folder, remembered=None)

    def fitting_layers(
        self, layers: Layers, spec: PolicySpec, init: InitConfig
    ) -> tuple[Layers, set[Path]]:
        """Those of `layers` that get old weights, and which of these also keep new ones."""
        if spec.network.kind != self._spec.network.kind:
            raise TrackwayError(
                f"{init.run} has the network '{self._spec.network.kind}', and this run has "
                f"'{spec.network.kind}'. Give --init a run of the same kind."
            )
        names = layers.keys() - select(layers, init.reset, "init.reset")
        loaded, partly = {}, set()
        for name, (old, theirs, ours, ones) in self._counterparts(names, spec).items():
            fresh = {path[-1]: array for path, array in layers[name].items()}
            if ours != Axes():
                match = carried_over(old, fresh, theirs, ours, ones)
            else:
                fits = jax.tree.map(np.shape, old) == jax.tree.map(np.shape, fresh)
                match = (old, True) if fits else None
            if match:
                arrays, is_whole = match
                loaded[name] = {path: arrays[path[-1]] for path in layers[name]}
                if not is_whole:
                    partly.add(name)
        if not loaded:
            raise TrackwayError(
                f"No part of {init.run} fits this network. Use that run's `network` settings, as "
                "--init does when there is no --config."
            )
        return loaded, partly

    def _counterparts(
        self, names: set[Path], spec: PolicySpec
    ) -> dict[Path, tuple[Any, Axes, Axes, Any]]:
        """Each layer's old arrays, its old and new axes, and the old inputs that would be 1."""

        def arrays(name: Path) -> dict[str, Any]:
            return {path[-1]: array for path, array in self._layers[name].items()}

        if not spec.head_kind:  # A user's own network, of which only the shapes are known.
            return {
                name: (arrays(name), Axes(), Axes(), ()) for name in names & self._layers.keys()
            }
        other = self._other_in_kind(spec)
        cameras = {} if ENCODER in other else _paired_cameras(spec, self._spec)
        theirs = Columns(self._spec, spec, {old: new for new, old in cameras.items()})
        ours = Columns(spec, spec, {name: name for name in spec.images})
        counterparts = {}
        for name in names:
            old = (ENCODER, cameras.get(name[1], ""), *name[2:]) if name[0] == ENCODER else name
            # A U-Net's FiLM layers read the features, and so may any of a user's head.
            reads_features = name[0] == "head" and (
                name[-1] == "film" or spec.head_kind not in _HEADS
            )
            is_stale = name[0] in other or (reads_features and theirs.features != ours.features)
            if old in self._layers and not is_stale:
                counterparts[name] = arrays(old), theirs.axes(old), ours.axes(name), ours.masks
        return counterparts

    def _other_in_kind(self, spec: PolicySpec) -> set[str]:
        """The parts whose old weights mean something else, even where they have the same shapes."""
        networks = spec.network, self._spec.network
        heads = {network.head.kind for network in networks}
        encoders = {
            tuple(getattr(network.encoder, key, None) for key in ("kind", "weights", "revision"))
            for network in networks
        }
        differs = {
            "head": len(heads) > 1 and heads != {"l1", "l2"},
            ENCODER: len(encoders) > 1,
            "language": self.text_encoder is None,
        }
        return {part for part, is_other in differs.items() if is_other}


def _paired_cameras(spec: PolicySpec, old: PolicySpec) -> dict[str, str]:
    """Each camera's namesake in the old run. Those left over pair up in order, depth with depth."""
    pairs: dict[str, str] = {}
    for is_depth in (False, True):
        ours, theirs = (
            {name for name in s.images if (name in s.structure.depth_cameras) == is_depth}
            for s in (spec, old)
        )
        renamed = dict(zip(sorted(ours - theirs), sorted(theirs - ours), strict=False))
        for camera, old_camera in renamed.items():
            log.info("Camera '%s' starts from the encoder of '%s'.", camera, old_camera)
        pairs |= {name: name for name in ours & theirs} | renamed
    return pairs
