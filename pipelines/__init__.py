"""The Beam conversion, the tf.data feeds and the `trackway` command.

Beam and TensorFlow load only when a function here needs them.
"""

from pipelines.feeds import batches, feed, open_data

__all__ = ["batches", "feed", "open_data"]
