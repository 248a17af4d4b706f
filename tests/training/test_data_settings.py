"""Every trainer against every loader setting: it takes effect, or it is refused by name."""

import dataclasses
import functools
import importlib
import json
import re
import shutil

import jax
import numpy as np
import pytest

from tests.support import make_dataset, smooth_frames
from tests.support.arm import write_arm
from tests.support.corridor import CORRIDOR
from tests.support.training import CONFIG_CLASSES
from trackway import TrackwayError
from trackway.config import merged, parse, to_json_data
from trackway.data.config import DataConfig, DatasetConfig
from trackway.files import fingerprint
from train.common.data_settings import EPISODES

CAMERA = {"images": {"top": [8, 8]}}
STREAM = {"feed": "stream"}
EDITED = {"datasets": {"a": {"edits": "a.json"}}}
IN_A_BUCKET = {"datasets": {"b": {"path": "s3://lab/b"}}}


def squared(trajectory):
    observation = {name: values * values for name, values in trajectory["observation"].items()}
    return trajectory | {"observation": observation}


# A value for each setting, and the other settings without which it would mean nothing.
SETTINGS = {
    "weight_by_size": (True, {}),
    "batch_size": (4, {}),
    "seed": (5, {}),
    "n_obs": (2, {}),
    "n_action": (3, {}),
    "scales": ([2], {}),
    "state": (["state"], {}),
    "action": ({"action": {"relative_to": "state"}}, {}),
    "delta_fields": (["qpos"], {"scales": [2]}),
    "normalize": ("median", {}),
    "goal": ({}, {}),
    "language": (True, {}),
    "transitions": (True, {}),
    "sequences": (True, {"n_action": 4}),
    "images": (CAMERA["images"], {}),
    "augment": ({"brightness": 0.5}, CAMERA),
    "image_cache_bytes": (1 << 20, CAMERA),
    "resize": ("area", {"images": {"top": [5, 5]}}),
    "reduced_decoding": (False, {"images": {"top": [5, 5]}}),
    "resize_with_pad": (True, {"images": {"top": [5, 8]}}),
    "layout": ("octo", {}),
    "keep_image_prob": (0.5, {}),
    "feed": ("stream", {}),
    "shuffle_bytes": (1, STREAM),
    "extra": (["reward"], {}),
    "order": ("runs", {}),
    "disk_cache_bytes": (1 << 20, IN_A_BUCKET),
    "field_order": ("declared", {"state": ["state", "qpos", "usable"]}),
    "n_step": (2, {}),
    "discount": (0.9, {}),
    "fps": (5, {"n_action": 2}),
    "value_goal": ({"source": "final"}, {"goal": {}}),
    "datasets.a.path": ("b", {}),
    "datasets.a.weight": (3, {}),
    "datasets.a.split": ("val", {}),
    "datasets.a.val_split": ("train", {}),
    "datasets.a.state": ({"state": "reward", "qpos": "qpos[1,0]", "usable": "usable"}, {}),
    "datasets.a.action": ({"action": "reward"}, {}),
    "datasets.a.images": ({"top": "side"}, CAMERA),
    "datasets.a.depth_units": ({"depth": 0.01}, {"images": {"depth": [8, 8]}}),
    "datasets.a.language": ("episode_metadata/source_file", {}),
    "datasets.a.last_action": ("filler", {}),
    "datasets.a.action_mask": ("usable", {"state": ["state", "qpos", "usable"]}),
    "datasets.a.statistics_of": ("b", {}),
    "datasets.a.fraction": (0.5, {}),
    "datasets.a.min_length": (10, {}),
    "datasets.a.exclude": ([0, 1], {}),
    "datasets.a.filter": (lambda trajectory: trajectory["_len"][0] > 9, {}),
    "datasets.a.transform": (squared, {}),
    "datasets.a.cache_key": ("v1", {"datasets": {"a": {"transform": squared}}}),
    "datasets.a.index": ("indexes", {}),
    "datasets.a.drop_first": (1, {}),
    "datasets.a.drop_last": (1, {}),
    "datasets.a.require_language": (True, {}),
    "datasets.a.statistics": ("skills", {}),
    "datasets.a.fps": (10, {}),
    "datasets.a.edits": ("a.json", {}),
    "datasets.a.labels": (["some"], EDITED),
    "datasets.a.exclude_labels": (["some"], EDITED),
}
# These change only the speed, so their effect is that the loader has them.
OF_SPEED = {"image_cache_bytes", "disk_cache_bytes", "datasets.a.cache_key", "datasets.a.index"}
OF_SPEED |= {"datasets.a.fps"}
# These need data or files of their own, so the loader's tests show their effect.
OF_OTHER_DATA = {"datasets.a.require_language", "datasets.a.statistics"}
LANGUAGE = {"language", "datasets.a.language"}  # test_language.py shows theirs.
OF_OTHER_DATA |= LANGUAGE
# These only choose the episodes, so their effect shows in the batches that a learner is about to take.
# `datasets.a.path` is trained on, to show that other episodes give other weights.
OF_EPISODES = {f"datasets.a.{key}" for key in EPISODES - {"path"}}
OF_EPISODES |= {"weight_by_size", "disk_cache_bytes"}

