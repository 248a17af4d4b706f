"""TensorFlow under the NumPy names that the shared sample arithmetic uses."""

from types import SimpleNamespace

from pipelines.tensorflow_setup import import_tensorflow

tf = import_tensorflow()

xp = SimpleNamespace(
    arange=lambda start, stop: tf.range(start, stop, dtype=tf.int64),
    arctan2=tf.atan2,
    asarray=lambda values: tf.cast(values, tf.int64),
    astype=tf.cast,
    concatenate=tf.concat,
    ceil=tf.math.ceil,
    flatnonzero=lambda flags: tf.where(flags)[:, 0],
    log=tf.math.log,
    log1p=tf.math.log1p,
    sum=tf.reduce_sum,
    take=tf.gather,
    **{
        name: getattr(tf, name)
        for name in (
            *("cos", "exp", "float32", "floor", "int32", "maximum", "minimum"),
            *("abs", "int64", "sin", "sqrt", "stack", "where", "zeros_like"),
            *("cumsum", "float64", "ones_like"),
        )
    },
)
