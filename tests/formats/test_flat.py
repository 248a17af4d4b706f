"""D4RL, OGBench, Diffusion Policy and other flat arrays."""

import shutil

import numpy as np
import pytest

from pipelines.sources.columns import Buffered
from tests.support import convert, read_episodes, smooth_frames, write_hdf5
from tests.support.samples import ROWS, SAMPLES, flags, write_zarr
from trackway import TrackwayError


def converted(source, **settings):
    out = source.parent / "out"
    shutil.rmtree(out, ignore_errors=True)
    convert(source, out, **settings)
    return read_episodes(out)


def column(episodes, key):
    return [episode[key].ravel().tolist() for episode in episodes]


def terminal(episodes):
    return [bool(episode["is_terminal"].any()) for episode in episodes]


def test_a_terminal_a_timeout_and_a_tail_are_three_episodes(tmp_path, caplog):
    episodes = converted(SAMPLES["d4rl_hdf5"](tmp_path))
    assert column(episodes, "observation/state") == [[0, 1, 2], [3, 4, 5, 6], [7, 8]]
    assert column(episodes, "action") == [[10, 11, 12], [13, 14, 15, 16], [17, 18]]
    assert column(episodes, "reward") == [[20, 21, 22], [23, 24, 25, 26], [27, 28]]
    assert column(episodes, "discount") == [[1, 1, 0], [1, 1, 1, 1], [1, 1]]
    assert terminal(episodes) == [True, False, False]
    assert not any(episode["has_filler"] for episode in episodes)
    assert "last 2 rows have no end flag" in caplog.text


def test_repeated_terminals_warn_or_follow_the_antmaze_preset(tmp_path, caplog):
    arrays = {"observations": ROWS[:5], "actions": ROWS[:5], "terminals": [0, 0, 1, 1, 1]}
    raw = write_hdf5(tmp_path / "ant.hdf5", arrays | {"timeouts": flags(4, size=5)})
    assert column(converted(raw, options={"preset": "antmaze"}), "action") == [[0, 1, 2, 3, 4]]
    assert "antmaze" not in caplog.text
    assert column(converted(raw), "action") == [[0, 1, 2], [3], [4]]
    assert "options.preset=antmaze" in caplog.text


def test_next_observations_give_the_final_step_and_extras_can_be_observed(tmp_path):
    arrays = {"observations": ROWS, "next_observations": ROWS + 0.5, "actions": ROWS + 10}
    arrays |= {
        "terminals": flags(3, 8)[:, None],
        "infos/goal": -ROWS,
        "metadata/policy": np.ones((9, 4)),
    }
    raw = write_hdf5(tmp_path / "a.h5", arrays | {"metadata/algorithm": "sac"})
    first, _ = converted(raw)
    assert (column([first], "observation/state"), column([first], "action")) == (
        [[0, 1, 2, 3, 3.5]],
        [[10, 11, 12, 13, 0]],
    )
    # The goal has no final value, so the episode ends on its last real action.
    first, _ = converted(raw, observation="observations,infos/goal")
    assert (column([first], "observation/infos/goal"), first["has_filler"]) == (
        [[0, -1, -2, -3]],
        False,
    )


def test_a_step_limit_cuts_episodes_without_timeouts(tmp_path):
    raw = write_hdf5(
        tmp_path / "a.h5", {"observations": ROWS, "actions": ROWS, "terminals": flags(4)}
    )
    episodes = converted(raw, options={"max_episode_steps": 3})
    assert column(episodes, "action") == [[0, 1, 2], [3, 4], [5, 6, 7], [8]]
    assert terminal(episodes) == [False, True, False, False]


def test_arrays_of_unequal_length_are_refused(tmp_path):
    raw = write_hdf5(
        tmp_path / "a.h5", {"observations": ROWS[:7], "actions": ROWS, "terminals": flags(8)}
    )
    with pytest.raises(TrackwayError, match="field 'observations': It has 7 rows where 9 belong"):
        converted(raw)


