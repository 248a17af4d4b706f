"""Declared operations: their values on every feed, and what a processor makes of them."""

import json
import pickle

import jax
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import trackway
from tests.support import assert_same, make_dataset, solid
from tests.support.training import train
from trackway import TrackwayError
from trackway.data.images import frames
from train.common.device_feed import DeviceFeed

STREAM = pytest.param("stream", marks=pytest.mark.long)  # Its graphs take seconds to trace.
FEEDS = ["indexed", "device", STREAM]

# Each episode's stored values, and what they become.
LATCH = [
    ([0, 0.05, 0.8, 0, -0.6, 0], [1, 1, 0, 0, 1, 1]),
    ([0, 0, -1, 0, 1, 0], [0, 0, 1, 1, 0, 0]),
    ([0, 0.1, -0.1, 0], [1, 1, 1, 1]),  # It follows an episode that ends closed.
    ([1], [0]),
    ([0] * 39 + [-1] + [0] * 30, [0] * 39 + [1] * 31),
]
BINARIZE = [
    ([1, 0.7, 0.3, 0.01, 0.5, 0.98], [1, 0, 0, 0, 1, 1]),
    ([0, 0.96, 0.8, 0.6, 0.7, 0.6], [0, 1, 0.6, 0.6, 0.6, 0.6]),
    ([1, 0.95, 0.05, 0], [1, 0, 0, 0]),
    ([0.5], [0.5]),
    ([0.5] * 69 + [2], [1] * 70),
]
TEXTS = ["poussez l'étoile", "", "b", "c", "d" * 24]


def episode(number):
    commands, openings = (np.float32(table[number][0]) for table in (LATCH, BINARIZE))
    rng, length = np.random.default_rng(number), len(commands)
    codes = np.frombuffer(TEXTS[number].encode().ljust(24, b"\0"), np.uint8).astype(np.int32)
    observed = {
        "state": np.float32(100 * number + np.arange(length)[:, None] ** 2 * [1, -1]),
        "turn": np.float32(Rotation.random(length, rng).as_quat()),
        "flag": np.arange(length) % 2 == 1,
        "codes": np.tile(codes, (length, 1)),
        "top": np.vstack([solid([3 * step] * 3, 1, (8, 8)) for step in range(length)]),
    }
    dones = np.arange(length) == length - 1
    actions = np.stack([commands, openings], axis=1)
    return {"obs": observed, "actions": actions, "rewards": np.ones(length), "dones": dones}


EPISODES = [episode(number) for number in range(5)]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    folder = tmp_path_factory.mktemp("operations") / "d"
    return make_dataset(folder, EPISODES, images={"*": {"encoding": "png"}})


def load(path, dataset, feed="indexed", **settings):
    config = {"datasets": {"d": {"path": path, "state": {"x": "state"}} | dataset}, "feed": feed}
    settings = {"normalize": "none", "batch_size": 87, "field_order": "declared"} | settings
    return trackway.load(config | settings)


def rows(data):
    """Every sample once, in stored order."""
    if data.config.feed == "stream":
        return next(data.stream.samples("d").batch(999).as_numpy_iterator())
    batch = DeviceFeed(data).batch(0) if data.config.feed == "device" else data.batch(0)
    _, order = np.unique(1000 * batch["episode_id"] + batch["step_id"], return_index=True)
    return jax.tree.map(lambda leaf: np.asarray(leaf)[order], batch)


def stored(*keys):
    columns = EPISODES
    for key in keys:
        columns = [one[key] for one in columns]
    return np.concatenate(columns)


def op(key, *ops):
    return {"key": key, "ops": list(ops)}


@pytest.mark.parametrize("feed", FEEDS)
def test_operations_give_the_worked_values(path, feed):
    action = {
        "latched": op("action[0]", "latch"),
        "binary": op("action[1]", "binarize"),
        "open": op("action[0]", "clip", "invert"),
        "angles": op("turn", "euler"),
        "joined": ["state[1]", 0, 1, "flag", {"join": ["action[0]", 1], "ops": ["latch"]}],
    }
    data = load(path, {"action": action}, feed)
    latched, binary = (np.concatenate([row[1] for row in table]) for table in (LATCH, BINARIZE))
    expected = [
        *(latched, binary, 1 - stored("actions")[:, 0].clip(0, 1)),
        *Rotation.from_quat(stored("obs", "turn")).as_euler("xyz").T,
        *(stored("obs", "state")[:, 1], 0 * binary, 0 * binary + 1, stored("obs", "flag")),
        *(latched, 0 * latched),
    ]
    np.testing.assert_allclose(rows(data)["action"][:, 0], np.transpose(expected), atol=1e-6)
    assert data.statistics["d"]["action/latched"]["mean"] == pytest.approx([latched.mean()])


