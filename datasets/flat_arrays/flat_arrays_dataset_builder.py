"""`tfds build datasets/flat_arrays --manual_dir RAW`"""

from pipelines.conversion.builder import TrajectoryBuilder


class Builder(TrajectoryBuilder):
    """Flat arrays in HDF5 or npz as RLDS."""
