"""Statistics come from a run or another project's file, and are written in those projects' files."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import trackway
from tests.support import assert_same, demo, make_dataset
from tests.support.training import train
from trackway import TrackwayError
from trackway.data.stats.normalization import Normalizer

STEPS = 12
RNG = np.random.default_rng(0)
STATES = np.float32(RNG.normal(size=(STEPS, 3)))
ACTIONS = np.float32(np.hstack([0.01 * RNG.normal(size=(STEPS, 2)), np.arange(STEPS)[:, None] % 2]))

# The small deviations make each project's epsilon show, and put inputs beyond ten deviations.
ACTION = {
    "mean": [0.001, -0.002, 0.5],
    "std": [0.002, 0.004, 0.5],
    "min": [-0.05, -0.06, 0.0],
    "max": [0.05, 0.04, 1.0],
    "q01": [-0.008, -0.01, 0.0],
    "q99": [0.006, 0.012, 1.0],
}
STATE = {
    "mean": [0.1, 0.2, -0.3],
    "std": [0.05, 1.0, 2.0],
    "min": [-3.0, -3.0, -4.0],
    "max": [3.0, 4.0, 3.0],
    "q01": [-1.0, -0.5, -2.0],
    "q99": [1.0, 1.5, 0.5],
}
ZEROS = dict.fromkeys(STATE, [0.0] * 3)
OPENVLA = {"action": ACTION | {"mask": [True, True, False]}, "proprio": STATE, "num_transitions": 9}
OCTO = json.loads(json.dumps(OPENVLA).replace('"q', '"p'))
OTHER = OPENVLA | {"proprio": STATE | {"mean": [7.0] * 3}}


def openpi(padding=0, **changes):
    def group(vectors):
        return {key: vectors[key] + [0.0] * padding for key in ("mean", "std", "q01", "q99")}

    return {"norm_stats": {"state": group(STATE) | changes, "actions": group(ACTION) | changes}}


def gaussian(values, vectors, epsilon):
    return (values - np.array(vectors["mean"])) / (np.array(vectors["std"]) + epsilon)


def percentiles(values, vectors, epsilon):
    low, high = np.array(vectors["q01"]), np.array(vectors["q99"])
    return 2 * (values - low) / (high - low + epsilon) - 1


def with_raw_gripper(actions):
    return np.hstack([actions[:, :2], ACTIONS[:, 2:]])


@pytest.fixture(scope="module")
def arm(tmp_path_factory):
    episode = {"obs": {"state": STATES, "goal": STATES[::-1, :2]}, "actions": ACTIONS}
    return {
        "path": make_dataset(tmp_path_factory.mktemp("supplied") / "lab", [episode]),
        "state": {"xy": "state[0:2]", "angle": {"key": "state[2]", "kind": "angle"}},
        "action": {"move": "action[0:2]", "gripper": "action[2]"},
        "last_action": "real",
    }


@pytest.fixture
def write(tmp_path):
    def write(content, name="dataset_statistics.json"):
        (tmp_path / name).write_text(json.dumps(content))
        return str(tmp_path / name)

    return write


def settings(mode="gaussian", **more):
    modes = {"default": mode, "gripper": "none"}
    return {"field_order": "declared", "normalize": modes, "batch_size": STEPS, **more}


def load(dataset, statistics=None, mode="gaussian", name="arm", **more):
    datasets = {name: dataset | {"statistics": statistics}}
    return trackway.load(settings(mode, datasets=datasets, **more))


def rows(data):
    """The steps of the first batch, with their states and actions."""
    if data.config.feed == "device":
        from train.common.device_feed import DeviceFeed
        from train.distributed.sharding import Placement

        batch = DeviceFeed(data, Placement()).batch(0)
    else:
        batch = next(iter(data.batches()))
    parts = batch["step_id"], batch["observation"]["state"][:, 0], batch["action"][:, 0]
    return tuple(map(np.asarray, parts))


def assert_rows(data, states, actions):
    steps, *values = rows(data)
    np.testing.assert_allclose(np.hstack(values), np.hstack([states, actions])[steps], 1e-6, 1e-6)


def refusal(*arguments, **more):
    with pytest.raises(TrackwayError) as error:
        load(*arguments, **more)
    assert "'arm'" in str(error.value)
    return str(error.value)


@pytest.mark.parametrize("feed", ["indexed", "device", "stream"])
@pytest.mark.parametrize("project", ["octo", "openvla", "pi0", "pi05"])
def test_foreign_statistics_give_their_projects_values(arm, write, project, feed, monkeypatch):
    monkeypatch.delattr("trackway.data.sampling.measure._measure")
    content, mode, formula = {
        "octo": (OCTO, "gaussian", lambda *a: gaussian(*a, 1e-8)),
        "openvla": ({"arm": OPENVLA}, "bounds_q99", lambda *a: percentiles(*a, 1e-8).clip(-1, 1)),
        "pi0": (openpi(29, q01=None, q99=None), "gaussian", lambda *a: gaussian(*a, 1e-6)),
        "pi05": (openpi(), "quantile_unclipped", lambda *a: percentiles(*a, 1e-6)),
    }[project]
    data = load(arm, write(content), mode, feed=feed)
    assert_rows(data, formula(STATES, STATE), with_raw_gripper(formula(ACTIONS, ACTION)))


@pytest.mark.parametrize("mode", ["gaussian", "bounds_q99", "quantile_unclipped"])
def test_a_processor_carries_supplied_statistics_and_inverts_them(arm, write, tmp_path, mode):
    path = write(openpi())
    data = load(arm, path, mode)
    data.save_processor(tmp_path / "model")
    Path(path).unlink()
    steps, states, actions = rows(data)
    processor = trackway.load_processor(tmp_path / "model")
    assert_same(processor.preprocess({"state": STATES[steps[0]]}), {"state": states[:1]})
    expected = ACTIONS.clip(ACTION["q01"], ACTION["q99"]) if mode == "bounds_q99" else ACTIONS
    np.testing.assert_allclose(processor.postprocess(actions), expected[steps], atol=1e-7)


@pytest.mark.parametrize(
    ("mode", "usual", "above", "below"),
    [("bounds_q99", [0, -1], [0, 1], [0, -1]), ("quantile_unclipped", [-1, -1], [-1, 1e6], None)],
)
def test_percentile_modes_on_a_constant_and_on_a_rare_signal(mode, usual, above, below):
    entry = {"mean": [2, 0.1], "std": [0, 0.01], "min": [2, -1], "max": [2, 1]}
    normalizer = Normalizer.fit(entry | {"quantiles": {"0.01": [2, 0.1], "0.99": [2, 0.1]}}, mode)
    for dtype in (np.float32, np.float64):
        values = normalizer.normalize(dtype([[[2, 0.1], [3, 0.6], [1, -0.4]]]))[0]
        np.testing.assert_allclose(values[0], usual, atol=3e-3 * (below is None))
        np.testing.assert_allclose(values[1:], [above, below or [-1, -1e6]], rtol=1e-5)
    np.testing.assert_allclose(normalizer.unnormalize(np.float64(usual)), [2, 0.1], atol=1e-7)


@pytest.mark.parametrize("feed", ["indexed", "device", "stream"])
def test_coinciding_percentiles_make_a_step_on_every_feed(arm, write, feed):
    usual = STATES[5].tolist()
    data = load(arm, write(changed("proprio", q01=usual, q99=usual)), "bounds_q99", feed=feed)
    steps, states, _ = rows(data)
    np.testing.assert_allclose(states, np.where(usual < STATES, 1, -1)[steps], atol=1e-6)


def test_a_zero_deviation_gives_zero_and_is_reported(arm, write, caplog):
    data = load(arm, write(OCTO | {"proprio": STATE | {"std": [0.0, 1.0, 2.0]}}))
    assert not rows(data)[1][:, 0].any()
    assert "observation/xy[0] is constant in the supplied statistics" in caplog.text


def test_a_file_is_read_as_people_save_it(arm, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "params").mkdir()  # as in a checkpoint of openpi
    (tmp_path / "norm_stats.json").write_text(json.dumps(openpi()), encoding="utf-8-sig")
    for place in ("~", "~/norm_stats.json", tmp_path):
        assert load(arm, place).statistics["arm"]["action/move"]["mean"] == [0.001, -0.002]
    (tmp_path / "config.json").write_text(json.dumps({"norm_stats": {"arm": OTHER}}))
    assert load(arm, "~/config.json").statistics["arm"]["observation/angle"]["mean"] == [7]


def test_a_source_in_a_bucket_is_fetched_once_for_a_mixture(arm, write, tmp_path, bucket):
    write({"a": OPENVLA, "b": OTHER})
    url = bucket.upload(tmp_path)
    bucket.forget()
    data = trackway.load(settings(datasets=dict.fromkeys("ab", arm | {"statistics": url})))
    assert [data.statistics[n]["observation/angle"]["mean"] for n in "ab"] == [[-0.3], [7]]
    assert len(bucket.requests(f"{url}/dataset_statistics.json")) == 1


@pytest.mark.parametrize(
    ("name", "explicit", "entries"),
    [
        ("arm", "x", ["x", "arm", "lab"]),
        ("arm", None, ["arm", "lab"]),
        ("arm", None, ["lab", "x"]),
        ("bridge_dataset", None, ["bridge_orig", "x"]),
        ("bridge_orig", None, ["bridge_dataset", "x"]),
        ("arm", None, ["x"]),
    ],
)
def test_an_entry_is_chosen_by_name(arm, write, name, explicit, entries):
    path = write(dict.fromkeys(entries[::-1], OPENVLA) | {entries[0]: OTHER})
    data = load(arm, {"path": path, "dataset": explicit}, name=name)
    assert data.statistics[name]["observation/angle"]["mean"] == [7]


def test_an_entry_is_never_guessed(arm, write, caplog):
    path = write({"x": OPENVLA, "y": OTHER})
    assert "one of: x, y" in refusal(arm, path)
    assert "Choose from: x, y" in refusal(arm, {"path": path, "dataset": "z"})
    mixture = settings(datasets=dict.fromkeys("xy", arm | {"statistics": write({"x": OPENVLA})}))
    with pytest.raises(TrackwayError, match=r"Dataset 'y'.*one of: x\."):
        trackway.load(mixture)
    assert "drop `dataset`" in refusal(arm, {"path": write(OCTO), "dataset": "z"})
    trackway.load(mixture)
    assert caplog.text.count("all of x, y take them") == 1


def changed(group, **changes):
    return OPENVLA | {group: OPENVLA[group] | changes}


@pytest.mark.parametrize(
    ("content", "more", "words"),
    [
        ({"action": OPENVLA["action"]}, {}, ["no 'proprio'", '"state": []']),
        (OPENVLA | {"proprio": ZEROS}, {}, ["all zeros", '"state": []']),
        (
            OPENVLA | {"action": {key: row * 2 for key, row in ACTION.items()}},
            {},
            ["'action' has 6 columns", "3 columns (move 2, gripper 1)"],
        ),
        (openpi(mean=[1, 1], std=[1, 1], q01=None, q99=None), {}, ["has 2 columns", "has 3"]),
        (
            openpi(mean=[1, 1] + [0] * 30, std=[1, 1] + [0] * 30, q01=None, q99=None),
            {},
            ["2 columns, then 30 of zeros", "has 3"],
        ),
        (OPENVLA, {"scales": [2], "delta_fields": ["xy"]}, ["no delta/2/xy", "Drop `scales`"]),
        (openpi(), {"mode": "bounds"}, ["no min or max", "'bounds'"]),
        (openpi(q01=None, q99=None), {"mode": "bounds_q99"}, ["no q01 or q99"]),
        (openpi(q01=[0] * 3, q99=[0] * 3), {"mode": "quantile"}, ["no min or max"]),
        (OCTO, {"mode": "median"}, ["no median"]),
        (changed("proprio", std=[1, float("nan"), 1]), {}, ["observation/xy", "non-finite std"]),
        (changed("proprio", std=[1, 1, -1]), {}, ["observation/angle", "negative std"]),
        (changed("proprio", q01=[9, 9, 9]), {}, ["q01 above its q99"]),
        (changed("proprio", std=[1, 1]), {}, ["'proprio'", "one length"]),
        (changed("proprio", std="wide"), {}, ["'proprio'", "lists of numbers"]),
        ({"fields": {}}, {}, ["no known kind"]),
    ],
)
def test_a_file_that_does_not_fit_is_refused(arm, write, content, more, words):
    message = refusal(arm, write(content), **more)
    assert all(word in message for word in words), message


def test_a_place_without_one_file_is_refused(arm, write, tmp_path):
    assert "does not exist" in refusal(arm, str(tmp_path / "absent"))
    assert "holds none" in refusal(arm, str(tmp_path))
    write(OCTO), write(openpi(), "norm_stats.json")
    assert "Name one" in refusal(arm, str(tmp_path))


def test_statistics_are_lent_but_not_both_supplied_and_borrowed(arm, write):
    lender = arm | {"statistics": write(OCTO)}
    data = trackway.load(settings(datasets={"a": lender, "b": arm | {"statistics_of": "a"}}))
    assert data.statistics["b"] == data.statistics["a"]
    with pytest.raises(TrackwayError, match="'b' has both"):
        trackway.load(settings(datasets={"a": arm, "b": lender | {"statistics_of": "a"}}))


@pytest.mark.parametrize("feed", ["indexed", "device"])
def test_a_field_that_is_not_normalised_needs_no_statistics(arm, write, feed):
    path, modes = write(OPENVLA | {"proprio": ZEROS}), {"state": "none", "gripper": "none"}
    data = load(arm, path, normalize=modes, scales=[1], delta_fields=["xy"], feed=feed)
    assert list(data.statistics["arm"]) == ["action/gripper", "action/move"]
    assert_rows(data, STATES, with_raw_gripper(gaussian(ACTIONS, ACTION, 1e-8)))
    assert not load(arm, path, state=[]).structure.state


@pytest.mark.parametrize("format", ["octo", "openpi"])
def test_a_mask_exempts_its_columns_whatever_the_fields_and_is_passed_on(
    arm, write, tmp_path, format, caplog
):
    whole = arm | {"action": {"action": "action"}}
    data = load(whole, write(OCTO), normalize="gaussian")
    data.save_statistics(tmp_path / "again.json", format)
    expected = gaussian(STATES, STATE, 1e-8), with_raw_gripper(gaussian(ACTIONS, ACTION, 1e-8))
    assert_rows(data, *expected)
    assert_rows(load(whole, str(tmp_path / "again.json"), normalize="gaussian"), *expected)
    assert "as normalised" not in caplog.text
    load(arm, write(changed("action", mask=[True] * 3)))
    assert "mark action/gripper as normalised" in caplog.text


def test_a_recorded_goal_is_no_part_of_a_foreign_state(arm, write):
    dataset, goal = arm | {"state": {"goal": "goal"} | arm["state"]}, {"source": "recorded"}
    assert "no observation/goal" in refusal(dataset, write(OCTO), goal=goal)
    data = load(dataset, write(OCTO), goal=goal, normalize={"goal": "none", "gripper": "none"})
    assert data.statistics["arm"]["observation/xy"]["mean"] == [0.1, 0.2]


def test_a_padded_dataset_is_split_by_its_widths_and_written_as_batches_are(arm, write, tmp_path):
    narrow = arm | {"action": {"move": "action[1]", "gripper": "action[2]"}}
    path = write(OPENVLA | {"action": {key: row[1:] for key, row in OPENVLA["action"].items()}})
    data = trackway.load(settings(datasets={"a": arm, "b": narrow | {"statistics": path}}))
    assert data.statistics["b"]["action/move"]["mean"] == [-0.002]
    data.save_statistics(tmp_path, "octo", dataset="b")
    action = json.loads(Path(path).read_text())["action"]
    assert (action["mean"], action["mask"]) == ([-0.002, 0, 0.5], [True, False, False])
    assert trackway.load(data.config).statistics == data.statistics


def test_a_processor_supplies_its_fields_by_name(arm, write, tmp_path):
    first = load(arm, write(OTHER), name="lab")
    first.save_processor(tmp_path / "model")
    for place in (tmp_path / "model", tmp_path / "model/processor.json"):
        assert load(arm, place, field_order="sorted").statistics["arm"] == first.statistics["lab"]


@pytest.mark.parametrize(
    ("sources", "more", "words"),
    [
        ({"state": {"xy": "state"}}, {}, "observation/xy has 2 columns, and the dataset's has 3"),
        ({"state": {"place": "state"}}, {}, "no observation/place"),
        ({}, {"state": {"xy": {}, "angle": {"encoding": "sincos"}}}, "the dataset's is sincos"),
        ({}, {"action": {"move": {"relative_to": "xy"}, "gripper": {}}}, "relative to 'xy'"),
        ({}, {"scales": [1, 2], "delta_fields": ["xy"]}, "no delta/2/xy"),
    ],
)
def test_a_processor_of_other_fields_is_refused(arm, tmp_path, sources, more, words):
    load(arm, scales=[1], delta_fields=["xy"]).save_processor(tmp_path)
    assert words in refusal(arm | sources, tmp_path, **more)


def test_a_stored_run_supplies_its_statistics(tmp_path, caplog, bucket):
    stored = Path(__file__).parents[1] / "stored/v1"
    run = shutil.copytree(stored / "runs/bc", tmp_path / "run")
    dataset = {"path": make_dataset(tmp_path / "d", [demo(4, state=1, action=1)])}
    (expected,) = json.loads((run / "dataset_statistics.json").read_text())["datasets"].values()
    alone = shutil.copy(run / "dataset_statistics.json", tmp_path)
    url, file = bucket.upload(run), "dataset_statistics.json"
    for place in (run, run / "checkpoints/2", run / file, url, f"{url}/{file}", alone):
        assert "no checkpoint beside it" not in caplog.text
        data = trackway.load({"datasets": {"d": dataset | {"statistics": place}}})
        assert data.statistics["d"] == expected
    assert "no checkpoint beside it" in caplog.text


def test_a_run_keeps_supplied_statistics_and_resumes_without_the_file(arm, write, tmp_path):
    path = write(openpi(), "norm_stats.json")
    datasets, expected = {"arm": arm | {"statistics": path}}, load(arm, path).statistics
    train(tmp_path / "run", datasets, settings(), steps=1)
    Path(path).unlink()
    train(tmp_path / "run", datasets, settings(), steps=2)
    assert trackway.load_policy(tmp_path / "run").statistics == expected["arm"]


@pytest.mark.parametrize(
    ("modes", "words"),
    [
        ({"action": "quantile_unclipped"}, "exceeds"),
        ({"default": "bounds_q99"}, "whether 'gripper'"),
    ],
)
def test_a_bounded_head_refuses_actions_not_known_to_be_bounded(arm, write, tmp_path, modes, words):
    datasets = {"arm": arm | {"statistics": write(openpi())}}
    data = {"field_order": "declared", "normalize": modes | {"gripper": "none"}}
    with pytest.raises(TrackwayError, match=words):
        train(tmp_path / "run", datasets, data, network={"head": {"kind": "ddpm"}})


@pytest.mark.parametrize(
    ("format", "mode"),
    [
        ("octo", "gaussian"),
        ("openvla", "bounds_q99"),
        ("openpi", "gaussian"),
        ("openpi", "quantile_unclipped"),
    ],
)
def test_a_written_file_makes_its_reader_normalise_as_the_loader(arm, tmp_path, format, mode):
    data = load(arm, mode=mode)
    data.save_statistics(tmp_path / "out", format)
    data.save_statistics(remote := f"memory://{tmp_path.name}/file.json", format)
    assert load(arm, remote, mode).statistics == load(arm, tmp_path / "out", mode).statistics
    assert_same(load(arm, tmp_path / "out", mode).batch(3), data.batch(3), 1e-7)
    name, keys, epsilon = {
        "octo": ("dataset_statistics.json", ["action"], 1e-8),
        "openvla": ("dataset_statistics.json", ["arm", "action"], 1e-8),
        "openpi": ("norm_stats.json", ["norm_stats", "actions"], 1e-6),
    }[format]
    vectors = json.loads((tmp_path / "out" / name).read_text())
    for key in keys:
        vectors = vectors[key]
    theirs = (gaussian if mode == "gaussian" else percentiles)(ACTIONS, vectors, epsilon)
    theirs = theirs.clip(-1, 1) if mode == "bounds_q99" else theirs
    steps, _, actions = rows(data)
    theirs = np.where(vectors.get("mask", True), theirs, ACTIONS)
    np.testing.assert_allclose(theirs[steps], actions, atol=1e-6)


@pytest.mark.parametrize("feed", ["indexed", "stream"])
def test_a_mixture_is_written_in_each_projects_shape(arm, tmp_path, feed):
    data = trackway.load(settings(datasets=dict.fromkeys("ab", arm), state=[], feed=feed))
    path = tmp_path / "file.json"
    data.save_statistics(path, "octo")
    octo = json.loads(path.read_text())
    assert list(octo) == ["a", "b"]
    action = octo["a"].pop("action")
    assert octo["a"] == {"num_transitions": STEPS, "num_trajectories": 1}
    assert action.keys() == {"mean", "std", "min", "max", "p01", "p99", "mask"}
    assert (action["mask"], action["max"]) == ([True, True, False], ACTIONS.max(0).tolist())
    data.save_statistics(path, "openvla", dataset="b")
    assert json.loads(path.read_text())["b"]["proprio"] == ZEROS
    with pytest.raises(TrackwayError, match="`dataset` to one of: a, b"):
        data.save_statistics(path, "openpi")


def test_raw_batches_write_their_measurements_for_openpi(arm, tmp_path):
    load(arm, normalize="none").save_statistics(tmp_path, "openpi")
    actions = json.loads((tmp_path / "norm_stats.json").read_text())["norm_stats"]["actions"]
    np.testing.assert_allclose(actions["std"], ACTIONS.std(0), atol=2e-6)


def test_writing_invents_no_bounds_and_spares_a_runs_file(arm, write, tmp_path, caplog):
    data = load(arm, write(openpi(), "norm_stats.json"), "quantile")
    with pytest.raises(TrackwayError, match="min and max of action/move"):
        data.save_statistics(tmp_path, "openvla")
    with pytest.raises(TrackwayError, match="octo, openvla, openpi"):
        data.save_statistics(tmp_path, "lerobot")
    data.save_statistics(tmp_path, "octo")
    assert "no mode like 'quantile'" in caplog.text
    write({"format_version": 1, "datasets": {}})
    with pytest.raises(TrackwayError, match="Trackway needs"):
        data.save_statistics(tmp_path, "octo")


def test_declared_constants_and_rare_raw_signals_are_not_reported(tmp_path, caplog):
    values = np.float32([RNG.normal(size=300), np.arange(300) < 1, np.ones(300)]).T
    path = make_dataset(tmp_path / "d", [{"obs": {"state": values}, "actions": values}])
    action = {"move": ["action[0]", 0, "action[2]"], "gripper": "action[1]"}
    caplog.clear()
    load({"path": path, "state": {"zero": 0}, "action": action})
    assert caplog.messages == ["Dataset 'arm': action/move[2] is constant."]
