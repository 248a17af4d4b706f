"""A ring of transitions that lives on the device, inside the training state."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


class Transitions(NamedTuple):
    """Rows of whole skills, in normalised units."""

    state: Any
    choice: Any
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
    def empty(cls, capacity: int, state_size: int, choice_size: int) -> "Replay":
        shapes = (state_size,), (choice_size,), (), (), (state_size,)
        rows = Transitions(*(jnp.zeros((capacity, *shape)) for shape in shapes))
        return cls(rows, jnp.int32(0), jnp.int32(0))

    @classmethod
    def holding(cls, rows: Transitions) -> "Replay":
        return cls(rows, jnp.int32(len(rows.state)), jnp.int32(0))

    def add(self, new: Transitions, wanted: Any = True) -> "Replay":
        """Keep the rows of `new` that are `wanted`, in place of the oldest."""
        capacity, wanted = len(self.rows.state), jnp.broadcast_to(wanted, new.reward.shape)
        places = jnp.where(wanted, (self.cursor + wanted.cumsum() - 1) % capacity, capacity)
        rows = jax.tree.map(lambda old, own: old.at[places].set(own, mode="drop"), self.rows, new)
        count = wanted.sum()
        return Replay(
            rows, jnp.minimum(self.size + count, capacity), (self.cursor + count) % capacity
        )

    def sample(self, key: jax.Array, shape: tuple[int, ...]) -> Transitions:
        return self.rows.take(jax.random.randint(key, shape, 0, self.size))
