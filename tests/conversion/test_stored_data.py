"""What stock TFDS reads from a converted dataset."""

import json
import shutil

import numpy as np
import pytest

import trackway
from tests.support import assert_same, convert, demo, make_dataset, read_episodes, write_demos
from trackway import TrackwayError


def statistics(folder):
    return json.loads((folder / "statistics.json").read_text())["fields"]


def test_chunks_and_deltas_equal_values_worked_by_hand(tmp_path):
    state = np.float32([[0], [1], [3], [7]])
    episode = {"obs": {"state": state[:3]}, "next_obs": {"state": state[1:]}}
    episode |= {
        "actions": np.float32([[10], [20], [30]]),
        "rewards": [1.0, 2, 3],
        "dones": [0, 0, 1],
    }
    [stored] = read_episodes(make_dataset(tmp_path / "d", [episode], chunk=2, scales=[1, 2]))
    assert stored["action"][:, 0].tolist() == [10, 20, 30, 0]
    assert stored["action_chunk"][..., 0].tolist() == [[10, 20], [20, 30], [30, 30], [30, 30]]
    assert stored["action_chunk_mask"].tolist() == [[1, 1], [1, 1], [1, 0], [0, 0]]
    assert stored["delta"][..., 0].tolist() == [[1, 3], [2, 6], [4, 4], [0, 0]]
    assert stored["delta_mask"].tolist() == [[1, 1], [1, 1], [1, 0], [0, 0]]
    assert (stored["reward"].tolist(), stored["discount"].tolist()) == ([1, 2, 3, 0], [1, 1, 0, 0])
    assert stored["is_first"].tolist() == [1, 0, 0, 0]
    assert stored["is_last"].tolist() == stored["is_terminal"].tolist() == [0, 0, 0, 1]
    assert stored["has_filler"]
    found = statistics(tmp_path / "d")
    assert (found["action"]["count"], found["action"]["min"], found["reward"]["mean"]) == (
        3,
        [10],
        [2],
    )
    assert (found["delta/2/state"]["count"], found["delta/2/state"]["mean"]) == (2, [4.5])


def test_every_dtype_comes_back_exactly(tmp_path):
    fields = {
        "f64": np.array([[1 + 1e-12, -1e300]] * 3),
        "scalar64": np.array([0.1, 0.2, 0.3]),
        "i64": np.array([-(2**63), 2**63 - 1, 300]),
        "u8": np.uint8([[0, 255]] * 3),
        "u16": np.uint16([1, 128, 65535]),
        "i8": np.int8([-128, 0, 127]),
        "flag": np.array([True, False, True]),
        "matrix": np.arange(18, dtype=np.float32).reshape(3, 2, 3),
        "big_endian": np.array([1.5, 2.5, 3.5], ">f4"),
        "nested/deep": np.float32([4, 5, 6]),
    }
    fields["f64"][:, 1] = -1e100
    [stored] = read_episodes(make_dataset(tmp_path / "d", [demo(3, **fields)]))
    for name, values in fields.items():
        np.testing.assert_array_equal(stored[f"observation/{name}"], values)
        assert stored[f"observation/{name}"].dtype.name == values.dtype.name


def test_deltas_of_unsigned_integers_do_not_wrap(tmp_path):
    episode = demo(2, level=np.uint8([[5], [3]]))
    [stored] = read_episodes(
        make_dataset(tmp_path / "d", [episode], scales=[1], delta_fields=["level"])
    )
    assert stored["delta"][0].tolist() == [[-2]]


def test_the_loader_derives_what_is_stored(tmp_path):
    episodes = [
        demo(n, seed=n, final=n % 2 == 1, speed=np.float32(np.arange(n)) ** 2) for n in (1, 4, 9)
    ]
    folder = make_dataset(
        tmp_path / "d", episodes, chunk=3, scales=[1, 5], delta_fields=["speed", "state"]
    )
    stored = read_episodes(folder)
    config = {"n_action": 3, "scales": [1, 5], "normalize": "none", "batch_size": 14}
    batch = trackway.load({"datasets": {"d": {"path": folder}}, **config}).batch(0)
    for row, (episode, step) in enumerate(zip(batch["episode_id"], batch["step_id"], strict=True)):
        np.testing.assert_array_equal(batch["action"][row], stored[episode]["action_chunk"][step])
        np.testing.assert_array_equal(
            batch["action_mask"][row, :, 0], stored[episode]["action_chunk_mask"][step]
        )
        np.testing.assert_array_equal(batch["delta"][row], stored[episode]["delta"][step])
        np.testing.assert_array_equal(batch["delta_mask"][row], stored[episode]["delta_mask"][step])


