"""One mesh over every device: state is replicated, and batches are split along their rows."""

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from trackway.errors import TrackwayError


class Placement:
    def __init__(self, most_per_host: int | None = None) -> None:
        hosts = (jax.local_devices(process_index=n) for n in range(jax.process_count()))
        devices = [device for local in hosts for device in local[:most_per_host]]
        self.mesh = Mesh(np.array(devices), ("batch",))
        self.replicated = NamedSharding(self.mesh, PartitionSpec())
        self.by_row = NamedSharding(self.mesh, PartitionSpec("batch"))

    def check_batch_size(self, size: int, setting: str = "data.batch_size") -> None:
        devices = self.mesh.size
        if size % devices:
            raise TrackwayError(
                f"{setting} {size} does not divide across {devices} devices. "
                f"Use a multiple of {devices}, such as {size + -size % devices}."
            )

    def replicate(self, tree: Any) -> Any:
        """Every process passes the same values."""
        return self._place(tree, self.replicated)

    def shard(self, batch: Any) -> Any:
        """Every process passes its own rows."""
        return self._place(batch, self.by_row)

    def _place(self, tree: Any, sharding: NamedSharding) -> Any:
        if jax.process_count() == 1:
            return jax.device_put(tree, sharding)
        return jax.tree.map(
            lambda leaf: jax.make_array_from_process_local_data(sharding, np.asarray(leaf)), tree
        )
