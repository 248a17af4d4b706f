"""Trainers, each run as `python -m train.<name>`, and what they share."""

import trackway  # noqa: F401 - installs the aliases of released module paths
