"""A body that tracks clips in MJX. Every method handles one episode, and is meant for `jax.vmap`."""

import contextlib
import functools
import io
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from trackway.config import to_json_data
from trackway.data import windows
from trackway.errors import TrackwayError
from trackway.policies.networks.intention import PROPRIOCEPTION, REFERENCE
from train.tracking.body import Body, rotation
from train.tracking.clips import Clips
from train.tracking.config import TrackingConfig
from train.tracking.hooks import RANDOMIZATIONS, Randomization
from train.tracking.simulator import restart

# It prints that its optional Warp backend is absent.
with contextlib.redirect_stdout(io.StringIO()):
    from mujoco import mjx

P = ParamSpec("P")
T = TypeVar("T")

_ROOT_ERROR_SCALE = np.array([1, 1, 0.2], np.float32)


def _in_full_precision(method: Callable[P, T]) -> Callable[P, T]:
    """On recent GPUs, JAX's default keeps 10 bits of each factor of a matrix product."""

    @functools.wraps(method)
    def traced(*arguments: P.args, **keywords: P.kwargs) -> T:
        with jax.default_matmul_precision("highest"):
            return method(*arguments, **keywords)

    return traced


class Episode(NamedTuple):
    physics: dict[str, Any]  # all that MuJoCo carries from one step to the next
    factors: dict[str, Any]  # this environment's randomisation
    clip: Any
    start: Any  # the frame at which it began
    steps: Any  # control steps since then
    action: Any  # the last one


class Outcome(NamedTuple):
    reward: Any
    terms: dict[str, Any]  # of the reward
    causes: dict[str, Any]  # of termination
    terminated: Any
    truncated: Any  # never together with `terminated`
    steps: Any  # of the episode so far


