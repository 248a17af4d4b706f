"""Trees of arrays on disk, through Orbax."""

from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from trackway.errors import TrackwayError


def save_tree(folder: Path, tree: Any) -> None:
    # Host arrays carry no device layout, so any number of devices can restore them.
    with ocp.Checkpointer(ocp.StandardCheckpointHandler()) as checkpointer:
        checkpointer.save(folder.resolve(), jax.tree.map(np.asarray, tree))


def restore_tree(folder: Path, like: Any) -> Any:
    """Read host arrays in the structure, shapes and dtypes of `like`, which may be abstract."""
    template = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), like)
    try:
        with ocp.Checkpointer(ocp.StandardCheckpointHandler()) as checkpointer:
            tree = checkpointer.restore(folder.resolve(), template)
        if jax.tree.map(np.shape, tree) != jax.tree.map(np.shape, template):
            raise ValueError("their shapes belong to another network")
    except Exception as error:  # Orbax and TensorStore raise many kinds.
        cause = str(error).splitlines()[0][:200] if str(error) else type(error).__name__
        raise TrackwayError(
            f"The arrays in {folder} cannot be read ({cause}). Copy the whole checkpoint again."
        ) from error
    return tree
