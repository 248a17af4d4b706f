"""Which fields a batch joins when a config names none, and in which order it joins them."""

import numpy as np
import pytest

import pipelines
import trackway
from tests.support import demo, make_dataset
from tests.support.foreign import sequences_rlds
from tests.support.training import train
from trackway.config import parse
from trackway.data.config import DataConfig
from trackway.data.fields.resolve import resolve
from trackway.data.storage.schema import Field, Schema


def default_state(name, field, **settings):
    steps = {"observation/joints": Field((7,), "float32"), f"observation/{name}": field}
    config = parse(DataConfig, {"datasets": {"d": {"path": "d"}}, **settings})
    return list(resolve(config, {"d": Schema(steps, {})}).state)


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "kind"),
    [
        ("depth_static", (150, 200), "float32", "depth"),
        ("wrist/Depth", (128, 128, 1), "int32", "depth"),
        ("natural_language_embedding", (512,), "float32", "a language embedding"),
        ("text_features", (768,), "float32", "a language embedding"),
        ("instruction", (512,), "int32", "text codes"),
        ("prompt_tokens", (48,), "int64", "text codes"),
    ],
)
def test_the_default_state_leaves_out_what_is_no_state(name, shape, dtype, kind, caplog):
    assert default_state(name, Field(shape, dtype)) == ["joints"]
    assert f"leaves out {name} ({kind})" in caplog.text
    caplog.clear()
    assert default_state(name, Field(shape, dtype), state=[name]) == [name] and not caplog.text


@pytest.mark.parametrize(
    ("name", "shape", "is_doubtful"),
    [
        ("image_embedding", (64,), True),
        ("range", (20, 20), True),
        ("points", (1024, 3), True),
        ("depth", (), False),
        ("workspace_bounds", (3, 3), False),
        ("context", (376,), False),
    ],
)
def test_the_default_state_keeps_what_may_be_meant(name, shape, is_doubtful, caplog):
    assert name in default_state(name, Field(shape, "float32"))
    assert (f"takes in {name}" in caplog.text) == is_doubtful == bool(caplog.text)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    embedding = np.random.default_rng(0).normal(size=(9, 16)).astype(np.float32)
    episode = demo(9, action=3, language_embedding=embedding)
    return make_dataset(tmp_path_factory.mktemp("fields") / "d", [episode])


def test_a_resumed_run_keeps_the_state_that_it_has_statistics_for(path):
    config = {"datasets": {"d": {"path": path}}}
    earlier = trackway.load(config | {"state": ["language_embedding", "state"]})
    assert trackway.load(config).structure.state == {"state": 3}
    assert pipelines.open_data(config, earlier.statistics).structure == earlier.structure


def test_a_run_from_before_sequences_were_read_goes_on_without_them(tmp_path):
    config = {"datasets": {"d": {"path": sequences_rlds(tmp_path)}}}
    earlier = trackway.load(config | {"state": ["height", "holding"]})
    assert "joints" in trackway.load(config).structure.state
    assert pipelines.open_data(config, earlier.statistics).structure == earlier.structure


MAPPING = {
    "state": {"z": "state[0]", "a": "state[1:3]"},
    "action": {"move": "action[0:2]", "grip": "action[2]"},
}


@pytest.mark.parametrize("feed", ["indexed", "stream"])
@pytest.mark.parametrize(
    ("settings", "state", "action"),
    [
        ({}, [1, 2, 0], [2, 0, 1]),
        ({"field_order": "sorted"}, [1, 2, 0], [2, 0, 1]),
        ({"field_order": "declared"}, [0, 1, 2], [0, 1, 2]),
        ({"field_order": "declared", "action": ["grip", "move"]}, [0, 1, 2], [2, 0, 1]),
    ],
)
def test_fields_are_joined_in_the_order_asked_for(path, feed, settings, state, action, caplog):
    config = {"datasets": {"d": {"path": path} | MAPPING}, "normalize": "none", "feed": feed}
    batch = next(trackway.load(config | {"batch_size": 4} | settings).batches())
    episode = demo(9, action=3)
    assert (batch["action"][:, 0] == episode["actions"][batch["step_id"]][:, action]).all()
    states = episode["obs"]["state"][batch["step_id"]]
    assert (batch["observation"]["state"][:, 0] == states[:, state]).all()
    assert ("sorted order (grip, move), and not as they were declared" in caplog.text) != bool(
        settings
    )


def test_goals_deltas_and_the_processor_follow_the_declared_order(path, tmp_path):
    config = {"datasets": {"d": {"path": path} | MAPPING}, "field_order": "declared"}
    config |= {
        "goal": {"source": "final"},
        "scales": [1],
        "normalize": {"action": "bounds", "default": "none"},
    }
    data, episode = trackway.load(config), demo(9, action=3)
    batch, states = data.sample("d", 0, 0), episode["obs"]["state"]
    assert (batch["goal"]["state"][0] == states[-1]).all()
    assert (batch["delta"][0, 0] == states[1] - states[0]).all()
    data.save_processor(tmp_path)
    processor = trackway.load_processor(tmp_path)
    assert (processor.preprocess(states[0], goal=states[-1])["state"][0] == states[0]).all()
    np.testing.assert_allclose(
        processor.postprocess(batch["action"][0, 0]), episode["actions"][0], 1e-5
    )


@pytest.mark.long
def test_a_run_resumes_only_in_its_own_order(path, tmp_path):
    def run(steps, order):
        train(tmp_path, {"d": {"path": path} | MAPPING}, {"field_order": order}, steps=steps)

    run(1, None)
    run(2, "sorted")
    with pytest.raises(trackway.TrackwayError, match="has changed"):
        run(3, "declared")
