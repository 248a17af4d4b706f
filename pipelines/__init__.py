"""The Beam conversion, the tf.data feeds and the `trackway` command.

Beam and TensorFlow load only when a function here needs them.
"""

import trackway  # noqa: F401 - first, because it installs the aliases of released names

# isort: split
from pipelines.feeds import batches, feed, open_data

__all__ = ["batches", "feed", "open_data"]
