"""`tfds build datasets/rlds_tfrecord --manual_dir RAW`"""

from pipelines.conversion.builder import TrajectoryBuilder


class Builder(TrajectoryBuilder):
    """An existing RLDS dataset, resized or with chunks and deltas added."""
