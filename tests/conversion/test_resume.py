"""Repeating a conversion resumes it or appends to it, and never serves old data as new."""

import json
import signal
import textwrap

import numpy as np
import pytest

import trackway
from pipelines.conversion import work
from tests.support import assert_same, convert, demo, read_episodes, run, write_demos
from trackway import TrackwayError
from trackway.files import exclusive

LOGGING_READER = """
    import os, signal
    import numpy as np
    from pipelines.sources import Episode, Reader

    class Logged(Reader):
        patterns = ("*.npy",)

        def read(self, name):
            log = self.path.parent / "reads.log"
            with log.open("a") as file:
                print(self.path.stem, file=file)
            # The preview reads the first five and the last.
            if len(log.read_text().split()) == int(os.environ.get("DIE_AT_READ", -6)) + 6:
                os.kill(os.getpid(), signal.SIGKILL)
            values = np.load(self.path)
            return Episode(values, -values)
"""


def shard_times(folder):
    return {path.name: path.stat().st_mtime_ns for path in folder.glob("*.tfrecord-*")}


def splits(manifest):
    return {e["file"]: (e["episode_id"], e["split"]) for e in manifest["episodes"]}


def test_workers_and_a_failing_task_change_nothing(tmp_path, monkeypatch):
    raw = write_demos(tmp_path / "raw.h5", [demo(5 + n % 7, n) for n in range(200)])
    settings = {"chunk": 3, "scales": [2], "val_fraction": 0.1, "shard_bytes": 10_000}
    convert(raw, tmp_path / "one", **settings)

    failures, write_receipt = [3], work.Work.write_receipt

    def fail_once(self, number, *arguments):
        if number in failures:
            failures.clear()
            raise OSError("the disk blinked")
        write_receipt(self, number, *arguments)

    monkeypatch.setattr(work.Work, "write_receipt", fail_once)
    convert(raw, tmp_path / "four", workers=4, **settings)
    assert not failures
    episodes = read_episodes(tmp_path / "four")
    assert [episode["episode_id"] for episode in episodes] == list(range(200))
    assert_same(episodes, read_episodes(tmp_path / "one"))
    assert (tmp_path / "one/statistics.json").read_text() == (
        tmp_path / "four/statistics.json"
    ).read_text()


def test_a_lasting_write_failure_is_reported_and_resumable(tmp_path, monkeypatch):
    raw = write_demos(tmp_path / "raw.h5", [demo(5)])
    with monkeypatch.context() as patch, pytest.raises(TrackwayError, match=r"No space.*Repeat"):
        patch.setattr("pipelines.conversion.worker._RETRY_DELAYS", (0,))
        patch.setattr(
            work.Work, "write_receipt", lambda *_: (_ for _ in ()).throw(OSError("No space"))
        )
        convert(raw, tmp_path / "out", skip_bad=True)
    assert convert(raw, tmp_path / "out")["counts"]["written"] == 1


@pytest.mark.long
def test_a_killed_build_resumes_and_then_appends(tmp_path):
    raw, out, reader = tmp_path / "raw", tmp_path / "out", tmp_path / "logged.py"
    raw.mkdir()
    reader.write_text(textwrap.dedent(LOGGING_READER))
    for number in range(20):
        np.save(raw / f"m{number}.npy", np.full((4, 2), number, np.float32))
    flags = ("--format", reader, "--val-fraction", 0.3, "--workers", 1, "--config.shard_bytes=1")
    killed = run("trackway", "convert", raw, out, *flags, env={"DIE_AT_READ": "13"}, check=False)
    assert killed.returncode == -signal.SIGKILL
    with pytest.raises(TrackwayError, match="not a finished"):
        trackway.load({"datasets": {"d": {"path": out}}})
    assert not (out / "dataset_info.json").exists()

    def again():
        (raw / "reads.log").write_text("")
        before = shard_times(out)
        manifest = convert(raw, out, format=reader, val_fraction=0.3, shard_bytes=1)
        assert before.items() <= shard_times(out).items()
        return manifest, (raw / "reads.log").read_text().split()

    assert len(shard_times(out)) == 12
    first, reads = again()
    assert len(reads) == 8 and not list(out.glob(".*"))
    for number in range(5):  # These sort before the old files.
        np.save(raw / f"a{number}.npy", np.full((4, 2), 20 + number, np.float32))
    second, reads = again()
    assert sorted(reads) == [f"a{number}" for number in range(5)]
    assert splits(first).items() <= splits(second).items()
    assert again()[1] == []

    assert [e["observation/state"][0, 0] for e in read_episodes(out)] == list(range(25))
    fresh = convert(raw, tmp_path / "fresh", format=reader, val_fraction=0.3)
    assert {f: s for f, (_, s) in splits(fresh).items()} == {
        f: s for f, (_, s) in splits(second).items()
    }
    train = [e["episode_id"] for e in second["episodes"] if e["split"] == "train"]
    mean = json.loads((out / "statistics.json").read_text())["fields"]["action"]["mean"]
    assert 0 < len(train) < 25 and mean == pytest.approx([-np.mean(train)] * 2)


