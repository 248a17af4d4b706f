"""`tfds build datasets/maniskill_hdf5 --manual_dir RAW`"""

from pipelines.conversion.builder import TrajectoryBuilder


class Builder(TrajectoryBuilder):
    """ManiSkill trajectories as RLDS."""
