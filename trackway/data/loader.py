"""What every feed offers, and the choice between reading by index and streaming."""

import dataclasses
import functools
import logging
import operator
import os
import pkgutil
import re
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn, Protocol, runtime_checkable

import numpy as np

from trackway.buckets import is_remote
from trackway.data.config import DataConfig
from trackway.data.fields.codec import Codec
from trackway.data.fields.structure import BatchSpec
from trackway.data.idle import idle_settings
from trackway.data.indexed import IndexedData
from trackway.data.opening import pin_local_shards
from trackway.data.pins import Pin
from trackway.data.sampling.features import Batch
from trackway.data.stats.foreign import FormatName
from trackway.data.stats.statistics import Statistics
from trackway.data.storage.bucket import NoCredentials
from trackway.data.storage.edits import Edits
from trackway.data.storage.scan import CannotIndex, NotIndexed
from trackway.data.storage.schema import Schema
from trackway.data.storage.stores import OpenStore
from trackway.errors import TrackwayError

log = logging.getLogger(__name__)

# The one reference from `trackway` up to `pipelines`, which is where TensorFlow may be imported.
STREAM_FEED = "pipelines.stream.data:StreamData"


@runtime_checkable
class Loader(Protocol):
    """A mixture of datasets, as `trackway.load` returns it for any feed.

    What a feed cannot do raises a `TrackwayError` with the reason. A batch is nested dicts of NumPy
    arrays, in normalised units; docs/loading.md has its keys and shapes.
    """

    @property
    def config(self) -> DataConfig:
        """The settings, with every default filled in."""

    @property
    def names(self) -> list[str]:
        """The datasets that have a positive weight, sorted."""

    @property
    def sizes(self) -> dict[str, int]:
        """The number of training samples in each dataset."""

    @property
    def shares(self) -> dict[str, float]:
        """Each dataset's share of the samples drawn. They sum to 1."""

    @property
    def structure(self) -> BatchSpec:
        """The width of each field of the state, the action, the deltas and the goal."""

    @property
    def statistics(self) -> dict[str, Statistics]:
        """For each dataset and field: count, mean, std, min, max and quantiles, as JSON data.

        Supplied statistics have only what their file had.
        """

    @property
    def schemas(self) -> Mapping[str, Schema]:
        """Each dataset's stored fields, after its `transform`."""

    @property
    def codecs(self) -> dict[str, Codec]:
        """Each dataset's map from stored values to model vectors, and back."""

    @property
    def fingerprints(self) -> dict[str, str]:
        """A digest of each dataset's selected training episodes, which a resumed run compares."""

    @property
    def edits(self) -> dict[str, Edits]:
        """Each dataset's edits, as they were when it was opened."""

    def batch(self, step: int, process_index: int = 0, process_count: int = 1) -> Batch:
        """One process's rows of the global batch for `step`. The `stream` feed raises."""

    def batches(
        self, start_step: int = 0, process_index: int = 0, process_count: int = 1
    ) -> Iterator[Batch]:
        """Endless batches, made ahead. On `stream`, `start_step` gives another order, not a place."""

    def validation(
        self, dataset: str, process_index: int = 0, process_count: int = 1
    ) -> Iterator[Batch]:
        """Each sample of a dataset's validation split once. Rows that fill up have `valid` false."""

    def sample(self, dataset: str, episode_id: int, step_id: int) -> Batch:
        """A batch of the one training sample with these ids. The `stream` feed raises."""

    def trace(self, batch: Batch, row: int) -> dict[str, Any]:
        """A row's `dataset`, `episode_id`, `frame`, `shard` and `metadata`. `stream` raises."""

    def example(self, dataset: str) -> tuple[dict[str, np.ndarray], Batch]:
        """The first training step: its stored fields by key, and the batch of one that it makes."""

    def save_processor(self, folder: str | os.PathLike[str]) -> None:
        """Write `folder/processor.json`, from which `trackway.load_processor` repeats the transforms."""

    def save_statistics(
        self, path: str | os.PathLike[str], format: FormatName, dataset: str | None = None
    ) -> None:
        """Write the statistics as the file that Octo, OpenVLA or openpi reads.

        Args:
            path: A `.json` file, or the folder in which it gets that project's usual name.
            format: "octo", "openvla" or "openpi".
            dataset: The only one to write. openpi's file needs this for a mixture.
        """


