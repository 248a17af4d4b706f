"""`tfds build datasets/robomimic_hdf5 --manual_dir RAW`"""

from pipelines.conversion.builder import TrajectoryBuilder


class Builder(TrajectoryBuilder):
    """robomimic, LIBERO and Isaac Lab HDF5 files as RLDS."""