@pytest.mark.parametrize("feed", FEEDS)
def test_reached_drops_the_last_step_after_operations_have_seen_it(path, feed, caplog):
    action = {"move": op("state[0]", "reached"), "grip": op("action[1]", "binarize")}
    data = load(path, {"action": action, "drop_first": 1}, feed, n_obs=2, n_action=2)
    batch, lengths = rows(data), [4, 4, 2, 0, 68]
    steps = np.concatenate([np.arange(1, length + 1) for length in lengths])
    assert data.sizes == {"d": 78} and batch["step_id"].tolist() == steps.tolist()
    grips = np.concatenate([outcome[1:-1] for _, outcome in BINARIZE])
    np.testing.assert_allclose(batch["action"][:, 0], np.transpose([2 * steps + 1, grips]))
    assert (batch["action_mask"][:, 1, 0] == (steps < np.repeat(lengths, lengths))).all()
    earlier = 100 * batch["episode_id"] + np.maximum(steps - 1, 1) ** 2
    assert (batch["observation"]["state"][:, 0, 0] == earlier).all()

    ended = rows(load(path, {"drop_last": 1}, feed, transitions=True))
    assert not ended["terminated"].any() and ended["truncated"].sum() == 4
    assert "drops the terminal step of 4 episodes" in caplog.text


def test_frames_follow_dropped_steps_and_a_transform(path):
    def reverse(trajectory):
        return jax.tree.map(lambda column: column[::-1], trajectory)

    settings = {"transform": reverse, "drop_first": 1, "min_length": 3}
    batch = rows(
        load(path, settings | {"action": {"a": op("state[0]", "reached")}}, images={"top": [8, 8]})
    )
    assert batch["step_id"][:4].tolist() == [1, 2, 3, 4]
    assert (batch["action"][:, 0, 0] == 1 - 2 * batch["step_id"]).all()
    assert (batch["observation"]["image"]["top"][:, 0, 0, 0, 0] == 3 * batch["step_id"]).all()


def test_operations_decode_no_frame_and_survive_pickling(path, monkeypatch):
    monkeypatch.setattr(frames, "decode", None)
    data = load(path, {"action": {"a": op("action", "latch")}}, images={"top": [8, 8]})
    assert data.statistics["d"]["action/a"]["count"] == 87
    monkeypatch.undo()
    assert_same(pickle.loads(pickle.dumps(data)).batch(3), data.batch(3))


def test_operations_in_a_bucket_give_the_local_batches(path, bucket):
    dataset = {"action": {"a": [op("action[0]", "latch"), op("state", "reached"), "action[1]"]}}
    dataset["language"] = {"codes": "codes"}
    settings = {"order": "runs", "shuffle_bytes": 2000, "batch_size": 4, "language": True}
    local, remote = (load(place, dataset, **settings) for place in (path, bucket.upload(path)))
    assert_same([remote.batch(step) for step in range(9)], [local.batch(step) for step in range(9)])


@pytest.mark.parametrize("feed", ["indexed", STREAM])
def test_text_comes_from_codes_or_from_the_config(path, feed):
    def texts(**dataset):
        batch = rows(load(path, dataset, feed, language=True))
        texts = (t.decode() if feed == "stream" else t for t in batch["language_instruction"])
        return dict(zip(batch["episode_id"].tolist(), texts, strict=True))

    assert texts(language={"codes": "codes"}) == dict(enumerate(TEXTS))
    assert list(texts(language={"codes": "codes"}, require_language=True)) == [0, 2, 3, 4]
    assert set(texts(language={"constant": "wipe"}).values()) == {"wipe"}


def test_operations_are_fingerprinted(path):
    variants = [op("action", "clip"), op("action", "invert"), op("action", "invert", "clip")]
    datasets = [{}, {"drop_first": 1}, *({"action": {"a": one}} for one in variants)]
    loaders = [load(path, dataset) for dataset in datasets]
    assert len({data.fingerprints["d"] for data in loaders}) == 5
    means = [data.statistics["d"]["action/a"]["mean"][0] for data in loaders[2:]]
    commands = stored("actions")[:, 0]
    assert means == pytest.approx(
        [x.mean() for x in (commands.clip(0, 1), 1 - commands, (1 - commands).clip(0, 1))]
    )


