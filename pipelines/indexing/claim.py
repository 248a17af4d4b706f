"""Takes the folder that the index goes into, unless it cannot be written or is another dataset's."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from pipelines.conversion.output import Snapshot
from pipelines.indexing.dataset import Dataset, address_of
from pipelines.indexing.publish import numbered_receipts
from pipelines.indexing.work import Record, Work, files_in
from trackway.buckets import as_path
from trackway.data.storage.index import index_name, open_index_file
from trackway.data.storage.scan import is_writable
from trackway.data.storage.schema import INFO_FILE
from trackway.data.storage.split_index import shard_digest
from trackway.data.storage.stores import locate_folder
from trackway.errors import TrackwayError
from trackway.files import AnyPath, exclusive
from trackway.transfers import StoreFailure


def locate_out(dataset: Dataset, out: str | None) -> AnyPath:
    """The folder to write into, which need not exist yet."""
    try:
        path = as_path(dataset.address if out is None else out)
    except TrackwayError as error:
        raise TrackwayError(f"{error} Install it, or give --out a local folder.") from None
    return path.resolve() if isinstance(path, Path) else path


class Claim:
    """Holds the record of OUT, once `taken` has found that this dataset may use the folder."""

    def __init__(self, dataset: Dataset, work: Work) -> None:
        self._dataset, self._work = dataset, work
        self.record = Record()
        # The shards' digests in each index that was made at another address, perhaps of a copy.
        self._inherited: dict[str, list[str]] = {}

    @contextlib.contextmanager
    def taken(self) -> Iterator[None]:
        """For the length of a run. Only a local folder can be locked."""
        work, out = self._work, self._work.out
        with self._writing():
            if Snapshot(out).is_file:
                raise OSError("it is a file")
            if isinstance(out, Path):
                nearest = next(folder for folder in (out, *out.parents) if folder.exists())
                if nearest.is_dir() and not is_writable(nearest):
                    raise OSError(f"{'it' if nearest == out else nearest} is read-only")
                out.mkdir(parents=True, exist_ok=True)
        with exclusive(out) if isinstance(out, Path) else contextlib.nullcontext():
            self._check_owner()
            with self._writing():
                if isinstance(out, Path):  # In a bucket this would try to create the bucket.
                    work.folder.mkdir(exist_ok=True)
                work.write_record(self.record)
                work.tidy()
            yield

    def confirm(self) -> None:
        """Call before publishing. A few records showed a copy, and now every record must."""
        for split, digests in self._inherited.items():
            receipts = numbered_receipts(self._dataset, self._work, split)
            for digest, (_, arrays, _) in zip(digests, receipts, strict=False):
                if shard_digest(arrays) != digest:
                    raise self._occupied()
        self.record.dataset = self._dataset.address

    def _check_owner(self) -> None:
        dataset, out = self._dataset, self._work.out
        is_beside = address_of(out) == dataset.address
        names = {path.name for path in files_in(out)}
        if INFO_FILE in names and not is_beside:
            raise TrackwayError(f"{out} is another dataset's folder. Give --out a new one.")
        self.record = self._work.read_record()
        is_ours = is_beside or self.record.dataset == dataset.address
        readable = locate_folder(str(out))
        for split in (m[1] for name in names if (m := re.fullmatch(r"index-(.+)\.zip", name))):
            path = readable / index_name(split)
            # It refuses a newer format. A damaged index is of no use to anybody.
            if (index := open_index_file(path)) is None or is_ours:
                continue
            count = len(index.shards)
            if len(dataset.tasks.get(split, ())) < max(count, 1):
                raise self._occupied()
            if not dataset.is_indexed_by(path, split, count):
                raise self._occupied()
            self._inherited[split] = index.digests
        if self._inherited:
            self.record.splits = {}  # `confirm` needs every receipt.
            return
        if self.record.dataset and not is_ours:
            raise self._occupied()
        self.record.dataset = dataset.address

    def _occupied(self) -> TrackwayError:
        return TrackwayError(
            f"{self._work.out} holds the index of {self.record.dataset or 'another dataset'}, "
            f"which is not that of {self._dataset.address}. Give --out a new folder, or empty this one."
        )

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each store's client has its own kinds.
            if type(error) is StoreFailure:  # An outage, which another folder would not mend.
                raise
            raise TrackwayError(
                f"The index cannot be written into {self._work.out} ({error}). "
                "Give --out a folder or a bucket that you can write to."
            ) from None
