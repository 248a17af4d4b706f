"""Scores a policy on whole held-out clips. Termination is noted, but never cuts a clip short."""

import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trackway.data.sampling import mixing
from train.envs.evaluation import MakePolicy
from train.envs.scores import with_interval
from train.tracking import pictures
from train.tracking.config import TrackingEvalConfig
from train.tracking.environment import Episode, TrackingEnv
from train.tracking.moments import network_state
from train.tracking.task import ENVIRONMENT, Task

_MOST_CLIPS = 128


class TrackingEvaluator:
    def __init__(self, task: Task, config: TrackingEvalConfig) -> None:
        self._task, self._config, self._clips = task, config, task.clips.held_out
        self._env = TrackingEnv(
            dataclasses.replace(task.env.config, episode_length=None), task.env.body
        )
        known = len(self._clips.last)
        count = config.episodes or min(known, _MOST_CLIPS)
        self._chosen = np.arange(count, dtype=np.int32) * known // count  # spread over the datasets
        self._seconds = self._env.control_seconds * self._env.config.action_repeat
        frames = self._clips.last[self._chosen] / self._env.config.frame_rate
        self._lengths = np.array([math.ceil(seconds / self._seconds - 1e-3) for seconds in frames])
        self._play = jax.jit(self._play_clips, static_argnums=0)

    def check_fits(self, make_policy: MakePolicy) -> None:
        make_policy(ENVIRONMENT).act(self._task.example)

    def evaluate(self, make_policy: MakePolicy, folder: Path) -> dict[str, Any]:
        policy = make_policy(ENVIRONMENT)
        settings = dataclasses.replace(
            policy.spec.network, deterministic=self._config.deterministic
        )
        network = dataclasses.replace(policy.spec, network=settings).build_network()
        moments = self._task.moments({ENVIRONMENT: policy.statistics})
        played = jax.device_get(self._play(network, policy.params, moments, self._clips))
        files = self._illustrate(played, folder)
        return {"env": self._env.body.path.stem, **self.score(played), "files": files}

    def score(self, played: Mapping[str, Any]) -> dict[str, Any]:
        """`played` has a row for each step and a column for each episode."""
        outcome = played["outcome"]
        in_clip = np.arange(len(outcome.reward))[:, None] < self._lengths
        ended = outcome.terminated & in_clip
        alive = in_clip & (ended.cumsum(axis=0) - ended == 0)

        def per_clip(values: np.ndarray) -> np.ndarray:
            return np.where(in_clip, values, 0).sum(axis=0, dtype=float) / self._lengths

        names = [self._task.clips.held_out_names[clip] for clip in self._chosen]
        return {
            "episodes": len(names),
            **with_interval("joint_error", per_clip(played["error"])),
            "joint_error_holding_still": float(per_clip(played["still_error"]).mean()),
            "reward": float(per_clip(outcome.reward).mean()),
            "reward_terms": {
                name: float(per_clip(term).mean()) for name, term in outcome.terms.items()
            },
            # These three are as in training, where termination ends the episode.
            **with_interval("return", np.where(alive, outcome.reward, 0).sum(axis=0)),
            "length": float(alive.sum(axis=0).mean()),
            "terminations": {
                n: float((flags & alive).any(axis=0).mean()) for n, flags in outcome.causes.items()
            },
            "whole_length": float(self._lengths.mean()),
            "joint_error_by_clip": dict(
                zip(names, per_clip(played["error"]).tolist(), strict=True)
            ),
        }

    def _play_clips(self, network: Any, params: Any, moments: Any, clips: Any) -> dict[str, Any]:
        env = self._env
        seeds = np.array([mixing.make_key(self._config.seed + n) for n in range(len(self._chosen))])
        begun = jax.vmap(env.start, (None, 0, None))(clips, self._chosen, jnp.int32(0))

        def step(episodes: Episode, number: jax.Array) -> tuple[Episode, dict[str, Any]]:
            state = network_state(moments, jax.vmap(env.observe, (None, 0))(clips, episodes))
            keys = mixing.fold(jnp.asarray(seeds), number)
            actions = network.apply(
                {"params": params}, {"observation": {"state": state[:, None]}}, keys
            )
            episodes, outcome = jax.vmap(env.step, (None, 0, 0))(
                clips, episodes, actions["action"][:, 0]
            )
            rows = clips.first[episodes.clip] + jax.vmap(env.frame, (None, 0))(clips, episodes)
            target_pose, pose = clips.qpos[rows], episodes.physics["qpos"]
            error, still = (
                jnp.abs(env.body.joint_errors(target_pose, qpos)).sum(axis=1)
                for qpos in (pose, begun.physics["qpos"])
            )
            joints = max(1, env.body.joint_errors(target_pose, pose).shape[1])
            errors = {"error": error / joints, "still_error": still / joints}
            return episodes, {
                "outcome": outcome,
                "pose": pose,
                "target_pose": target_pose,
                **errors,
            }

        return jax.lax.scan(step, begun, jnp.arange(self._lengths.max(), dtype=jnp.uint32))[1]

    def _illustrate(self, played: Mapping[str, Any], folder: Path) -> list[str]:
        def of_episode(number: int) -> tuple[np.ndarray, np.ndarray]:
            steps = slice(self._lengths[number])
            return played["pose"][steps, number], played["target_pose"][steps, number]

        body, name = self._env.body, self._task.clips.held_out_names[self._chosen[0]]
        rewards = played["outcome"].reward[: self._lengths[0], 0]
        pictures.draw_joints(
            body, *of_episode(0), rewards, self._seconds, name, folder / "joints.png"
        )
        rendered = [
            of_episode(number) for number in range(min(self._config.videos, len(self._chosen)))
        ]
        has_video = rendered and pictures.film(body, rendered, self._seconds, folder / "video.mp4")
        return ["joints.png", "video.mp4"] if has_video else ["joints.png"]
