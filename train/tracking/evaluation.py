"""Scores a policy on whole held-out clips. Termination is noted, but never cuts a clip short."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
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
from train.tracking.hooks import Callback, Evaluation, PlayedClip
from train.tracking.moments import network_state
from train.tracking.simulator import Rollout, Simulator
from train.tracking.task import ENVIRONMENT, Task

Act = Callable[[Any, dict[str, jax.Array], jax.Array], jax.Array]

_MOST_CLIPS = 128


class TrackingEvaluator:
    """Plays each held-out clip from its first frame to its last.

    Args:
        task: The environment and the clips.
        config: The run's `eval` settings.
    """

    def __init__(self, task: Task, config: TrackingEvalConfig) -> None:
        self._task, self._config, clips = task, config, task.clips.held_out
        self._env: TrackingEnv = task.env
        known = len(clips.last)
        count = config.episodes or min(known, _MOST_CLIPS)
        self._chosen = np.arange(count, dtype=np.int32) * known // count  # spread over the datasets
        self._names = [task.clips.held_out_names[clip] for clip in self._chosen]
        self._seconds = self._env.control_seconds * self._env.config.action_repeat
        frames = clips.last[self._chosen] / self._env.config.frame_rate
        self._lengths = np.array([math.ceil(seconds / self._seconds - 1e-3) for seconds in frames])
        self._simulator: Simulator | None = None
        self._callbacks: list[Callback] = [pictures.Pictures(config.videos)]
        self._current_step: Callable[[], int | None] = lambda: None
        self._rollouts: dict[Act, Rollout] = {}

    def join_training(
        self, simulator: Simulator, callbacks: Sequence[Callback], current_step: Callable[[], int]
    ) -> None:
        """Play in the physics that training compiles, and tell the run's callbacks."""
        if jax.process_count() == 1:  # Otherwise that needs every process, and one evaluates.
            self._simulator, self._rollouts = simulator, {}
        self._callbacks += callbacks
        self._current_step = current_step

    def check_fits(self, make_policy: MakePolicy) -> None:
        make_policy(ENVIRONMENT).act(self._task.example)

    def evaluate(self, make_policy: MakePolicy, folder: Path) -> dict[str, Any]:
        """The contents of eval.json. Pictures go into `folder`."""
        policy, body = make_policy(ENVIRONMENT), self._env.body
        moments = self._task.moments({ENVIRONMENT: policy.statistics})
        act = _Acting(policy.spec.build_network(), self._config.deterministic)
        played = self.play(act, (policy.params, moments))
        scores = {"env": body.path.stem, **self.score(played)}
        columns = played["pose"], played["target_pose"], played["outcome"].reward
        clips = [
            PlayedClip(name, *(column[:length, number] for column in columns))
            for number, (name, length) in enumerate(zip(self._names, self._lengths, strict=True))
        ]
        done = Evaluation(self._current_step(), policy, scores, clips, self._seconds, body, folder)
        files = [name for each in self._callbacks for name in each.on_evaluation(done) or ()]
        return scores | {"files": files}

    def play(self, act: Act, weights: Any) -> dict[str, Any]:
        """What `score` takes, for any way of acting.

        Args:
            act: A pure JAX function of `weights`, the observations and a uint32 key for each of the
                B episodes. It gives actions [B, A] within ±1.
            weights: Any tree of arrays.
        """
        count = len(self._chosen)
        simulator = self._simulator or Simulator(self._env, self._task.clips.joined(), count)
        self._simulator, clips, width = simulator, simulator.clips, simulator.width
        if act not in self._rollouts:
            control = functools.partial(self._control, act)
            self._rollouts[act] = Rollout(simulator, control, int(self._lengths.max()))
        rounds = []
        # The last clip fills any rows that are left over.
        for numbers in np.minimum(np.arange(count + -count % width), count - 1).reshape(-1, width):
            seeds = np.array([mixing.make_key(self._config.seed + n) for n in numbers.tolist()])
            begun = simulator.start(clips, len(clips.probs) + self._chosen[numbers])
            rounds.append(jax.device_get(self._rollouts[act](clips, begun, seeds, weights)[1]))
        return jax.tree.map(lambda *columns: np.concatenate(columns, axis=1)[1:, :count], *rounds)

    def score(self, played: Mapping[str, Any]) -> dict[str, Any]:
        """`played` has a row for each step and a column for each episode."""
        outcome = played["outcome"]
        in_clip = np.arange(len(outcome.reward))[:, None] < self._lengths
        ended = outcome.terminated & in_clip
        alive = in_clip & (ended.cumsum(axis=0) - ended == 0)

        def per_clip(values: np.ndarray) -> np.ndarray:
            return np.where(in_clip, values, 0).sum(axis=0, dtype=float) / self._lengths

        return {
            "episodes": len(self._names),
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
                zip(self._names, per_clip(played["error"]).tolist(), strict=True)
            ),
        }

    def _control(
        self, act: Act, clips: Any, episodes: Episode, outcome: Any, number: Any, *context: Any
    ) -> Any:
        env, pose, (seeds, weights) = self._env, episodes.physics["qpos"], context
        observation = jax.vmap(env.observe, (None, 0))(clips, episodes)
        actions = act(weights, observation, mixing.fold(seeds, jnp.uint32(number)))
        first = clips.first[episodes.clip]
        target_pose = clips.qpos[first + jax.vmap(env.frame, (None, 0))(clips, episodes)]
        played = {"outcome": outcome, "pose": pose, "target_pose": target_pose}
        for name, qpos in (("error", pose), ("still_error", clips.qpos[first])):
            errors = jnp.abs(env.body.joint_errors(target_pose, qpos))
            played[name] = errors.sum(axis=1) / max(1, errors.shape[1])
        return episodes, actions, played


@dataclasses.dataclass(frozen=True)
class _Acting:
    """A network as an `Act`. Equal ones share their compiled code."""

    network: Any
    deterministic: bool

    def __call__(self, weights: Any, observation: Any, keys: jax.Array) -> jax.Array:
        params, moments = weights
        inputs = network_state(moments, observation), keys, self.deterministic
        return self.network.apply({"params": params}, *inputs, method="act")
