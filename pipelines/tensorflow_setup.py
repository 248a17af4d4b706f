"""Imports TensorFlow quietly, and keeps it off the accelerators that JAX needs."""

import contextlib
import functools
import os
from typing import Any

from trackway.extras import require


@functools.cache
def import_tensorflow() -> Any:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # It only prints a notice on tf.data work.
    tf = require("tensorflow", "train")
    for kind in ("GPU", "TPU"):
        # If the program already ran TensorFlow on one, that was its own choice.
        with contextlib.suppress(RuntimeError):
            tf.config.set_visible_devices([], kind)
    return tf
