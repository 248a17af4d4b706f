"""`trackway inspect` finds what was planted, and nothing else."""

import json
import shutil

import fsspec
import numpy as np
import pytest

import trackway
from tests.support import convert, demo, make_dataset, run, solid
from tests.support.commands import inspect, trackway_prints
from tests.support.foreign import varied_rlds, write_rlds
from tests.viewer import rlds
from trackway import TrackwayError


def by_kind(report):
    return {(own["kind"], own["field"]): own for own in report["findings"]}


def test_each_planted_fault_is_found_at_its_episode_and_step(planted):
    found = by_kind(inspect(planted[0]))
    constant = found.pop(("constant", "observation/still"))
    assert constant["summary"].splitlines() == [
        "observation/still[0] is constant.",
        "observation/still[1] is nearly constant.",
    ]
    assert constant["episodes"] == list(range(28))
    assert found.pop(("blank_instruction", "language_instruction"))["episodes"] == [9]
    assert [(c["episode_id"], c["step"]) for c in found.pop(("flags", "is_last"))["cases"]] == [
        (12, 19)
    ]
    assert {
        key: [(c["episode_id"], c["step"]) for c in own["cases"]] for key, own in found.items()
    } == {
        ("non_finite", "observation/joints"): [(1, 7)],
        ("outlier", "action"): [(2, 5)],
        ("jump", None): [(3, 20)],
        ("black_camera", "observation/wrist"): [(4, 13)],
        ("frozen_camera", "observation/wrist"): [(6, 0), (7, 12)],
        ("idle_start", None): [(8, pytest.approx(15, abs=1))],
        ("duplicate", None): [(11, None), (31, None)],
    }
    assert [case["note"] for case in found["duplicate", None]["cases"]] == [
        "the same as episode 10 of train",
        "the same as episode 14 of train",
    ]


def test_sizes_and_statistics_equal_numpys(planted):
    folder, episodes = planted
    report = inspect(folder)
    assert [(own["episodes"], own["steps"]) for own in report["splits"].values()] == [
        (28, 1120),
        (4, 160),
    ]
    assert report["schema"]["steps"]["observation/wrist"] == {
        "shape": [32, 32, 3],
        "dtype": "uint8",
        "encoding": "png",
    }
    actions = np.vstack([episode["action"][:-1] for episode in episodes[:28]], dtype=float)
    joints = np.vstack([episode["observation"]["joints"] for episode in episodes[:28]], dtype=float)
    for key, values in (("action", actions), ("observation/joints", np.delete(joints, 47, 0))):
        measured = [report["statistics"][key][name] for name in ("mean", "std", "max")]
        np.testing.assert_allclose(measured, [values.mean(0), values.std(0), values.max(0)])


def test_the_exclusion_list_makes_the_dataset_loadable(planted, tmp_path, cache, caplog):
    folder, listed = shutil.copytree(planted[0], tmp_path / "d"), tmp_path / "bad.json"
    assert ("jump", None) not in by_kind(inspect(folder, "--ignore", "joints"))
    with pytest.raises(TrackwayError, match="non-finite"):
        trackway.load({"datasets": {"d": {"path": folder}}})
    inspect(folder, "--exclusions", listed, "--ignore", "wrist,idle_start")
    assert json.loads(listed.read_text()) == [1, 2, 3, 9, 11, 31]
    data = trackway.load(
        {"datasets": {"d": {"path": folder, "exclude": listed}}, "batch_size": 2048}
    )
    assert set(range(28)) - set(data.batch(0)["episode_id"]) == {1, 2, 3, 9, 11}
    assert set(next(data.validation("d"))["episode_id"]) == {28, 29, 30}
    assert "has no episode" not in caplog.text
    trackway.load({"datasets": {"d": {"path": folder, "exclude": [1, 32]}}})
    assert "has no episode 32" in caplog.text
    for flags, message in (
        (["--ignore", "idel_start"], "no field and no kind"),
        (["--exclusions", listed, "--episodes", 5], "would miss"),
    ):
        with pytest.raises(TrackwayError, match=message):
            inspect(folder, *flags)


