"""OGBench's protocol: its navigate, stitch and play data, and its evaluation."""

import json
import types

import gymnasium
import numpy as np
import ogbench  # noqa: F401 - registers its environments
import pytest

import trackway
from tests.support import convert
from trackway import TrackwayError
from trackway.config import parse
from trackway.data.config import DataConfig
from trackway.data.storage.schema import INFO_FILE
from train import record
from train.common.data import open_training_data
from train.envs.config import EnvConfig, EvalConfig, RecordConfig
from train.envs.registry import make_env
from train.envs.rollouts import Simulator, make_recorded
from train.supe import SUPEConfig

MEDIUM = "pointmaze-medium-v0"
# Read off the medium maze's map: (row, column) of each cell with walls on two opposite sides alone.
CORRIDORS = {(3, 3), (4, 5), (5, 1), (5, 6), (6, 2)}


def recorded(path, behaviour, episodes, steps, *flags, env=MEDIUM):
    sizes = ["--episodes", str(episodes), "--steps", str(steps)]
    record.main([str(path), "--env", env, "--behaviour", behaviour, *sizes, *flags])
    return {k: v.reshape(episodes, steps, *v.shape[1:]) for k, v in np.load(path).items()}


@pytest.fixture(scope="module")
def maze():
    return gymnasium.make(MEDIUM).unwrapped


def test_a_behaviour_has_the_published_sizes_unless_they_are_given():
    for values, sizes in (
        ({"behaviour": "navigate"}, (1000, 1001, 0.5)),
        ({"behaviour": "stitch"}, (5000, 201, 0.5)),
        ({"behaviour": "stitch", "episodes": 2000, "steps": 7}, (2000, 7, 0.5)),
        ({"behaviour": "play"}, (1000, 1001, 0.1)),
        ({}, (2000, None, 0.5)),
    ):
        for config in (parse(RecordConfig, values), RecordConfig(**values)):
            assert (config.episodes, config.steps, config.noise) == sizes


def test_recording_refuses_what_a_behaviour_cannot_do(tmp_path):
    (tmp_path / "old-val.npz").touch()
    for name, flags, message in (
        ("a.hdf5", ["--behaviour", "stitch"], "with .npz"),
        ("old.npz", ["--behaviour", "stitch"], "old-val.npz exists"),
        ("a.npz", ["--behaviour", "explore"], "'stitch' or 'play'"),
        ("a.npz", ["--behaviour", "play"], "no play oracle"),
        ("a.npz", ["--behaviour", "stitch", "--wander", "5"], "Set `steps`"),
        ("a.npz", ["--behaviour", "stitch", "--env", "quadruped"], "Use a point maze."),
        ("a.npz", ["--steps", "5"], "Set `behaviour`"),
    ):
        with pytest.raises(TrackwayError, match=message):
            record.main([str(tmp_path / name), *flags])


@pytest.mark.parametrize("env", [MEDIUM, "pointmaze-teleport-v0"])
def test_recorded_steps_are_those_of_ogbenchs_simulator(tmp_path, env):
    data = recorded(tmp_path / "a.npz", "navigate", 10, 200, "--noise", "1", env=env)
    simulator = gymnasium.make(env).unwrapped
    simulator.reset(seed=0)
    teleports = 0
    for episode, step in np.ndindex(10, 199):
        simulator.set_xy(data["qpos"][episode, step])
        observation, *_, info = simulator.step(np.float64(data["actions"][episode, step]))
        np.testing.assert_allclose(data["observations"][episode, step + 1], observation, atol=1e-4)
        np.testing.assert_allclose(data["qvel"][episode, step + 1], info["qvel"], atol=1e-3)
        teleported = (simulator.get_xy() != observation).any()
        assert teleported == (np.abs(data["qpos"][episode, step + 1] - observation).max() > 1)
        teleports += teleported
    assert data["qvel"][:, 1:].any(axis=2).sum() > 5, "no step touched a wall"
    assert bool(teleports) == (env != MEDIUM)
    assert np.abs(data["actions"]).max() == 1
    assert (data["terminals"] == (np.arange(200) == 199)).all()
    assert len(np.load(tmp_path / "a-val.npz")["terminals"]) == 200


def test_stitch_follows_the_oracle_to_a_cell_four_away_and_stays(tmp_path, maze):
    data = recorded(tmp_path / "a.npz", "stitch", 150, 130, "--noise", "0")
    paths = data["observations"]
    assert len({maze.xy_to_ij(path[0]) for path in paths}) == (maze.maze_map == 0).sum()
    for path, actions in zip(paths, data["actions"], strict=True):
        subgoal, distances = maze.get_oracle_subgoal(path[0], path[-1])
        assert distances[maze.xy_to_ij(path[0])] == 4
        offset = subgoal - path[0]
        np.testing.assert_allclose(actions[0], offset / np.linalg.norm(offset), atol=1e-5)
        assert np.abs(path[-10:] - maze.ij_to_xy(maze.xy_to_ij(path[-1]))).max() < 0.21
    noisy = recorded(tmp_path / "b.npz", "stitch", 150, 2, "--noise", "0.1")
    np.testing.assert_array_equal(noisy["observations"][:, 0], paths[:, 0])
    is_unclipped = np.abs(data["actions"][:, 0]) < 0.6
    noise = (noisy["actions"][:, 0] - data["actions"][:, 0])[is_unclipped]
    assert noise.std() == pytest.approx(0.1, rel=0.2)


