"""Listing and planning take work in proportion to the source."""

import cProfile
import pstats

from pipelines.conversion.work import Work
from pipelines.sources import Reader
from pipelines.sources.listing import Listing
from tests.support import convert, demo, write_demos
from trackway.files import fingerprint


class FolderReader(Reader):
    markers = ("episode.json",)


def write(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)
    return root


def test_listing_marked_folders_makes_calls_in_proportion_to_their_number(tmp_path):
    def calls(count):
        root = write(tmp_path / str(count), *(f"{n}/episode.json" for n in range(count)))
        listing, profile = Listing(root), cProfile.Profile()
        assert len(profile.runcall(listing.sources, FolderReader)) == count
        return pstats.Stats(profile).total_calls

    assert calls(400) < 5 * calls(100)


def test_a_folders_stamp_covers_its_own_files_alone(tmp_path):
    folders = ["a", "a b", "a.b", "a/b", "a0", "ab", "ü"]
    names = [f"{folder}/{file}" for folder in folders for file in ("episode.json", "😀")]
    write(tmp_path, "episode.json", *names)

    def stamp(folder):  # Saved plans hold these, so the form must stay.
        files = {str(p.relative_to(folder)): p.stat() for p in folder.rglob("*") if p.is_file()}
        return fingerprint({name: f"{s.st_size} {s.st_mtime}" for name, s in files.items()})

    expected = {name: stamp(tmp_path / name) for name in (".", *folders)}
    assert Listing(tmp_path).sources(FolderReader) == expected


def test_earlier_outputs_are_left_out_but_not_their_neighbours(tmp_path):
    write(tmp_path, *(f"{name}/episode.json" for name in ("out", "out/deep", "out.2", "out0", "z")))
    write(tmp_path, "out/receipts/plan.json", "z/receipts/plan.json")
    assert set(Listing(tmp_path).sources(FolderReader)) == {"out.2", "out0"}


def test_no_task_lists_the_receipts_of_all_the_others(tmp_path, monkeypatch):
    listed, stops = [], Work.stops
    monkeypatch.setattr(Work, "stops", lambda work: listed.append(1) or stops(work))
    raw = write_demos(tmp_path / "raw.h5", [demo(3, n) for n in range(4)])
    convert(raw, tmp_path / "out", shard_bytes=1)
    work = Work(tmp_path / "out")
    assert len(work.finished()) == 4 and len(listed) == 1 and not work.is_stopped()
    work.stop(2, error="no room")
    assert work.is_stopped() and [stop["error"] for stop in work.stops()] == ["no room"]
    work.tidy()
    assert not work.is_stopped()
