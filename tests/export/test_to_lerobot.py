"""The files of a LeRobot export, read without Trackway, and what converting them gives back."""

import json
import logging
import shutil

import av
import numpy as np
import pyarrow.parquet as pq
import pytest

import trackway
from pipelines.export.lerobot import part, statistics, writer
from tests.export.exporting import (
    EDITS,
    FRAMES,
    ROWS,
    assert_identical,
    export,
    meta,
    pillow,
    row_tasks,
    stored_steps,
    table,
    three_parts,
)
from tests.support import convert, demo, make_dataset, read_episodes, smooth_frames
from tests.support.foreign import envlogger_rlds, sequences_rlds, write_rlds
from tests.viewer import rlds
from trackway import TrackwayError


@pytest.fixture(scope="module")
def edited(arm, tmp_path_factory):
    out = tmp_path_factory.mktemp("edited") / "out"
    with pytest.MonkeyPatch.context() as patch:
        for module in (part, writer):
            patch.setattr(module, "FILES_IN_CHUNK", 2)
        export(arm, out, "lerobot", EDITS, shard_bytes=three_parts(arm))
    return out


def test_rows_are_the_kept_steps_that_have_a_real_action(edited):
    rows = table(edited)
    assert rows["observation.state"] == [[e, t + 1e-12] for e, t in ROWS]
    assert rows["action"] == [[e, -t - 1] for e, t in ROWS]
    assert rows["next.reward"] == [t / 3 for _, t in ROWS]
    assert rows["observation.count"] == [t * 10**17 for _, t in ROWS]
    assert rows["index"] == list(range(24))
    assert rows["episode_index"] == [0] * 3 + [1] * 2 + [2] * 9 + [3] * 10
    assert rows["frame_index"] == [0, 1, 2, 0, 1, *range(9), *range(10)]
    assert rows["timestamp"] == np.float32(np.array(rows["frame_index"]) / 10).tolist()
    assert rows["source.timestamp"][:3] == [100 + t / 10 + 0.003 * (t % 3) for t in (2, 3, 4)]
    assert row_tasks(edited)[:9] == ["öffne <b>"] * 3 + ["lift 0"] * 2 + ["reach"] * 3 + ["lift 1"]


def test_a_trimmed_end_is_truncated_and_a_trimmed_start_still_terminates(edited):
    rows = table(edited)
    assert np.flatnonzero(rows["next.done"]).tolist() == [4, 23]
    assert np.flatnonzero(rows["next.truncated"]).tolist() == [2, 13]
    assert np.flatnonzero(np.equal(rows["next.discount"], 0)).tolist() == [4, 23]
    assert table(edited, "final_steps")["observation.state"] == [[2, 8 + 1e-12], [4, 10 + 1e-12]]


def test_metadata_locates_each_episode_and_keeps_its_id_labels_and_note(edited):
    info, listed = meta(edited), table(edited, "meta/episodes")
    assert (info["total_episodes"], info["total_frames"], info["total_tasks"]) == (4, 24, 4)
    assert info["splits"] == {"train": "0:3", "val": "3:4"} and info["robot_type"] == "arm"
    assert info["fps"] == 10 and isinstance(info["fps"], int)
    assert listed["dataset_from_index"] == [0, 3, 5, 14]
    assert listed["dataset_to_index"] == [3, 5, 14, 24] and listed["length"] == [3, 2, 9, 10]
    assert listed["tasks"] == [["öffne <b>"], ["lift 0"], ["reach", "lift 1"], ["reach", "lift 0"]]
    assert listed["episode_metadata/episode_id"] == [0, 2, 3, 4]
    labels = [json.loads(text) for text in listed["episode_metadata/labels"]]
    assert labels == [["slow", "good"], ["good"], [], []]
    assert listed["episode_metadata/note"] == ["by\nhand", "", "", ""]
    places = list(zip(listed["data/chunk_index"], listed["data/file_index"], strict=True))
    assert places == [(0, 0), (0, 0), (0, 1), (1, 0)]
    for number, (chunk, file) in enumerate(places):
        path = edited / info["data_path"].format(chunk_index=chunk, file_index=file)
        assert (
            pq.read_table(path)["episode_index"].to_pylist().count(number) == [3, 2, 9, 10][number]
        )


