"""`tfds build datasets/lerobot_dataset --manual_dir RAW`"""

from pipelines.conversion.builder import TrajectoryBuilder


class Builder(TrajectoryBuilder):
    """LeRobot v2.0, v2.1 and v3.0 datasets as RLDS."""
