"""`tfds build datasets/diffusion_policy_zarr --manual_dir RAW`"""

from pipelines.conversion.builder import TrajectoryBuilder


class Builder(TrajectoryBuilder):
    """Diffusion Policy's zarr replay buffers as RLDS."""
