"""One client's conversation with a policy, apart from any network."""

import copy
import time
from typing import Any

import numpy as np

from trackway import __version__
from trackway.data.fields.commands import Action
from trackway.data.observations import BadGoal
from trackway.data.storage.schema import Field
from trackway.errors import TrackwayError
from trackway.policies.policy import Policy
from trackway.serving.config import ServeConfig
from trackway.serving.limits import bounds
from trackway.serving.protocol import pack, unpack
from trackway.serving.requests import RequestReader

_NO_HISTORY = (
    "The policy reads {} steps, and the request has no 'history', so it acts as if the robot stood "
    "still. Send the earlier observations, as `RealTimeClient` does, or [] at an episode's start."
)


class Session:
    """Has a policy of its own around the shared weights, so that no client sees another's state."""

    def __init__(self, policy: Policy, config: ServeConfig) -> None:
        self.policy = Policy(
            policy.spec, policy.params, policy.dataset, policy.statistics, policy.text_encoder
        )
        self._config, self._reader = config, RequestReader(policy, config)
        self.policy.processor.warns = False  # Each reply says it instead.
        self.policy.processor.history.preferred = config.fields.keys()
        self._bounds: tuple[np.ndarray, np.ndarray] | None = None

    def answer(self, message: dict[str, Any]) -> dict[str, Any]:
        """The reply to a request. One that is refused raises `TrackwayError`, and changes nothing."""
        # A copy, which takes the policy's place only if the request is answered.
        policy, request = copy.copy(self.policy), self._reader.read(message)
        if request.starts_episode:
            policy.reset()
        policy.forget_observations()
        for age, observation in enumerate(request.steps, 1 - len(request.steps)):
            try:
                policy.observe(observation, request.goal)
            except TrackwayError as error:
                is_earlier = age and not isinstance(error, BadGoal)
                raise TrackwayError(
                    f"In 'history': {error}" if is_earlier else str(error)
                ) from None
        start = time.perf_counter()
        actions = _as_matrix(policy.chunk(**request.real_time))[: self._config.chunk_length]
        timing = {"infer_ms": 1000 * (time.perf_counter() - start)}
        outside = policy.processor.far_outside()
        warnings = {f"far_outside/{name}": text for name, text in outside.items()}
        if not np.isfinite(actions).all():  # A finite command may overflow its stored type.
            raise TrackwayError(
                " ".join(["The policy's actions are not finite.", *outside.values()])
            )
        if policy.spec.n_obs > 1 and not request.has_history:
            warnings["no_history"] = _NO_HISTORY.format(policy.spec.n_obs)
        self._bounds = self._bounds or bounds(self._config.limits, actions)
        self.policy, held = policy, actions.clip(*self._bounds)
        if columns := np.flatnonzero((held != actions).any(axis=0)).tolist():
            warnings["limits"] = f"Commands were clipped to their limits in columns {columns}."
        reply: dict[str, Any] = {"actions": held, "policy_timing": timing}
        return reply | {"warnings": warnings} if warnings else reply


def rehearse(policy: Policy, config: ServeConfig) -> dict[str, Any]:
    """Compile all that requests will need, check the settings, and return the metadata to announce."""
    RequestReader(policy, config)  # It refuses settings that do not suit the policy.
    session = Session(policy, ServeConfig())
    for dtype, is_writable in ((np.float32, False), (np.float64, True)):  # Each compiles apart.
        request: dict[str, Any] = {"prompt": "hold still"}
        for part, fields in (
            ("observation", policy.observation_fields),
            ("goal", policy.goal_fields),
        ):
            request[part] = {name: _example(field, dtype) for name, field in fields.items()}
        session.answer(request if is_writable else unpack(pack(request)))
    if policy.chunks_in_real_time:
        session.answer(request | {"real_time": {"elapsed": 1, "delay": 1}})
    return _metadata(policy, config, session.policy.chunk()) | config.metadata


def _metadata(policy: Policy, config: ServeConfig, chunk: Action) -> dict[str, Any]:
    actions = _as_matrix(chunk)
    bounds(config.limits, actions)
    if (length := config.chunk_length or len(actions)) > len(actions):
        raise TrackwayError(
            f"`chunk_length` is {length}, and the policy gives {len(actions)} actions. Lower it."
        )
    parts = chunk if isinstance(chunk, dict) else {"action": chunk}

    def described(name: str, field: Field) -> dict[str, Any]:
        keys = config.fields[name].key if name in config.fields else [name]
        return {"shape": field.shape, "dtype": field.dtype, "keys": keys}

    return {
        "trackway": __version__,
        "dataset": policy.dataset,
        "observation": {name: described(name, f) for name, f in policy.observation_fields.items()},
        "goal": {name: described(name, field) for name, field in policy.goal_fields.items()},
        "needs_prompt": policy.needs_instruction and not config.default_prompt,
        "n_obs": policy.spec.n_obs,
        "fps": policy.fps,
        "chunk_length": length,
        "execution_steps": min(length, policy.spec.execution.steps_per_plan(policy.spec.n_action)),
        "action_dim": actions.shape[1],
        "action_fields": [[name, values[0].size] for name, values in parts.items()],
        "names": policy.names,
        "real_time": policy.chunks_in_real_time,
        "max_message_bytes": config.max_message_bytes,
    }


def _example(field: Field, float_type: Any) -> np.ndarray:
    """Of ones, since zeros are no quaternion."""
    shape = [abs(size) for size in field.shape]
    return np.ones(shape, float_type if np.dtype(field.dtype).kind == "f" else field.dtype)


def _as_matrix(chunk: Action) -> np.ndarray:
    """[T, A], with a dict's fields side by side."""
    parts = chunk.values() if isinstance(chunk, dict) else [chunk]
    return np.hstack([values.reshape(len(values), -1) for values in parts])
