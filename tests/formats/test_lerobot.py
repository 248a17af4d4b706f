import json
import shutil

import pyarrow.parquet as pq
import pytest

from tests.support import convert, read_episodes
from tests.support.lerobot import painted, read_painted, write_lerobot, write_video
from trackway import TrackwayError


def assert_frames_match_rows(folder, lengths, cameras):
    episodes = read_episodes(folder)
    assert [len(episode["action"]) for episode in episodes] == lengths
    row = 0
    for number, episode in enumerate(episodes):
        assert set(episode["language_instruction"]) == {[b"push", b"pull"][number % 2]}
        for step, state in enumerate(episode["observation/state"]):
            assert state.tolist() == [row, -row]
            for index, camera in enumerate(cameras):
                assert read_painted(episode[f"observation/{camera}"][step]) == (row, index)
            row += 1


@pytest.mark.parametrize("codec", ["libx264", "libsvtav1"])
def test_every_frame_matches_its_row_across_rollovers(tmp_path, codec):
    lengths = [3 + number % 5 for number in range(60)]
    write_lerobot(tmp_path / "raw", lengths, "v3.0", codec, rollovers={"top": 23, "wrist": 41})
    convert(tmp_path / "raw", tmp_path / "out")
    assert_frames_match_rows(tmp_path / "out", lengths, ["top", "wrist"])


@pytest.mark.parametrize("version", ["v2.0", "v2.1"])
def test_lerobot_v2_follows_its_path_templates(tmp_path, version):
    convert(write_lerobot(tmp_path / "raw", [4, 9, 2], version), tmp_path / "out")
    assert_frames_match_rows(tmp_path / "out", [4, 9, 2], ["top"])


def test_lerobot_v3_gathers_an_episode_whose_rows_lie_apart(tmp_path):
    raw = write_lerobot(tmp_path / "raw", [3, 2, 2], "v3.0")
    path = raw / "data/chunk-000/file-000.parquet"
    pq.write_table(pq.read_table(path).take([5, 0, 3, 1, 6, 4, 2]), path, row_group_size=3)
    convert(raw, tmp_path / "out")
    assert_frames_match_rows(tmp_path / "out", [3, 2, 2], ["top"])


def test_a_missing_camera_is_named_and_can_be_left_out(tmp_path):
    raw = write_lerobot(tmp_path / "raw", [4, 3], "v2.1", rollovers={"top": 0, "wrist": 0})
    shutil.rmtree(raw / "videos/chunk-000/observation.images.wrist")
    with pytest.raises(TrackwayError, match=r"is missing.*--exclude observation\.images\.wrist"):
        convert(raw, tmp_path / "out")
    convert(raw, tmp_path / "out", exclude="observation.images.wrist")
    assert_frames_match_rows(tmp_path / "out", [4, 3], ["top"])


def test_a_short_video_is_named(tmp_path):
    raw = write_lerobot(tmp_path / "raw", [4, 6], "v2.1")
    write_video(
        raw / "videos/chunk-000/observation.images.top/episode_000001.mp4",
        [painted(0)] * 5,
        "libx264",
    )
    with pytest.raises(TrackwayError, match=r"episode 1.*episode_000001\.mp4 has no frame 5"):
        convert(raw, tmp_path / "out")


def test_a_sources_own_splits_are_kept(tmp_path):
    raw = write_lerobot(tmp_path / "raw", [2, 2, 2], "v3.0")
    info = json.loads((raw / "meta/info.json").read_text())
    (raw / "meta/info.json").write_text(
        json.dumps(info | {"splits": {"train": "0:2", "val": "2:3"}})
    )
    assert [e["split"] for e in convert(raw, tmp_path / "out")["episodes"]] == [
        "train",
        "train",
        "val",
    ]
