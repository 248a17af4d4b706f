"""Published weights: where they come from, and how they become Trackway's."""
