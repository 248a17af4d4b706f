"""robomimic, LIBERO, Isaac Lab, ALOHA and Minari."""

import io
import json

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
from PIL import Image

from tests.support import convert, demo, read_episodes, smooth_frames, write_demos, write_hdf5
from tests.support.aloha import write_aloha
from tests.support.arrays import read_source
from tests.support.samples import ROWS, flags, minari_episode, write_minari
from trackway import TrackwayError


def names(manifest, split):
    return [episode["episode"] for episode in manifest["episodes"] if episode["split"] == split]


def test_robomimic_keeps_its_own_splits_and_numeric_order(tmp_path):
    episodes = {f"demo_{n}": demo(3, n) for n in range(12)}
    masks = {
        "train": range(10),
        "valid": [10],
        "better": [1, 2, 10],
        "better_train": [1],
        "better_valid": [2, 10],
    }
    masks = {name: np.array([f"demo_{n}" for n in demos], "S") for name, demos in masks.items()}
    raw = write_hdf5(tmp_path / "a.hdf5", {"data": episodes, "mask": masks})
    manifest = convert(raw, tmp_path / "all")
    assert [e["episode"] for e in manifest["episodes"]] == list(episodes)
    assert (names(manifest, "val"), names(manifest, "other")) == (["demo_10"], ["demo_11"])
    subset = convert(raw, tmp_path / "better", options={"mask": "better"})
    assert (names(subset, "train"), names(subset, "val")) == (["demo_1"], ["demo_2", "demo_10"])
    with pytest.raises(TrackwayError, match="its own validation split"):
        convert(raw, tmp_path / "again", val_fraction=0.5)


def test_robomimic_dones_never_split_and_next_obs_ends_the_episode(tmp_path):
    episode = demo(5, final=True) | {"dones": [0, 1, 1, 0, 1]}
    convert(write_demos(tmp_path / "a.hdf5", [episode]), tmp_path / "out")
    [stored] = read_episodes(tmp_path / "out")
    np.testing.assert_array_equal(stored["observation/state"][-1], episode["next_obs"]["state"][-1])
    assert stored["is_terminal"].tolist() == [0, 0, 0, 0, 0, 1]


def test_libero_has_language_and_repeats_demo_names_across_files(tmp_path):
    for task in ("open", "close"):
        problem = {
            "data": {"problem_info": json.dumps({"language_instruction": f"{task} the drawer"})}
        }
        write_hdf5(
            tmp_path / f"raw/{task}_demo.hdf5",
            {"data/demo_0": {"obs": {"ee": ROWS}, "actions": ROWS}},
            problem,
        )
    convert(tmp_path / "raw", tmp_path / "out", options={"observed_after_action": True})
    close, opened = read_episodes(tmp_path / "out")
    assert set(close["language_instruction"]) == {b"close the drawer"}
    assert (opened["source_file"], opened["source_episode"]) == (b"open_demo.hdf5", b"demo_0")
    assert opened["action"].ravel().tolist() == [1, 2, 3, 4, 5, 6, 7, 8, 0]


def test_isaac_lab_has_nested_groups_and_no_rewards(tmp_path):
    episode = {
        "actions": ROWS,
        "obs/policy/joint_pos": ROWS,
        "initial_state/articulation/robot/pose": ROWS[:1],
    }
    raw = write_demos(tmp_path / "a.hdf5", [episode | {"states/articulation/robot/pose": -ROWS}])
    convert(raw, tmp_path / "out", observation="policy/*,states/*")
    [stored] = read_episodes(tmp_path / "out")
    np.testing.assert_array_equal(stored["observation/states/articulation/robot/pose"], -ROWS)
    np.testing.assert_array_equal(stored["observation/policy/joint_pos"], ROWS)
    assert not stored["reward"].any() and not stored["is_terminal"].any()


def test_aloha_raw_frames_depth_and_base(tmp_path):
    depth = np.random.default_rng(0).integers(0, 4000, (3, 48, 64), np.uint16)
    more = {"base_action": np.ones((3, 2)), "observations/images/top_depth": depth}
    write_aloha(tmp_path / "raw/episode_0.hdf5", smooth_frames(3), **more)
    convert(tmp_path / "raw", tmp_path / "out", images={"top": {"encoding": "png"}})
    [stored] = read_episodes(tmp_path / "out")
    np.testing.assert_array_equal(stored["observation/top"], smooth_frames(3))
    np.testing.assert_array_equal(stored["observation/top_depth"][..., 0], depth)
    assert stored["action"].shape == (3, 16) and (stored["action"][:, 14:] == 1).all()


