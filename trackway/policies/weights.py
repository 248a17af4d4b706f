"""Trees of arrays on disk, through Orbax."""

import collections
import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from trackway._alias_hook import stored_keys
from trackway.errors import TrackwayError


def save_tree(folder: Path, tree: Any) -> None:
    # Host arrays carry no device layout, so any number of devices can restore them.
    arrays = _with_stored_keys(jax.tree.map(np.asarray, tree))
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, _checkpointer() as checkpointer:
        # Orbax takes the path for a glob, and under `lr[0.1]` would leave its work unfinished.
        parent = Path(scratch, "parent")
        parent.symlink_to(folder.parent.resolve())
        checkpointer.save(parent / folder.name, arrays)


def restore_tree(folder: Path, like: Any) -> Any:
    """Read host arrays in the structure, shapes and dtypes of `like`, which may be abstract."""
    template = _with_stored_keys(jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), like))
    with _reading(folder) as (checkpointer, path):
        tree = checkpointer.restore(path, template)
        if jax.tree.map(np.shape, tree) != jax.tree.map(np.shape, template):
            raise ValueError("their shapes belong to another network")
    return jax.tree.unflatten(jax.tree.structure(like), jax.tree.leaves(tree))


def check_readable(folder: Path) -> None:
    """All that can be known of arrays that were saved with no checksums."""
    with _reading(folder) as (checkpointer, path):
        described = checkpointer.metadata(path).item_metadata.tree
        template = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), described)
        checkpointer.restore(path, template)


@contextlib.contextmanager
def _reading(folder: Path) -> Iterator[tuple[ocp.Checkpointer, Path]]:
    try:
        with tempfile.TemporaryDirectory() as scratch, _checkpointer() as checkpointer:
            entries = list(folder.resolve().iterdir())
            # Trackway 0.1.0 saved under a name with brackets without this last step of Orbax's.
            if not (folder / "manifest.ocdbt").exists():
                entries += folder.resolve().glob("ocdbt.process_*/*")
            for entry in entries:
                Path(scratch, entry.name).symlink_to(entry)
            yield checkpointer, Path(scratch)
    except Exception as error:  # Orbax and TensorStore raise many kinds.
        cause = str(error).splitlines()[0][:200] if str(error) else type(error).__name__
        raise TrackwayError(
            f"The arrays in {folder} cannot be read ({cause}). Copy the whole checkpoint again."
        ) from error


def _with_stored_keys(tree: Any) -> Any:
    """A named tuple's fields are keys of the checkpoint, which keep the spelling they were released with."""

    def is_renamed(node: Any) -> bool:
        return hasattr(node, "_fields") and stored_keys(type(node)) != node._fields

    def respelt(node: Any) -> Any:
        if not is_renamed(node):
            return node
        stored: Any = collections.namedtuple(type(node).__name__, stored_keys(type(node)))  # type: ignore[misc]
        return stored(*map(_with_stored_keys, node))

    return jax.tree.map(respelt, tree, is_leaf=is_renamed)


def _checkpointer() -> ocp.Checkpointer:
    """For this process alone: state is replicated, so there is no other to wait for."""
    me = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
    handler = ocp.StandardCheckpointHandler(multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)
