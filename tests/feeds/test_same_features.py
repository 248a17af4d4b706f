"""What all feeds share: one protocol, the same features, and no quiet loss of precision or endings."""

import dataclasses
import inspect
import pickle

import jax
import numpy as np
import pytest

import pipelines
import trackway
from tests.support import assert_same, demo, make_dataset, solid
from trackway import TrackwayError
from trackway.trees import map_leaves
from train.common.device_feed import DeviceFeed

FEEDS = ["indexed", "device", "stream"]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """Step t of episode e has the state 100 e + t, and its frames are as bright as 50 e + t."""

    def episode(number, steps=np.arange(10)):  # noqa: B008
        frames = np.vstack([solid([50 * number + step] * 3, 1) for step in steps])
        observed = {"state": np.float32(100 * number + steps), "top": frames}
        more = {"infos": {"success": steps > 6, "grid": np.int64(steps[:, None, None] * [[1, 2]])}}
        return demo(10, number, terminal=True) | more | {"obs": observed}

    folder = tmp_path_factory.mktemp("features") / "d"
    settings = {"keep": "infos/*", "images": {"*": {"encoding": "png"}}}
    return make_dataset(folder, [episode(number) for number in range(4)], **settings)


def load(path, feed="indexed", dataset=None, **settings):
    config = {"datasets": {"d": {"path": path, **(dataset or {})}}, "normalize": "none"}
    return trackway.load(config | {"feed": feed, "batch_size": 40} | settings)


def first_batch(data):
    if data.config.feed == "device":
        return jax.device_get(DeviceFeed(data).batch(0))
    return next(data.batches())


@pytest.mark.parametrize("feed", FEEDS)
@pytest.mark.parametrize("open_data", [trackway.load, pipelines.open_data])
def test_every_feed_is_a_loader(path, feed, open_data):
    data = open_data({"datasets": {"d": {"path": path}}, "feed": feed, "batch_size": 4})
    assert isinstance(data, trackway.Loader) and list(data.validation("d")) == []
    assert (data.sizes, data.shares, data.structure.state) == ({"d": 40}, {"d": 1}, {"state": 1})
    assert data.statistics["d"]["observation/state"]["mean"] == [154.5]
    batch = next(data.batches())
    assert batch["action"].shape == (4, 1, 2)
    for name, method in inspect.getmembers(trackway.Loader, inspect.isfunction):
        if not name.startswith("_"):
            taken = list(inspect.signature(getattr(data, name)).parameters)
            assert taken == list(inspect.signature(method).parameters)[1:]
    by_index = [lambda: data.batch(0), lambda: data.sample("d", 0, 0), lambda: data.trace(batch, 0)]
    for call in by_index if feed == "stream" else ():
        with pytest.raises(TrackwayError, match=r"because .*`stream` feed"):
            call()


@pytest.mark.parametrize("feed", FEEDS)
def test_extra_fields_come_as_they_are_stored(path, feed):
    def doubled(trajectory):
        kept = {key: value for key, value in trajectory.items() if key != "traj_metadata"}
        return kept | {"twice": 2 * trajectory["observation"]["state"]}

    keys = ["infos/success", "infos/grid", "twice", "episode_metadata/episode_id"]
    batch = first_batch(load(path, feed, {"transform": doubled}, extra=keys))
    steps, episodes = batch["step_id"], batch["episode_id"]
    expected = [steps > 6, steps[:, None, None] * [[1, 2]], 200.0 * episodes + 2 * steps, episodes]
    for key, values in zip(keys, expected, strict=True):
        assert_same({key: batch["extra"][key]}, {key: values})
        assert batch["extra"][key].dtype.kind == values.dtype.kind
    with pytest.raises(TrackwayError, match=r"`extra` names 'nope'.*infos/success"):
        first_batch(load(path, feed, extra=["nope"]))


@dataclasses.dataclass(frozen=True)
class JumpConfig:
    offset: int
    random_share: float = 0.0


@trackway.register_goal_sampler("jump", JumpConfig)
def jump(config, rows, uniform, xp):
    goals = rows._replace(step=rows.step + config.offset)
    if not config.random_share:
        return goals
    others, is_random = rows.anywhere(), rows.uniform(1) < config.random_share
    episode = xp.where(is_random, others.episode, rows.episode)
    return goals._replace(episode=episode, step=xp.where(is_random, others.step, goals.step))


@pytest.mark.parametrize("feed", FEEDS)
@pytest.mark.parametrize("offset", [2, -3])
def test_a_users_goals_stay_in_the_episode_and_end_chunks_that_pass_them(path, feed, offset):
    batch = first_batch(load(path, feed, goal={"source": "jump", "offset": offset}, n_action=4))
    steps = batch["step_id"]
    goals = np.clip(steps + offset, 0, 9)
    assert (batch["goal"]["state"][:, 0] == 100 * batch["episode_id"] + goals).all()
    real = np.where(goals >= steps, np.maximum(goals - steps, 1), np.minimum(10 - steps, 4))
    assert (batch["action_mask"][..., 0].sum(axis=1) == real).all()


