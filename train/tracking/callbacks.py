"""A run that tells a user's callbacks what it logs."""

from collections.abc import Mapping, Sequence
from typing import Any

from trackway.config import to_json_data
from trackway.errors import TrackwayError
from trackway.files import AnyPath
from train.distributed import hosts
from train.runs.run import Run
from train.tracking.hooks import CALLBACKS, Callback


class WatchedRun(Run):
    """A `Run` with `callbacks`, built from their settings in the first process alone."""

    def __init__(self, place: AnyPath, config: Any, callbacks: Sequence[Any]) -> None:
        super().__init__(place, config)
        self.callbacks = [_build(settings) for settings in callbacks if hosts.is_first()]

    def log(self, step: int, values: Mapping[str, float]) -> None:
        super().log(step, values)
        for callback in self.callbacks if values else ():
            callback.on_log(step, dict(values))


def _build(settings: Any) -> Callback:
    kind = to_json_data(settings)["kind"]
    callback = CALLBACKS[kind](settings)
    if not isinstance(callback, Callback):
        raise TrackwayError(
            f"The callback '{kind}' is a {type(callback).__name__}. "
            "Make it a subclass of train.tracking.hooks.Callback."
        )
    return callback
