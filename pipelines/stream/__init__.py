"""The `stream` feed: tf.data over whole episodes, which need no index."""