def test_navigate_takes_goal_after_goal_and_none_in_a_corridor(tmp_path, maze):
    paths = recorded(tmp_path / "a.npz", "navigate", 60, 1001, "--noise", "0")["observations"]
    turns = []  # Shortest paths double back only at a goal.
    for path in paths:
        cells = [maze.xy_to_ij(position) for position in path]
        cells = [cell for at, cell in enumerate(cells) if not at or cell != cells[at - 1]]
        turns += [b for a, b, c in zip(cells, cells[1:], cells[2:], strict=False) if a == c]
    assert len(turns) > 120 and len(set(turns)) > 12 and not set(turns) & CORRIDORS
    fewer = recorded(tmp_path / "b.npz", "navigate", 2, 1001, "--noise", "0")["observations"]
    np.testing.assert_array_equal(fewer, paths[:2])


@pytest.mark.long
def test_play_is_repeatable_and_moves_the_cube_again_and_again(tmp_path):
    data = recorded(tmp_path / "a.npz", "play", 1, 250, env="cube-single-v0")
    np.random.seed(1)
    shorter = recorded(tmp_path / "b.npz", "play", 1, 20, env="cube-single-v0")
    np.testing.assert_array_equal(shorter["actions"], data["actions"][:, :20])
    is_lifted = data["qpos"][0, :, 16] > 0.06
    assert (np.diff(is_lifted.astype(int)) == 1).sum() >= 2
    assert data["observations"].shape == (1, 250, 28) and np.abs(data["actions"]).max() <= 1
    np.testing.assert_allclose(data["observations"][..., :6], data["qpos"][..., :6], atol=1e-6)


def write_as_ogbench_does(path, episodes, steps):
    env = gymnasium.make(MEDIUM, terminate_at_goal=False, max_episode_steps=steps)
    rows = []
    for seed in range(episodes):
        observation, is_over = env.reset(seed=seed)[0], False
        while not is_over:
            action = env.action_space.sample()
            following, _, _, is_over, info = env.step(action)
            rows.append((observation, action, is_over, info["prev_qpos"], info["prev_qvel"]))
            observation = following
    names = "observations", "actions", "terminals", "qpos", "qvel"
    arrays = {
        name: np.array(column, bool if name == "terminals" else np.float32)
        for name, column in zip(names, zip(*rows, strict=True), strict=True)
    }
    np.savez_compressed(path, **arrays)


def test_ogbenchs_own_files_take_the_place_of_a_recording(tmp_path):
    write_as_ogbench_does(tmp_path / "published.npz", 10, 6)
    write_as_ogbench_does(tmp_path / "published-val.npz", 1, 6)
    convert(tmp_path / "published.npz", tmp_path / "theirs")
    recordings = {"maze": RecordConfig(MEDIUM, 10, behaviour="navigate", steps=6)}
    for name in ("ours", "theirs"):
        config = parse(DataConfig, {"datasets": {"maze": {"path": tmp_path / name}}})
        data = open_training_data(config, recordings, None)
        assert data.sizes == {"maze": 50} and data.structure.state == {"state": 2}
        assert len(trackway.episodes(tmp_path / name, split="val")) == 1
    ours, theirs = ((tmp_path / name / "features.json").read_text() for name in ("ours", "theirs"))
    assert ours == theirs and not (tmp_path / "theirs.npz").exists()


def test_a_note_from_before_behaviours_still_stands_for_its_recording(tmp_path):
    from train.common.data import _make_if_missing

    (tmp_path / "d").mkdir()
    (tmp_path / "d" / INFO_FILE).touch()
    note = {"env": MEDIUM, "episodes": 2000, "noise": 0.5, "wander": 9, "seed": 0}
    (tmp_path / "d.recorded.json").write_text(json.dumps(note | {"val_fraction": 0.05}))
    _make_if_missing(RecordConfig(MEDIUM, wander=9), str(tmp_path / "d"))
    with pytest.raises(TrackwayError, match=r"delete .*d and d\.hdf5"):
        _make_if_missing(RecordConfig(MEDIUM, behaviour="stitch"), str(tmp_path / "d"))


class Spy:
    """Stands still, and keeps the goals that it is passed."""

    observation_fields = ("state",)

    def __init__(self, actions, **goal_sizes):
        self.goal_fields = {k: types.SimpleNamespace(size=n) for k, n in goal_sizes.items()}
        self._actions = actions

    def reset_batch(self, seeds):
        pass

    def plan(self):
        return {}

    def act_batch(self, observations, goals):
        self.goals = goals
        return np.zeros((len(observations["state"]), self._actions))


