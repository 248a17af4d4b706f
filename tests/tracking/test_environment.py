"""The tracking environment, against hand-worked values and plain MuJoCo."""

import importlib.util
import re
from pathlib import Path

import jax
import mujoco
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from tests.support.arm import ARM, waves, write_arm, write_clips
from trackway import TrackwayError
from trackway.config import parse
from trackway.data.config import DataConfig
from trackway.flags import read_config
from train.envs.config import RecordConfig
from train.tracking import gaits
from train.tracking.body import Body
from train.tracking.clips import ClipSets, load_clips, make_clips
from train.tracking.config import TrackingConfig
from train.tracking.environment import TrackingEnv

# Frame n is (0.1 n, 0), so the arm swings straight.
RAMP = np.arange(10)[:, None] * [0.1, 0]
ZERO = np.int32(0)


def environment(model, poses, probs=None, **settings):
    config = parse(TrackingConfig, {"model": model, **settings})
    env = TrackingEnv(config, Body(config))
    return env, jax.device_put(make_clips(env.body, poses, config.frame_rate, probs))


def elbow(angle):
    return 0.3 * np.array([np.cos(angle), 0, -np.sin(angle)])


def test_the_reference_looks_ahead_from_the_right_joints_and_stops_at_the_clips_end(tmp_path):
    env, clips = environment(write_arm(tmp_path), [RAMP + 1, RAMP], scales=[1, 4], bodies=["lower"])
    observation = jax.jit(env.observe)(clips, env.start(clips, np.int32(1), np.int32(7)))
    expected = [0.1, 0, 0.2, 0, *(elbow(0.8) - elbow(0.7)), *(elbow(0.9) - elbow(0.7))]
    np.testing.assert_allclose(observation["reference"], expected, atol=1e-6)
    np.testing.assert_allclose(observation["proprioception"], [0.7, 0, 5, 0], atol=1e-5)


def test_steps_follow_plain_mujoco_with_rewards_by_hand_until_the_clip_ends(tmp_path):
    randomization = {"mass": [3, 3], "damping": [0.5, 0.5], "strength": [2, 2]}
    env, clips = environment(
        write_arm(tmp_path), [RAMP[:4]], action_repeat=2, randomization=randomization
    )
    model = mujoco.MjModel.from_xml_path(write_arm(tmp_path))
    model.body_mass *= 3
    model.body_inertia *= 3
    model.dof_damping *= 0.5
    model.actuator_gear *= 2
    data, rewards, action = mujoco.MjData(model), [], np.array([0.5, -1])
    data.qvel, data.ctrl = [5, 0], [3.5, -4]
    for frame in (1, 2, 3):
        mujoco.mj_step(model, data, 2)
        joints = np.exp(-0.25 * np.square(RAMP[frame] - data.qpos).sum())
        end = np.exp(-500 * np.square(elbow(0.1 * frame) - elbow(data.qpos[0])).sum())
        rewards.append(joints + end - 0.04 * 1.25 * (2 if frame == 1 else 1))
    episode = env.start(clips, ZERO, ZERO)._replace(factors=env.draw_factors(jax.random.key(0)))
    step = jax.jit(env.step)
    episode, first = step(clips, episode, action)
    episode, second = step(clips, episode, action)
    assert (first.reward, second.reward) == pytest.approx(
        (rewards[0] + rewards[1], rewards[2]), 1e-4
    )
    assert (first.truncated, second.truncated, second.terminated) == (False, True, False)
    broken, outcome = step(clips, episode._replace(steps=ZERO), np.array([np.nan, 0]))
    assert outcome.causes["not_finite"] and outcome.terminated and outcome.reward == 0
    assert np.isfinite(broken.physics["qpos"]).all()


