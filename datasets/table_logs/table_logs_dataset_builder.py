"""`tfds build datasets/table_logs --manual_dir RAW`"""

from pipelines.conversion.builder import TrajectoryBuilder


class Builder(TrajectoryBuilder):
    """CSV, TSV and Parquet logs as RLDS."""