def _from_stream(name: str) -> Any:
    return property(operator.attrgetter(f"stream.{name}"), doc=f"As `Loader.{name}`.")


@dataclasses.dataclass(frozen=True)
class StreamOnly:
    """A `Loader` that only TensorFlow can read, in order. It opens the data when first asked."""

    config: DataConfig
    reason: str
    saved_statistics: dict[str, Statistics] | None = None
    saved_pin: Pin = dataclasses.field(default_factory=Pin)

    @functools.cached_property
    def stream(self) -> Any:
        feed = pkgutil.resolve_name(STREAM_FEED)
        return feed(self.config, self.saved_statistics, self.saved_pin)

    def __getstate__(self) -> dict[str, Any]:
        """A copy that opened the data for itself might find other shards or statistics."""
        return self.__dict__ | {"stream": self.stream}

    names, sizes, shares = map(_from_stream, ("names", "sizes", "shares"))
    structure, statistics, schemas = map(_from_stream, ("structure", "statistics", "schemas"))
    codecs, fingerprints, edits = map(_from_stream, ("codecs", "fingerprints", "edits"))
    batches, validation, episodes = map(_from_stream, ("batches", "validation", "episodes"))
    example, save_processor, pin = map(_from_stream, ("example", "save_processor", "pin"))
    save_statistics = _from_stream("save_statistics")

    def batch(self, step: int, process_index: int = 0, process_count: int = 1) -> NoReturn:
        raise needs_index("Batches cannot be made by step", self.reason)

    def sample(self, dataset: str, episode_id: int, step_id: int) -> NoReturn:
        raise needs_index("A sample cannot be fetched by its ids", self.reason)

    def trace(self, batch: Batch, row: int) -> NoReturn:
        raise needs_index("A row cannot be traced to its shard", self.reason)


def needs_index(what: str, reason: str) -> TrackwayError:
    return TrackwayError(
        f"{what}, because {reason}. Iterate over `data.batches()` or `pipelines.feed(data)`, "
        "or use the `indexed` feed."
    )


def open_mixture(
    config: DataConfig,
    statistics: dict[str, Statistics] | None = None,
    open_store: OpenStore | None = None,
    pin: Pin | None = None,
) -> Loader:
    _report_idle(idle_settings(config, has_store=open_store is not None))
    if config.feed == "stream":
        if open_store:
            raise TrackwayError("The `stream` feed reads through TensorFlow. Drop `open_store`.")
        reason = "the config asks for the `stream` feed"
        return StreamOnly(config, reason, statistics, pin or pin_local_shards(config))
    try:
        return IndexedData(config, statistics, open_store, pin)
    except (CannotIndex, NoCredentials) as error:
        _check_may_stream(config, error, is_bound=bool(open_store or (pin and pin.datasets)))
        reason = str(error).removesuffix(".")
        log.warning("Falling back to the `stream` feed, which cannot resume exactly: %s.", reason)
        config = dataclasses.replace(config, feed="stream")
        return StreamOnly(config, reason, statistics, pin or pin_local_shards(config))


def _report_idle(reasons: Mapping[str, str]) -> None:
    """A setting that many datasets share gets one line."""
    alike: dict[tuple[str, str], list[str]] = {}
    for key, reason in reasons.items():
        alike.setdefault((re.sub(r"^datasets\..*\.", "datasets.*.", key), reason), []).append(key)
    for (pattern, reason), keys in alike.items():
        log.warning("`%s` does nothing %s.", keys[0] if len(keys) == 1 else pattern, reason)


def _check_may_stream(config: DataConfig, error: TrackwayError, is_bound: bool) -> None:
    """`stream` needs no index, and has TensorFlow's further ways to Google's credentials."""
    paths = [dataset.path for dataset in config.active_datasets().values()]
    is_on_s3 = any(path.startswith("s3") and is_remote(path) for path in paths)
    may_stream = not (is_bound or config.order or config.feed == "device")
    # Unindexed data on GCS streams unasked only because it did in the first release.
    if may_stream and not (is_on_s3 and isinstance(error, NoCredentials | NotIndexed)):
        return
    if isinstance(error, NoCredentials):
        raise error
    if isinstance(error, NotIndexed):
        other_way = ' Or read it in order, with `"feed": "stream"`.' * may_stream
        raise TrackwayError(f"{error}.{other_way}") from None
    raise TrackwayError(
        f"The `{config.feed}` feed needs an index, but {error}. Use `stream`."
    ) from None