def test_aloha_jpegs_need_a_declared_order_and_a_whole_ending(tmp_path):
    jpegs = write_aloha(tmp_path / "episode_0.hdf5", smooth_frames(3), "bgr")
    with pytest.raises(TrackwayError, match=r"observations/images/top.*--color-order bgr"):
        convert(tmp_path / "episode_0.hdf5", tmp_path / "out")
    with h5py.File(tmp_path / "episode_0.hdf5", "a") as file:
        file["observations/images/top"][2, len(jpegs[2]) - 40 :] = 0
    with pytest.raises(TrackwayError, match="cut short"):
        convert(tmp_path / "episode_0.hdf5", tmp_path / "out", images={"*": {"color_order": "rgb"}})


def jpeg(frame):
    buffer = io.BytesIO()
    Image.fromarray(frame).save(buffer, "JPEG")
    return buffer.getvalue()


def box(*shape):
    return {"type": "Box", "shape": shape}


def test_minari_observation_that_is_one_jpeg_is_a_camera(tmp_path):
    jpegs = [jpeg(frame) for frame in smooth_frames(9)]
    write_minari(tmp_path, [minari_episode({})], box(48, 64, 3))
    with h5py.File(tmp_path / "data/main_data.hdf5", "a") as file:
        file["episode_0"].pop("observations", None)
        view = file.create_dataset("episode_0/observations", (9,), h5py.vlen_dtype(np.uint8))
        for step, data in enumerate(jpegs):
            view[step] = np.frombuffer(data, np.uint8)
    assert read_source(tmp_path).first.columns["observation/image"] == jpegs


@pytest.mark.parametrize("storage", ["hdf5", "arrow", "parquet"])
def test_minari_nested_spaces_jpegs_and_text(tmp_path, storage):
    pair = {"type": "Tuple", "subspaces": [box(1), {"type": "Discrete"}]}
    space = {"type": "Dict", "subspaces": {"grid": box(2, 2), "view": box(48, 64, 3), "pair": pair}}
    grid, jpegs = np.arange(36.0).reshape(9, 2, 2), [jpeg(frame) for frame in smooth_frames(9)]
    if storage == "hdf5":
        observations = {
            "grid": grid,
            "pair/_index_0": ROWS,
            "pair/_index_1": np.arange(9),
            "mission": ["gó"] * 9,
        }
        write_minari(tmp_path / "m", [minari_episode(observations, terminated=True)], space)
        with h5py.File(tmp_path / "m/data/main_data.hdf5", "a") as file:
            view = file.create_dataset(
                "episode_0/observations/view", (9,), h5py.vlen_dtype(np.uint8)
            )
            for step, data in enumerate(jpegs):
                view[step] = np.frombuffer(data, np.uint8)
    else:
        folder = tmp_path / "m/data/0"
        folder.mkdir(parents=True)
        (folder / "metadata.json").write_text("{}")
        (folder.parent / "metadata.json").write_text(
            json.dumps({"observation_space": json.dumps(space)})
        )
        observations = [
            {
                "grid": grid[t].ravel(),
                "view": jpegs[t],
                "pair": {"0": ROWS[t], "1": t},
                "mission": "gó",
            }
            for t in range(9)
        ]
        padded = {"actions": [*(ROWS[:8] + 1), ROWS[0]], "rewards": [1.0] * 8 + [0]}
        table = pa.table(
            {
                "observations": observations,
                "terminations": flags(7),
                "truncations": flags(),
                **padded,
            }
        )
        write = pa.feather.write_feather if storage == "arrow" else pa.parquet.write_table
        write(table, folder / f"part-0.{storage}")
    assert convert(tmp_path / "m", tmp_path / "out")["format"] == "minari_dataset"
    [stored] = read_episodes(tmp_path / "out", decode_images=False)
    np.testing.assert_array_equal(stored["observation/grid"], grid)
    assert stored["observation/view"].tolist() == jpegs
    assert stored["observation/pair/1"].tolist() == list(range(9))
    assert stored["observation/mission"][0].decode() == "gó"
    assert stored["action"].ravel().tolist() == [1, 2, 3, 4, 5, 6, 7, 8, 0]
    assert (stored["reward"].sum(), stored["has_filler"], stored["is_terminal"][-1]) == (
        8,
        True,
        True,
    )