def test_features_are_the_columns_and_keep_clear_of_lerobots_own_names(edited):
    features, rows = meta(edited)["features"], table(edited)
    assert features.keys() == rows.keys()
    for name, feature in features.items():
        if feature["dtype"] == "image":
            assert feature["names"] == ["height", "width", "channels"]
            assert list(np.atleast_3d(pillow(rows[name][0])).shape) == feature["shape"]
        else:
            assert list(np.shape(rows[name][0])) == feature["shape"][feature["shape"] == [1] :]
    assert features["observation.state"] == {
        "dtype": "float64",
        "shape": [2],
        "names": ["episode", "step"],
    }
    assert features["action"]["names"] == ["lift", "turn"]
    assert [name for name in features if name.startswith("action")] == ["action"]
    assert rows["source.observation.mode"][0] == "mode 2" and rows["source.index"][0] == -2
    assert "observation.images.wrist.grid" in features and {
        "infos.index",
        "source.next.success",
    } < set(rows)


def test_jpegs_are_copied_and_other_frames_keep_their_pixels(arm, edited):
    rows, stored = table(edited), read_episodes(arm, decode_images=False)
    copies = [cell["bytes"] for cell in rows["observation.images.front"]]
    assert copies == [stored[e]["observation/front"][t] for e, t in ROWS]
    for row, (e, t) in enumerate(ROWS):
        grid, depth, far = (
            pillow(rows[f"observation.images.{name}"][row])
            for name in ("wrist.grid", "depth", "far_depth")
        )
        np.testing.assert_array_equal(grid, FRAMES[e + t, :9, :7])
        np.testing.assert_array_equal(far, np.float32(FRAMES[e + t, ..., 0]) / 7, strict=True)
        assert (depth == 100 * t).all()


def test_statistics_are_those_of_the_rows_and_so_of_no_filler(edited):
    stats, rows = meta(edited, "stats"), table(edited)
    assert stats["action"]["max"] == [4, -1] and stats["action"]["count"] == [24]
    grids = np.stack([pillow(cell) for cell in rows["observation.images.wrist.grid"]])
    for name, values, shape in (
        ("action", np.array(rows["action"]), (2,)),
        ("observation.state", np.array(rows["observation.state"]), (2,)),
        ("next.reward", np.array(rows["next.reward"]), (1,)),
        ("observation.images.wrist.grid", grids.reshape(-1, 3) / 255, (3, 1, 1)),
    ):
        expected = {key: getattr(values, key)(0) for key in ("mean", "std", "min", "max")}
        expected |= {f"q{n:02}": np.quantile(values, n / 100, axis=0) for n in (1, 10, 50, 90, 99)}
        for key, value in expected.items():
            np.testing.assert_allclose(stats[name][key], np.reshape(value, shape), strict=True)
    assert "observation.touching" not in stats  # LeRobot would fail to normalise it.
    assert stats["observation.images.depth"]["max"] == [[[900]]]


