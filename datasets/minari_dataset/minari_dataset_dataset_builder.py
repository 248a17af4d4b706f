"""`tfds build datasets/minari_dataset --manual_dir RAW`"""

from pipelines.conversion.builder import TrajectoryBuilder


class Builder(TrajectoryBuilder):
    """Minari datasets, in HDF5 or Arrow, as RLDS."""
