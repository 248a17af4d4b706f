"""One mesh over every device: state is replicated, and batches are split along their rows."""

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from trackway.errors import TrackwayError


class Placement:
    def __init__(self) -> None:
        self.mesh = Mesh(np.array(jax.devices()), ("batch",))
        self.replicated = NamedSharding(self.mesh, PartitionSpec())
        self.by_row = NamedSharding(self.mesh, PartitionSpec("batch"))

    def check_batch_size(self, size: int) -> None:
        devices = self.mesh.size
        if size % devices:
            raise TrackwayError(
                f"data.batch_size {size} does not divide across {devices} devices. "
                f"Use a multiple of {devices}, such as {size + -size % devices}."
            )

    def replicate(self, tree: Any) -> Any:
        return jax.device_put(tree, self.replicated)

    def shard(self, batch: Any) -> Any:
        return jax.device_put(batch, self.by_row)