def test_a_policy_gets_the_kind_of_goal_that_it_learned_from():
    config = EvalConfig("antmaze-medium-v0", {"max_episode_steps": 1}, episodes=1, videos=0)
    simulator = Simulator(config, config, Spy.observation_fields)
    whole, position = Spy(8, state=29), Spy(8, goal=2)
    (rollout,) = simulator.roll_out(whole)
    stated = make_env(config.env).reset(seed=config.seed)[1]["goal"]
    assert stated.shape == (29,) and (stated[:2] == rollout.goal).all()
    np.testing.assert_array_equal(whole.goals["state"], [stated])
    np.testing.assert_array_equal(whole.goals["goal"], [rollout.goal])
    list(simulator.roll_out(position))
    assert position.goals is None  # It takes the observation's (x, y).


def episode(env, seed):
    observation, info = env.reset(seed=seed)
    action = env.action_space.start if env.action_space.shape == () else env.action_space.high
    following = [env.step(action)[0] for _ in range(3)][-1]
    return info["task"], observation, info.get("goal"), following


@pytest.mark.parametrize(
    ("name", "task"),
    [
        ("cube-single-v0", 3),
        ("antsoccer-arena-v0", 3),
        pytest.param("cube-double-singletask-task4-v0", 4, marks=pytest.mark.long),
        pytest.param("scene-v0", 3, marks=pytest.mark.long),
        pytest.param("powderworld-medium-v0", 3, marks=pytest.mark.long),
    ],
)
def test_the_seed_alone_fixes_an_episode_and_its_goal(name, task):
    env = make_env(name)
    np.random.seed(0)
    first = episode(env, 7)
    assert first[0] == task and np.random.random() == np.random.RandomState(0).random()
    assert episode(env, 8)[0] == 4
    np.testing.assert_equal(episode(env, 7), first)


def test_ogbench_counts_success_at_the_last_step_alone():
    options = {"terminate_at_goal": False, "max_episode_steps": 2}
    env = make_recorded(EnvConfig(MEDIUM, options), ["state"], False)
    maze = env.unwrapped
    for offsets, success in (((0, 1.5), False), ((1.5, 0), True)):
        env.reset(seed=0)
        for offset in offsets:
            maze.set_xy(np.add(maze.cur_goal_xy, (0, -offset)))
            env.step(np.zeros(2))
        assert env.rollout.success is success and sum(env.rollout.rewards) == 1


@pytest.mark.parametrize("name", [MEDIUM, "pointmaze-medium-singletask-v0"])
def test_a_sparse_reward_is_reported_as_0_or_1_and_learned_as_1_less(name):
    config = EnvConfig(name, sparse_reward=True)
    env = make_recorded(config, ["state"], False)
    env.reset(seed=0)
    learned = [env.step(np.zeros(2))[1]]
    env.unwrapped.set_xy(env.unwrapped.cur_goal_xy)
    learned.append(env.step(np.zeros(2))[1])
    assert (learned, env.rollout.rewards) == ([-1, 0], [0, 1])


def test_a_sparse_reward_is_not_shifted_a_second_time():
    with pytest.raises(TrackwayError, match="Drop `reward_shift`"):
        parse(SUPEConfig, {"env": {"env": MEDIUM, "sparse_reward": True}, "reward_shift": -1})
    with pytest.raises(TrackwayError, match="keeps the data's own rewards"):
        parse(SUPEConfig, {"env": {"env": MEDIUM, "sparse_reward": True}, "relabel": "gt"})


def test_a_point_with_inertia_gathers_speed_coasts_and_stops_at_a_wall():
    env = make_env("pointmaze-medium-inertia-v0")
    env.reset(seed=0)
    env.unwrapped.set_xy(np.zeros(2))
    seen = [env.step(np.array([force, 0.0]))[0] for force in (1, 1, 0)]
    speeds = [0.1, 0.19, 0.171]
    assert [step["velocity"][0] for step in seen] == pytest.approx(speeds)
    assert seen[-1]["state"] == pytest.approx([0.2 * sum(speeds), 0])
    stopped = [env.step(np.array([-1.0, 0]))[0] for _ in range(80)][-1]
    assert stopped["velocity"] == pytest.approx([0, 0], abs=0.02) and stopped["state"][0] < -1
    assert not env.reset(seed=0)[0]["velocity"].any()


def test_an_environment_without_success_has_no_sparse_reward():
    config = EnvConfig("Pendulum-v1", sparse_reward=True)
    policy = types.SimpleNamespace(goal_fields={}, act=lambda *_: np.zeros(1))
    with pytest.raises(TrackwayError, match="Drop `sparse_reward`"):
        Simulator(config, EvalConfig(videos=0), []).check_fits(policy)