def test_goals_from_other_episodes_bring_their_own_states_and_frames(path):
    goal = {"source": "jump", "offset": 1, "random_share": 0.5}
    data = load(path, goal=goal, images={"top": [4, 4]}, n_action=3, batch_size=400)
    batch = data.batch(0)
    episodes, steps = batch["goal"]["episode_id"], batch["goal"]["step_id"]
    assert (batch["goal"]["state"][:, 0] == 100 * episodes + steps).all()
    assert (batch["goal"]["image"]["top"][:, 0, 0, 0] == 50 * episodes + steps).all()
    is_other = episodes != batch["episode_id"]
    assert is_other.mean() == pytest.approx(0.5 * 3 / 4, abs=0.08)
    real = batch["action_mask"][is_other, :, 0].sum(axis=1)
    assert (real == np.minimum(10 - batch["step_id"][is_other], 3)).all()
    assert_same(pickle.loads(pickle.dumps(data)).batch(0), batch)

    numbers = load(path, "device", goal=goal, scales=[2])
    assert_same(first_batch(numbers), numbers.batch(0))
    with pytest.raises(TrackwayError, match="one episode at a time"):
        first_batch(load(path, "stream", goal=goal))


@pytest.mark.long
@pytest.mark.parametrize("feed", ["indexed", "stream"])
@pytest.mark.parametrize(("first", "terminated"), [(0, 0), (1, 4)])
def test_a_transform_that_drops_terminal_steps_is_warned_of(path, feed, first, terminated, caplog):
    def halved(trajectory):
        return map_leaves(lambda column: column[first::2], trajectory)

    batch = first_batch(load(path, feed, {"transform": halved}, transitions=True, batch_size=200))
    assert len(set(batch["episode_id"][batch["terminated"]])) == terminated
    assert ("drops the terminal step of 4 episodes" in caplog.text) == (not terminated)


@pytest.fixture(scope="module")
def drive(tmp_path_factory):
    """A float64 position far from the origin, and commands just ahead of it."""
    moves = np.random.default_rng(0).uniform(0.05, 0.15, (2, 20_000, 1))
    position = 1e5 + moves[0].cumsum(axis=0)
    observed = {"state": position, "stamp": 10**12 + np.arange(20_000) * 10**6}
    episode = {"obs": observed, "actions": position + moves[1]}
    return make_dataset(tmp_path_factory.mktemp("drive") / "d", [episode])


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ({"scales": [1]}, "observation/state"),
        ({"scales": [1], "normalize": "gaussian"}, "observation/state"),
        ({"action": {"action": {"relative_to": "state"}}}, "action"),
        ({"extra": ["observation/stamp"]}, "observation/stamp"),
    ],
)
def test_the_device_feed_refuses_what_float32_would_blur(drive, settings, key):
    with pytest.raises(TrackwayError, match=f"float32 cannot resolve how {key} varies"):
        DeviceFeed(load(drive, "device", state=["state"], **settings))


def test_the_device_feed_takes_float64_where_rounding_does_not_show(drive):
    data = load(drive, "device", normalize="gaussian")
    assert_same(first_batch(data), data.batch(0), 1e-4)


def test_the_device_feed_keeps_a_centre_that_float32_cannot_hold(tmp_path):
    episode = demo(2) | {"obs": {"state": np.float32([[2**23], [2**23 + 1]])}}
    batch = first_batch(
        load(make_dataset(tmp_path / "d", [episode]), "device", normalize="gaussian")
    )
    assert (batch["observation"]["state"].ravel() == 2 * batch["step_id"] - 1).all()


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ({"augment": {"hue": 0.1}}, "augment"),
        ({"delta_fields": ["state"]}, "delta_fields"),
        ({"normalize": {"delta": "none"}}, "normalize.delta"),
        ({"goal": {"source": "jump", "offset": 9, "horizon": 2}}, "goal.horizon"),
        ({"shuffle_bytes": 5}, "shuffle_bytes"),
        ({"goal": {"source": "final", "horizon": 3}}, "goal.horizon"),
        (
            {"feed": "stream", "images": {"top": [4, 4]}, "image_cache_bytes": 9},
            "image_cache_bytes",
        ),
        ({"dataset": {"cache_key": "a"}}, "datasets.d.cache_key"),
    ],
)
def test_a_setting_that_would_do_nothing_is_warned_of(path, settings, key, caplog):
    load(path)
    assert "does nothing" not in caplog.text
    load(path, **settings)
    assert f"`{key}` does nothing" in caplog.text
