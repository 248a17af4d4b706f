"""Episodes read as whole records, which needs no index."""

import itertools
import threading

import numpy as np

from trackway.data.storage import examples, records
from trackway.data.storage.examples import Column
from trackway.data.storage.indexer import EpisodeLocator, indexed_lists, string_keys
from trackway.data.storage.scan import miscounted_shard, missing_shard
from trackway.data.storage.schema import Schema, Shard
from trackway.files import AnyPath


class RecordParser:
    def __init__(self, schema: Schema) -> None:
        self.locator, self.lists = EpisodeLocator(schema), indexed_lists(schema)
        self.string_keys = string_keys(schema)


class WholeRecord:
    """One episode in memory. A list is decoded when it is asked for."""

    def __init__(self, parser: RecordParser, record: bytes, fallback_id: int) -> None:
        self._parser, self._record = parser, record
        located = parser.locator.locate(record, fallback_id)
        self.spans, self._strings, self.length, self.id, self.has_filler = located

    def whole_list(self, name: str) -> Column:
        """As `examples.decode_column`. A step field's name starts with `steps/`."""
        return examples.decode_column(self._record, self.spans[name], self._parser.lists[name])

    def frames(self, key: str, steps: np.ndarray) -> list[np.ndarray]:
        """Still encoded."""
        data = np.frombuffer(self._record, np.uint8)
        places = self._strings[steps, self._parser.string_keys.index(key)]
        return [data[at : at + size] for at, size in places.tolist()]


class ShardRecords:
    """A shard's records by number. Each is found from the one before it, and then remembered."""

    def __init__(self, folder: AnyPath, shard: Shard) -> None:
        self.path, self._count = folder / shard.name, shard.episodes
        self._places: list[tuple[int, int]] = []  # the offset and the length of the first few
        self._lock = threading.Lock()

    def read(self, number: int) -> bytes:
        """Having verified its checksum."""
        try:
            with self.path.open("rb") as file:
                with self._lock:
                    start = sum(self._places[-1]) + records.FOOTER_BYTES if self._places else 0
                    rest = records.find_records(file, self.path, start)
                    is_last = number == self._count - 1  # Any that follow would be a fault.
                    more = None if is_last else max(number + 1 - len(self._places), 0)
                    self._places.extend(itertools.islice(rest, more))
                if not number < len(self._places) <= self._count:
                    raise miscounted_shard(self.path, len(self._places), self._count)
                return records.read_record(file, self.path, *self._places[number])[0]
        except FileNotFoundError:
            raise missing_shard(self.path) from None