def test_the_frames_that_are_measured_come_evenly_from_every_step():
    rows = np.flatnonzero(statistics.is_sampled(np.arange(100_000), 100_000))
    assert abs(len(rows) - 1000) < 5
    assert np.abs(np.bincount(rows % 100 // 10) - 100).max() < 15
    depth = np.float32([[[1], [np.nan]], [[np.inf], [3]]])
    assert statistics.sampled_pixels(depth).tolist() == [[1], [3]]
    ramp = np.broadcast_to(np.arange(640)[:, None], (480, 640, 1))
    assert statistics.sampled_pixels(ramp).mean() == pytest.approx(319.5, abs=1)


def test_converting_an_export_gives_back_every_step(arm, tmp_path):
    exported = export(arm, tmp_path / "out", "lerobot")
    assert [text.split()[0] for text in exported.left_out] == [
        *("action_chunk", "action_chunk_mask", "delta", "delta_mask")
    ]
    manifest = convert(tmp_path / "out", tmp_path / "back", chunk=3, scales=[2])
    for split in ("train", "val"):
        assert_identical(stored_steps(tmp_path / "back", split), stored_steps(arm, split))
    original = json.loads((arm / "manifest.json").read_text())
    assert (manifest["fps"], manifest["names"]) == (10, original["names"])
    assert not manifest["unused_fields"] and not manifest["warnings"]
    metadata = trackway.episodes(tmp_path / "back", "val")[0].metadata
    assert metadata["source_episode_id"] == 4 and metadata["robot_type"] == "arm"
    np.testing.assert_array_equal(metadata["goal"], np.float32([4, 0.1]), strict=True)


@pytest.mark.long
def test_an_export_that_has_lost_our_additions_still_converts(edited, tmp_path):
    """LeRobot's own tools copy neither `final_steps` nor our file in `meta`."""
    copy = shutil.copytree(edited, tmp_path / "copy", ignore=shutil.ignore_patterns("final_steps"))
    warned = convert(copy, tmp_path / "cut")["warnings"]
    assert [(w["episodes"], "final observation" in w["text"]) for w in warned] == [([1, 3], True)]
    (copy / "meta/trackway.json").unlink()
    convert(copy, tmp_path / "plain", observation=["state", "front"])
    for folder in (tmp_path / "cut", tmp_path / "plain"):
        steps = stored_steps(folder, "train+val")
        assert np.vstack([s["action"] for s in steps]).tolist() == [[e, -t - 1] for e, t in ROWS]
        assert [s["is_terminal"][-1] for s in steps] == [False, True, False, True]
        assert not any(s["has_filler"] for s in steps)


@pytest.mark.long
def test_another_tools_fields_come_back_as_a_conversion_stores_them(foreign, tmp_path, caplog):
    folder, splits = foreign
    with pytest.raises(TrackwayError, match=r"does not record its rate.*--fps"):
        export(folder, tmp_path / "out", "lerobot")
    assert not (tmp_path / "out").exists()
    exported = export(folder, tmp_path / "out", "lerobot", fps=12.5)
    assert "Episodes 0, 1, 2, 3" in caplog.text and "--last-action real" in caplog.text
    assert exported.remarks == [
        "observation.state holds exact, flags, half, packed, plain, raw, rounded, small, wide",
        "action holds grip, move",
    ]
    info, rows, first = meta(tmp_path / "out"), table(tmp_path / "out"), splits["train"][0]
    assert info["fps"] == 12.5 and row_tasks(tmp_path / "out")[4:6] == ["tâche 0", "tâche 1"]
    assert info["features"]["action"]["names"] == ["grip", "move[0]", "move[1]"]
    assert rows["observation.state"][0][:6] == [
        *first["observation"]["exact"][0].ravel(),
        *first["observation"]["flags"][0],
    ]
    convert(tmp_path / "out", tmp_path / "back")
    convert(folder, tmp_path / "direct")
    back, direct = (stored_steps(tmp_path / name, "train+val") for name in ("back", "direct"))
    for steps in direct:
        steps["language_instruction"] = steps.pop("observation/natural_language_instruction")
    assert_identical(back, direct)


@pytest.mark.long
def test_settings_choose_the_state_the_action_and_the_last_step(foreign, tmp_path):
    folder, splits = foreign
    settings = {"state": "plain,small", "environment_state": "half", "action": "move"}
    settings |= {"exclude": "side,r*d", "splits": "val", "last_action": "real", "fps": 5}
    exported = export(folder, tmp_path / "out", "lerobot", **settings)
    rows, [episode] = table(tmp_path / "out"), splits["val"]
    observed = episode["observation"]
    assert rows["action"] == episode["action"]["move"].tolist()
    state = np.column_stack([observed["plain"], observed["small"]])
    assert rows["observation.state"] == state.tolist()
    assert rows["observation.environment_state"] == observed["half"].tolist()
    assert exported.left_out == [
        *(f"{key} (excluded)" for key in ("observation/side", "observation/rounded", "reward")),
        "action/grip (not in --action)",
    ]
    assert not {"observation.images.side", "next.reward"} & rows.keys()
    assert meta(tmp_path / "out")["splits"] == {"val": "0:1"}


@pytest.mark.long
def test_unusual_datasets_are_exported_and_what_has_no_place_is_named(tmp_path, caplog):
    exported = export(sequences_rlds(tmp_path), tmp_path / "odd", "lerobot", fps=1)
    assert sorted(text.split()[0] for text in exported.left_out) == [
        "episode_metadata/photo",
        *(f"observation/{name}" for name in ("clip", "contacts", "exact", "maybe")),
    ]
    assert table(tmp_path / "odd")["action"] == [0.5, 1.5, 2.5, 3.5]
    assert row_tasks(tmp_path / "odd") == [""] * 4 and "pass --task" in caplog.text

    logged = envlogger_rlds(tmp_path / "log", ["terminal", "cut", "timeout"])
    export(logged, tmp_path / "out", "lerobot", {2: {"instruction": "stop"}}, fps=1, task="go")
    rows = table(tmp_path / "out")
    assert rows["observation.state"] == [[e, t] for e in range(3) for t in range(2)]
    assert rows["next.done"] == [False, True] + [False] * 4
    assert row_tasks(tmp_path / "out") == ["go"] * 4 + ["stop"] * 2
    assert table(tmp_path / "out", "meta/episodes")["episode_metadata/operator"] == ["ada"] * 3


@pytest.mark.long
def test_coded_instructions_open_frame_sizes_and_odd_values(tmp_path, caplog):
    import tensorflow_datasets as tfds

    tensor, frames = tfds.features.Tensor, smooth_frames(3, (8, 6))
    observation = {"image": tfds.features.Image(), "words": tensor(shape=(4,), dtype=np.int32)}
    features = {"observation": observation, "action": np.float32, "delta": np.float32}
    features |= {"language_instruction": tfds.features.Text()}
    features |= dict.fromkeys(("is_last", "is_terminal"), np.bool_)
    episode = {
        "observation": {"image": frames, "words": [[103, 111, 0, 0]] * 3},
        "action": [1, 2, np.nan],
        "delta": [4, 5, 6],
        "language_instruction": [b"\xff"] * 3,
        "is_last": [0, 0, 1],
        "is_terminal": [1, 0, 0],
    }
    other = episode | {"observation": episode["observation"] | {"image": frames[:, :4]}}
    folder = write_rlds(tmp_path, features, {"train": [episode], "test": [other]})
    settings = {"fps": 1, "language": "words"}
    export(folder, tmp_path / "out", "lerobot", splits="train", **settings)
    assert "not UTF-8" in caplog.text and "`is_terminal` is set before" in caplog.text
    assert row_tasks(tmp_path / "out") == ["go"] * 2
    assert meta(tmp_path / "out")["features"]["observation.images.image"]["shape"] == [8, 6, 3]
    convert(tmp_path / "out", tmp_path / "back")
    [steps] = stored_steps(tmp_path / "back", "train")
    assert steps["action"].tolist() == [[1], [2], [0]] and steps["source_delta"].tolist() == [
        4,
        5,
        6,
    ]
    with pytest.raises(
        TrackwayError, match=r"Episode 1: frame 0 of observation/image.*\[8, 6, 3\]"
    ):
        export(folder, tmp_path / "both", "lerobot", **settings)
    export(
        folder,
        tmp_path / "new",
        "lerobot",
        {0: {"instruction": "stop"}},
        splits="train",
        **settings,
    )
    assert row_tasks(tmp_path / "new") == ["stop"] * 2
    assert "do not change observation/words" in caplog.text


@pytest.mark.long
@pytest.mark.parametrize(("fps", "size"), [(30000 / 1001, (32, 48)), (0.005, (33, 35))])
def test_video_has_each_rows_frame_at_its_time(tmp_path, fps, size):
    frames = smooth_frames(12, size).reshape(3, 4, *size, 3)
    episodes = [demo(3, n, final=True, top=frames[n, :3]) for n in range(3)]
    for episode, shown in zip(episodes, frames, strict=True):
        episode["next_obs"]["top"] = shown[1:]
    dataset = make_dataset(tmp_path / "d", episodes, images={"top": {"encoding": "png"}})
    export(dataset, out := tmp_path / "out", "lerobot", {1: {"keep": [1, 4]}}, fps=fps, video=True)
    key, listed, rows = "observation.images.top", table(out, "meta/episodes"), table(out)
    assert key not in rows and meta(out)["features"][key]["dtype"] == "video"
    # No video may last over 1,000 s, which at the slow rate is 5 frames.
    assert listed[f"videos/{key}/file_index"] == ([0, 0, 0] if fps > 1 else [0, 0, 1])
    expected = [*frames[0, :3], *frames[1, 1:3], *frames[2, :3]]
    for e, seconds, frame in zip(rows["episode_index"], rows["timestamp"], expected, strict=True):
        place = {name: listed[f"videos/{key}/{name}"][e] for name in ("chunk_index", "file_index")}
        with av.open(out / meta(out)["video_path"].format(video_key=key, **place)) as video:
            time = listed[f"videos/{key}/from_timestamp"][e] + seconds
            [shown] = [f for f in video.decode(video=0) if abs(f.time - time) < 1e-4]
        assert np.abs(shown.to_ndarray(format="rgb24") - frame.astype(int)).mean() < 8
    assert convert(out, tmp_path / "back")["fps"] == fps
    back = np.vstack(
        [steps["observation/top"] for steps in stored_steps(tmp_path / "back", "train")]
    )
    original = np.delete(frames.reshape(12, *size, 3), 4, axis=0).astype(int)
    assert np.abs(back - original).mean(axis=(1, 2, 3)).max() < 8


@pytest.mark.long
def test_irregular_time_another_rate_depth_and_splits_are_warned_of(arm, tmp_path, caplog):
    caplog.set_level(logging.WARNING)
    export(arm, tmp_path / "fast", "lerobot", fps=30)
    assert "The source has 10 fps, and 30 is stored" in caplog.text
    assert "observation/depth, observation/far_depth" in caplog.text
    assert "all splits (train, val)" in caplog.text and "irregular" not in caplog.text

    times = [0, 0.1, 0.2, 0.3, 0.4, 2.0]
    (tmp_path / "log.csv").write_text("time,x,action\n" + "".join(f"{t},1,2\n" for t in times))
    convert(tmp_path / "log.csv", tmp_path / "log")
    export(tmp_path / "log", tmp_path / "out", "lerobot")
    assert "Episode 0: The timestamps are irregular" in caplog.text
    assert table(tmp_path / "out")["source.timestamp"] == times


def test_a_terminal_that_is_set_only_at_the_last_real_action_is_warned_of(tmp_path, caplog):
    steps = np.arange(4)
    episodes = [
        {"action": np.float32(steps < 3), "is_last": steps == 3, "is_terminal": is_terminal}
        for is_terminal in (steps == 2, steps >= 2)
    ]
    folder = rlds.write(tmp_path / "d", {"train": episodes}, indexed=False)
    export(folder, tmp_path / "out", "lerobot", fps=1, task="go")
    assert table(tmp_path / "out")["next.done"] == [False] * 5 + [True]
    assert "Episode 0: `is_terminal` is set before the end" in caplog.text