def processor_of(path, folder, dataset):
    data = load(path, dataset, normalize="gaussian", n_action=6)
    data.save_processor(folder)
    return trackway.load_processor(folder), data.sample("d", 0, 0)


def test_a_processor_undoes_operations_that_have_an_inverse(path, tmp_path, caplog):
    action = {"a": [op("action[1]", "invert"), 0, "action[0]"], "b": 1}
    processor, batch = processor_of(path, tmp_path, {"action": action})
    commands = processor.postprocess(batch["action"][0])
    np.testing.assert_allclose(commands, EPISODES[0]["actions"], atol=1e-6)
    assert commands.dtype == np.float32 and not processor.conventions
    assert "not as stored" not in caplog.text

    processor, batch = processor_of(path, tmp_path, {"action": {"a": op("turn", "euler")}})
    overlap = (processor.postprocess(batch["action"][0]) * EPISODES[0]["obs"]["turn"]).sum(axis=1)
    np.testing.assert_allclose(abs(overlap), 1, atol=1e-5)


def test_a_processor_says_what_it_cannot_undo(path, tmp_path, caplog):
    action = {"state": op("action[0]", "latch"), "closed": op("action[1]", "clip", "invert")}
    processor, batch = processor_of(path, tmp_path, {"action": action})
    # Never under the stored name, where a robot would take an open state for a command to close.
    expected = {"state": np.float64(LATCH[0][1])[:, None], "closed": EPISODES[0]["actions"][:, 1:]}
    assert_same(processor.postprocess(batch["action"][0]), expected, 1e-6)
    declared = np.hstack([expected["state"], 1 - expected["closed"]])
    np.testing.assert_allclose(processor.unnormalize(batch["action"][0]), declared, atol=1e-6)
    assert "1 for open" in processor.conventions["state"] and "1 for open" in caplog.text
    assert processor.conventions["closed"].startswith("clip(action[1]) stays from 0 to 1")


STATE = {"proprio": ["state[1]", 0, op("turn", "euler"), op("flag", "invert")]}


def test_a_processor_derives_the_state_from_stored_fields(path, tmp_path):
    processor, batch = processor_of(path, tmp_path, {"state": STATE})
    assert list(processor.observation_fields) == ["state", "turn", "flag"]
    raw = {name: column[0] for name, column in EPISODES[0]["obs"].items()}
    joined = [0, 0, *Rotation.from_quat(raw["turn"]).as_euler("xyz"), 1]
    for observation in (raw, {"proprio": joined}):
        inputs = processor.preprocess(observation)
        np.testing.assert_allclose(inputs["state"], batch["observation"]["state"][0], atol=1e-5)
    with pytest.raises(TrackwayError, match="lacks 'turn'"):
        processor.preprocess({"state": raw["state"], "flag": True})


@pytest.mark.long
def test_a_run_saves_its_operations_and_resumes_only_with_them(path, tmp_path):
    def run(steps, *ops):
        dataset = {"path": path, "state": STATE, "action": {"a": op("action", *ops)}}
        train(tmp_path, {"d": dataset}, steps=steps)

    run(1, "invert")
    run(2, "invert")
    assert "invert" in json.dumps(json.loads(next(tmp_path.rglob("policy.json")).read_text()))
    policy = trackway.load_policy(tmp_path)
    policy.reset(seed=0)
    assert policy.act({name: column[0] for name, column in EPISODES[0]["obs"].items()}).shape == (
        2,
    )
    with pytest.raises(TrackwayError, match=r"action\.a\.ops"):
        run(3, "clip")


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        ({"action": {"a": op("action", "euler")}}, r"'d': euler\(action\) needs the four columns"),
        ({"action": {"a": op("action", "flip")}}, "cannot be 'flip'.*'clip', 'invert'"),
        ({"action": {"a": ["action", "nope"]}}, "'d': it has no .* field 'nope'"),
        ({"action": {"a": {"key": "action", "constant": 1}}}, "exactly one of"),
        ({"action": {"a": []}}, "exactly one of"),
        ({"action": {"a": [{"key": "turn", "kind": "quaternion"}]}}, "takes no `kind`"),
        ({"state": {"x": op("state", "reached")}}, "depends on later steps"),
        ({"language": "codes"}, '{"codes": "codes"}'),
        ({"language": {"codes": "state"}}, "no row of integers 'state'"),
        ({"require_language": True}, "finds no stored instruction"),
        ({"drop_last": 70}, "no training samples left"),
    ],
)
def test_a_wrong_declaration_is_refused(path, dataset, message):
    with pytest.raises(TrackwayError, match=message):
        load(path, dataset)