def test_fields_are_selected_renamed_and_kept(tmp_path):
    episode = demo(4, arm_pos=np.ones((4, 2), "f4"), arm_vel=np.zeros((4, 2), "f4"))
    episode |= {"actions_abs": np.full((4, 1), 9, "f4"), "states": np.ones((4, 5), "f4")}
    settings = {"observation": "arm_*", "action": "actions_abs,actions", "keep": "states"}
    manifest = convert(
        write_demos(tmp_path / "r.h5", [episode]),
        tmp_path / "d",
        rename={"obs/arm_pos": "q"},
        **settings,
    )
    [stored] = read_episodes(tmp_path / "d")
    assert {key for key in stored if key.startswith("observation")} == {
        "observation/q",
        "observation/arm_vel",
    }
    np.testing.assert_array_equal(
        stored["action"], np.hstack([episode["actions_abs"], episode["actions"]])
    )
    assert stored["states"].shape == (4, 5)
    assert (manifest["action_fields"], manifest["unused_fields"]) == (
        {"actions_abs": 1, "actions": 2},
        ["state"],
    )


def test_two_fields_cannot_share_a_name(tmp_path):
    with pytest.raises(TrackwayError, match="Two fields would be stored as 'observation/state'"):
        make_dataset(tmp_path / "d", [demo(2, other=np.zeros(2))], rename={"other": "state"})


def test_deviations_survive_large_offsets_and_small_integers(tmp_path):
    episodes = [demo(3, offset=np.float32([10000, 10001, 10002]))]
    make_dataset(tmp_path / "a", episodes)
    make_dataset(tmp_path / "b", [demo(2, byte=np.uint8([0, 255]))])
    assert statistics(tmp_path / "a")["observation/offset"]["std"] == [
        pytest.approx(0.8165, abs=1e-4)
    ]
    assert statistics(tmp_path / "b")["observation/byte"]["std"] == [127.5]


@pytest.mark.parametrize("workers", [1, 7])
def test_quantiles_are_of_the_whole_split(tmp_path, workers):
    values = np.concatenate([np.linspace(0, 10, 900), np.linspace(40, 50, 100)]).reshape(20, 50)
    make_dataset(tmp_path / "d", [demo(50, x=x) for x in values], workers=workers, shard_bytes=2000)
    assert len(list((tmp_path / "d").glob("*.tfrecord-*"))) >= 7
    assert statistics(tmp_path / "d")["observation/x"]["quantiles"]["0.99"] == [
        pytest.approx(49, abs=0.15)
    ]


def test_validation_episodes_do_not_move_the_statistics(tmp_path):
    episodes = [demo(6, seed) for seed in range(10)]
    manifest = convert(
        write_demos(tmp_path / "raw.h5", episodes), tmp_path / "clean", val_fraction=0.3
    )
    held_out = [e["episode_id"] for e in manifest["episodes"] if e["split"] == "val"]
    episodes[held_out[0]]["obs"]["state"][2] = episodes[held_out[0]]["actions"][2] = 1e6
    convert(write_demos(tmp_path / "raw.h5", episodes), tmp_path / "spiked", val_fraction=0.3)
    assert statistics(tmp_path / "spiked") == statistics(tmp_path / "clean")
    train = np.concatenate([e["actions"] for n, e in enumerate(episodes) if n not in held_out])
    np.testing.assert_allclose(
        statistics(tmp_path / "spiked")["action"]["std"], train.std(axis=0), rtol=1e-6
    )
    derived = [
        trackway.load({"datasets": {"d": {"path": tmp_path / name}}, "scales": [1]}).statistics
        for name in ("clean", "spiked")
    ]
    assert derived[0] == derived[1]


def test_a_renamed_or_copied_folder_opens_normally(tmp_path):
    folder = make_dataset(tmp_path / "d", [demo(5), demo(6, 1)])
    before = read_episodes(folder), trackway.load({"datasets": {"d": {"path": folder}}}).batch(3)
    moved = (tmp_path / "d").rename(tmp_path / "another name")
    copied = shutil.copytree(moved, tmp_path / "copy", copy_function=shutil.copyfile)
    for path in (moved, copied):
        assert_same(read_episodes(path), before[0])
        assert_same(trackway.load({"datasets": {"d": {"path": path}}}).batch(3), before[1])
