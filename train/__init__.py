"""Trainers, each run as `python -m train.<name>`, and what they share."""
