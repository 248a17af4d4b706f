"""What every feed knows of a mixture: its structure, statistics and shares."""

import logging
import os
from collections.abc import Callable, Iterable, Mapping

from trackway.data.config import DataConfig
from trackway.data.fields.codec import Codec
from trackway.data.fields.structure import BatchSpec
from trackway.data.sampling.exported import export_statistics
from trackway.data.sampling.mixing import Mixer
from trackway.data.stats.foreign import FormatName
from trackway.data.stats.statistics import STATISTICS_FILE, STATISTICS_VERSION, Statistics
from trackway.data.storage.description import Description, shared_delta_fields
from trackway.data.storage.manifest import Manifest
from trackway.data.storage.schema import Schema
from trackway.errors import TrackwayError
from trackway.files import AnyPath, NewerFormat, fingerprint, read_own_json

log = logging.getLogger(__name__)


class Mixture:
    def __init__(
        self,
        config: DataConfig,
        structure: BatchSpec,
        statistics: dict[str, Statistics],
        sizes: dict[str, int],
        fingerprints: dict[str, str],
        schemas: Mapping[str, Schema],
        total_steps: Callable[[str], int] | None = None,
    ) -> None:
        """`total_steps` counts a dataset's steps in all splits, should the weights need that."""
        self.config = config
        self.structure = structure
        self.statistics = statistics = {
            name: _with_borrowed(statistics, name, config.datasets[name].statistics_of)
            for name in sizes
        }
        self.sizes = sizes  # samples in each dataset's training split
        # Of each dataset's selected training episodes. Equal configs may differ in their dicts' order.
        self.fingerprints = {
            name: " ".join(fingerprint([form, order]) for form in forms.split())
            if (order := structure.unsorted_fields)
            else forms
            for name, forms in fingerprints.items()
        }
        self.schemas = schemas  # as each dataset is after its transform
        self.names = list(sizes)
        self.codecs = {
            name: Codec(structure, name, statistics[name], config.scales) for name in sizes
        }
        self._step_counts = sizes
        if config.weight_by_size == "all_splits" and total_steps:
            self._step_counts = {name: total_steps(name) for name in sizes}
        factors = self._step_counts if config.weight_by_size else dict.fromkeys(sizes, 1)
        weights = {name: config.datasets[name].weight * factors[name] for name in sizes}
        self.mixer = Mixer(sizes, weights, config.seed)
        self.shares = self.mixer.shares

    def save_statistics(
        self, path: str | os.PathLike[str], format: FormatName, dataset: str | None = None
    ) -> None:
        """Write the statistics as the file that Octo, OpenVLA or openpi reads.

        Args:
            path: A `.json` file, or the folder in which it gets that project's usual name.
            format: "octo", "openvla" or "openpi".
            dataset: The only one to write. openpi's file needs this for a mixture.
        """
        if dataset is not None:
            self.check_name(dataset)
        statistics = {dataset: self.statistics[dataset]} if dataset else self.statistics
        export_statistics(path, format, self.config, self.structure, statistics, self._step_counts)

    def check_name(self, dataset: str) -> None:
        if dataset not in self.names:
            raise TrackwayError(
                f"There is no dataset '{dataset}'. Choose from: {', '.join(self.names)}."
            )

    def process_rows(self, process_index: int, process_count: int) -> slice:
        """The rows of each global batch that one process makes."""
        size = self.config.batch_size
        if not 0 <= process_index < process_count:
            raise TrackwayError(
                f"Process {process_index} of {process_count} does not exist. Count from 0."
            )
        if size % process_count:
            raise TrackwayError(
                f"batch_size {size} does not divide across {process_count} processes. "
                f"Use a multiple of {process_count}."
            )
        share = size // process_count
        return slice(process_index * share, (process_index + 1) * share)


def _with_borrowed(
    statistics: Mapping[str, Statistics], name: str, lender: str | None
) -> Statistics:
    """A field that the lender lacks keeps its own statistics."""
    borrower, other = statistics[name], statistics.get(lender or "", {})
    for key in borrower.keys() & other.keys():
        if len(borrower[key]["mean"]) != len(other[key]["mean"]):
            raise TrackwayError(
                f"Dataset '{name}' cannot take the statistics of '{lender}': their {key} differ "
                "in width. Drop `statistics_of`."
            )
    return {key: other.get(key, entry) for key, entry in borrower.items()}


def refuse_empty(name: str, size: int) -> None:
    if size == 0:
        raise TrackwayError(
            f"Dataset '{name}' has no training samples left. "
            "Loosen its `filter`, `exclude`, `edits` or `min_length`, shorten any `sequences`, "
            "or give it weight 0."
        )


def stored_statistics(folder: AnyPath, content: str | None) -> Statistics:
    """The converter's statistics, unless `content` shows that they describe other episodes."""
    path = folder / STATISTICS_FILE
    try:
        stored = read_own_json(path, STATISTICS_VERSION)
        fields = stored.get("fields", {})
        is_whole = stored.get("checksum") in (None, fingerprint(fields))  # 0.1.0 wrote none.
    except (NewerFormat, OSError):
        raise
    except TrackwayError:
        is_whole = False
    if not is_whole:
        log.warning("%s was edited or damaged, so the dataset is measured instead.", path)
        return {}
    return fields if content in (None, stored.get("fingerprint")) else {}


def stored_delta_fields(folders: Iterable[AnyPath]) -> list[str]:
    """The fields whose deltas the datasets store, if they agree."""
    return shared_delta_fields(Description.of(Manifest(folder)) for folder in folders)
