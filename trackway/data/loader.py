"""Opens a mixture by index, or leaves it to the `stream` feed."""

import dataclasses
import logging
from typing import Any

from trackway.data.config import DataConfig
from trackway.data.indexed import IndexedData
from trackway.data.scan import CannotIndex
from trackway.data.statistics import Statistics
from trackway.errors import TrackwayError

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class StreamOnly:
    """A mixture that only TensorFlow can read, in order. `pipelines.feed` takes it."""

    config: DataConfig
    reason: str

    def batch(self, step: int, process_index: int = 0, process_count: int = 1) -> Any:
        raise TrackwayError(
            f"Batches cannot be made by step, because {self.reason}. "
            "Iterate over `pipelines.feed(data)`."
        )


def open_mixture(
    config: DataConfig, statistics: dict[str, Statistics] | None = None
) -> IndexedData | StreamOnly:
    if config.feed == "stream":
        return StreamOnly(config, "the config asks for the `stream` feed")
    try:
        return IndexedData(config, statistics)
    except CannotIndex as error:
        if config.feed == "device":
            raise TrackwayError(
                f"The `device` feed needs an index, but {error}. Use `stream`."
            ) from None
        log.warning("Falling back to the `stream` feed, which cannot resume exactly: %s.", error)
        return StreamOnly(dataclasses.replace(config, feed="stream"), str(error))
