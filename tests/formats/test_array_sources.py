"""ManiSkill, UMI, folders of .npy, and HDF5 with a group for each episode."""

import json
import shutil

import imagecodecs
import numpy as np
import pytest
import zarr

from tests.support import convert, read_episodes, smooth_frames, write_hdf5
from tests.support.arrays import maniskill_episode, read_source, write_maniskill
from tests.support.samples import ROWS, SAMPLES, flags, write_zarr
from trackway import TrackwayError

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 123456\n"


def test_maniskill_groups_delimit_episodes_whatever_the_flags_do(tmp_path):
    episodes = [maniskill_episode(3, terminated=np.bool_(t)) for t in ([0, 1, 1], [1, 1, 0])]
    read = read_source(
        write_maniskill(tmp_path / "a.h5", episodes, sim_config={"control_freq": 25})
    )
    assert read.format == "maniskill_hdf5" and read.terminated == [True, False]
    assert read.column("observation/agent/qpos") == [[0, 1, 2, 3]] * 2
    assert read.column("action") == [[10, 11, 12, 0]] * 2
    assert read.first.fps == 25 and not read.warnings
    assert read.first.metadata["episode_metadata/control_mode"][1] == [b"pd_joint_pos"]
    assert read.first.unused == [
        "env_states/actors/cube",
        "env_kwargs",
        "episode_seed",
        "reset_kwargs",
    ]


def test_maniskill_without_observations_observes_the_simulator(tmp_path):
    episode = maniskill_episode(2)
    del episode["obs/agent/qpos"]
    read = read_source(write_maniskill(tmp_path / "a.h5", [episode], obs_mode="none"))
    assert read.column("observation/actors/cube") == [[0, -1, -2]] and "replay" in read.warnings


def test_maniskill_action_trees_are_joined_and_depth_is_an_image(tmp_path):
    depth = np.full((3, 16, 16, 1), 1200, np.int16)
    episode = maniskill_episode(2, actions={"left": ROWS[:2], "right": -ROWS[:2]})
    raw = write_maniskill(tmp_path / "a.h5", [episode | {"obs/sensor_data/top/depth": depth}])
    read = read_source(raw)
    assert read.column("action") == [[0, 0, 1, -1, 0, 0]]
    [frame, *_] = read.first.columns["observation/sensor_data/top/depth"]
    assert (imagecodecs.png_decode(frame) == 1200).all()


def test_maniskill_reports_a_json_file_that_is_absent_or_disagrees(tmp_path):
    raw = write_maniskill(tmp_path / "a.h5", [maniskill_episode(2)] * 2)
    write_hdf5(raw, {"traj_0": maniskill_episode(2)})
    assert "lists 1 episode that it lacks, such as traj_1" in read_source(raw).warnings
    (tmp_path / "a.json").write_text(POINTER)
    with pytest.raises(TrackwayError, match=r"a\.json is a Git LFS pointer"):
        read_source(raw)
    (tmp_path / "a.json").unlink()
    assert "a.json is not beside it" in read_source(raw).warnings


def write_umi(store, codec="imagecodecs_jpegxl"):
    arrays = {"eef_pos": ROWS + 1, "eef_rot_axis_angle": ROWS + 10, "gripper_width": ROWS + 20}
    arrays |= {"demo_start_pose": ROWS + 1, "demo_end_pose": ROWS + 1}
    write_zarr(store, {f"robot0_{name}": values for name, values in arrays.items()}, [4, 9])
    frames, camera = smooth_frames(9), store / "data/camera0_rgb"
    camera.mkdir()
    header = {"shape": frames.shape, "chunks": [1, *frames.shape[1:]], "dtype": "|u1", "order": "C"}
    header |= {"compressor": {"id": codec, "level": 99}, "fill_value": 0, "filters": None}
    (camera / ".zarray").write_text(json.dumps(header | {"zarr_format": 2}))
    for number, frame in enumerate(frames):
        (camera / f"{number}.0.0.0").write_bytes(
            imagecodecs.jpegxl_encode(frame, lossless=True, effort=1)
        )
    return frames


def test_umi_frames_rate_and_actions(tmp_path):
    frames = write_umi(tmp_path / "a.zarr")
    raw = shutil.make_archive(tmp_path / "b.zarr", "zip", tmp_path, "a.zarr")
    settings = {"options": {"next_pose_as_action": True}, "images": {"*": {"encoding": "png"}}}
    manifest = convert(raw, tmp_path / "out", **settings)
    assert manifest["fps"] == 59.94
    assert manifest["unused_fields"] == ["robot0_demo_end_pose", "robot0_demo_start_pose"]
    first, second = read_episodes(tmp_path / "out")
    assert first["action"].tolist() == [[2, 11, 21], [3, 12, 22], [4, 13, 23], [0, 0, 0]]
    assert first["has_filler"] and first["observation/robot0_eef_pos"].ravel().tolist() == [
        1,
        2,
        3,
        4,
    ]
    np.testing.assert_array_equal(second["observation/camera0_rgb"], frames[4:])


def test_zarr_arrays_that_cannot_be_opened_matter_only_if_chosen(tmp_path):
    write_umi(tmp_path / "a.zarr", "no_such_codec")
    with pytest.raises(TrackwayError, match=r"no_such_codec.*Exclude it") as refusal:
        read_source(tmp_path / "a.zarr")
    assert refusal.value.field == "data/camera0_rgb"
    assert len(read_source(tmp_path / "a.zarr", observation="*eef_pos").episodes) == 2
    read = read_source(tmp_path / "a.zarr", exclude="camera*")
    assert "next_pose_as_action" in read.warnings and not read.first.idle_exclusions


