"""The parts in docs/tracking-parts.md, registered from outside the package."""

import dataclasses
import json
import re

import jax
import mujoco
import numpy as np
import pytest

import trackway
from tests.support import ROOT, run
from tests.support.arm import waves, write_arm, write_clips
from tests.support.training import metric
from trackway import TrackwayError
from trackway.config import merged, parse
from trackway.flags import read_config
from train import ppo
from train.envs.evaluation import summary
from train.tracking import hooks
from train.tracking.environment import TrackingEnv

PAGE = (ROOT / "docs/tracking-parts.md").read_text()


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    root = tmp_path_factory.mktemp("parts")
    return {
        "data": {"datasets": {"d": {"path": write_clips(root / "d", waves(20))}}},
        "env": {"model": write_arm(root), "scales": [1], "reward": {"joints": {"sharpness": 3}}},
        "curves": False,
    }


@pytest.mark.long
def test_a_users_four_parts_train_and_the_physics_compiles_once(settings, tmp_path, capsys):
    parts, folder, compiled = tmp_path / "my_parts.py", tmp_path / "run", []
    parts.write_text("\n\n".join(re.findall(r"^```python\n(.*?)```", PAGE, re.M | re.S)))
    # Four environments play the five held-out clips in two rounds.
    sizes = {"num_envs": 4, "batch_size": 8, "steps": 16_384, "learning_rate": 1e-2}
    sizes |= {"log_freq": 2_048, "eval_freq": 8_192, "eval": {"videos": 0}}
    config = parse(ppo.PPOConfig, merged(settings | sizes, read_config(str(parts))))

    def note(event, seconds, fun_name="", **_):
        compiled.extend([fun_name] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        state = ppo.train(config, folder)
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
    assert compiled.count("jit(step)") == compiled.count("jit(_learn)") == 1

    result = json.loads((folder / "eval.json").read_text())
    assert result["joint_error"] < result["joint_error_holding_still"] / 2
    still = result["joint_error_holding_still"]
    assert metric(folder, "eval/joint_error_holding_still")[-1][1] == pytest.approx(still, 1e-3)
    assert summary(result).endswith(f"holding still has a joint error of {still:.3f}")
    assert result["reward_terms"]["speed"] < 0 and result["files"] == ["joints.png", "worst.txt"]
    assert np.abs(state.episodes.factors["push"]).max() == pytest.approx(0.4, abs=0.1)
    noted = [line.split()[0] for line in (folder / "worst.txt").read_text().splitlines()]
    assert noted == [str(step) for step, _ in metric(folder, "eval/joint_error")]
    assert "Step 2048: episodes last" in capsys.readouterr().out
    assert "my_parts" not in (folder / "config.json").read_text()

    # The last clip, of the second round, in plain MuJoCo with no wind.
    policy, clip = (
        trackway.load_policy(folder),
        waves(20)[int(list(result["joint_error_by_clip"])[-1][2:])],
    )
    model = mujoco.MjModel.from_xml_path(settings["env"]["model"])
    data, action, errors = mujoco.MjData(model), np.zeros(2), []
    data.qpos, data.qvel = clip[0], 50 * (clip[1] - clip[0])
    for pose in clip[1:]:
        ahead, now = (0.3 * np.array([np.cos(q[0]), 0, -np.sin(q[0])]) for q in (pose, data.qpos))
        seen = {"reference": np.r_[pose - data.qpos, 0, 0, 0, ahead - now]}
        data.ctrl = policy.act(seen | {"proprioception": np.r_[data.qpos, data.qvel, action]})
        action = (data.ctrl - 1) / 5
        mujoco.mj_step(model, data, 2)
        errors.append(np.abs(pose - data.qpos).mean())
    assert np.mean(errors) == pytest.approx(list(result["joint_error_by_clip"].values())[-1], 1e-3)

    run("trackway", "evaluate", folder, "--plugin", parts)
    again = json.loads((folder / "eval.json").read_text())
    assert again["joint_error_by_clip"] == pytest.approx(result["joint_error_by_clip"], 1e-3)


@dataclasses.dataclass(frozen=True)
class NoSettings:
    pass


@hooks.register_environment("with_a_third_vector", NoSettings)
class WithAThirdVector(TrackingEnv):
    def observe(self, clips, episode):
        return dict.fromkeys(("proprioception", "reference", "touch"), episode.action)


@hooks.register_randomization("without_nominal", NoSettings)
class WithoutNominal:
    def __init__(self, config, body):
        self.draw, self.nominal = lambda key: {"mass": 1.0}, dict


hooks.register_callback("no_subclass", NoSettings)(lambda config: print)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"env": {"variant": "absent"}}, "no environment 'absent'.*hooks.register_environment"),
        ({"env": {"randomization": {"mas": [1, 2]}}}, "Did you mean 'mass'"),
        ({"env": {"variant": "with_a_third_vector"}}, "'touch'.*must give two vectors"),
        ({"env": {"randomization": "without_nominal"}}, "same names and shapes"),
        ({"callbacks": ["no_subclass"]}, "Make it a subclass"),
        ({"network": "bc"}, "cannot train the network 'bc'"),
    ],
)
def test_a_part_that_does_not_fit_is_refused_with_the_remedy(settings, tmp_path, changes, reason):
    with pytest.raises(TrackwayError, match=reason):
        ppo.train(parse(ppo.PPOConfig, merged(settings, changes)), tmp_path / "run")
