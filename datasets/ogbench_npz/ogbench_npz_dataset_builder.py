"""`tfds build datasets/ogbench_npz --manual_dir RAW`"""

from pipelines.conversion.builder import TrajectoryBuilder


class Builder(TrajectoryBuilder):
    """OGBench's npz files as RLDS."""
