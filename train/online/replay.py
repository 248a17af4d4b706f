"""A ring of transitions that lives on the device, inside the training state."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


class Transitions(NamedTuple):
    """Rows of whole skills, in normalised units."""

    state: Any
    action: Any  # the skill, which is what SAC acts with
    reward: Any
    mask: Any  # 0 only where the episode truly terminated
    next_state: Any

    def take(self, rows: Any) -> "Transitions":
        return jax.tree.map(lambda column: column[rows], self)


class Replay(NamedTuple):
    rows: Transitions
    size: Any
    cursor: Any

    @classmethod
    def empty(cls, capacity: int, state_size: int, action_size: int) -> "Replay":
        shapes = (state_size,), (action_size,), (), (), (state_size,)
        rows = Transitions(*(jnp.zeros((capacity, *shape)) for shape in shapes))
        return cls(rows, jnp.int32(0), jnp.int32(0))

    @classmethod
    def holding(cls, rows: Transitions) -> "Replay":
        return cls(rows, jnp.int32(len(rows.state)), jnp.int32(0))

    def add(self, new: Transitions, keep: Any = True) -> "Replay":
        """Add the rows of `new` where `keep` is true, in place of the oldest."""
        capacity, keep = len(self.rows.state), jnp.broadcast_to(keep, new.reward.shape)
        places = jnp.where(keep, (self.cursor + keep.cumsum() - 1) % capacity, capacity)
        rows = jax.tree.map(
            lambda old, added: old.at[places].set(added, mode="drop"), self.rows, new
        )
        count = keep.sum()
        return Replay(
            rows, jnp.minimum(self.size + count, capacity), (self.cursor + count) % capacity
        )

    def sample(self, key: jax.Array, shape: tuple[int, ...]) -> Transitions:
        return self.rows.take(jax.random.randint(key, shape, 0, self.size))

    def least_reward(self) -> jax.Array:
        is_held = jnp.arange(len(self.rows.reward)) < self.size
        return self.rows.reward.min(where=is_held, initial=jnp.inf)
