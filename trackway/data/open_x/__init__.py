"""Open X-Embodiment: its datasets and mixtures as tables, and the loader config that they make."""
