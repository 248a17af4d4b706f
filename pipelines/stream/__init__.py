"""The `stream` feed: pure-graph tf.data over whole episodes, read through `tf.io.gfile`."""
