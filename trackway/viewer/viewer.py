"""All that the page can ask for or do, as methods that take and give plain data."""

import contextlib
import functools
from typing import Annotated, Any

from pydantic import Field

from trackway.buckets import is_remote
from trackway.config import parse, to_json_data
from trackway.data.flags import dataset_flag
from trackway.data.storage.edits import Edit, EditsFile, check_kept
from trackway.errors import TrackwayError
from trackway.files import fingerprint
from trackway.inspection.findings import KINDS
from trackway.text import in_bytes
from trackway.viewer import cameras, signals
from trackway.viewer.catalogue import Catalogue
from trackway.viewer.dataset import Dataset
from trackway.viewer.editing import Editor, edits_path
from trackway.viewer.episode import NARROW
from trackway.viewer.listing import PAGE_ROWS, Listing, Query
from trackway.viewer.scan import Extent, Scan, usual_extent

Number = Annotated[int, Field(ge=0, lt=1 << 53)]
Json = dict[str, Any]


class Viewer:
    """A dataset that is open for viewing. Episodes are named by their rows in it.

    Args:
        path: The dataset's folder, on a disk or in a bucket.
        edits: The edits file, which need not exist. By default `edits.json` in a writable local
            dataset, and otherwise `NAME-edits.json` in the working folder.
        index: The folder that `trackway index --out` wrote.
        fps: The steps to play in a second, in place of the dataset's timestamps or rate.
        extent: What to read once `scan` is started. By default all, unless it is a large bucket.
    """

    def __init__(
        self,
        path: str,
        edits: str | None = None,
        index: str | None = None,
        fps: float | None = None,
        extent: Extent | None = None,
    ) -> None:
        self.dataset = dataset = Dataset(path, index)
        file = EditsFile(edits_path(edits, dataset.folder, dataset.name), dataset.folder)
        self.catalogue, self._fps = Catalogue(dataset), fps
        self._listing = Listing(self.catalogue)
        self.editor = Editor(file, self._listing.set_edits)
        self.scan = Scan(dataset, self.catalogue, extent or usual_extent(dataset))
        # By this, a page that outlived its server is kept from editing another dataset.
        self.identity = fingerprint([dataset.version, str(file.path)])
        self._depth_scales = functools.lru_cache(64)(self._measure_depths)

    @property
    def training_flag(self) -> str:
        return dataset_flag(self.dataset.name, "edits", self.editor.path)

    def warm_up(self) -> None:
        """Load the compiled code that reads episodes, so that the first request need not."""
        if self.dataset.is_indexed or not is_remote(self.dataset.folder):
            with contextlib.suppress(TrackwayError):  # The page says so, if that episode is opened.
                self.episode(0)
                self.frames(0, 0)

    def close(self) -> None:
        self.scan.close()
        self.catalogue.close()

    def describe(self) -> Json:
        dataset, schema = self.dataset, self.dataset.schema
        return {
            "identity": self.identity,
            "name": dataset.name,
            "path": str(dataset.folder),
            "size": in_bytes(dataset.bytes),
            "episodes": len(dataset),
            "splits": [(split, len(rows)) for split, rows in dataset.splits.items()],
            "is_indexed": dataset.is_indexed,
            "has_ids": dataset.is_indexed or not schema.is_converted,  # before any record is read
            "edits_path": str(self.editor.path),
            "training_flag": self.training_flag,
            "cameras": cameras.camera_keys(schema),
            "depth_colours": cameras.depth_colours(),
            "fields": signals.describe_fields(schema, dataset.description),
            "kinds": {name: {"title": k.title, "remedy": k.remedy} for name, k in KINDS.items()},
            "limits": {
                "page": PAGE_ROWS,
                "chunk": cameras.chunk_steps(schema),
                "points": signals.MOST_POINTS,
                "lines": signals.MOST_LINES,
                "narrow": NARROW,
            },
        }

    def status(self) -> Json:
        return {"scan": self.scan.status(), "edits": self.editor.status()}

    def set_extent(self, extent: Extent) -> Json:
        self.scan.set_extent(extent)
        return self.status()

    def choices(self) -> Json:
        return self._listing.choices()

    def episodes(self, page: Number = 0, row: Number | None = None, **filters: str) -> Json:
        """A page of the list. `filters` are those of a `Query`."""
        listed = self._listing.page(parse(Query, filters), page, row)
        for episode in listed["episodes"]:
            episode["edit"] = self._edit(episode["id"])
        return listed

    def find(self, episode_id: Number) -> Json:
        if (row := self._listing.row_of(episode_id)) is None:
            raise TrackwayError(f"The list has no episode {episode_id}.")
        return {"row": row}

    def episode(self, row: Number) -> Json:
        """One that cannot be read has an `error`, and can still be excluded if its id is known."""
        split, _ = self.dataset.place(row)
        self.scan.hurry(row)
        try:
            episode = self.dataset.episode(row)
            content = {
                "has_filler": episode.has_filler,
                "instructions": episode.instructions(),
                "metadata": episode.metadata(),
                "timing": signals.timing(episode, self.dataset.description.fps, self._fps),
                "depth_scales": self._depth_scales(row),
            }
            if self.catalogue.entry(row) != episode.summary:
                self.catalogue.add_summaries([(row, episode.summary)])
        except (TrackwayError, OSError) as error:
            content = {"error": str(error)}
        entry = self.catalogue.entry(row)._asdict()
        return {"row": row, "split": split} | entry | content | self.review(row)

    def review(self, row: Number) -> Json:
        """What may change while an episode is shown. `findings` is None until it is examined."""
        self.dataset.place(row)
        number = self.catalogue.entry(row).id
        return {
            "id": number,
            "edit": self._edit(number),
            "findings": self.catalogue.findings(row),
            "active": self.catalogue.active_steps(row),
        }

    def lines(
        self,
        row: Number,
        key: str,
        first: Number,
        count: Annotated[int, Field(ge=1, le=signals.MOST_LINES)],
        start: Number,
        stop: Number,
    ) -> Json:
        columns, steps = range(first, first + count), range(start, stop)
        return {"lines": signals.read_lines(self.dataset.episode(row), key, columns, steps)}

    def frames(self, row: Number, chunk: Number) -> bytes:
        episode, size = self.dataset.episode(row), cameras.chunk_steps(self.dataset.schema)
        if not (steps := range(episode.length)[chunk * size : (chunk + 1) * size]):
            raise TrackwayError(f"Episode {episode.id} has no step {chunk * size}.")
        return cameras.read_chunk(episode, steps, self._depth_scales(row))

    def change(self, row: Number, before: Json, after: Json) -> Json:
        """Save `after` as an episode's edit, unless that is no longer `before`."""
        self.dataset.place(row)
        old, new = parse(Edit, before), parse(Edit, after)
        number, length, *_ = self.catalogue.entry(row)
        if number is None:
            raise TrackwayError("Only its record has this episode's id, and that was not read.")
        if new.keep and new.keep != old.keep:
            check_kept(new.keep, number, length or self.dataset.episode(row).length)
        self.editor.change(number, old, new)
        return self.review(row)

    def _edit(self, episode_id: int | None) -> Json:
        return to_json_data(Edit() if episode_id is None else self.editor.edits[episode_id])

    def _measure_depths(self, row: int) -> dict[str, cameras.Scale]:
        episode, schema = self.dataset.episode(row), self.dataset.schema
        keys = (key for key in cameras.camera_keys(schema) if cameras.is_depth(schema.steps[key]))
        return {key: cameras.depth_scale(episode, key) for key in keys}