class TrackingEnv:
    """The built-in `Environment`. Actions lie within ±1, which spans each actuator's control range.

    A subclass changes what is seen in `observe`, what is earned in `reward_and_done`, how episodes
    begin in `reset`, or the physics in `simulate`.

    Args:
        config: The run's `env` settings.
        body: The model that they name.
    """

    def __init__(self, config: TrackingConfig, body: Body) -> None:
        self.config, self.body = config, body
        # MJX would take the first of all, which may be another host's.
        device = jax.local_devices()[0]
        try:
            self.model = mjx.put_model(body.model, device, impl="jax")
            self.blank = mjx.make_data(body.model, device, impl="jax")
        except NotImplementedError as error:
            raise TrackwayError(
                f"MJX cannot simulate {body.path}: {error} Remove that feature."
            ) from None
        build = RANDOMIZATIONS[to_json_data(config.randomization)["kind"]]
        self.randomization: Randomization = build(config.randomization, body)
        self.control_seconds = body.model.opt.timestep * config.physics.substeps
        self._frames_per_step = self.control_seconds * config.frame_rate

    def start(self, clips: Clips, clip: Any, frame: Any) -> Episode:
        """Exactly on the reference, with the model's own physics."""
        row, model = clips.first[clip] + frame, self.body.model
        physics = {"qpos": clips.qpos[row], "qvel": clips.qvel[row]}
        physics["qacc_warmstart"] = jnp.zeros(model.nv)
        if model.na:  # Orbax cannot save an empty array.
            physics["act"] = jnp.zeros(model.na)
        return Episode(physics, {}, clip, frame, jnp.int32(0), jnp.zeros(model.nu))

    def reset(self, clips: Clips, key: jax.Array, factors: dict[str, Any]) -> Episode:
        """A fresh clip and start frame."""
        config, keys = self.config, jax.random.split(key, 4)
        clip = jax.random.choice(keys[0], len(clips.probs), p=clips.probs)
        frames = jnp.minimum(clips.last[clip], config.start_frames or clips.last[clip])
        episode = self.start(clips, clip, jax.random.randint(keys[1], (), 0, frames))
        physics = dict(episode.physics)
        for name, noise_key in zip(("qpos", "qvel"), keys[2:], strict=True):
            physics[name] += config.reset_noise * jax.random.uniform(
                noise_key, physics[name].shape, minval=-1
            )
        return episode._replace(physics=physics, factors=factors)

    def draw_factors(self, key: jax.Array) -> dict[str, jax.Array]:
        return self.randomization.draw(key)

    def frame(self, clips: Clips, episode: Episode) -> jax.Array:
        # The margin keeps rounding from losing a frame that is due exactly now.
        passed = (episode.steps * self._frames_per_step + 1e-3).astype(jnp.int32)
        return jnp.minimum(episode.start + passed, clips.last[episode.clip])

    @_in_full_precision
    def observe(self, clips: Clips, episode: Episode) -> dict[str, jax.Array]:
        """Differences are reference minus actual. With a free base, they are in the base's frame."""
        body, qpos = self.body, episode.physics["qpos"]
        now, last = self.frame(clips, episode)[None], clips.last[episode.clip][None]
        rows = clips.first[episode.clip] + windows.ahead(now, self.config.scales, last, jnp)[0][0]
        target_qpos = clips.qpos[rows]
        offsets = (clips.xpos[rows] - self._positions(qpos))[:, body.bodies]
        parts = [body.joint_errors(target_qpos, qpos)[:, body.observed_joints], offsets]
        if body.is_free:
            undo = rotation(qpos[3:7]).inv()
            turns = (undo * rotation(target_qpos[:, 3:7])).as_quat()
            turns = jnp.roll(jnp.where(turns[:, 3:] < 0, -turns, turns), 1, axis=1)
            parts = [
                undo.apply(target_qpos[:, :3] - qpos[:3]),
                turns,
                parts[0],
                undo.apply(offsets),
            ]
        return {
            PROPRIOCEPTION: jnp.concatenate([qpos, episode.physics["qvel"]]),
            REFERENCE: jnp.concatenate([part.ravel() for part in parts]),
        }

    def step(self, clips: Clips, episode: Episode, action: jax.Array) -> tuple[Episode, Outcome]:
        """Hold `action` for `action_repeat` control steps. Those after the end earn nothing."""

        def control(episode: Episode, _: None) -> tuple[Episode, Outcome]:
            moved = episode._replace(
                physics=self.simulate(episode, action), steps=episode.steps + 1
            )
            outcome = self.reward_and_done(clips, moved, action)
            physics = jax.tree.map(
                lambda old, new: jnp.where(outcome.causes["not_finite"], old, new),
                episode.physics,
                moved.physics,
            )
            return moved._replace(physics=physics, action=action), outcome

        episode, outcomes = jax.lax.scan(control, episode, length=self.config.action_repeat)
        ended = outcomes.terminated | outcomes.truncated
        counts = ended.cumsum() - ended == 0
        earned = jax.tree.map(lambda values: jnp.where(counts, values, 0).sum(), outcomes[:2])
        flags = jax.tree.map(lambda values: (counts & values).any(), outcomes[2:5])
        return episode, Outcome._make([*earned, *flags, episode.steps])

    def step_and_restart(
        self, clips: Clips, episode: Episode, action: jax.Array, key: jax.Array
    ) -> tuple[Episode, Outcome]:
        episode, outcome = self.step(clips, episode, action)
        return restart(self, clips, episode, outcome, key), outcome

    @_in_full_precision
    def simulate(self, episode: Episode, action: jax.Array) -> dict[str, jax.Array]:
        """One control step of bare physics."""
        model, (low, high) = self.model, self.body.control_range.T
        if episode.factors:
            model = self.randomization.apply(model, episode.factors)
        controlled = self.blank.replace(ctrl=jnp.float32(low + (action + 1) / 2 * (high - low)))

        def substep(physics: dict[str, Any], _: None) -> tuple[dict[str, Any], None]:
            data = mjx.step(model, controlled.replace(**physics))
            return {name: getattr(data, name) for name in physics}, None

        return jax.lax.scan(substep, episode.physics, length=self.config.physics.substeps)[0]

    @_in_full_precision
    def reward_and_done(self, clips: Clips, episode: Episode, action: jax.Array) -> Outcome:
        """Score the state that `action` led to. `episode.action` is still the one before it."""
        body, config, limits = self.body, self.config, self.config.termination
        qpos, qvel = episode.physics["qpos"], episode.physics["qvel"]
        frame = self.frame(clips, episode)
        row = clips.first[episode.clip] + frame
        positions = self._positions(qpos)
        target_qpos, offsets = clips.qpos[row], clips.xpos[row] - positions
        errors = {"joints": body.joint_errors(target_qpos, qpos), "bodies": offsets[body.bodies]}
        errors |= {"end_effectors": offsets[body.end_effectors]} if len(body.end_effectors) else {}
        if body.is_free:
            errors["root_position"] = target_qpos[:3] - qpos[:3]
            errors["orientation"] = (
                rotation(qpos[3:7]).inv() * rotation(target_qpos[3:7])
            ).magnitude() / 2
            errors["angular_velocity"] = clips.qvel[row, 3:6] - qvel[3:6]
        squares = {name: jnp.square(error).sum() for name, error in errors.items()}
        terms = {
            name: term.weight * jnp.exp(-term.sharpness * square)
            for name, square in squares.items()
            if (term := getattr(config.reward, name)).weight
        }
        terms["action"] = -config.reward.action_cost * jnp.square(action).sum()
        terms["action_change"] = (
            -config.reward.action_change_cost * jnp.square(action - episode.action).sum()
        )

        is_finite = jnp.isfinite(jnp.concatenate(list(episode.physics.values()))).all()
        causes = {"not_finite": ~is_finite}
        if body.is_free:
            squares["root_position"] = jnp.square(errors["root_position"] * _ROOT_ERROR_SCALE).sum()
        if limits.height and (body.is_free or body.height_body is not None):
            height = qpos[2] if body.height_body is None else positions[body.height_body, 2]
            causes["height"] = (height < limits.height[0]) | (height > limits.height[1])
        for name in sorted(squares.keys() & {"root_position", "joints", "orientation"}):
            if limit := getattr(limits, name):
                causes[name] = squares[name] > limit
        terminated = jnp.stack(list(causes.values())).any()
        is_over = frame >= clips.last[episode.clip]
        if config.episode_length:  # A held-out clip is played whole.
            is_over |= (episode.steps >= config.episode_length) & (episode.clip < len(clips.probs))
        terms = {name: jnp.where(is_finite, value, 0) for name, value in terms.items()}
        return Outcome(
            sum(terms.values()), terms, causes, terminated, is_over & ~terminated, episode.steps
        )

    def _positions(self, qpos: jax.Array) -> jax.Array:
        return mjx.kinematics(self.model, self.blank.replace(qpos=qpos)).xpos
