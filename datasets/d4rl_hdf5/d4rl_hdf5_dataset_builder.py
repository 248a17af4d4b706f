"""`tfds build datasets/d4rl_hdf5 --manual_dir RAW`"""

from pipelines.conversion.builder import TrajectoryBuilder


class Builder(TrajectoryBuilder):
    """D4RL-style HDF5 files as RLDS."""
