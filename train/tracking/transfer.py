"""Starting a tracking run from another run's networks and statistics."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from trackway import checkpoints
from trackway.config import to_json_data
from trackway.data.fields.codec import state_key
from trackway.errors import TrackwayError
from trackway.policies.checkpoint import load_policy
from trackway.policies.networks.intention import PROPRIOCEPTION, IntentionConfig, TrackingNetwork
from train.tracking.moments import Moments


def transferred(
    place: str, fresh: Any, sizes: Mapping[str, int], decoder_is_frozen: bool
) -> tuple[Any, dict[str, Moments]]:
    """The weights to start from, and the moments of the observations that kept their `sizes`.

    A frozen decoder needs only its own parts to fit. Whatever else fits is kept too.
    """
    with checkpoints.open_checkpoint(place) as checkpoint, checkpoints.naming_earlier(place):
        old = load_policy(checkpoint)
    if not isinstance(old.spec.build_network(), TrackingNetwork):
        raise TrackwayError(f"{place} holds no tracking policy. Give a run of train.ppo.")
    if decoder_is_frozen and "decoder" not in fresh:
        raise TrackwayError(
            "The network has no part named `decoder` to freeze, as that of "
            f"'{IntentionConfig.kind}' has. Name one so, or set freeze_decoder=false."
        )
    shapes = [jax.tree.map(jnp.shape, params) for params in (old.params, fresh)]
    fitting = {name for name in fresh if shapes[0].get(name) == shapes[1][name]}
    observed, needed = old.spec.structure.state, {"decoder"} if decoder_is_frozen else set(fresh)
    same = [name for name, size in sizes.items() if observed[name] == size]
    if not (fitting >= needed and PROPRIOCEPTION in same):
        raise TrackwayError(
            f"{place} does not fit: it has {to_json_data(old.spec.network)}, observes {observed} and has "
            f"{old.spec.structure.action['action']} actuators. Use its model and its `network`."
        )
    kept = fitting - {"encoder"} if decoder_is_frozen else fitting
    params = fresh | {name: jax.tree.map(jnp.copy, old.params[name]) for name in kept}
    return params, {name: Moments.from_statistics(old.statistics[state_key(name)]) for name in same}