NEVER = LANGUAGE | {"transitions", "extra"}
NEVER |= {"layout", "keep_image_prob", "n_step", "discount", "value_goal"}
CAMERAS = {"images", "augment", "image_cache_bytes", "datasets.a.images"}
CAMERAS |= {"resize", "reduced_decoding", "resize_with_pad", "datasets.a.depth_units"}
SKILLS = NEVER | CAMERAS | {"n_obs", "goal", "scales", "delta_fields", "fps"}
FIXED_BY_SKILLS = SKILLS | {"n_action", "state", "action", "normalize", "datasets.a.val_split"}
PPO_TAKES = {"path", "weight", "split", "val_split", "state", "fraction", "min_length", "exclude"}
PPO_TAKES |= {"filter", "transform", "cache_key", "index"}
PPO_TAKES |= {
    "drop_first",
    "drop_last",
    "require_language",
    "fps",
    "edits",
    "labels",
    "exclude_labels",
}
REFUSED = {
    "bc": NEVER - LANGUAGE | {"scales", "delta_fields"},
    "tseq": NEVER | CAMERAS,
    "gciql": NEVER - {"transitions", "value_goal"}
    | CAMERAS
    | {"scales", "delta_fields", "n_action"},
    "skills": SKILLS | {"action"},
    "supe": SKILLS | {"action"},
    "spirl": SKILLS | {"action"},
    "supe on given skills": FIXED_BY_SKILLS,
    "supe without skills": FIXED_BY_SKILLS - {"state", "action"},
    "ppo": set(SETTINGS)
    - {"weight_by_size", "batch_size", "disk_cache_bytes", *(f"datasets.a.{k}" for k in PPO_TAKES)},
}
WARNED_OF = {
    (case, "batch_size") for case in ("supe on given skills", "supe without skills", "ppo")
}
# These trainers always draw whole sequences, and offline windows always take the skills' statistics.
ALWAYS_SO = {(case, "sequences") for case in REFUSED if case not in ("bc", "tseq", "ppo")}
ALWAYS_SO |= {("supe on given skills", "datasets.a.statistics_of")}

PRETRAINING = ("supe", "spirl")
DATASETS = {"a": {"path": "a"}, "b": {"path": "b"}}
OFFLINE = {"steps": 2, "val_steps": 1, "data": {"batch_size": 8}}
VAE = {
    "form": "spirl_closed",
    "latent_size": 2,
    "recurrent_size": 2,
    "hidden_dims": [4],
    "prior_dims": [4],
}
ONLINE = {
    "env": {"env": CORRIDOR, "constants": {"qpos": [0, 0], "usable": 1}},
    "eval": {"dataset": "a"},
    "pretrain": {"steps": 2, "network": VAE, "tensorboard": False, "curves": False},
}
BASES = {
    "bc": OFFLINE | {"network": {"hidden_dims": [4], "encoder": {"channels": [2]}}},
    "tseq": merged(OFFLINE, {"network": {"hidden_dims": [4]}, "data": {"scales": [1]}}),
    "gciql": OFFLINE | {"network": {"actor_dims": [4], "value_dims": [4]}},
    "skills": OFFLINE | {"network": VAE},
    "supe": ONLINE,
    "spirl": ONLINE,
    "supe on given skills": ONLINE | {"skills": "skills"},
    "supe without skills": ONLINE | {"use_skills": False},
    "ppo": {"env": {"model": "arm.xml", "scales": [1]}},
}


class Stopped(Exception):
    """Carries what a trainer was about to learn from."""


