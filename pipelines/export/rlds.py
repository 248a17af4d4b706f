"""RLDS, with each field as it is stored, and the index, statistics and manifest of a conversion."""

import math
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import IO

import numpy as np

from pipelines.conversion import work as conversion
from pipelines.conversion.run import quiet_root_logger
from pipelines.conversion.settings import Settings
from pipelines.conversion.work import Planned, SourceFile, Task, Written, shard_name
from pipelines.export.episode import EditedEpisode
from pipelines.export.work import Part, Plan, Work, as_array
from pipelines.sources.exported import EXPORT_FORMAT
from trackway.data.stats.statistics import Accumulator
from trackway.data.storage import records
from trackway.data.storage.examples import Column, encode_record
from trackway.data.storage.indexer import ShardIndexer
from trackway.data.storage.pieces import Record
from trackway.data.storage.schema import DATASET_VERSION, INFO_FILE, OBSERVATION, Field
from trackway.files import fingerprint


class RldsWriter:
    """A `Writer`. A part is one shard."""

    markers: tuple[str, ...] = (f"{DATASET_VERSION}/{INFO_FILE}", INFO_FILE)
    folders: tuple[str, ...] = ()
    most_rows = math.inf

    def __init__(self, plan: Plan) -> None:
        self._plan, self._contents = plan, plan.contents
        self.left_out: list[str] = []
        self.remarks: list[str] = []

    def files(self, part: Part) -> dict[str, str]:
        return {part.split: shard_name(EXPORT_FORMAT, part.split, part.place)}

    def instructions(self, episode: EditedEpisode) -> list[str]:
        return []

    def warnings(self, episode: EditedEpisode) -> Iterator[str]:
        return iter(())

    def write(
        self, part: Part, episodes: Iterable[EditedEpisode], files: Mapping[str, IO[bytes]]
    ) -> tuple[list[Written], dict[str, np.ndarray]]:
        contents, file = self._contents, files[part.split]
        indexer, statistics = ShardIndexer(contents.schema), Accumulator()
        written, sources = [], []
        for episode in episodes:
            record, offset = self._record(episode), file.tell() + records.HEADER_BYTES
            checksum = records.write_record(file, record)
            indexer.add(record, offset, checksum, episode.id)
            if part.split == "train":
                self._measure(statistics, episode)
            ending = episode.length, episode.has_filler, episode.terminated
            written.append(Written(episode.id, *ending, checksum, None, list(episode.warnings())))
            texts = (
                episode.metadata(f"episode_metadata/source_{n}")[0] for n in ("file", "episode")
            )
            sources.append([text.decode(errors="replace") for text in texts])
        arrays = {f"statistics/{name}": array for name, array in statistics.export().items()}
        arrays |= {f"index/{part.split}/{name}": array for name, array in indexer.arrays().items()}
        return written, arrays | {"sources": as_array(sources)}

    def publish(self, work: Work) -> None:
        with quiet_root_logger():
            from pipelines.conversion.publish import link_version, publish

        publish(work, self._as_conversion(work))
        link_version(work.out)

    def _record(self, episode: EditedEpisode) -> Record:
        schema = self._contents.schema
        columns = {f"steps/{key}": (f, episode.column(key)) for key, f in schema.steps.items()}
        columns |= {key: (field, episode.metadata(key)) for key, field in schema.episode.items()}
        return encode_record({key: (f, _packed(f, column)) for key, (f, column) in columns.items()})

    def _measure(self, statistics: Accumulator, episode: EditedEpisode) -> None:
        for key, values in episode.measured():
            statistics.add(key, values)
        for name in self._contents.delta_fields:
            statistics.add_deltas(name, episode.numbers(OBSERVATION + name), self._contents.scales)

    def _as_conversion(self, work: Work) -> conversion.Plan:
        """The plan of a conversion that would have written these shards."""
        plan, contents = self._plan, self._contents
        receipts = work.read_receipts([part.number for part in plan.parts])
        episodes = [
            Planned(entry.id, file, name, part.split, entry.steps)
            for part in plan.parts
            for entry, (file, name) in zip(
                receipts[part.number].written, work.read_plain(part.number, "sources"), strict=True
            )
        ]
        episodes.sort(key=lambda episode: episode.id)
        settings = Settings(
            chunk=contents.chunk,
            scales=tuple(contents.scales),
            delta_fields=tuple(contents.delta_fields),
            fps=contents.fps,
        )
        described = conversion.Contents(
            contents.schema,
            contents.action_fields,
            contents.delta_fields,
            contents.left_out,
            bytes_per_step=0,
            usual_steps=0,
            names=contents.names,
        )
        source = SourceFile(fingerprint([shard.version for shard in plan.shards]), [])
        tasks = [Task(part.number, {}, []) for part in plan.parts]
        sources, next_id = {plan.dataset: source}, episodes[-1].id + 1
        return conversion.Plan(
            EXPORT_FORMAT, "", settings, described, sources, episodes, tasks, next_id
        )


def _packed(field: Field, column: Column) -> Column:
    if field.encoding != "zlib":
        return column
    return [zlib.compress(row.tobytes()) for row in np.asarray(column)]
