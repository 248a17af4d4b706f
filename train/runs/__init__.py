"""All that a run writes."""
