"""Several processes training one run, through `jax.distributed`. The first one does the writing."""

import contextlib
import logging
import os
import sys
import traceback
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from trackway.errors import TrackwayError


@contextlib.contextmanager
def joined(coordinator: str | None, count: int | None, index: int | None) -> Iterator[None]:
    """Join the other processes. The coordinator "auto" lets JAX detect a cluster."""
    is_set = [value is not None for value in (coordinator, count, index)]
    if not any(is_set):
        _start_backend()
        yield
        return
    if coordinator != "auto" and not (all(is_set) and 0 <= (index or 0) < (count or 0)):
        raise TrackwayError(
            "Give --coordinator HOST:PORT, --process-count N, and a --process-index from 0 to N-1."
        )
    _initialize(coordinator or "auto", count, index)
    _start_backend()
    if not is_first():
        logging.getLogger("trackway").setLevel(logging.WARNING)
    try:
        yield
    except Exception as error:
        if isinstance(error, jax.errors.JaxRuntimeError) or "Gloo" in str(error):
            cause = str(error).splitlines()[0][:300]
            message = f"A process was lost or failed ({cause}). Start them all again to resume."
        elif isinstance(error, TrackwayError | OSError):
            message = " ".join(str(error).splitlines())
        else:
            message = traceback.format_exc()
        print(f"error: {message}", file=sys.stderr, flush=True)
        os._exit(1)  # An ordinary exit would wait minutes for the others.


def is_first() -> bool:
    return jax.process_index() == 0


def gather(value: Any) -> np.ndarray:
    """Every process's `value`, stacked. All must call it, so it is also where they meet."""
    if jax.process_count() == 1:
        return np.asarray(value)[None]
    return multihost_utils.process_allgather(np.asarray(value))


@contextlib.contextmanager
def first_goes_first() -> Iterator[None]:
    """The others enter once the first process has left, and find what it made."""
    if not is_first():
        gather(0)
    yield
    if is_first():
        gather(0)


def _start_backend() -> None:
    try:
        jax.devices()
    except RuntimeError as error:
        raise TrackwayError(
            f"JAX cannot start its devices: {error} Check the driver with `nvidia-smi`, and that the "
            "extra cuda12 or cuda13 fits it. To train on the CPU, set JAX_PLATFORMS=cpu."
        ) from None


def _initialize(coordinator: str, count: int | None, index: int | None) -> None:
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    # JAX's own SIGTERM handler would keep the process alive without saving.
    jax.config.update("jax_enable_preemption_service", False)
    options: dict[str, Any] = {}
    if coordinator != "auto":
        options = {"coordinator_address": coordinator, "cluster_detection_method": "deactivate"}
        if coordinator.rpartition(":")[0] in ("localhost", "127.0.0.1", "[::1]"):
            options["coordinator_bind_address"] = coordinator
    try:
        jax.distributed.initialize(num_processes=count, process_id=index, **options)
    except (RuntimeError, ValueError) as error:
        raise TrackwayError(
            f"The processes cannot meet at {coordinator}: {str(error).splitlines()[0]} "
            "Check --coordinator, --process-count and --process-index."
        ) from None