@pytest.fixture(scope="module")
def folder(tmp_path_factory, bucket_server):
    root, rng = tmp_path_factory.mktemp("settings"), np.random.default_rng(0)

    def episode(steps):
        numbers = np.float32(rng.uniform(-1, 1, (steps, 5)))
        observed = {
            "state": numbers[:, :1],
            "qpos": numbers[:, 1:3],
            "usable": np.arange(steps) != 5,
        }
        observed |= {
            "top": smooth_frames(steps, (16, 16)),
            "side": smooth_frames(steps, (16, 16), 1),
            "depth": smooth_frames(steps, (16, 16))[..., :1].astype(np.uint16),
        }
        return {
            "obs": observed,
            "actions": numbers[:, 3:4],
            "rewards": numbers[:, 4],
            "dones": np.arange(steps) == steps - 1,
        }

    episodes = [episode(8 + n % 2 * 4) for n in range(12)]
    make_dataset(
        root / "a", episodes, val_fraction=0.3, fps=10, images={"top": {"encoding": "jpeg"}}
    )
    make_dataset(root / "b", [episode(10) for _ in range(3)], fps=10)
    bucket_server.upload(root / "b", "s3://lab/b")
    shutil.copytree(root / "a", root / "indexes", ignore=shutil.ignore_patterns("*.tfrecord*"))
    write_arm(root)
    edits = {number: {"keep": [1, 8], "labels": ["some"] * (number < 6)} for number in range(12)}
    (root / "a.json").write_text(json.dumps({"episodes": edits}))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        start("skills", {}, root / "skills")
    return root


def start(case, data, run):
    trainer = case.split()[0]
    values = merged(
        BASES[case],
        {"data": merged({"datasets": DATASETS}, data), "tensorboard": False, "curves": False},
    )
    config = parse(CONFIG_CLASSES[trainer], values)
    return importlib.import_module(f"train.{trainer}").train(config, run)


def with_setting(key):
    value, context = SETTINGS[key]
    for name in reversed(key.split(".")):
        value = {name: value}
    return merged(context, value)


def test_every_setting_and_trainer_is_listed():
    keys = {field.name for field in dataclasses.fields(DataConfig)} - {"datasets"}
    keys |= {f"datasets.a.{field.name}" for field in dataclasses.fields(DatasetConfig)}
    assert set(SETTINGS) == keys and set(REFUSED) >= set(CONFIG_CLASSES)


