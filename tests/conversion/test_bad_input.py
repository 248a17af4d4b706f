"""Every episode is written or named, and limits refuse early."""

import numpy as np
import pytest

from pipelines.conversion.frames import FrameEncoder
from tests.support import convert, demo, make_dataset, read_episodes, smooth_frames, write_demos
from trackway import TrackwayError


@pytest.fixture
def damaged(tmp_path):
    """Twenty episodes, of which the first has another shape, one has NaN and one is cut short."""
    for number in range(20):
        episode = demo(8, number, state=4 if number == 0 else 3)
        if number == 7:
            episode["actions"][5, 1] = np.nan
        if number == 11:
            episode["obs"]["state"] = episode["obs"]["state"][:6]
        write_demos(tmp_path / f"raw/take_{number}.hdf5", [episode])
    return tmp_path / "raw"


def test_bad_episodes_stop_the_build_and_are_each_named(damaged, tmp_path):
    with pytest.raises(TrackwayError) as raised:
        convert(damaged, tmp_path / "out")
    for text in (
        "take_0.hdf5, episode demo_0, field 'obs/state': It is float32[4] here and float32[3]",
        "take_7.hdf5, episode demo_0, field 'actions': Step 5 is not finite",
        "take_11.hdf5, episode demo_0, field 'obs/state': It has 6 rows",
        "--skip-bad",
    ):
        assert text in str(raised.value)
    assert not (tmp_path / "out").exists()


def test_skipping_accounts_for_every_episode_and_a_repair_comes_in_later(damaged, tmp_path):
    manifest = convert(damaged, tmp_path / "out", skip_bad=True, shard_bytes=1)
    assert manifest["counts"] == {"read": 20, "written": 17, "rejected": 3}
    assert [(r["file"], r["field"]) for r in manifest["rejected"]] == [
        ("take_0.hdf5", "obs/state"),
        ("take_7.hdf5", "actions"),
        ("take_11.hdf5", "obs/state"),
    ]
    assert [e["episode_id"] for e in read_episodes(tmp_path / "out")] == sorted(
        set(range(20)) - {0, 7, 11}
    )

    write_demos(damaged / "take_7.hdf5", [demo(8, 7)])
    (damaged / "take_0.hdf5").unlink()
    manifest = convert(damaged, tmp_path / "out", skip_bad=True, shard_bytes=1)
    assert manifest["counts"] == {"read": 19, "written": 18, "rejected": 1}
    assert 7 in [e["episode_id"] for e in read_episodes(tmp_path / "out")]


def test_a_stopped_build_keeps_its_finished_shards(damaged, tmp_path):
    (damaged / "take_0.hdf5").unlink()
    with pytest.raises(TrackwayError):
        convert(damaged, tmp_path / "out", shard_bytes=1)
    before = {path: path.stat().st_mtime_ns for path in (tmp_path / "out").glob("*.tfrecord-*")}
    assert before and not (tmp_path / "out/dataset_info.json").exists()
    assert (
        convert(damaged, tmp_path / "out", skip_bad=True, shard_bytes=1)["counts"]["written"] == 17
    )
    assert before == {path: path.stat().st_mtime_ns for path in before}


def test_truncated_files_and_lfs_pointers_are_named(tmp_path):
    whole = write_demos(tmp_path / "raw/a.hdf5", [demo(500)]).read_bytes()
    (tmp_path / "raw/b.hdf5").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "raw/c.hdf5").write_text(
        "version https://git-lfs.github.com/spec/v1\noid sha256:0\n"
    )
    (tmp_path / "raw/._a.hdf5").write_bytes(b"macOS leaves these about")
    with pytest.raises(
        TrackwayError, match=r"b\.hdf5: .*truncated.*Copy it again.*c\.hdf5.*git lfs pull"
    ):
        convert(tmp_path / "raw", tmp_path / "out")
    with pytest.raises(TrackwayError, match=r"c\.hdf5 is a Git LFS pointer"):
        convert(tmp_path / "raw/c.hdf5", tmp_path / "out")
    counts = convert(tmp_path / "raw", tmp_path / "out", skip_bad=True)["counts"]
    assert counts == {"read": 3, "written": 1, "rejected": 2}


def test_pickles_are_never_loaded(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    traps = np.array([Trap()] * 3)
    np.savez(tmp_path / "a.npz", obs=traps, actions=np.zeros((3, 1)))
    with pytest.raises(TrackwayError, match=r"field 'obs'.*pickled"):
        convert(tmp_path / "a.npz", tmp_path / "out")
    np.savez(tmp_path / "b.npz", obs=np.zeros((3, 1)), actions=np.zeros((3, 1)), infos=traps)
    assert convert(tmp_path / "b.npz", tmp_path / "out")["unused_fields"] == ["infos"]
    assert not (tmp_path / "sprung").exists()


def test_an_episode_past_the_record_limit_is_refused_early(tmp_path, monkeypatch):
    encoded, encode = [], FrameEncoder.encode
    monkeypatch.setattr(
        FrameEncoder, "encode", lambda *args: encoded.extend(args[1]) or encode(*args)
    )
    with pytest.raises(TrackwayError, match=r"obs/cam.*100,000 bytes.*Resize its images"):
        make_dataset(
            tmp_path / "d", [demo(1000, cam=smooth_frames(1000))], limits={"episode_bytes": 100_000}
        )
    assert len(encoded) < 50


@pytest.mark.parametrize(
    ("limit", "message"),
    [
        ({"episode_steps": 3}, "4 steps, past the limit of 3"),
        ({"fields": 1}, "2 fields, past the limit of 1"),
        ({"field_values": 2}, "3 values in each step"),
        ({"image_side": 50}, "64 pixels across"),
    ],
)
def test_limits_name_themselves(tmp_path, limit, message):
    with pytest.raises(TrackwayError, match=f"{message}.*limits.{next(iter(limit))}"):
        make_dataset(tmp_path / "d", [demo(4, cam=smooth_frames(4))], limits=limit)


def test_an_absurd_size_is_refused_without_reading_it(tmp_path):
    import h5py

    with h5py.File(tmp_path / "raw.h5", "w") as file:  # Unwritten chunks take no space.
        file.create_dataset("data/demo_0/obs/state", (9_000_000, 100_000), "f4", chunks=(1, 100))
        file.create_dataset("data/demo_0/actions", (9_000_000, 2), "f4", chunks=(100, 2))
    with pytest.raises(TrackwayError, match="one record may hold"):
        convert(tmp_path / "raw.h5", tmp_path / "out")


def test_a_folder_of_other_files_is_left_alone(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/thesis.tex").write_text("mine")
    with pytest.raises(TrackwayError, match="holds files"):
        convert(write_demos(tmp_path / "raw.h5", [demo(3)]), tmp_path / "out")
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["thesis.tex"]
