"""Every feed treats edited episodes as if they had been recorded so."""

import json
import pickle

import jax
import numpy as np
import pytest

import trackway
from pipelines.mix import describe_mixture
from tests.support import assert_same, demo, make_dataset, solid
from tests.support.foreign import write_rlds
from trackway import TrackwayError
from trackway.data.sampling import direct
from trackway.data.storage.edits import Edit
from trackway.data.transforms import add_return_to_go
from trackway.trees import flatten, map_leaves
from train.common.config import TrainConfig
from train.common.device_feed import DeviceFeed
from train.runs.run import Run

STREAM = pytest.param("stream", marks=pytest.mark.long)
EDITS = {
    0: {"keep": [2, 6], "labels": ["slow"]},
    1: {"exclude": True, "labels": ["slow"]},
    2: {"keep": [5, 9], "instruction": "öffne", "labels": ["fast", "left"]},
    4: {"instruction": "", "note": "nothing was said"},
}


def episode(number, first=0, stop=9):
    """Step t of episode e has the state 100 e + t. Of 9 steps, the last is a terminal filler."""
    steps = np.arange(first, stop)
    frames = np.vstack([solid([40 * number + step] * 3, 1, (8, 8)) for step in steps])
    observed = {"state": np.float32(100 * number + steps), "top": frames}
    count = len(steps) - (stop == 9)
    columns = {
        "obs": map_leaves(lambda column: column[:count], observed),
        "actions": np.float64([[number, step**2] for step in steps[:count]]),
        "rewards": np.float32(steps[:count]),
        "dones": steps[:count] == (7 if stop == 9 else -1),
    }
    return columns | ({"next_obs": map_leaves(lambda c: c[1:], observed)} if stop == 9 else {})


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root, png = tmp_path_factory.mktemp("edits"), {"images": {"*": {"encoding": "png"}}}
    make_dataset(root / "whole", [episode(number) for number in range(5)], **png)
    make_dataset(root / "cut", [episode(0, 2, 6), episode(2, 5), episode(3), episode(4)], **png)
    (root / "edits.json").write_text(json.dumps({"episodes": EDITS}))
    return root


def load(root, dataset=None, **settings):
    edited = {"path": root / "whole", "edits": root / "edits.json"} | (dataset or {})
    return trackway.load({"datasets": {"d": edited}, "batch_size": 60} | settings)


def by_state(data):
    """Each sample once. Sixty draws hold them all."""
    if data.config.feed == "device":
        batch = jax.device_get(DeviceFeed(data).batch(0))
    elif data.config.feed == "stream":
        batch = next(data.stream.samples("d").batch(60).as_numpy_iterator())
    else:
        batch = data.batch(0)
    _, rows = np.unique(batch["observation"]["state"][:, -1, 0], return_index=True)
    assert len(rows) == data.sizes["d"]
    return map_leaves(lambda leaf: leaf[rows], batch)


def texts(batch):
    """Each episode's instruction."""
    pairs = zip(batch["episode_id"].tolist(), batch["language_instruction"], strict=True)
    return dict(sorted({(n, t if isinstance(t, str) else t.decode()) for n, t in pairs}))


def looks_back(trajectory):
    state, flags = trajectory["observation"]["state"], ("is_first", "is_last", "is_terminal")
    seen = {f"seen/{key}": trajectory[key] for key in (*flags, "discount", "_frame_index", "_len")}
    return trajectory | seen | {"since": state - state[0]}