@pytest.mark.long
def test_each_restart_draws_a_fresh_clip_and_frame_and_keeps_its_physics(tmp_path):
    settings = {"episode_length": 1, "start_frames": 3, "randomization": {"mass": [1, 2]}}
    env, clips = environment(write_arm(tmp_path), [RAMP, -RAMP], [0.8, 0.2], **settings)

    def restart(key):
        episode = env.start(clips, ZERO, ZERO)._replace(factors=env.draw_factors(key))
        return env.step_and_restart(clips, episode, np.ones(2), jax.random.fold_in(key, 5))[0]

    episodes = jax.device_get(jax.jit(jax.vmap(restart))(jax.random.split(jax.random.key(0), 2000)))
    assert episodes.clip.mean() == pytest.approx(0.2, abs=0.03) and set(episodes.start) == {0, 1, 2}
    noise = episodes.physics["qpos"][:, 0] - 0.1 * episodes.start * (1 - 2 * episodes.clip)
    assert (
        9e-4 < np.abs(noise).max() < 1.01e-3
        and not episodes.action.any()
        and not episodes.steps.any()
    )
    assert np.quantile(episodes.factors["mass"], [0, 0.5, 1]) == pytest.approx(
        [1, 1.5, 2], abs=0.03
    )


def test_the_reference_holds_the_named_joints_and_the_reward_takes_all(tmp_path):
    ball = '<geom/><body><joint name="ball" type="ball" limited="false"/><geom/></body>'
    (tmp_path / "ball.xml").write_text(ARM.replace("<geom/>", ball, 1))
    poses = np.array([[0, 1, 0, 0, 0, 0], [0.5, np.cos(0.1), 0, np.sin(0.1), 0, 0.3]])
    settings = {"joints": ["ball", "elbow"], "bodies": [], "scales": [1]}
    env, clips = environment(str(tmp_path / "ball.xml"), [poses], **settings)
    episode = env.start(clips, ZERO, ZERO)
    seen, late = jax.jit(env.observe)(clips, episode), episode._replace(steps=np.int32(1))
    np.testing.assert_allclose(seen["reference"], [0, 0.2, 0, 0.3], atol=1e-6)
    terms = jax.jit(env.reward_and_done)(clips, late, np.zeros(2)).terms
    assert terms["joints"] == pytest.approx(np.exp(-0.25 * (0.25 + 0.04 + 0.09)))


def test_height_limits_the_named_body_and_episode_length_spares_held_out_clips(tmp_path):
    limits = {"height": [-0.1, 0.5], "height_body": "lower"}
    env, clips = environment(write_arm(tmp_path), [RAMP], termination=limits, episode_length=1)
    both = jax.device_put(ClipSets(clips, clips, [], {}).joined())

    @jax.jit
    def outcome(clip, frame):
        episode = env.start(both, clip, frame)._replace(steps=np.int32(1))
        return env.reward_and_done(both, episode, np.zeros(2))

    # The elbow is 0.3 sin(0.1 frame) below the shoulder, which stays at 0.
    assert [outcome(0, frame).causes["height"] for frame in (3, 4)] == [False, True]
    assert [outcome(clip, 0).truncated for clip in (0, 1)] == [True, False]


