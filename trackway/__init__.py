"""Trackway: from recorded trajectories to a policy that acts.

Importing this package loads neither TensorFlow, Beam nor JAX. docs/api.md lists the public names.
"""

from __future__ import annotations

import os
import pkgutil
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from trackway import _alias_hook
from trackway.errors import TrackwayError

if TYPE_CHECKING:
    from trackway.data.config import DataConfig
    from trackway.data.loader import Loader
    from trackway.data.open_x.config import open_x
    from trackway.data.processor import Processor
    from trackway.data.sampling.rows import SampleRows
    from trackway.data.storage.bucket import BucketStore
    from trackway.data.storage.stores import (
        CachedStore,
        FsspecStore,
        MmapStore,
        OpenStore,
        ShardStore,
    )
    from trackway.data.stored_episodes import episodes
    from trackway.policies.policy import Policy
    from trackway.registry import (
        register_encoder,
        register_goal_sampler,
        register_head,
        register_network,
    )

__version__ = "0.2.1"

__all__ = [
    "BucketStore",
    "CachedStore",
    "DataConfig",
    "FsspecStore",
    "Loader",
    "MmapStore",
    "Policy",
    "Processor",
    "SampleRows",
    "ShardStore",
    "TrackwayError",
    "episodes",
    "load",
    "load_policy",
    "load_processor",
    "open_x",
    "register_encoder",
    "register_goal_sampler",
    "register_head",
    "register_network",
]

# Imported on first use, so that `trackway --help` does not wait for numba or JAX.
_HOMES = {
    "DataConfig": "trackway.data.config",
    "Loader": "trackway.data.loader",
    "Policy": "trackway.policies.policy",
    "Processor": "trackway.data.processor",
    "SampleRows": "trackway.data.sampling.rows",
    "episodes": "trackway.data.stored_episodes",
    "open_x": "trackway.data.open_x.config",
    **{name: "trackway.data.storage.stores" for name in __all__ if name.endswith("Store")},
    **{name: "trackway.registry" for name in __all__ if name.startswith("register_")},
}

_alias_hook.install()

if not TYPE_CHECKING:  # A type checker would take it that every misspelt name exists.

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'trackway' has no attribute '{name}'")
        return pkgutil.resolve_name(f"{_HOMES[name]}:{name}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


def load(config: DataConfig | Mapping[str, Any], *, open_store: OpenStore | None = None) -> Loader:
    """Open a weighted mixture of RLDS datasets, from which to draw training batches.

    A batch depends only on the data, the config and the step. To resume training, ask for the step
    at which you stopped.

    Args:
        config: A `DataConfig`, or a dict of its keys. Only `datasets` is required. It maps each
            dataset's name to its `path` and `weight`. `n_obs` is the length of the history,
            `n_action` that of the action chunk, and `images` gives each camera's size.
            `help(trackway.DataConfig)` lists every key.
        open_store: A function from a dataset's folder to the `ShardStore` that reads it. By
            default, shards on a disk are mapped into memory, and shards in a bucket are read in
            ranges.

    Returns:
        A `Loader`. Its `batch(step)` gives nested dicts of NumPy arrays, with B = `batch_size`
        rows:

        - `observation/state`: float32 `[B, n_obs, S]`, normalised.
        - `observation/image/<camera>`: uint8 RGB `[B, n_obs, H, W, 3]`, for each camera in
          `images`.
        - `action`: float32 `[B, n_action, A]`, normalised.
        - `action_mask`: `[B, n_action, A]`, false past the episode's last action.
        - `dataset_id`, `episode_id` and `step_id`: `[B]`, which say where each row comes from.

        Settings such as `goal` and `transitions` add further keys.

    Raises:
        TrackwayError: A setting is unknown or invalid, or a dataset cannot be read.

    Examples:
        >>> import trackway
        >>> config = {
        ...     "datasets": {"demos": {"path": "data/demos"}},
        ...     "n_obs": 2,
        ...     "n_action": 16,
        ...     "images": {"wrist": [24, 24]},
        ... }
        >>> batch = trackway.load(config).batch(0)
        >>> batch["observation"]["state"].shape, batch["action"].shape
        ((256, 2, 3), (256, 16, 2))
        >>> batch["observation"]["image"]["wrist"].shape
        (256, 2, 24, 24, 3)
    """
    from trackway.config import parse
    from trackway.data.config import DataConfig
    from trackway.data.loader import open_mixture

    return open_mixture(parse(DataConfig, config), open_store=open_store)


def load_processor(path: str | os.PathLike[str], dataset: str | None = None) -> Processor:
    """Load the transforms that stand between a robot and your own model.

    It needs no JAX, no TensorFlow and no data.

    Args:
        path: A folder that `Loader.save_processor` wrote, a run or a checkpoint. It may be on a
            disk or in a bucket.
        dataset: The dataset whose field names and units to use. Name one after training on a
            mixture.

    Returns:
        A `Processor`. Its `preprocess` turns a raw observation into one row of the loader's
        `batch["observation"]`. Its `postprocess` turns normalised actions `[n_action, A]` into the
        dataset's own units.

    Examples:
        >>> import numpy as np, trackway
        >>> config = {"datasets": {"demos": {"path": "data/demos"}}, "n_obs": 2, "n_action": 16}
        >>> trackway.load(config).save_processor("my_model")
        >>> processor = trackway.load_processor("my_model")
        >>> processor.preprocess({"state": [0.1, 0.2, 0.3]})["state"].shape
        (2, 3)
        >>> processor.postprocess(np.zeros((16, 2))).shape
        (16, 2)
    """
    from trackway.data.processor import load_processor

    return load_processor(path, dataset)


def load_policy(
    path: str | os.PathLike[str],
    dataset: str | None = None,
    execution: Mapping[str, Any] | None = None,
) -> Policy:
    """Load a trained policy, and check that its files are undamaged.

    It needs no TensorFlow and no data.

    Args:
        path: One checkpoint's folder, or a run, which stands for its latest checkpoint. It may be
            on a disk or in a bucket.
        dataset: The dataset whose field names and units to use. Name one after training on a
            mixture.
        execution: How to carry out chunks, such as `{"ensemble": True}`. It replaces all of the
            run's settings: `steps`, `ensemble`, `ensemble_decay` and `denoising_steps`.

    Returns:
        A `Policy`. Its `act` takes one raw observation, and gives one action `[A]` in the dataset's
        units.

    Raises:
        TrackwayError: There is no checkpoint at `path`, or it was edited or damaged.

    Examples:
        >>> import trackway
        >>> policy = trackway.load_policy("runs/first")
        >>> policy.reset(seed=0)
        >>> policy.act({"state": [0.1, 0.2, 0.3]}).shape
        (2,)
    """
    from trackway.policies.checkpoint import load_policy

    return load_policy(path, dataset, execution)