def test_a_threshold_hides_no_nan_and_tokens_are_no_text(path):
    def spoil(trajectory):
        trajectory["action"][-1] = np.nan
        trajectory["observation"]["codes"] += 300
        return trajectory

    with pytest.raises(TrackwayError, match=r"non-finite latch\(action\)"):
        load(path, {"transform": spoil, "action": {"a": op("action", "latch")}})
    dataset = {"transform": spoil, "action": {"a": "state"}, "language": {"codes": "codes"}}
    with pytest.raises(TrackwayError, match="no byte"):
        load(path, dataset, language=True).batch(0)


@pytest.mark.parametrize("feed", ["indexed", STREAM])
def test_operations_do_not_take_a_filler_for_a_command(tmp_path, feed):
    states = np.float32([[0], [1], [4], [9], [16]])
    actions = np.float32([[5, 1], [6, 1], [8, 0.7], [11, 0.6]])
    ended = {"obs": {"state": states[:-1]}, "next_obs": {"state": states[1:]}, "actions": actions}
    path = make_dataset(tmp_path / "d", [ended, ended])
    action = {
        "commanded": op("action[0]", "reached"),
        "grip": op("action[1]", "binarize"),
        "moved": op("state", "reached"),
    }
    batch = rows(load(path, {"action": action}, feed))
    expected = [[1, 2, 3, 0], [1, 1, 0.6, 0.6], [1, 3, 5, 7]]
    np.testing.assert_allclose(batch["action"][:, 0].T, np.tile(expected, 2))


@pytest.mark.parametrize("feed", FEEDS)
@pytest.mark.parametrize("source", ["state", op("state", "invert")])
def test_a_final_observation_is_masked_where_actions_have_another_name(tmp_path, feed, source):
    episodes = [{"obs": {"state": np.float32(np.arange(n)[:, None])}} for n in (3, 1)]
    path = make_dataset(tmp_path / "d", episodes)
    dataset = {"action": {"a": source}, "last_action": "filler"}
    batch = rows(load(path, dataset, feed, n_action=2))
    assert batch["action_mask"][..., 0].tolist() == [[1, 1], [1, 0], [0, 0], [0, 0]]


def test_a_kept_transform_cannot_lose_more_steps_than_it_has(path):
    def shorten(trajectory):
        return jax.tree.map(lambda column: column[:2], trajectory)

    dataset = {"transform": shorten, "cache_key": "two steps", "min_length": 5}
    assert load(path, dataset).sizes == {"d": 6}
    with pytest.raises(TrackwayError, match=r"left episode 0 of .* empty"):
        load(path, dataset | {"drop_first": 3})


def test_joined_differences_of_angles_add_up_as_a_single_one_does(path):
    def actions(source):
        dataset = {"action": {"a": source | {"kind": "euler"}}, "fps": 30}
        return rows(load(path, dataset, fps=10))["action"]

    joined = {"join": [op(f"turn[{column}]", "reached") for column in range(3)]}
    np.testing.assert_array_equal(actions(joined), actions(op("turn[0:3]", "reached")))


@pytest.mark.parametrize("feed", ["indexed", STREAM])
def test_operations_keep_the_precision_of_a_transforms_float64(tmp_path, feed):
    northings = 5e6 + 0.01 * np.arange(20)[:, None]
    path = make_dataset(tmp_path / "d", [{"obs": {"state": northings}}])
    dataset = {"state": {"x": ["state", 0]}, "transform": dict}
    batch = rows(load(path, dataset, feed, normalize="bounds"))
    np.testing.assert_allclose(batch["observation"]["state"][:, 0, 0], np.linspace(-1, 1, 20), 1e-4)


def test_cached_statistics_of_operations_are_measured_again_when_operations_change(
    path, cache, monkeypatch, caplog
):
    def measures():
        caplog.clear()
        with caplog.at_level("INFO"):
            load(path, {"action": {"moved": op("state", "reached")}}, normalize="gaussian")
        return "Measuring" in caplog.text

    assert measures() and not measures()
    monkeypatch.setattr("trackway.data.sampling.measure._OPERATIONS_VERSION", -1)
    assert measures()
