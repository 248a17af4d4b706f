"""`tfds build datasets/aloha_hdf5 --manual_dir RAW`"""

from pipelines.conversion.builder import TrajectoryBuilder


class Builder(TrajectoryBuilder):
    """ALOHA and ACT HDF5 files as RLDS."""
