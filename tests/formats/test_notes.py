"""What the array formats hold beside their steps: rates, clocks, names, attributes and links."""

import json

import h5py
import numpy as np
import pytest
import zarr

from pipelines.conversion.frames import encode_jpeg
from tests.support import convert, demo, read_episodes, smooth_frames, write_hdf5
from tests.support.aloha import write_aloha
from tests.support.arrays import read_source
from tests.support.samples import ROWS, SAMPLES, minari_episode, write_minari
from trackway import TrackwayError

PAIRS = np.hstack([ROWS, -ROWS]) + 1


@pytest.mark.parametrize(
    ("notes", "fps"),
    [
        ({"fps": 30}, 30),
        ({"dt": np.float32(0.02)}, 50),
        ({"dt": 0.005, "decimation": 4}, 50),
        ({"control_freq": [20]}, 20),
        ({"dt": np.full(9, 0.1)}, 10),
        ({"dt": 0.005, "frame_skip": 4}, None),
        ({"fps": "20.5"}, 20.5),
        ({"fps": 0}, None),
        ({"fps": "fast"}, None),
    ],
)
def test_rates_in_scalars_and_attributes(tmp_path, notes, fps):
    arrays = {"obs": ROWS, "actions": ROWS}
    np.savez(tmp_path / "a.npz", **arrays, **notes)
    write_hdf5(tmp_path / "b.h5", arrays | notes)
    assert [episode.fps for episode in read_source(tmp_path).episodes] == [fps, fps]
    if np.size(next(iter(notes.values()))) == 1:
        assert read_source(write_hdf5(tmp_path / "c.h5", arrays, {"/": notes})).first.fps == fps


@pytest.mark.parametrize(
    ("name", "values", "start"),
    [
        ("timestamps", np.arange(9) / 20, 0),
        ("time_ms", np.arange(9) * 50, 0),
        ("timestamp", 1_700_000_000 * 10**9 + np.arange(9) * 50_000_000, 1.7e9),
        ("time", np.arange(9), None),
        ("timestamps", np.arange(9) * 50.0, None),
    ],
)
def test_clocks_are_stored_in_seconds_if_their_unit_is_known(tmp_path, name, values, start):
    np.savez(tmp_path / "a.npz", obs=ROWS, actions=ROWS, **{name: values})
    steps = read_source(tmp_path).first
    if start is None:
        assert (steps.fps, steps.unused) == (None, [name])
    else:
        assert (steps.fps, steps.unused) == (20, [])
        np.testing.assert_allclose(steps.columns["timestamp"] - start, np.arange(9) / 20, atol=1e-6)


def test_names_come_from_arrays_and_attributes(tmp_path):
    arrays = {"qpos": PAIRS, "qvel": PAIRS, "tip": PAIRS, "actions": PAIRS}
    arrays |= {"joint_names": [b"hip", b"knee"], "names_tip": [b"only"]}
    raw = write_hdf5(tmp_path / "a.h5", arrays, {"actions": {"names": '["left", "right"]'}})
    steps = read_source(raw).first
    joints = {f"observation/{name}": ["hip", "knee"] for name in ("qpos", "qvel")}
    assert steps.names == joints | {"action": ["left", "right"]} and steps.unused == ["names_tip"]


def test_flat_files_list_all_that_they_do_not_store(tmp_path):
    arrays = {"observations/a": ROWS, "observations/b": ROWS, "next_observations/a": ROWS + 1}
    arrays |= {"actions": ROWS, "terminals": 0 * ROWS, "returns": [1, 2], "metadata/seed": 3}
    attributes = {"/": {"robot": "arm", "instruction": "wave"}, "actions": {"unit": "m"}}
    raw = write_hdf5(tmp_path / "a.h5", arrays, attributes)
    steps = read_source(raw).first
    unused = ["actions/unit", "metadata/seed", "next_observations/a", "returns", "robot"]
    assert sorted(steps.unused) == unused and steps.columns["language_instruction"][0] == b"wave"
    assert read_source(raw, keep="metadata/seed").column("metadata/seed") == [[3] * 9]