def test_a_file_that_grew_is_appended_and_one_that_changed_is_refused(tmp_path):
    episodes = [demo(5, seed) for seed in range(6)]
    convert(write_demos(tmp_path / "raw.h5", episodes[:4]), tmp_path / "out")
    before = shard_times(tmp_path / "out")
    assert (
        convert(write_demos(tmp_path / "raw.h5", episodes), tmp_path / "out")["counts"]["written"]
        == 6
    )
    assert before.items() < shard_times(tmp_path / "out").items()
    assert trackway.load({"datasets": {"d": {"path": tmp_path / "out"}}}).sizes == {"d": 30}

    episodes[1]["actions"][3] += 1
    with pytest.raises(TrackwayError, match=r"demo_1 of raw\.h5 has changed"):
        convert(write_demos(tmp_path / "raw.h5", episodes), tmp_path / "out")
    with pytest.raises(TrackwayError, match="no longer has it"):
        convert(write_demos(tmp_path / "other.h5", episodes), tmp_path / "out")
    assert len(read_episodes(tmp_path / "out")) == 6


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"chunk": 8}, "chunk=4, and this asks for chunk=8"),
        ({"scales": [1]}, r"scales=\[\], and this asks for scales=\[1\]"),
        ({"val_fraction": 0.5}, "val_fraction"),
        ({"options": {"dones_are_terminal": False}}, "options.dones_are_terminal"),
    ],
)
def test_other_settings_are_refused_by_name(tmp_path, change, message):
    raw = write_demos(tmp_path / "raw.h5", [demo(5)])
    convert(raw, tmp_path / "out", chunk=4)
    before = {path: path.read_bytes() for path in (tmp_path / "out").rglob("*.[a-z]*")}
    with pytest.raises(TrackwayError, match=message):
        convert(raw, tmp_path / "out", **{"chunk": 4} | change)
    assert before == {path: path.read_bytes() for path in (tmp_path / "out").rglob("*.[a-z]*")}


def test_lost_and_damaged_shards_are_written_again(tmp_path):
    raw = write_demos(tmp_path / "raw.h5", [demo(5, seed) for seed in range(3)])
    convert(raw, tmp_path / "out", shard_bytes=1)
    before = read_episodes(tmp_path / "out")
    lost, flipped, _ = sorted((tmp_path / "out").glob("*.tfrecord-*"))
    lost.unlink()
    flipped.write_bytes(flipped.read_bytes()[:-9] + b"x" + flipped.read_bytes()[-8:])
    convert(raw, tmp_path / "out", shard_bytes=1)
    assert_same(read_episodes(tmp_path / "out"), before)


def test_two_builds_cannot_share_a_folder(tmp_path):
    (tmp_path / "out").mkdir()
    with exclusive(tmp_path / "out"), pytest.raises(TrackwayError, match="Another process"):
        convert(write_demos(tmp_path / "raw.h5", [demo(3)]), tmp_path / "out")