@pytest.mark.parametrize("feed", ["indexed", pytest.param("device", marks=STREAM.marks), STREAM])
@pytest.mark.parametrize(
    ("dataset", "settings"),
    [
        ({}, {"n_obs": 3, "n_action": 4, "scales": [3], "images": {"top": [8, 8]}}),
        ({}, {"transitions": True, "goal": {"source": "final"}, "extra": ["is_last", "discount"]}),
        ({"drop_first": 1, "min_length": 4, "last_action": "real"}, {"transitions": True}),
        (
            {"transform": looks_back},
            {"extra": ["since", *(f"seen/{k}" for k in ("is_first", "is_last", "is_terminal"))]},
        ),
    ],
)
def test_edits_give_the_batches_and_statistics_of_data_that_was_cut_before(
    root, feed, dataset, settings
):
    edited = load(root, dataset, feed=feed, **settings)
    cut = load(root, dataset | {"path": root / "cut", "edits": None}, feed=feed, **settings)
    for key, entry in edited.statistics["d"].items():
        assert_same(entry, cut.statistics["d"][key], 1e-9)
    first, second = (
        {key: leaf for key, leaf in flatten(by_state(data)).items() if not key.endswith("_id")}
        for data in (edited, cut)
    )
    assert_same(first, second, 1e-6)


@pytest.mark.parametrize("feed", ["indexed", STREAM])
def test_a_trimmed_end_is_a_truncation_and_ids_stay_those_of_the_shards(root, feed, caplog):
    batch = by_state(load(root, {"labels": "slow,left"}, feed=feed, normalize="none"))
    assert batch["observation"]["state"].ravel().tolist() == [2, 3, 4, 5, 205, 206, 207]
    assert batch["step_id"].tolist() == [2, 3, 4, 5, 5, 6, 7]
    batch = by_state(load(root, {"labels": "slow,left"}, feed=feed, transitions=True))
    assert batch["step_id"].tolist() == [2, 3, 4, 5, 6, 7]
    assert batch["terminated"].tolist() == [False] * 5 + [True] and not caplog.text
    assert load(root, {"labels": "slow", "last_action": "filler"}, feed=feed).sizes == {"d": 4}


def test_a_return_to_go_is_over_the_longest_episode_that_the_edits_leave(root, tmp_path):
    edits = {n: {"exclude": True} for n in (1, 2, 3)}
    edits |= {0: {"keep": [2, 6], "labels": ["short"]}, 4: {"keep": [3, 9]}}
    (tmp_path / "e.json").write_text(json.dumps({"episodes": edits}))
    dataset = {"edits": tmp_path / "e.json", "transform": add_return_to_go, "labels": ["short"]}
    data = load(root, dataset, state=["return_to_go"], normalize="none")
    # Episode 4 keeps five actions. Episode 0 earns 2, 3, 4 and 5.
    assert data.sample("d", 0, 2)["observation"]["state"].item() == pytest.approx(14 / 5)


def test_a_frame_that_cannot_be_decoded_is_named_by_its_stored_step(root, monkeypatch):
    data = load(root, images={"top": [8, 8]})
    monkeypatch.setattr("trackway.data.images.frames.decode", lambda *_: None)
    with pytest.raises(TrackwayError, match="episode 2, step 6"):
        data.sample("d", 2, 6)


def test_the_shortcut_reads_trimmed_episodes(root, monkeypatch):
    data = load(root, n_obs=3, n_action=3)
    monkeypatch.setattr(direct, "plan_windows", lambda *_: None)
    assert_same(data.batch(0), load(root, n_obs=3, n_action=3).batch(0))
    assert data._windows


def test_a_row_of_a_trimmed_episode_leads_back_to_its_step(root):
    data = load(root, normalize="none")
    assert data.sample("d", 2, 6)["observation"]["state"].item() == 206
    with pytest.raises(TrackwayError, match="no training sample at episode 2, step 4"):
        data.sample("d", 2, 4)


@pytest.mark.parametrize("feed", ["indexed", STREAM])
def test_labels_choose_episodes_and_an_exclusion_list_still_counts(root, feed):
    def episodes(**dataset):
        return sorted(set(by_state(load(root, dataset, feed=feed))["episode_id"].tolist()))

    assert episodes(exclude_labels=["fast"], exclude=[4]) == [0, 3]
    assert episodes(labels=["slow", "fast"], exclude_labels=["left"]) == [0]
    with pytest.raises(TrackwayError, match=r"label 'slwo'.*fast, left, slow"):
        episodes(labels=["slwo"])
    with pytest.raises(TrackwayError, match="Name it as `edits`"):
        episodes(labels=["slow"], edits=None)


