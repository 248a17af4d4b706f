"""What every trainer shares: flags, the run folder, metrics, checkpoints, sharding, the loop."""