@pytest.mark.parametrize(
    "name", ["b.zarr.zip", "a.zarr/data/state/1.0", "a.zarr/data/state/.zarray"]
)
def test_zarr_lfs_pointers_are_named(tmp_path, name):
    SAMPLES["diffusion_policy_zarr"](tmp_path)
    (tmp_path / name).write_text(POINTER)
    with pytest.raises(TrackwayError, match=f"{name} is a Git LFS pointer"):
        read_source(tmp_path / name.split("/")[0])


def test_zarr_array_without_its_header_is_not_dropped(tmp_path):
    SAMPLES["diffusion_policy_zarr"](tmp_path)
    (tmp_path / "a.zarr/data/action/.zarray").unlink()
    with pytest.raises(TrackwayError, match="zarray is missing"):
        read_source(tmp_path / "a.zarr")


def write_npy(folder, arrays):
    for name, values in arrays.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        np.save(folder / f"{name}.npy", values)


def test_npy_folder_with_all_episodes(tmp_path):
    wide = np.asfortranarray(np.hstack([ROWS, -ROWS]))
    write_npy(tmp_path, {"observations": wide, "actions": ROWS, "terminals": flags(3, 8)})
    write_npy(tmp_path, {"config": np.array({"a": 1}), "fps": 5})
    (tmp_path / "preview.mp4").touch()
    read = read_source(tmp_path)
    assert read.column("action") == [[0, 1, 2, 3], [4, 5, 6, 7, 8]] and read.first.fps == 5
    np.testing.assert_array_equal(read.episodes[1].columns["observation/state"], wide[4:])
    assert read.first.unused == ["config", "preview.mp4"]


def test_npy_folder_for_each_episode(tmp_path):
    for number in (10, 9):
        write_npy(tmp_path / f"ep{number}", {"obs/qpos": ROWS[:3] + number, "action": ROWS[1:3]})
        (tmp_path / f"ep{number}/meta.json").write_text('{"fps": 15, "instruction": "wave"}')
    read = read_source(tmp_path)
    assert read.column("observation/qpos") == [[9, 10, 11], [10, 11, 12]]
    assert (read.first.fps, read.first.columns["language_instruction"][0]) == (15, b"wave")


@pytest.mark.parametrize("cause", ["LFS pointer", "truncated", "no sound .npy"])
def test_npy_damage_is_named(tmp_path, cause):
    write_npy(tmp_path, {"obs": ROWS, "actions": ROWS})
    damaged = {
        "LFS pointer": POINTER.encode(),
        "truncated": (tmp_path / "obs.npy").read_bytes()[:-4],
    }
    (tmp_path / "obs.npy").write_bytes(damaged.get(cause, b"nonsense"))
    with pytest.raises(TrackwayError, match=cause):
        read_source(tmp_path)


def test_hdf5_with_a_group_for_each_episode(tmp_path):
    groups = {f"episode_{n}": {"obs": ROWS[:3] + n, "actions": ROWS[1:3]} for n in (10, 9)}
    read = read_source(write_hdf5(tmp_path / "a.h5", groups, {"/": {"fps": 4}}))
    assert read.entries == ["episode_9/0", "episode_10/0"] and read.first.fps == 4
    assert read.column("observation/state") == [[9, 10, 11], [10, 11, 12]]


def test_zarr_jpeg_2000_cache_is_decoded(tmp_path):
    frames = write_umi(tmp_path / "a.zarr", "imagecodecs_jpeg2k")
    for number, frame in enumerate(frames):
        chunk = tmp_path / f"a.zarr/data/camera0_rgb/{number}.0.0.0"
        chunk.write_bytes(imagecodecs.jpeg2k_encode(frame))
    steps = read_source(tmp_path / "a.zarr", images={"*": {"encoding": "png"}}).first
    stored = imagecodecs.png_decode(steps.columns["observation/camera0_rgb"][2])
    np.testing.assert_array_equal(stored, frames[2])


def test_zarr_version_3_with_attributes(tmp_path):
    root = zarr.open_group(tmp_path / "a.zarr", mode="w", attributes={"fps": 10})
    root.create_array("data/arm/state", data=ROWS + 1, attributes={"names": ["x"]})
    root.create_array("meta/episode_ends", data=np.int64([4, 9]))
    root.create_array("meta/seeds", data=np.int64([1, 2]))
    steps = read_source(tmp_path / "a.zarr").first
    assert (steps.fps, steps.unused) == (10, ["meta/seeds"])
    assert steps.names == {"observation/arm/state": ["x"]}


def test_maniskill_files_that_disagree_or_hold_more_are_reported(tmp_path, caplog):
    write_maniskill(tmp_path / "raw/a.h5", [maniskill_episode(2)])
    write_maniskill(tmp_path / "raw/b.h5", [maniskill_episode(3, fail=flags(size=3))], "pd_ee_pose")
    assert "fail" in convert(tmp_path / "raw", tmp_path / "out")["unused_fields"]
    assert "control_mode is pd_ee_pose, and the first episode's is pd_joint_pos" in caplog.text