def names_its_task(key):
    def transform(trajectory):
        said = trajectory["traj_metadata"]["episode_metadata"]["source_episode"]
        return trajectory | {key: said}

    return transform


@pytest.mark.parametrize("feed", ["indexed", STREAM])
@pytest.mark.parametrize(
    ("dataset", "expected"),
    [
        ({}, {0: "", 2: "öffne", 3: "", 4: ""}),
        ({"require_language": True}, {2: "öffne"}),
        ({"language": {"constant": "go"}}, {0: "go", 2: "öffne", 3: "go", 4: ""}),
        (
            {"language": "episode_metadata/source_episode", "require_language": True},
            {0: "demo_0", 2: "öffne", 3: "demo_3"},
        ),
        ({"transform": dict}, {0: "", 2: "öffne", 3: "", 4: ""}),
        *(
            ({"transform": names_its_task(key)}, {0: "demo_0", 2: "öffne", 3: "demo_3", 4: ""})
            for key in ("language_instruction", "natural_language_instruction")
        ),
    ],
)
def test_an_instruction_replaces_whatever_the_dataset_has(root, feed, dataset, expected):
    assert texts(by_state(load(root, dataset, feed=feed, language=True))) == expected


@pytest.mark.long
@pytest.mark.parametrize("feed", ["indexed", "stream"])
def test_another_tools_dataset_is_edited_by_its_place(tmp_path, feed):
    import tensorflow_datasets as tfds

    codes = tfds.features.Tensor(shape=(3,), dtype=np.int32)
    observed = {"state": np.float32, "natural_language_instruction": tfds.features.Text()}
    step = {"observation": observed | {"instruction": codes}, "action": np.float32}
    step["reward"] = np.float32
    step |= {"is_last": np.bool_, "is_terminal": tfds.features.Tensor(shape=(1,), dtype=np.int32)}
    steps = np.arange(5)

    def foreign(number):
        said = {"natural_language_instruction": ["stored"] * 2 + [""] * 3}
        said["instruction"] = np.int32(np.outer(steps < 2, [104, 105, 0]))
        observation = {"state": np.float32(100 * number + steps), **said}
        ending = {"is_last": steps == 4, "is_terminal": np.int32(steps[:, None] > 1)}
        return {"observation": observation, **ending} | dict.fromkeys(
            ("action", "reward"), 1.0 * steps
        )

    folder = write_rlds(tmp_path, step, {"train": [foreign(number) for number in range(4)]})
    edits = {0: {"keep": [1, 4]}, 1: {"keep": [2, 5]}, 2: {"instruction": "new"}}
    (tmp_path / "edits.json").write_text(json.dumps({"episodes": edits}))
    settings = {"feed": feed, "language": True, "state": ["state"], "transitions": True}
    for language, stored in ((None, "stored"), ({"codes": "instruction"}, "hi")):
        dataset = {"path": folder, "language": language, "require_language": True}
        batch = by_state(load(tmp_path, dataset, **settings))
        assert batch["episode_id"].tolist() == [0] * 2 + [2] * 4 + [3] * 4
        said = [t if isinstance(t, str) else t.decode() for t in batch["language_instruction"]]
        assert said == [stored, "", *["new"] * 4, stored, stored, "", ""]
        assert np.flatnonzero(batch["terminated"]).tolist() == [5, 9]


@pytest.mark.parametrize("feed", ["indexed", STREAM])
def test_keeping_steps_that_an_episode_lacks_is_refused(root, tmp_path, feed):
    (tmp_path / "e.json").write_text('{"episodes": {"3": {"keep": [2, 10]}}}')
    with pytest.raises(TrackwayError, match=r"\[2, 10\] of episode 3, which has 9"):
        load(root, {"edits": tmp_path / "e.json"}, feed=feed).sizes  # noqa: B018