def test_ogbench_ends_on_an_observation_and_brings_its_validation_file(tmp_path):
    SAMPLES["ogbench_npz"](tmp_path)
    np.savez_compressed(
        tmp_path / "a-val.npz", observations=-ROWS, actions=ROWS, terminals=flags(8)
    )
    episodes = converted(tmp_path / "a.npz")
    assert column(episodes, "action")[:2] == [[10, 11, 12, 0], [14, 15, 16, 17, 0]]
    assert terminal(episodes) == [False] * 3 and all(episode["has_filler"] for episode in episodes)
    assert column(read_episodes(tmp_path / "out", "val"), "observation/state") == [
        (-ROWS).ravel().tolist()
    ]


def test_ogbench_pixels_stay_pixels(tmp_path):
    frames = smooth_frames(9)
    np.savez_compressed(
        tmp_path / "a.npz", observations=frames, actions=ROWS, terminals=flags(3, 8)
    )
    episodes = converted(tmp_path / "a.npz", images={"*": {"encoding": "png"}})
    np.testing.assert_array_equal(
        np.concatenate([e["observation/image"] for e in episodes]), frames
    )


@pytest.mark.parametrize("more", [{"valids": np.ones(9)}, {}])
def test_ogbench_loader_output_is_refused(tmp_path, more):
    np.savez(
        tmp_path / "a.npz", observations=ROWS, actions=ROWS, terminals=flags(2, 3, 7, 8), **more
    )
    with pytest.raises(TrackwayError, match="Convert the original file"):
        converted(tmp_path / "a.npz")


def test_zarr_as_a_folder_and_as_a_zip(tmp_path):
    frames = smooth_frames(9)
    write_zarr(
        tmp_path / "a.zarr", {"state": ROWS, "action": -ROWS, "img": np.float32(frames)}, [5, 9]
    )
    shutil.make_archive(tmp_path / "b.zarr", "zip", tmp_path / "a.zarr")
    for name in ("a.zarr", "b.zarr.zip"):
        episodes = converted(tmp_path / name, images={"img": {"encoding": "png"}})
        assert column(episodes, "action") == [[0, -1, -2, -3, -4], [-5, -6, -7, -8]]
        np.testing.assert_array_equal(episodes[1]["observation/img"], frames[5:])


def test_zarr_ends_must_reach_the_last_row(tmp_path):
    write_zarr(tmp_path / "a.zarr", {"state": ROWS, "action": ROWS}, [5, 8])
    with pytest.raises(TrackwayError, match="9 rows where 8 belong"):
        converted(tmp_path / "a.zarr")


def test_a_missing_zarr_chunk_is_reported(tmp_path):
    write_zarr(tmp_path / "a.zarr", {"state": ROWS + 1, "action": ROWS + 1}, [5, 9])
    (tmp_path / "a.zarr/data/state/1.0").unlink()
    manifest = convert(tmp_path / "a.zarr", tmp_path / "out")
    assert "state lacks 1 of its 3 chunks" in manifest["sources"]["."]["warnings"][0]


@pytest.mark.parametrize(
    ("arrays", "terminated"),
    [
        (
            {
                "observations": ROWS,
                "actions": ROWS,
                "terminals": flags(1, 3),
                "episode_terminals": flags(3, 8),
            },
            [True, False],
        ),
        (
            {
                "obs": ROWS,
                "actions": ROWS,
                "episode_starts": flags(0, 4),
                "episode_returns": np.ones(2),
            },
            [False, False],
        ),
        (
            {"states": ROWS, "action": ROWS[:, 0], "terminated": flags(8), "truncated": flags(3)},
            [False, True],
        ),
        ({"obs": ROWS, "acts": ROWS, "dones": flags(3, 8), "rews": ROWS}, [True, True]),
        (
            {"observations": ROWS, "actions": ROWS, "dones": flags(3, 8), "timeouts": flags(3)},
            [False, True],
        ),
        (
            {"observations": ROWS, "actions": ROWS, "terminals": flags(8), "truncations": flags(3)},
            [False, True],
        ),
        (
            {"obs": ROWS, "actions": ROWS, "terminated": flags(8), "dones": flags(3, 8)},
            [False, True],
        ),
        ({"obs": ROWS, "actions": ROWS, "episode_id": [5] * 4 + [2] * 5}, [False, False]),
    ],
    ids=[
        "d3rlpy",
        "stable-baselines",
        "gymnasium",
        "dones",
        "timeouts",
        "truncations",
        "both",
        "ids",
    ],
)
@pytest.mark.parametrize("suffix", [".npz", ".h5"])
def test_common_spellings(tmp_path, arrays, terminated, suffix):
    raw = tmp_path / f"a{suffix}"
    np.savez(raw, **arrays) if suffix == ".npz" else write_hdf5(raw, arrays)
    episodes = converted(raw)
    assert (
        column(episodes, "action")
        == column(episodes, "observation/state")
        == [[0, 1, 2, 3], [4, 5, 6, 7, 8]]
    )
    assert terminal(episodes) == terminated


