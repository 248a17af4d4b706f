"""Many episodes of an environment, stepped by programs that are compiled once.

Compiling MJX's physics takes longer than all the rest of a run's programs together. So it is a
program of its own, which training and evaluation both call from the host. It holds no network,
seed or setting of the learner, so runs that differ in those also find it in the compilation cache.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from train.distributed.sharding import Placement
from train.tracking.hooks import Environment

# (clips, episodes, their last outcomes, the step's number, *context) to (episodes, actions, a record)
Control = Callable[..., tuple[Any, jax.Array, Any]]


class Simulator:
    """An environment's compiled methods, for `width` episodes at once. Each takes the clips first.

    Args:
        env: The environment.
        clips: Those to keep on the devices, as `self.clips`.
        width: The number of episodes.
        placement: The devices that share the episodes. By default one of this process has them all.
    """

    def __init__(
        self, env: Environment, clips: Any, width: int, placement: Placement | None = None
    ) -> None:
        self.width = width
        self.clips = placement.replicate(clips) if placement else jax.device_put(clips)
        self.by_row = placement and placement.by_row
        self.by_column = placement and jax.NamedSharding(placement.mesh, jax.P(None, "batch"))

        def compiled(method: Callable[..., Any], count: int) -> Any:
            batched = jax.vmap(method, (None, *[0] * count))
            return jax.jit(_strongly_typed(batched), out_shardings=self.by_row)

        def start(clips: Any, clip: jax.Array) -> Any:
            factors = jax.tree.map(jnp.float32, env.randomization.nominal())
            return env.start(clips, clip, jnp.int32(0))._replace(factors=factors)

        self.start = compiled(start, 1)  # at a clip's first frame, with nominal physics
        self.reset, self.step = compiled(env.reset, 2), compiled(env.step, 2)


class Rollout:
    """Calls two programs in turn: `control`, which is all that happens between steps, and the step.

    Args:
        simulator: Whose step it calls.
        control: Runs before each step and after the last. Its first outcomes are all zero, and its
            last actions are dropped.
        length: The number of steps.
    """

    def __init__(self, simulator: Simulator, control: Control, length: int) -> None:
        self._simulator, self._length = simulator, length
        self._control = jax.jit(_strongly_typed(control))  # so that it is traced once
        by_row, by_column = simulator.by_row, simulator.by_column
        self._turn = jax.jit(
            self._control_and_record, donate_argnums=0, out_shardings=(by_column, by_row, by_row)
        )
        self._blanks = jax.jit(self._zeros, out_shardings=(by_column, by_row))
        # With 32 programs queued, XLA's CPU client parks a thread that a pending collective may need.
        self._awaits_steps = bool(
            by_row and by_row.mesh.size > 1 and jax.default_backend() == "cpu"
        )

    def __call__(self, clips: Any, episodes: Any, *context: Any) -> tuple[Any, Any]:
        """The episodes at the end, and `control`'s records [length + 1, width, ...]."""

        def step(number: Any, carry: Any) -> Any:
            records, episodes, actions = self._turn(carry[0], clips, *carry[1:], number, *context)
            return records, *self._simulator.step(clips, episodes, actions)

        records, outcomes = self._blanks(clips, episodes, *context)
        carry = records, episodes, outcomes
        if isinstance(outcomes.reward, jax.core.Tracer):  # A caller's `jit` would unroll the loop.
            carry = jax.lax.fori_loop(0, self._length, step, carry)
        else:
            for number in np.arange(self._length, dtype=np.int32):
                carry = step(number, carry)
                if self._awaits_steps:
                    jax.block_until_ready(carry)
        records, episodes, _ = self._turn(
            carry[0], clips, *carry[1:], np.int32(self._length), *context
        )
        return episodes, records

    def _control_and_record(
        self, records: Any, clips: Any, episodes: Any, outcomes: Any, number: Any, *context: Any
    ) -> Any:
        episodes, actions, record = self._control(clips, episodes, outcomes, number, *context)
        records = jax.tree.map(lambda rows, row: rows.at[number].set(row), records, record)
        return records, episodes, actions

    def _zeros(self, clips: Any, episodes: Any, *context: Any) -> Any:
        def zeros(shapes: Any, *rows: int) -> Any:
            return jax.tree.map(lambda like: jnp.zeros((*rows, *like.shape), like.dtype), shapes)

        outcomes = zeros(self._simulator.step.eval_shape(clips, episodes, episodes.action)[1])
        record = self._control.eval_shape(clips, episodes, outcomes, np.int32(0), *context)[2]
        return zeros(record, self._length + 1), outcomes


def restart(env: Environment, clips: Any, episode: Any, outcome: Any, key: jax.Array) -> Any:
    """A fresh episode if this one has ended, with the same randomisation. Otherwise this one."""
    fresh = env.reset(clips, key, episode.factors)
    has_ended = outcome.terminated | outcome.truncated
    return jax.tree.map(functools.partial(jnp.where, has_ended), fresh, episode)


def _strongly_typed(function: Callable[..., Any]) -> Callable[..., Any]:
    """A weakly typed result would make whatever takes it compile again."""

    @functools.wraps(function)
    def program(*arguments: Any) -> Any:
        return jax.tree.map(lambda leaf: leaf.astype(leaf.dtype), function(*arguments))

    return program
