"""Listing and planning take work in proportion to the source, and take each source once."""

import cProfile
import os
import pstats

import pytest

from pipelines.conversion.repeats import repeats
from pipelines.conversion.work import Planned, Work, Written
from pipelines.sources import Reader
from pipelines.sources.doubles import distinct_sources, report_unread
from pipelines.sources.formats import Format, detect
from pipelines.sources.listing import Listing
from tests.support import convert, demo, write_demos
from trackway import TrackwayError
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
    monkeypatch.setattr(Work, "stops", lambda *arguments: listed.append(1) or stops(*arguments))
    raw = write_demos(tmp_path / "raw.h5", [demo(3, n) for n in range(4)])
    convert(raw, tmp_path / "out", shard_bytes=1)
    work = Work(tmp_path / "out")
    assert len(work.finished()) == 4 and len(listed) == 1 and not work.is_stopped()
    work.stop(2, error="no room")
    assert work.is_stopped() and [stop["error"] for stop in work.stops()] == ["no room"]
    work.tidy()
    assert not work.is_stopped()


POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 12345\n"
LOGS = Format.find("table_logs").reader


def distinct(root, reader=LOGS, converted=()):
    listing = Listing(root)
    report_unread(listing, reader, "the format")
    return list(distinct_sources(listing, listing.sources(reader), converted))


def test_links_give_each_source_once_under_its_real_name(tmp_path, caplog):
    raw = write(tmp_path / "raw", "day/a.csv", "day/b.csv")
    write(tmp_path, "disk/c.csv", "unrelated.csv")
    links = {"best.csv": "day/a.csv", "current": "day", "far": "../disk", "twice": "../disk"}
    links |= {"day/loop": "..", "up": "..", "knot": "knot", "unmounted": "../gone"}
    for name, target in links.items():
        (raw / name).symlink_to(target)
    (tmp_path / "disk/back").symlink_to(raw)
    os.link(raw / "day/b.csv", raw / "hard.csv")
    assert distinct(raw) == ["day/a.csv", "day/b.csv", "far/c.csv"]
    assert "best.csv is day/a.csv" in caplog.text and "day/loop links to a folder" in caplog.text
    assert {"up", "knot", "unmounted", "far/back"} <= Listing(raw).unreachable.keys()


def test_links_that_were_converted_stay_and_are_reported(tmp_path, caplog):
    raw = write(tmp_path, "day/episode.json")
    (raw / "latest").symlink_to("day")
    assert (
        distinct(raw, FolderReader, ["latest"]) == ["latest"]
        and "twice, because" not in caplog.text
    )
    assert distinct(raw, FolderReader, ["day", "latest"]) == ["day", "latest"]
    assert "holds these twice" in caplog.text


@pytest.mark.parametrize(
    "copy",
    [
        "a copy.csv",
        "a - Copy (2).csv",
        "Copy of a.csv",
        "a_old.csv",
        "backup/a.csv",
        "a (Ada's conflicted copy 2025-01-31).csv",
        "a.sync-conflict-20250131-093000-ABCDEFG.csv",
    ],
)
def test_names_of_copies_are_reported(tmp_path, caplog, copy):
    assert len(distinct(write(tmp_path, "a.csv", "b_old.csv", copy))) == 3
    assert f": {copy} beside a.csv." in caplog.text


def test_data_files_that_no_source_takes_are_reported(tmp_path, caplog):
    distinct(write(tmp_path, "a.csv", "b.xlsx", "README.md", "top.mp4", ".cache/c.npz"))
    assert caplog.messages == ["Not read, as no part of the format: b.xlsx; top.mp4."]


def test_repeated_episodes_are_reported_unless_chance_explains_them():
    def repeated(digests):
        planned = [Planned(n, f"{n}.csv", "0", "train", 5) for n in range(len(digests))]
        return repeats(planned, {n: Written(n, 5, False, False, d) for n, d in enumerate(digests)})

    [(text, ids)] = repeated([7, 8, 7, 8, 9]).items()
    assert ids == [2, 3] and "0.csv" in text
    planned = [Planned(n, "a", str(n), "train", 1) for n in range(2)]
    assert not repeats(planned, {n: Written(n, 1, False, False, 7) for n in range(2)})
    assert not repeated([7, 8]) and not repeated([*range(30_000), 0])


@pytest.mark.parametrize("name", ["a.csv", "a.parquet", "a.npz", "a.h5", "meta/info.json"])
def test_detection_or_the_reader_names_a_pointer(tmp_path, name):
    (write(tmp_path, name) / name).write_text(POINTER)
    with pytest.raises(TrackwayError, match=f"{name} is a Git LFS pointer"):
        source_format = detect(Listing(tmp_path))
        with source_format.open(tmp_path / name, {}) as reader:
            reader.entries()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"meta/info.json": '{"codebase_ver'}, r"info\.json is not valid JSON"),
        ({"meta/info.json": "{}"}, r"meta/info\.json is missing or has no"),
        ({}, r"meta/info\.json is missing"),
        ({"0/metadata.json": "{}"}, r"metadata\.json is missing"),
        ({"demos.hdf5": "cut"}, r"demos\.hdf5"),
    ],
)
def test_a_damaged_format_is_not_read_as_a_generic_one(tmp_path, files, message):
    write(tmp_path, "data/chunk-000/episode_000000.parquet", *files)
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(TrackwayError, match=f"{message}.*--format table_logs"):
        detect(Listing(tmp_path))
