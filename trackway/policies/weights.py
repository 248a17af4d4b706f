"""Trees of arrays on disk, through Orbax."""

from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from trackway.errors import TrackwayError


def save_tree(folder: Path, tree: Any) -> None:
    # Host arrays carry no device layout, so any number of devices can restore them.
    with _checkpointer() as checkpointer:
        checkpointer.save(folder.resolve(), jax.tree.map(np.asarray, tree))


def restore_tree(folder: Path, like: Any) -> Any:
    """Read host arrays in the structure, shapes and dtypes of `like`, which may be abstract."""
    template = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), like)
    try:
        with _checkpointer() as checkpointer:
            tree = checkpointer.restore(folder.resolve(), template)
        if jax.tree.map(np.shape, tree) != jax.tree.map(np.shape, template):
            raise ValueError("their shapes belong to another network")
    except Exception as error:  # Orbax and TensorStore raise many kinds.
        cause = str(error).splitlines()[0][:200] if str(error) else type(error).__name__
        raise TrackwayError(
            f"The arrays in {folder} cannot be read ({cause}). Copy the whole checkpoint again."
        ) from error
    return tree


def _checkpointer() -> ocp.Checkpointer:
    """For this process alone: state is replicated, so there is no other to wait for."""
    me = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
    handler = ocp.StandardCheckpointHandler(multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)
