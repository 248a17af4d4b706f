"""Seven instructions in OGBench's `scene-v0`, each feasible from every start, which reveals none.

The first event ends an episode, which succeeds if that event alone is the instructed one.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gymnasium
import h5py
import numpy as np

from benchmarks.wordings import WORDINGS, wordings_of
from trackway.progress import progress_bar
from train.envs.registry import make_env

ENV = "benchmarks.scene:InstructedScene-v0"
TASKS = tuple(WORDINGS)
_NOISE_BY_DIMENSION = np.array([1, 1, 1, 3, 10])


class InstructedScene(gymnasium.Env):
    """Seed n plays the task n mod 7. It observes `state`, the `task` one-hot, and its wording.

    Args:
        tasks: Those to take in turn.
        unseen: Use the wordings that are held out.
    """

    def __init__(self, tasks: Sequence[str] = TASKS, unseen: bool = False) -> None:
        self.scene: Any = make_env(
            "scene-v0", {"mode": "data_collection", "terminate_at_goal": False}
        )
        self._tasks, self._unseen = tasks, unseen
        self.action_space = gymnasium.spaces.Box(-1, 1, (5,), np.float32)
        self.observation_space = gymnasium.spaces.Dict(
            state=gymnasium.spaces.Box(-np.inf, np.inf, (40,), np.float32),
            task=gymnasium.spaces.Box(0, 1, (len(TASKS),), np.float32),
            language_instruction=gymnasium.spaces.Text(100),
        )

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.task = self._tasks[(seed or 0) % len(self._tasks)]
        self._wording = str(self.np_random.choice(wordings_of(self.task, self._unseen)))
        _, info = self.scene.reset(seed=seed)
        # From there the arm tends to knock the window.
        while info["proprio/effector_pos"][1] > 0.1:
            _, info = self.scene.reset()
        simulator = self.scene.unwrapped
        simulator.data.joint("drawer_slide").qpos[0] = self.np_random.uniform(-0.10, -0.06)
        simulator.data.joint("window_slide").qpos[0] = self.np_random.uniform(0.08, 0.12)
        unlocked = np.array([1, 1])
        simulator.set_state(simulator.data.qpos.copy(), simulator.data.qvel.copy(), unlocked)
        self.info = simulator.compute_ob_info()
        return self._observed(simulator.compute_observation()), {"task": TASKS.index(self.task)}

    def step(self, action: Any) -> Any:
        state, *_, self.info = self.scene.unwrapped.step(action)
        events = _events(self.info)
        success = events == [self.task]
        return self._observed(state), float(success), bool(events), False, {"success": success}

    def _observed(self, state: np.ndarray) -> dict[str, Any]:
        one_hot = np.array([task == self.task for task in TASKS], np.float32)
        return {
            "state": state.astype(np.float32),
            "task": one_hot,
            "language_instruction": self._wording,
        }


gymnasium.register("InstructedScene-v0", f"{__name__}:InstructedScene", max_episode_steps=100)


def record(path: Path, attempts: int) -> float:
    """Write the noisy oracles' successful episodes, from seed 0 on. Return their success rate."""
    env, outcomes = gymnasium.make(ENV, disable_env_checker=True), []
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file, progress_bar("Recording", attempts, unit="episode") as bar:
        for seed in range(attempts):
            observations, actions, success = _demonstration(env, seed)
            outcomes.append(success)
            bar.update()
            if success:
                demo = file.create_group(f"data/demo_{seed}")
                demo.attrs["ep_meta"] = json.dumps(
                    {"lang": observations[0]["language_instruction"]}
                )
                demo["actions"] = np.array(actions, np.float32)
                for name in ("state", "task"):
                    demo[f"obs/{name}"] = [observation[name] for observation in observations]
    return float(np.mean(outcomes))


def _demonstration(env: Any, seed: int) -> tuple[list[Any], list[np.ndarray], bool]:
    observation, _ = env.reset(seed=seed)
    scene, rng = env.unwrapped, np.random.default_rng([1, seed])
    oracle, targets = _oracle(scene)
    noise, observations, actions = rng.uniform(0, 0.1) * _NOISE_BY_DIMENSION, [], []
    with scene.scene.episode_generator():
        oracle.reset(None, scene.info | targets)
    while True:
        observations.append(observation)
        actions.append(
            np.clip(rng.normal(oracle.select_action(None, scene.info | targets), noise), -1, 1)
        )
        observation, _, terminated, truncated, info = env.step(actions[-1])
        if terminated or truncated:
            return observations, actions, info["success"]


def _events(info: dict[str, Any]) -> list[str]:
    drawer, window = (info[f"privileged/{name}_pos"][0] for name in ("drawer", "window"))
    happened = {
        "open_drawer": drawer <= -0.14,
        "close_drawer": drawer >= -0.02,
        "open_window": window >= 0.18,
        "close_window": window <= 0.02,
        "left_button": info["privileged/button_0_state"] == 0,  # as the front camera sees them
        "right_button": info["privileged/button_1_state"] == 0,
        "lift_cube": info["privileged/block_0_pos"][2] >= 0.10,
    }
    return [event for event, has_happened in happened.items() if has_happened]


def _oracle(env: InstructedScene) -> tuple[Any, dict[str, Any]]:
    """OGBench's oracle for the task, and the targets to put in its info."""
    from ogbench.manipspace.oracles.markov import (
        button_markov,
        cube_markov,
        drawer_markov,
        window_markov,
    )

    verb, thing = env.task.split("_")
    now = {key.removeprefix("privileged/"): value for key, value in env.info.items()}
    if thing == "drawer":
        kind, shift = (
            drawer_markov.DrawerMarkovOracle,
            now["drawer_pos"][0] + 0.16 * (verb == "open"),
        )
        targets = {"drawer_handle_pos": now["drawer_handle_pos"] + [0, shift, 0]}
    elif thing == "window":
        kind, shift = (
            window_markov.WindowMarkovOracle,
            0.2 * (verb == "open") - now["window_pos"][0],
        )
        targets = {"window_handle_pos": now["window_handle_pos"] + [shift, 0, 0]}
    elif thing == "button":
        kind, button = button_markov.ButtonMarkovOracle, int(verb == "right")
        top = env.scene.unwrapped.data.site(f"btntop_{button}").xpos.copy()
        targets = {"button": button, "button_state": 0, "button_top_pos": top}
    else:
        kind, above = cube_markov.CubeMarkovOracle, now["block_0_pos"] + [0, 0, 0.2]
        targets = {"block": 0, "block_pos": above, "block_yaw": now["block_0_yaw"]}
    oracle = kind(env=env.scene, min_norm=0.4)
    return oracle, {f"privileged/target_{name}": value for name, value in targets.items()}