def test_imitation_has_one_more_observation_in_each_episode(tmp_path):
    np.savez(
        tmp_path / "a.npz",
        obs=ROWS,
        acts=ROWS[:7] + 1,
        indices=[3],
        terminal=[True, False],
        rews=np.ones(7),
    )
    episodes = converted(tmp_path / "a.npz")
    assert column(episodes, "observation/state") == [[0, 1, 2, 3], [4, 5, 6, 7, 8]]
    assert column(episodes, "action") == [[1, 2, 3, 0], [4, 5, 6, 7, 0]]
    assert terminal(episodes) == [True, False]


def test_a_folder_of_clips_without_actions_in_numeric_order(tmp_path):
    for number in (10, 9):
        arrays = {"qpos": ROWS + number, "qvel": ROWS, "names": np.array([b"a", b"b"]), "rate": 200}
        write_hdf5(tmp_path / f"clips/clip_{number}.h5", arrays)
    episodes = converted(tmp_path / "clips")
    assert [episode["observation/qpos"][0, 0] for episode in episodes] == [9, 10]
    assert "action" not in episodes[0] and not episodes[0]["has_filler"]


def test_fortran_ordered_arrays(tmp_path):
    values = np.arange(54.0).reshape(9, 2, 3)
    np.savez(tmp_path / "a.npz", obs=np.asfortranarray(values), actions=ROWS, dones=flags(3, 8))
    np.testing.assert_array_equal(converted(tmp_path / "a.npz")[1]["observation/state"], values[4:])


def test_buffered_reads_equal_plain_slices(monkeypatch):
    monkeypatch.setattr("pipelines.sources.columns.BLOCK_BYTES", 256)
    rng, values = np.random.default_rng(0), np.arange(200)
    buffered, start = Buffered(values), 0
    for _ in range(500):
        start = int(np.clip(start + rng.integers(-12, 20), 0, 200)) % 200
        rows = slice(start, start + int(rng.integers(0, 30)))
        np.testing.assert_array_equal(buffered[rows], values[rows])


def test_episodes_side_by_side_are_not_mistaken_for_steps(tmp_path):
    np.savez(tmp_path / "a.npz", observations=np.ones((5, 50, 4)), actions=np.ones((5, 50, 2)))
    with pytest.raises(TrackwayError, match="side by side"):
        converted(tmp_path / "a.npz")


def test_files_may_differ_in_number_types_and_in_an_excluded_field(tmp_path, caplog):
    (tmp_path / "raw").mkdir()
    for number, reward in enumerate([0, 0, 0.1]):
        more = {"effort": ROWS} if number else {}
        np.savez(
            tmp_path / f"raw/{number}.npz",
            qpos=ROWS,
            actions=ROWS,
            rewards=np.full(9, reward),
            **more,
        )
    assert [e["reward"][0] for e in converted(tmp_path / "raw", exclude="effort,efort")] == [
        0,
        0,
        0.1,
    ]
    assert "'efort'" in caplog.text and "'effort'" not in caplog.text