def test_a_scaled_model_with_torque_actuators_moves_as_one_written_so(tmp_path):
    def model_file(name, s, actuator):
        (tmp_path / name).write_text(f"""
        <mujoco><worldbody><body pos="0 0 {s}">
          <joint name="j" axis="0 1 0" pos="{0.1 * s} 0 0"/>
          <geom type="capsule" size="{0.04 * s}" fromto="0 0 0 {0.6 * s} 0 0"/>
          <body pos="{0.6 * s} 0 0"><joint axis="0 1 0"/>
            <inertial pos="{0.2 * s} 0 0" mass="2" diaginertia="{s * s} {s * s} {s * s}"/>
          </body>
        </body></worldbody><actuator>{actuator}</actuator></mujoco>""")
        return str(tmp_path / name)

    servo = model_file("servo.xml", 1, '<position joint="j" kp="50" forcerange="-3 3"/>')
    physics = {"scale": 0.5, "torque_actuators": True, "solver": "cg", "jacobian": "dense"}
    body = Body(parse(TrackingConfig, {"model": servo, "physics": physics}))
    by_hand = mujoco.MjModel.from_xml_path(model_file("m.xml", 0.5, '<motor joint="j" gear="3"/>'))
    ends = []
    for model in (body.model, by_hand):
        data = mujoco.MjData(model)
        data.ctrl = 0.7
        mujoco.mj_step(model, data, 100)
        ends.append(np.r_[data.qpos, data.xpos.ravel()])
    np.testing.assert_allclose(*ends, atol=1e-9)
    assert body.control_range.tolist() == [[-1, 1]] and abs(ends[0][0]) > 0.1
    assert (body.model.opt.solver, body.model.opt.jacobian) == (1, 0)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"joints": ["wrist"]}, "no joint 'wrist' to observe. .* shoulder, elbow"),
        (
            {"termination": {"height": [0, 1], "height_body": "torso"}},
            "no body 'torso'. Choose from: upper, lower",
        ),
        ({"termination": {"height_body": "upper"}}, "whose `height` is limited. Set that too"),
        ({"physics": {"torque_actuators": True}}, "actuator '0' .* has no `forcerange`"),
    ],
)
def test_a_setting_that_the_model_cannot_meet_is_refused(tmp_path, settings, reason):
    with pytest.raises(TrackwayError, match=reason):
        environment(write_arm(tmp_path), [RAMP], **settings)


def test_the_paper_preset_fits_dm_controls_rodent(tmp_path):
    package = Path(importlib.util.find_spec("dm_control").origin).parent
    spec = mujoco.MjSpec.from_file(str(package / "locomotion/walkers/assets/rodent.xml"))
    spec.body("torso").add_freejoint()
    for skin in spec.skins:
        spec.delete(skin)
    (tmp_path / "rodent.xml").write_text(spec.to_xml())
    settings = read_config("configs/ppo/paper.py")["env"] | {"model": str(tmp_path / "rodent.xml")}
    body = Body(parse(TrackingConfig, settings))
    counts = [len(set(part)) for part in (body.observed_joints, body.bodies, body.end_effectors)]
    assert counts == [33, 18, 5]
    assert body.model.body(body.height_body).name == "torso"


def turned(poses, turn, shift=0.0):
    poses = np.array(poses, float)
    poses[..., :3] = turn.apply(poses[..., :3]) + shift
    base = Rotation.from_quat(poses[..., 3:7], scalar_first=True)
    poses[..., 3:7] = (turn * base).as_quat(scalar_first=True)
    return poses


@pytest.fixture(scope="module")
def trot(tmp_path_factory):
    import h5py

    path = tmp_path_factory.mktemp("trot") / "trot.hdf5"
    gaits.record(RecordConfig("quadruped", episodes=1), path)
    with h5py.File(path) as file:
        return file["observations/qpos"][:]


@pytest.mark.parametrize("body", ["arm", pytest.param("quadruped", marks=pytest.mark.long)])
def test_physics_multiplies_in_full_precision_and_a_network_beside_it_does_not(
    body, tmp_path, request
):
    if body == "arm":
        env, clips = environment(write_arm(tmp_path), [RAMP])
    else:
        env, clips = environment(body, [request.getfixturevalue("trot")])

    def act_and_step(key):
        episode = env.reset(clips, key, {})
        seen = env.observe(clips, episode)["reference"]
        action = (seen @ np.ones((len(seen), 137), np.float32))[: env.body.model.nu]
        return env.step_and_restart(clips, episode, action, key)

    text = jax.jit(jax.vmap(act_and_step)).lower(jax.random.split(jax.random.key(0))).as_text()
    products = re.findall(r"stablehlo\.dot_general.*", text)
    (network,) = (line for line in products if "precision = [HIGHEST, HIGHEST]" not in line)
    assert len(products) > 10 and "x137xf32" in network


def test_the_recorded_quadruped_walks_upright(trot):
    assert np.linalg.norm(trot[-1, :2] - trot[0, :2]) > 0.5 and trot[:, 2].min() > 0.15


