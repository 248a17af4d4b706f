"""OGBench npz: T + 1 rows for each episode, with `terminals` marking the last and nothing more."""

import dataclasses
import functools
from collections.abc import Iterator

import numpy as np

from pipelines.sources import BadSource, Entry, flat
from pipelines.sources.notes import Notes
from pipelines.sources.npz import Member, npz_contents
from trackway.files import AnyPath

_REQUIRED = {"observations", "actions", "terminals"}
_MADE_BY_THE_LOADER = {"valids", "masks", "next_observations", "rewards"}
_OF_OTHER_FORMATS = {"reward", "rewards", "next_obs", "next_observations", "timeouts"}


class OgbenchReader(flat.FlatReader):
    patterns = ("*.npz",)

    @classmethod
    def companions(cls, path: AnyPath) -> list[AnyPath]:
        return [path.with_name(f"{path.stem}-val.npz")]

    @functools.cached_property
    def _contents(self) -> tuple[dict[str, Member], Notes]:
        return npz_contents(self.path, self.resources)

    def recognises(self) -> bool:
        arrays = self._contents[0]
        names = arrays.keys()
        if not names >= _REQUIRED or arrays["observations"].shape[0] > arrays["actions"].shape[0]:
            return False
        # With `valids` it is the loader's output, which `describe` refuses with the reason.
        return "valids" in names or not names & (_OF_OTHER_FORMATS | flat.LOGGERS_FLAGS)

    def describe(self) -> flat.Table:
        arrays, notes = self._contents
        if missing := _REQUIRED - arrays.keys():
            raise BadSource(
                "OGBench files have it, and this does not. Choose another format", min(missing)
            )
        if made := _MADE_BY_THE_LOADER & arrays.keys():
            raise BadSource(
                "OGBench's loader makes it, and moves `terminals` too, so this is its output saved "
                "again. Convert the original file",
                min(made),
            )
        rows = arrays["actions"].shape[0]
        boundaries = flat.flagged_rows(arrays, "terminals", rows)
        if (np.diff(boundaries) == 1).any():
            raise BadSource(
                "It flags two rows in a row, as the loader's compact output does. Convert the original file",
                "terminals",
            )
        ends, _ = flat.find_ends(
            rows, boundaries[:0], boundaries, flat.BoundaryOptions(), self.warnings
        )
        observation = flat.group(arrays, "observations")
        return flat.Table(
            arrays,
            observation,
            ends,
            "actions",
            last_row_is_final=True,
            used=("terminals",),
            notes=notes,
        )

    def entries(self) -> Iterator[Entry]:
        split = "val" if self.path.stem.endswith("-val") else "train"
        return (dataclasses.replace(entry, split=split) for entry in super().entries())
