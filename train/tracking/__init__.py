"""Tracking reference clips in MJX: the model, the clips, the environment and its evaluation."""