def test_the_reference_is_the_same_when_the_whole_scene_turns_about_the_vertical(trot):
    turn = Rotation.from_euler("z", 2.5)
    pose = turned(trot[3], Rotation.from_euler("xyz", [0.3, -0.2, 0.5]))
    env, clips = environment("quadruped", [trot, turned(trot, turn, [4, -1, 0])])
    observe, references = jax.jit(env.observe), []
    for clip, own in enumerate([pose, turned(pose, turn, [4, -1, 0])]):
        episode = env.start(clips, np.int32(clip), np.int32(20))
        episode.physics["qpos"] = own
        references.append(observe(clips, episode)["reference"])
    np.testing.assert_allclose(*references, atol=1e-5)
    in_base = Rotation.from_quat(pose[3:7], scalar_first=True).inv().apply(trot[21, :3] - pose[:3])
    np.testing.assert_allclose(references[0][:3], in_base, atol=1e-5)


def test_a_free_bases_rewards_and_terminations_by_hand(trot):
    limits = {"height": [0.1, 0.5], "orientation": 0.2, "joints": 1}
    env, clips = environment("quadruped", [trot], termination=limits)
    reward_and_done, start = jax.jit(env.reward_and_done), trot[0].astype(float)

    def outcome(pose):
        episode = env.start(clips, ZERO, ZERO)
        episode.physics["qpos"] = pose
        result = reward_and_done(clips, episode, np.zeros(8))
        return result.terms, [name for name, happened in result.causes.items() if happened]

    def moved(at, by):
        return start + by * (np.arange(15) == at)

    terms, causes = outcome(moved(0, 0.05))
    assert (terms["root_position"], terms["end_effectors"]) == pytest.approx(np.exp([-1, -5]), 1e-3)
    assert causes == [] and outcome(moved(0, 0.11))[1] == ["root_position"]
    # A vertical error counts a fifth.
    assert outcome(moved(2, 0.2))[1] == [] and outcome(moved(2, 0.4))[1] == ["height"]
    assert outcome(moved(9, 1.1))[1] == ["joints"]
    terms, causes = outcome(np.r_[start[:3], turned(start, Rotation.from_euler("z", 1.0))[3:]])
    assert terms["orientation"] == pytest.approx(np.exp(-4 * 0.5**2), 1e-4) and causes == [
        "orientation"
    ]


def clips_of(tmp_path, datasets):
    config = parse(TrackingConfig, {"model": write_arm(tmp_path)})
    return load_clips(parse(DataConfig, {"datasets": datasets}), {}, config, Body(config))


def test_datasets_mix_by_weight_and_hold_out_whole_clips(tmp_path):
    many = {"path": write_clips(tmp_path / "many", waves(10))}
    few = {"path": write_clips(tmp_path / "few", waves(3, 1)), "weight": 3}
    clips = clips_of(tmp_path, {"many": many, "few": few})
    assert clips.train.probs == pytest.approx([0.375] * 2 + [0.25 / 8] * 8)
    assert clips.held_out_names == ["few/0", "many/0", "many/5"]
    np.testing.assert_allclose(clips.held_out.qpos[60:], waves(10)[5], 1e-6)
    assert not np.isin(clips.held_out.qpos, clips.train.qpos).any()


@pytest.mark.parametrize(
    ("clip", "reason"),
    [
        (np.zeros((5, 3)), r"3 values, and the model 2 \(shoulder, elbow\)"),
        (np.degrees(RAMP), "'shoulder' runs from 0 to 51.6, far outside the model's -2 to 2"),
        (RAMP[:1], "a single frame"),
    ],
)
def test_a_clip_that_does_not_fit_is_refused_with_the_reason(tmp_path, clip, reason):
    with pytest.raises(
        TrackwayError, match=f"Episode 0 of dataset 'd' does not fit arm.xml: .*{reason}"
    ):
        clips_of(tmp_path, {"d": {"path": write_clips(tmp_path / "d", [clip, clip])}})
