"""Trackway: from recorded trajectories to a policy that acts.

Importing this package loads neither TensorFlow, Beam nor JAX.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from trackway.errors import TrackwayError

if TYPE_CHECKING:
    from trackway.data.config import DataConfig
    from trackway.data.indexed import IndexedData
    from trackway.data.loader import StreamOnly
    from trackway.policies.policy import Policy

__all__ = ["TrackwayError", "load", "load_policy"]


def load(config: DataConfig | Mapping[str, Any]) -> IndexedData | StreamOnly:
    """Open a weighted mixture of datasets. `load(config).batch(step)` is a pure function."""
    from trackway.config import parse
    from trackway.data.config import DataConfig
    from trackway.data.loader import open_mixture

    return open_mixture(parse(DataConfig, config))


def load_policy(
    path: str | os.PathLike[str],
    dataset: str | None = None,
    execution: Mapping[str, Any] | None = None,
) -> Policy:
    """Load one checkpoint folder, or a run's latest, from a disk or a bucket.

    After training on a mixture, `dataset` names the one whose units the policy should use.
    `execution` replaces the run's settings of that name, such as `{"ensemble": True}`.
    """
    from trackway.policies.checkpoint import load_policy

    return load_policy(path, dataset, execution)
