"""LeRobot v3: rows in Parquet, cameras as their stored frames or as video, and the metadata."""