def test_rest_is_told_from_a_smooth_start_through_a_noisy_velocity(tmp_path):
    rng, episodes = np.random.default_rng(0), []
    for number in range(12):
        time = np.clip(np.arange(120)[:, None] - 30 * (number == 3), 0, None) / 120
        joints = rng.uniform(0.5, 1, 7) * (3 * time**2 - 2 * time**3) + rng.normal(
            0, 5e-4, (120, 7)
        )
        observed = {"qpos": joints, "qvel": 50 * np.gradient(joints, axis=0)}
        episodes.append({"obs": observed | {"effort": rng.normal(size=(120, 7))}})
    episodes.append({"obs": {key: own[:4] for key, own in episodes[0]["obs"].items()}})
    found = by_kind(inspect(make_dataset(tmp_path / "d", episodes)))
    assert {kind: own["episodes"] for (kind, _), own in found.items()} == {
        "idle_start": [3],
        "short": [12],
    }
    assert 30 <= found["idle_start", None]["cases"][0]["step"] < 40


def test_duplicates_compare_every_kind_of_observation_and_keep_a_sound_copy(tmp_path):
    import tensorflow_datasets as tfds

    text, ragged = (
        tfds.features.Text(),
        tfds.features.Tensor(shape=(None,), dtype=np.int32, encoding="bytes"),
    )
    rows = [("a", 1, ""), ("a", 1, "go"), ("a", 1, "go on"), ("b", 1, "go"), ("a", 2, "go")]
    episodes = [
        {
            "observation": {"page": [page], "boxes": [np.int32([box])]},
            "language_instruction": [said],
        }
        for page, box, said in rows
    ]
    features = {"observation": {"page": text, "boxes": ragged}, "language_instruction": text}
    report = inspect(
        write_rlds(tmp_path, features, {"train": episodes}), "--exclusions", tmp_path / "bad.json"
    )
    assert by_kind(report)["duplicate", None]["episodes"] == [1, 2]
    assert json.loads((tmp_path / "bad.json").read_text()) == [0, 2]


def test_what_every_episode_has_excludes_none(tmp_path):
    episodes = [demo(20, seed, unplugged=solid((0, 0, 0), 20)) for seed in range(4)]
    report = inspect(make_dataset(tmp_path / "d", episodes), "--exclusions", tmp_path / "bad.json")
    assert [(own["kind"], own["episodes"]) for own in report["findings"]] == [
        ("black_camera", [0, 1, 2, 3])
    ]
    assert json.loads((tmp_path / "bad.json").read_text()) == []


def test_the_command_writes_nothing_and_needs_neither_tensorflow_nor_jax(planted):
    code = """
import sys
sys.modules.update(dict.fromkeys(["tensorflow", "tensorflow_datasets", "apache_beam", "jax"]))
from pipelines.cli import main
main()
"""
    before = sorted(planted[0].iterdir())
    printed = run("python", "-c", code, "inspect", planted[0]).stdout
    assert sorted(planted[0].iterdir()) == before
    assert "observation/joints[2] is nan" in printed and "2 episodes: train 11; val 31" in printed
    assert "\x1b" not in printed and r"\x1b" in printed


