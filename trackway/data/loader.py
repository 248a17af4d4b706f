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

    A batch is nested dicts of NumPy arrays, in normalised units. `trackway.load` lists its keys and
    shapes. The `stream` feed cannot go to a given step, so there `batch`, `sample` and `trace`
    raise a `TrackwayError`.

    Examples:
        Draw batches:

        >>> import trackway
        >>> data = trackway.load({"datasets": {"demos": {"path": "data/demos"}}, "batch_size": 8})
        >>> batch = data.batch(1000)
        >>> batch["action"].shape
        (8, 1, 2)
        >>> data.batch(1000, process_index=1, process_count=2)["action"].shape
        (4, 1, 2)
        >>> bool((next(data.batches(start_step=1000))["action"] == batch["action"]).all())
        True
        >>> sum(int(held_out["valid"].sum()) for held_out in data.validation("demos"))
        60

        See what the mixture holds:

        >>> data.names, data.sizes, data.shares
        (['demos'], {'demos': 140}, {'demos': 1.0})
        >>> data.config.order, data.structure.state, data.structure.action
        ('global', {'state': 3}, {'action': 2})
        >>> sorted(data.statistics["demos"]["action"])
        ['count', 'max', 'mean', 'min', 'quantiles', 'std']
        >>> print(data.schemas["demos"].steps["observation/wrist"])
        uint8[32, 32, 3]
        >>> data.edits["demos"].episodes
        {}
        >>> list(data.codecs), list(data.fingerprints)
        (['demos'], ['demos'])
        >>> stored, first = data.example("demos")
        >>> stored["observation/state"].shape, first["observation"]["state"].shape
        ((3,), (1, 1, 3))

        Follow a row to its source, and back:

        >>> origin = data.trace(batch, row=5)
        >>> again = data.sample(origin["dataset"], origin["episode_id"], origin["frame"])
        >>> bool((again["action"][0] == batch["action"][5]).all())
        True

        Save what a robot needs:

        >>> data.save_processor("my_model")
        >>> data.save_statistics("norm_stats.json", "openpi")
    """

    @property
    def config(self) -> DataConfig:
        """The settings, with every default filled in."""

    @property
    def names(self) -> list[str]:
        """The names of the datasets that have a positive weight, sorted."""

    @property
    def sizes(self) -> dict[str, int]:
        """The number of training samples in each dataset."""

    @property
    def shares(self) -> dict[str, float]:
        """Each dataset's share of the samples that are drawn. The shares sum to 1."""

    @property
    def structure(self) -> BatchSpec:
        """The width of each field of its `state`, `action`, `delta` and `goal`, in a batch's order."""

    @property
    def statistics(self) -> dict[str, Statistics]:
        """The `count`, `mean`, `std`, `min`, `max` and `quantiles` of each dataset's fields.

        They are JSON data, in the units before normalisation. Supplied statistics have only what
        their file had.
        """

    @property
    def schemas(self) -> Mapping[str, Schema]:
        """The shape and type of each dataset's stored fields, after its `transform`."""

    @property
    def codecs(self) -> dict[str, Codec]:
        """Each dataset's map from stored values to the model's vectors, and back."""

    @property
    def fingerprints(self) -> dict[str, str]:
        """A digest of each dataset's selected training episodes. A resumed run compares it."""

    @property
    def edits(self) -> dict[str, Edits]:
        """Each dataset's edits, as they were when it was opened."""

    def batch(self, step: int, process_index: int = 0, process_count: int = 1) -> Batch:
        """Make the batch of one training step.

        Args:
            step: Any step from 0 on. The same step always gives the same batch.
            process_index: This process's number, from 0.
            process_count: How many processes share the batch. It must divide `batch_size`.

        Returns:
            This process's `batch_size / process_count` rows. The rows of all processes, joined in
            order, are the same batch for any `process_count`.
        """

    def batches(
        self, start_step: int = 0, process_index: int = 0, process_count: int = 1
    ) -> Iterator[Batch]:
        """Iterate over batches, which are made ahead in the background.

        Args:
            start_step: The step of the first batch. On the `stream` feed it only chooses another
                order.
            process_index: This process's number, from 0.
            process_count: How many processes share each batch.

        Returns:
            An endless iterator of `batch(start_step)`, `batch(start_step + 1)` and so on.
        """

    def validation(
        self, dataset: str, process_index: int = 0, process_count: int = 1
    ) -> Iterator[Batch]:
        """Iterate once over a dataset's validation split. Frames are cropped at the centre.

        Args:
            dataset: The dataset's name in the mixture.
            process_index: This process's number, from 0.
            process_count: How many processes share each batch.

        Returns:
            Batches that also have `valid` `[B]`. It is false for the rows that only fill up the
            last batch. A dataset with no validation split gives no batches.
        """

    def sample(self, dataset: str, episode_id: int, step_id: int) -> Batch:
        """Fetch one training sample by its ids. Frames are cropped at the centre.

        Args:
            dataset: The dataset's name in the mixture.
            episode_id: The episode, as in a batch's `episode_id`.
            step_id: The step within it, as in a batch's `step_id`.

        Returns:
            A batch of one row.
        """

    def trace(self, batch: Batch, row: int) -> dict[str, Any]:
        """Find where a row of a batch comes from.

        Args:
            batch: One of this loader's batches.
            row: The row's place in it.

        Returns:
            A dict of its `dataset`, `episode_id`, `frame` and `shard`. `frame` counts steps from
            the episode's start. `metadata` has the episode's own fields, such as `source_file`.
        """

    def example(self, dataset: str) -> tuple[dict[str, np.ndarray], Batch]:
        """Show a dataset's first training step before and after the loader's transforms.

        Args:
            dataset: The dataset's name in the mixture.

        Returns:
            The step's observations by stored key, in the stored units, and the batch of one row
            that they make.
        """

    def save_processor(self, folder: str | os.PathLike[str]) -> None:
        """Save the loader's transforms, so that `trackway.load_processor` can repeat them on a robot.

        Args:
            folder: Where to write `processor.json`. It is made if it does not exist.
        """

    def save_statistics(
        self, path: str | os.PathLike[str], format: FormatName, dataset: str | None = None
    ) -> None:
        """Write the statistics as the file that Octo, OpenVLA or openpi reads.

        Args:
            path: A `.json` file, or a folder. In a folder, the file gets that project's usual name.
            format: `"octo"`, `"openvla"` or `"openpi"`.
            dataset: The only dataset to write. openpi's file needs one for a mixture.
        """


class ReadsInOrder:
    """Refuses the methods of a `Loader` that need an index, and gives its `reason`."""

    reason: str

    def batch(self, step: int, process_index: int = 0, process_count: int = 1) -> NoReturn:
        self._refuse("Batches cannot be made by step")

    def sample(self, dataset: str, episode_id: int, step_id: int) -> NoReturn:
        self._refuse("A sample cannot be fetched by its ids")

    def trace(self, batch: Batch, row: int) -> NoReturn:
        self._refuse("A row cannot be traced to its shard")

    def _refuse(self, what: str) -> NoReturn:
        raise TrackwayError(
            f"{what}, because {self.reason}. Iterate over `data.batches()` or "
            "`pipelines.feed(data)`, or use the `indexed` feed."
        )


def _from_stream(name: str) -> Any:
    return property(operator.attrgetter(f"stream.{name}"), doc=f"As `Loader.{name}`.")


@dataclasses.dataclass(frozen=True)
class StreamOnly(ReadsInOrder):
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