def test_fingerprints_and_caches_change_with_what_a_batch_depends_on(root, tmp_path):
    def opened(changes, **settings):
        (tmp_path / "e.json").write_text(json.dumps({"episodes": EDITS | changes}))
        dataset = {"edits": tmp_path / "e.json", "transform": looks_back, "cache_key": "k"}
        plain = load(root, {"edits": tmp_path / "e.json"}, **settings)
        return plain.fingerprints["d"], load(root, dataset, **settings).sizes["d"]

    before = opened({})
    assert opened({3: {"note": "fine", "labels": ["new"], "keep": [0, 9]}}) == before
    assert opened({1: {"exclude": True, "keep": [1, 2]}}) == before
    assert opened({3: {"instruction": "new"}}) == before
    assert opened({3: {"instruction": "new"}}, language=True) != opened({}, language=True)
    later, size = opened({0: {"keep": [1, 6]}})
    assert later != before[0] and size == before[1] + 1
    assert opened({0: {"keep": [1, 5]}})[0] not in (later, before[0])


def test_a_copy_of_a_loader_keeps_its_edits_while_the_file_changes(root, tmp_path):
    (tmp_path / "e.json").write_text(json.dumps({"episodes": EDITS}))
    data = load(root, {"edits": tmp_path / "e.json"})
    (tmp_path / "e.json").write_text("{}")
    assert_same(pickle.loads(pickle.dumps(data)).batch(3), data.batch(3))


def test_edits_and_their_dataset_may_lie_in_a_bucket(root, bucket):
    bucket.upload(root, "s3://lab/all")
    settings = {"order": "runs", "language": True, "n_obs": 2, "images": {"top": [8, 8]}}
    far = load(root, {"path": "s3://lab/all/whole", "edits": "s3://lab/all/edits.json"}, **settings)
    assert_same(far.batch(2), load(root, **settings).batch(2))


def test_mix_counts_what_the_edits_leave(root):
    lines = describe_mixture(load(root), None).splitlines()
    assert lines[1].split()[3] == str(4 + 3 + 8 + 8)
    assert lines[-1].endswith("1 excluded, 2 trimmed, 2 reworded, 2 labelled.")


def test_a_run_refuses_edits_that_change_between_its_loaders(root, tmp_path):
    run, edits = Run(tmp_path / "run", TrainConfig()), load(root).edits
    run.keep_edits(edits)
    run.keep_edits(load(root).edits)
    with pytest.raises(TrackwayError, match="changed while the run was opening"):
        run.keep_edits({"d": edits["d"].updated({3: Edit(exclude=True)})})


@pytest.mark.long
@pytest.mark.parametrize("feed", ["indexed", "stream"])
def test_a_run_resumes_only_with_the_edits_that_it_began_with(tmp_path, feed):
    from tests.support.training import train

    path, edits = make_dataset(tmp_path / "d", [demo(8, n) for n in range(3)]), tmp_path / "e.json"

    def trained(name, steps, edits):
        dataset = {"d": {"path": path, "edits": edits}}
        constant = {"schedule": "constant", "warmup_steps": 0}
        return train(tmp_path / name, dataset, {"feed": feed}, steps=steps, optimizer=constant)

    edits.write_text('{"episodes": {"0": {"keep": [2, 5]}}}')
    unbroken = trained("unbroken", 4, edits)
    trained("run", 2, edits)
    edits.write_text('{"episodes": {"0": {"keep": [2, 5], "note": "changes no batch"}}}')
    trained("run", 3, edits)
    edits.write_text('{"episodes": {"0": {"keep": [3, 6]}}}')
    for changed in (edits, None):
        with pytest.raises(TrackwayError, match=r"its edits have changed.*run/edits-d.json"):
            trained("run", 4, changed)
    resumed = trained("run", 4, tmp_path / "run/edits-d.json")
    if feed == "indexed":
        assert_same(resumed, unbroken)
