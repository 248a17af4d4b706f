"""One task: survey a shard of the dataset, or write a part of the export."""

import collections
import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterator
from pathlib import Path

from pipelines.conversion.fault import Fault
from pipelines.conversion.work import Receipt
from pipelines.conversion.worker import run_task, stamp_written
from pipelines.export.episode import EditedEpisode
from pipelines.export.source import SourceShard
from pipelines.export.survey import Survey
from pipelines.export.work import Part, Plan, Work, as_array
from pipelines.export.writer import Writer, open_writer
from pipelines.sources.listing import absolute
from trackway.data.images.stored_frames import decode_as_stored
from trackway.data.storage import records
from trackway.data.storage.examples import MalformedRecord
from trackway.data.storage.scan import miscounted_shard
from trackway.data.storage.stores import locate_folder
from trackway.data.storage.whole_records import RecordParser, WholeRecord
from trackway.errors import TrackwayError
from trackway.files import atomic_file, file_checksum, make_folder

_NO_ACTION = "No step with a real action is kept, so the episode is left out"


class Worker:
    """It learns all else from the plan in OUT, so a task is a mere number."""

    def __init__(self, dataset: str, out: str) -> None:
        self._folder, self._work = locate_folder(dataset), Work(absolute(out))

    def run(self, number: int) -> None:
        """Safe to repeat."""
        try:
            run_task(self._work, number, lambda: self._run(number))
        except TrackwayError as error:
            self._work.stop(number, error=str(error))

    @functools.cached_property
    def _plan(self) -> Plan:
        plan = self._work.read_plan()
        assert plan is not None
        return plan

    @functools.cached_property
    def _writer(self) -> Writer:
        return open_writer(self._plan)

    @functools.cached_property
    def _parser(self) -> RecordParser:
        return RecordParser(self._plan.contents.stored)

    def _run(self, number: int) -> None:
        if number < (surveys := len(self._plan.shards)):
            self._survey(number, self._plan.shards[number])
        else:
            self._write(self._plan.parts[number - surveys])

    def _is_selected(self, episode_id: int) -> bool:
        settings = self._plan.settings
        return self._plan.edits[episode_id].is_selected(settings.labels, settings.exclude_labels)

    def _parsed(self, shard: SourceShard, place: int, record: bytes) -> WholeRecord:
        try:
            return WholeRecord(self._parser, record, shard.first_id + place)
        except MalformedRecord as error:
            path = self._folder / shard.stamp.name
            if self._plan.contents.stored.is_converted:
                raise records.damaged(path, f"in record {place}, {error}") from None
            raise TrackwayError(
                f"{path}, record {place}: {error}. Exclude episode {shard.first_id + place} in "
                "the edits."
            ) from None

    def _edited(self, shard: SourceShard, place: int, record: WholeRecord) -> EditedEpisode:
        plan = self._plan
        provenance = {
            "episode_metadata/source_file": shard.stamp.name,
            "episode_metadata/source_episode": f"{shard.split}/{shard.first_place + place}",
        }
        last_action = plan.settings.last_action
        return EditedEpisode(record, plan.contents, plan.edits, last_action, provenance)

    def _survey(self, number: int, shard: SourceShard) -> None:
        """A bad episode stops nothing yet, so that one run names them all."""
        survey, faults, count = Survey(), {}, 0
        path, has_ids = self._folder / shard.stamp.name, self._plan.contents.stored.is_converted
        with shard.open(self._folder) as file:
            for place, (offset, size) in enumerate(records.find_records(file, path)):
                count += 1
                if not has_ids and not self._is_selected(shard.first_id + place):
                    continue
                data, checksum = records.read_record(file, path, offset, size)
                if not self._is_selected((record := self._parsed(shard, place, data)).id):
                    continue
                try:
                    episode = self._edited(shard, place, record)
                    if self._review(episode, survey):
                        kept_bytes = size * episode.length // record.length
                        counts = episode.taken, episode.has_filler, kept_bytes
                        survey.episodes.append((place, offset, size, checksum, *counts))
                except TrackwayError as error:
                    faults[record.id] = Fault(path.name, str(record.id), None, str(error))
        if count != shard.stamp.episodes:
            raise miscounted_shard(path, count, shard.stamp.episodes)
        self._work.write_receipt(number, Receipt({}, [], faults), survey.arrays())

    def _review(self, episode: EditedEpisode, survey: Survey) -> bool:
        """Whether it is to be written."""
        if episode.taken < 1:
            survey.warnings[_NO_ACTION].append(episode.id)
            return False
        episode.check_finite()
        for text in (*episode.warnings(), *self._writer.warnings(episode)):
            survey.warnings[text].append(episode.id)
        survey.instructions |= dict.fromkeys(self._writer.instructions(episode))
        survey.counts += collections.Counter(
            trimmed=int(episode.is_trimmed), reworded=int(episode.edit.instruction is not None)
        )
        for key, field in self._plan.contents.schema.steps.items():
            is_open = field.is_image and -1 in field.shape and key not in survey.frame_shapes
            if is_open and (frame := decode_as_stored(episode.frames(key)[0], field)) is not None:
                survey.frame_shapes[key] = frame.shape
        return True

    def _episodes(self, part: Part) -> Iterator[EditedEpisode]:
        for number, start, stop in part.runs:
            shard = self._plan.shards[number]
            path = self._folder / shard.stamp.name
            with shard.open(self._folder) as file:
                for entry in Survey.read_episodes(self._work, number)[start:stop]:
                    place, offset, size = (int(entry[n]) for n in ("place", "offset", "size"))
                    data, checksum = records.read_record(file, path, offset, size)
                    if checksum != entry["checksum"]:
                        raise TrackwayError(
                            f"{path} changed while it was being exported. Export into a new folder."
                        )
                    yield self._edited(shard, place, self._parsed(shard, place, data))

    def _write(self, part: Part) -> None:
        paths = {key: self._work.out / name for key, name in part.files.items()}
        for path in paths.values():
            make_folder(path.parent)
        with contextlib.ExitStack() as stack:
            files = {key: stack.enter_context(atomic_file(path)) for key, path in paths.items()}
            written, arrays = self._writer.write(part, self._episodes(part), files)
            for file in files.values():
                file.flush()
            sizes = {key: os.path.getsize(file.name) for key, file in files.items()}
            checksums = {part.files[key]: file_checksum(Path(f.name)) for key, f in files.items()}
        stamps = {
            key: dataclasses.replace(
                stamp_written(paths[key], part.episodes, sizes[key]), name=name
            )
            for key, name in part.files.items()
        }
        arrays["checksums"] = as_array(checksums)
        self._work.write_receipt(part.number, Receipt(stamps, written, {}), arrays)
