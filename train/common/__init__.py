"""What every trainer shares: the loop, its settings and its feeds."""