def test_every_other_array_format_gives_its_rate_and_lists_its_notes(tmp_path):
    notes = {"fps": 25, "operator": "kim"}
    write_aloha(tmp_path / "aloha/episode_0.hdf5", smooth_frames(3))
    write_minari(tmp_path / "minari", [minari_episode(ROWS)])
    for path in tmp_path.rglob("*.hdf5"):
        with h5py.File(path, "a") as file:
            file.attrs.update(notes)
    SAMPLES["diffusion_policy_zarr"](tmp_path)
    zarr.open_group(tmp_path / "a.zarr").attrs.update(notes)
    np.savez(tmp_path / "og.npz", observations=ROWS, actions=ROWS, terminals=ROWS == 8, **notes)
    for name in ("aloha", "minari", "a.zarr", "og.npz"):
        steps = read_source(tmp_path / name).first
        assert steps.fps == 25 and "operator" in steps.unused, name


def test_minari_reports_episodes_that_its_metadata_counts_in_vain(tmp_path):
    write_minari(tmp_path, [minari_episode(ROWS)])
    (tmp_path / "data/metadata.json").write_text(json.dumps({"total_episodes": 2}))
    assert "counts 2 episodes, and it holds 1" in read_source(tmp_path).warnings


def robomimic(path, episode, env_args, attributes=None, **more):
    attributes = {"data": {"env_args": json.dumps(env_args)}} | (attributes or {})
    return write_hdf5(path, {"data/demo_0": episode, **more}, attributes)


def test_robocasa_gives_its_instruction_and_rate_and_lists_the_rest(tmp_path):
    attributes = {"data/demo_0": {"ep_meta": json.dumps({"lang": "open it"}), "success": True}}
    more = {
        "mask/better": [b"demo_0"],
        "mask/train": [b"demo_0", b"demo_7"],
        "data/calibration/k": ROWS,
    }
    raw = robomimic(
        tmp_path / "a.h5", demo(3), {"env_kwargs": {"control_freq": 20}}, attributes, **more
    )
    read = read_source(raw)
    assert (read.first.fps, read.first.columns["language_instruction"][0]) == (20, b"open it")
    unused = ["data/calibration", "data/env_args", "ep_meta", "mask/better", "success"]
    assert sorted(read.first.unused) == unused and "demo_7" in read.warnings
    assert read_source(raw, keep="success").column("success") == [[True] * 3]


@pytest.mark.parametrize(("saved", "text"), [('"go"', b"go"), ('press "on"', b'press "on"')])
def test_an_instruction_loses_only_the_quotes_around_it(tmp_path, saved, text):
    attributes = {"data/demo_0": {"ep_meta": json.dumps({"lang": saved})}}
    read = read_source(robomimic(tmp_path / "a.h5", demo(3), {}, attributes))
    assert read.first.columns["language_instruction"][0] == text


def test_isaac_states_are_those_before_each_action(tmp_path):
    episode = {"actions": ROWS[:3], "states/robot/q": ROWS[1:4], "initial_state/robot/q": ROWS[:1]}
    settings = {"sim_args": {"dt": 0.01, "decimation": 5}}
    read = read_source(robomimic(tmp_path / "a.h5", episode, settings))
    assert read.column("observation/robot/q") == [[0, 1, 2, 3]] and read.first.fps == 20
    raw = robomimic(tmp_path / "a.h5", episode | {"obs/tip": ROWS[:3]}, settings)
    assert read_source(raw, keep="states/*").column("states/robot/q") == [[0, 1, 2]]


def test_isaac_quaternions_of_both_versions_get_one_order(tmp_path, caplog):
    for name, turn, root in (("a", [4, 1, 2, 3], {}), ("b", [1, 2, 3, 4], {"format_version": 1})):
        observed = {"eef_quat": np.float32([turn]), "root_pose": np.float32([[7, 8, 9, *turn]])}
        episode = {"actions": ROWS[:1], "obs": observed}
        robomimic(tmp_path / f"raw/{name}.h5", episode, {"env_name": "", "type": 2}, {"/": root})
    convert(tmp_path / "raw", tmp_path / "out")
    for stored in read_episodes(tmp_path / "out"):
        assert stored["observation/eef_quat"].tolist() == [[4, 1, 2, 3]]
        assert stored["observation/root_pose"].tolist() == [[7, 8, 9, 4, 1, 2, 3]]
    assert "eef_quat" in caplog.text and "is xyzw, and the first episode's is wxyz" in caplog.text


