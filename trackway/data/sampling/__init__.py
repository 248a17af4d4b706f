"""Decides which steps make a batch."""
