"""`tfds build datasets/ros_bag --manual_dir RAW --config '{"fps": 20, "observation": ["/topic"]}'`"""

from pipelines.conversion.builder import TrajectoryBuilder


class Builder(TrajectoryBuilder):
    """ROS 1 and ROS 2 recordings as RLDS."""