def test_libero_warns_until_its_option_is_set(tmp_path):
    raw = robomimic(tmp_path / "a.h5", demo(3), {}, {"data": {"bddl_file_name": "a.bddl"}})
    assert "observed_after_action=true" in read_source(raw).warnings
    assert not read_source(raw, options={"observed_after_action": False}).warnings


def test_robomimic_times_stay_with_their_observations_when_actions_move(tmp_path):
    episode = demo(4) | {"time": np.array([0, 0.1, 0.25, 0.35])}
    raw = robomimic(tmp_path / "a.h5", episode, {})
    convert(raw, tmp_path / "out", options={"observed_after_action": True})
    [stored] = read_episodes(tmp_path / "out")
    assert stored["timestamp"].tolist() == [0, 0.1, 0.25, 0.35]
    assert (stored["action"][:3] == episode["actions"][1:]).all()


def test_robomimic_next_obs_that_do_not_follow_warn(tmp_path):
    episode = demo(4, final=True)
    assert not read_source(robomimic(tmp_path / "a.h5", episode, {})).warnings
    episode["next_obs"] = {"state": episode["next_obs"]["state"] + 1}
    assert "`next_obs`" in read_source(robomimic(tmp_path / "a.h5", episode, {})).warnings


def test_links_double_no_episode_and_a_broken_one_is_named(tmp_path):
    raw = robomimic(tmp_path / "a.h5", demo(3), {})
    with h5py.File(raw, "a") as file:
        file["data/best"], file["data/demo_1"] = h5py.SoftLink("/data/demo_0"), file["data/demo_0"]
        file["data/demo_0/obs/up"] = h5py.SoftLink("/data/demo_0")
    read = read_source(raw)
    assert read.entries == ["demo_0"] and "best is a link to demo_0" in read.warnings
    with h5py.File(raw, "a") as file:
        file["data/demo_0/obs/top"] = h5py.ExternalLink("frames.h5", "/top")
    with pytest.raises(TrackwayError, match=r"link to /top in frames\.h5, which is missing"):
        read_source(raw)


def test_time_unit_says_what_a_clock_counts(tmp_path):
    options = {"time_unit": "ms"}
    np.savez(tmp_path / "a.npz", obs=ROWS, actions=ROWS, time=20 * np.arange(9))
    assert read_source(tmp_path).first.fps is None
    steps = read_source(tmp_path, options=options).first
    assert steps.fps == 50 and steps.columns["timestamp"][-1] == pytest.approx(0.16)
    np.savez(tmp_path / "a.npz", obs=ROWS, actions=ROWS)
    with pytest.raises(TrackwayError, match="time_unit` finds no array"):
        read_source(tmp_path, options=options)


def test_an_observed_clock_or_future_and_a_lost_final_row_are_reported(tmp_path):
    np.savez(tmp_path / "a.npz", qpos=ROWS, actions=ROWS[:8], time=np.arange(8) / 10)
    said = read_source(tmp_path / "a.npz").warnings
    assert "takes in the clock `time`" in said and "final row of `qpos` is not stored" in said
    read = read_source(tmp_path / "a.npz", observation=["qpos"])
    assert read.first.fps == 10 and "clock" not in read.warnings
    store = zarr.open_group(str(tmp_path / "b.zarr"), mode="w", zarr_format=2)
    store["data/obs"], store["data/next_obs"], store["meta/episode_ends"] = (
        ROWS,
        ROWS + 1,
        np.array([9]),
    )
    assert "next_obs, which tells the future" in read_source(tmp_path / "b.zarr").warnings
    assert not read_source(tmp_path / "b.zarr", exclude=["next_obs"]).warnings


def test_a_clip_observes_its_encoded_frames(tmp_path):
    jpegs = [encode_jpeg(frame, 90) for frame in smooth_frames(9, (32, 32), 0)]
    np.savez(tmp_path / "a.npz", qpos=ROWS, wrist=np.array(jpegs), phase=np.array(["reach"] * 9))
    steps = read_source(tmp_path).first
    assert steps.columns["observation/wrist"] == jpegs and steps.unused == ["phase"]