def test_every_encoding_a_bucket_and_the_smallest_episodes(tmp_path):
    folder, splits = varied_rlds(tmp_path)
    report = inspect(folder, "--html", tmp_path / "varied.html")
    for key in ("packed", "exact", "raw", "wide"):
        values = np.concatenate([episode["observation"][key] for episode in splits["train"]])
        assert report["statistics"][f"observation/{key}"]["max"] == values.max(0).ravel().tolist()
    fsspec.filesystem("memory").put(str(folder), f"/{tmp_path.name}/d", recursive=True)
    assert inspect(f"memory://{tmp_path.name}/d") | {"path": ""} == report | {"path": ""}

    episodes = [{"observation": {"x": np.float32(rows)}} for rows in ([1], [], [np.inf, 2])]
    tiny = write_rlds(tmp_path / "tiny", {"observation": {"x": np.float32}}, {"test": episodes})
    report = inspect(tiny, "--html", tmp_path / "tiny.html")
    assert [(own["kind"], own["episodes"]) for own in report["findings"]] == [
        ("non_finite", [2]),
        ("short", [1]),
    ]
    assert (report["statistics_split"], report["statistics"]["observation/x"]["mean"]) == (
        "test",
        [1.5],
    )


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    return make_dataset(
        tmp_path_factory.mktemp("sharded") / "d", [demo(30, n) for n in range(8)], shard_bytes=1_500
    )


def flip_a_bit(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def test_verify_reaches_every_record_and_the_index_and_names_all_damage(sharded, tmp_path, capsys):
    from pipelines import cli

    folder = shutil.copytree(sharded, tmp_path / "d")
    assert inspect(folder, "--verify", "--episodes", 1)["verified"] == {"records": 8, "indexes": 1}
    _, second, third, last = shards = sorted(folder.glob("*.tfrecord-*"))
    flip_a_bit(second, -100)
    third.write_bytes(third.read_bytes()[:-10])
    last.unlink()
    assert "damaged" not in trackway_prints("inspect", folder, "--episodes", 1)
    with pytest.raises(TrackwayError, match=f"{second.name} is damaged.*again"):
        cli.run(["inspect", str(folder), "--episodes", "1", "--verify", "--json"])
    damage = json.loads(capsys.readouterr().out)["findings"][0]
    assert damage["episodes"] == [3, 5, 6, 7]
    assert [path.name in damage["summary"] for path in shards] == [False, True, True, True]

    folder = shutil.copytree(sharded, tmp_path / "e")
    flip_a_bit(folder / "index-train.zip", 4100)
    with pytest.raises(TrackwayError, match=r"index-train\.zip is damaged"):
        inspect(folder, "--verify")


def test_bridges_splits_are_the_same_and_is_last_is_never_set(public_data):
    found = by_kind(inspect(public_data / "bridge_dataset"))
    assert found["duplicate", None]["summary"] == "train and val are the same 25 episodes."
    assert found["duplicate", None]["episodes"] == list(range(25, 50))
    assert found["flags", "is_last"]["summary"] == "is_last is never set."
    assert {kind for kind, _ in found} == {"duplicate", "flags", "black_camera"}


@pytest.mark.long
def test_the_pendulum_experts_are_sound_but_for_lost_boundaries(public_data, tmp_path):
    expert = dict(np.load(public_data / "experts/expert_pendulum.npz"))
    expert["episode_starts"][200::2000] = False
    del expert["episode_returns"]
    np.savez(tmp_path / "joined.npz", **expert)
    convert(tmp_path / "joined.npz", tmp_path / "d", val_fraction=0)
    [jump] = inspect(tmp_path / "d")["findings"]
    assert {case["step"] for case in jump["cases"]} == {200} and len(jump["cases"]) >= 8


def test_nan_in_every_filler_does_not_hide_the_episode_with_a_real_one(tmp_path):
    episodes = []
    for number in range(3):
        values = np.float32([number, 1, 2, np.nan])
        keys = ("action", "reward", "discount")
        episodes.append({key: values.copy() for key in keys} | {"is_last": np.isnan(values)})
    episodes[1]["action"][2] = np.nan
    found = by_kind(inspect(rlds.write(tmp_path / "d", {"train": episodes}, indexed=False)))
    assert [key for key in found if key[0] == "non_finite"] == [("non_finite", "action")]
    assert found["non_finite", "action"]["episodes"] == [1]
    assert found["non_finite", "action"]["excludes"]
