"""Flax modules, which touch no files."""