@pytest.mark.parametrize(("case", "key"), [(c, key) for c in REFUSED for key in sorted(REFUSED[c])])
def test_a_setting_that_a_trainer_would_ignore_is_refused_by_name(
    folder, tmp_path, monkeypatch, case, key
):
    monkeypatch.chdir(folder)
    monkeypatch.setattr("train.online.learner.OnlineLearner.train", None)  # It would take minutes.
    # Alone, and not with its context, which may itself be refused first.
    data = {name: value for name, value in with_setting(key).items() if name == key.split(".")[0]}
    data |= {"discount": 0.9} if key == "n_step" else {}  # It does not parse without one.
    data |= {"goal": {}} if key == "value_goal" else {}
    if key == "value_goal" and "goal" in REFUSED[case]:
        key = "goal"
    name = (
        "relative_to" if key == "action" and case in ("skills", "supe", "spirl") else f"data.{key}"
    )
    with pytest.raises(TrackwayError, match=re.escape(f"`{name}`")):
        start(case, data, tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("case", PRETRAINING)
def test_every_other_setting_reaches_pretraining(folder, tmp_path, monkeypatch, case):
    """The test below shows what each does there."""

    def stop(config, place):
        raise Stopped(config.data)

    monkeypatch.chdir(folder)
    monkeypatch.setattr("train.skills.train", stop)
    for key in set(SETTINGS) - REFUSED[case]:
        data = merged({"datasets": DATASETS}, with_setting(key))
        with pytest.raises(Stopped) as stopped:
            start(case, data, tmp_path / "run")
        name = key.split(".")[0]
        assert getattr(stopped.value.args[0], name) == getattr(parse(DataConfig, data), name), key


# GCIQL refuses the `stream` feed that some settings need, since that cannot draw its random goals.
@pytest.mark.long
@pytest.mark.parametrize("case", [case for case in REFUSED if case not in (*PRETRAINING, "gciql")])
def test_every_other_setting_changes_what_a_trainer_learns(
    folder, tmp_path, monkeypatch, case, caplog
):
    import pipelines
    from trackway.policies import checkpoint
    from train import ppo
    from train.common.offline import OfflineLearner
    from train.online.learner import OnlineLearner
    from train.tracking.clips import load_clips
    from train.tracking.task import Body

    def train_or_stop(learner, run, train=OfflineLearner.train):
        if key not in OF_EPISODES:
            return train(learner, run)
        batches = [stage.data.batch(0) for stage in learner.stages]
        raise Stopped([(batch["observation"], batch["action"]) for batch in batches])

    def stop_online(learner, run):
        raise Stopped([learner.statistics, learner._pretrained.weights, learner.offline.rows])

    def stop_ppo(config, run):
        raise Stopped(load_clips(config.data, {}, config.env, Body(config.env))[:3])

    opened, open_data = [], pipelines.open_data
    monkeypatch.setattr(pipelines, "open_data", lambda *a: opened.append(a[0]) or open_data(*a))
    monkeypatch.setattr(OfflineLearner, "train", train_or_stop)
    monkeypatch.setattr(OnlineLearner, "train", stop_online)
    monkeypatch.setattr(ppo, "open_task", stop_ppo)
    # No setting changes the given skills, and nothing here reads the arrays of a checkpoint.
    monkeypatch.setattr(checkpoint, "load_policy", functools.cache(checkpoint.load_policy))
    for module in ("trackway.policies.checkpoint", "train.runs.run"):
        monkeypatch.setattr(f"{module}.save_tree", lambda *_: None)
    monkeypatch.chdir(folder)
    outcomes = {}

    def outcome(data):
        if (trial := (repr(data), key in OF_EPISODES)) not in outcomes:
            run = tmp_path / str(len(outcomes)) / "run"
            try:
                learned = start(case, data, run)
            except Stopped as stopped:
                learned = stopped.args
            logs = [path.read_text().splitlines() for path in run.parent.glob("*/metrics.csv")]
            validated = [
                cell
                for lines in logs
                for name, cell in zip(lines[0].split(","), lines[-1].split(","), strict=True)
                if name.startswith("val/")
            ]
            outcomes[trial] = fingerprint([to_json_data(jax.tree.leaves(learned)), validated])
        return outcomes[trial]

    for key in sorted(set(SETTINGS) - REFUSED[case] - OF_OTHER_DATA):
        data, context = with_setting(key), SETTINGS[key][1]
        if (case, key) == ("ppo", "datasets.a.state"):  # It reads one field.
            data = {"datasets": {"a": {"state": {"qpos": "qpos[1,0]"}}}}
        if (case, key) in ALWAYS_SO:
            outcome({name: value for name, value in data.items() if name != "n_action"})
            assert opened[-1].sequences
        elif (case, key) == ("supe on given skills", "field_order"):  # Theirs is sorted.
            with pytest.raises(TrackwayError, match=r"`data\.field_order`"):
                outcome(data)
        elif (case, key) in WARNED_OF:
            outcome(data)
            assert f"`data.{key}` does nothing" in caplog.text
        elif key in OF_SPEED:
            assert outcome(context) == outcome(data)
            owner = opened[-1].datasets["a"] if "." in key else opened[-1]
            assert getattr(owner, key.split(".")[-1]) == SETTINGS[key][0]
        else:
            assert outcome(data) != outcome(context), key


def test_a_setting_that_agrees_with_the_given_skills_is_accepted(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setattr("train.online.learner.OnlineLearner.train", lambda learner, _: learner.spec)
    data = {"n_action": 4, "normalize": {"action": "bounds"}, "state": ["state", "qpos", "usable"]}
    assert start("supe on given skills", data, tmp_path / "run").n_action == 4


def test_a_run_that_began_with_an_ignored_setting_still_resumes(tmp_path, monkeypatch, caplog):
    from tests.stored.test_earlier_versions import VERSIONS
    from train import bc

    monkeypatch.chdir(shutil.copytree(VERSIONS[0], tmp_path / "stored"))
    saved = json.loads((path := tmp_path / "stored/runs/bc/checkpoints/2/config.json").read_text())
    saved["data"]["transitions"] = True
    path.write_text(json.dumps(saved))
    assert bc.train(parse(bc.BCConfig, saved), path.parents[2]).step == 4
    assert "`data.transitions` is ignored" in caplog.text
