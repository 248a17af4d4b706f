"""Turns one dataset's stored values into model vectors, and model actions back into commands.

The three feeds and the policy all go through here, so they cannot disagree.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from trackway.data.normalization import Normalizer
from trackway.data.slots import Slot
from trackway.data.statistics import Statistics, delta_key
from trackway.data.structure import Structure

# (stored key, steps [B, K]) -> floats [B, K, D]
Read = Callable[[str, Any], Any]


def state_key(name: str) -> str:
    return f"observation/{name}"


def action_key(name: str) -> str:
    return "action" if name == "action" else f"action/{name}"


def state_values(slot: Slot, read: Read, steps: Any, xp: Any = np) -> Any:
    return slot.encode(slot.select(read(slot.key, steps), xp), xp)


def action_values(
    slot: Slot, base: Slot | None, read: Read, steps: Any, now: Any, xp: Any = np
) -> Any:
    plain = slot.select(read(slot.key, steps), xp)
    if base:
        plain = slot.subtract(plain, base.select(read(base.key, now), xp), base.kind, xp)
    return slot.encode(plain, xp)


def delta_values(slot: Slot, read: Read, steps: Any, now: Any, xp: Any = np) -> Any:
    future, present = (slot.select(read(slot.key, at), xp) for at in (steps, now))
    return slot.delta(future, present, xp)


class Codec:
    def __init__(
        self, structure: Structure, dataset: str, statistics: Statistics, scales: Sequence[int]
    ) -> None:
        self.structure = structure
        self.layout = layout = structure.layouts[dataset]
        self._state = {
            name: Normalizer.fit(statistics[state_key(name)], slot.mode, is_input=True)
            for name, slot in layout.state.items()
        }
        self._action = {
            name: Normalizer.fit(statistics[action_key(name)], slot.mode)
            for name, slot in layout.action.items()
        }
        self._delta = {
            name: Normalizer.stack(
                [Normalizer.fit(statistics[delta_key(k, name)], slot.delta_mode) for k in scales]
            )
            for name, slot in layout.state.items()
            if name in structure.delta
        }
        self.state_mask = _present(structure.state, self._state)
        self.action_mask = _present(structure.action, self._action)
        self.delta_mask = _present(structure.delta, self._delta)
        self.goal_mask = _present(structure.goal, self._state)

    def state(self, read: Read, steps: Any, xp: Any = np, goal: bool = False) -> Any:
        """[B, K, S] at `steps` [B, K]: the observed fields, or the goal's."""
        widths = self.structure.goal if goal else self.structure.state
        slots = self.layout.state
        return _pack(
            widths, self._state, lambda n: state_values(slots[n], read, steps, xp), steps, xp
        )

    def action(self, read: Read, steps: Any, now: Any, xp: Any = np) -> Any:
        """[B, K, A] at `steps` [B, K], for a policy that stands at `now` [B, 1]."""

        def values(name: str) -> Any:
            slot = self.layout.action[name]
            base = self.layout.state.get(slot.relative_to or "")
            return action_values(slot, base, read, steps, now, xp)

        return _pack(self.structure.action, self._action, values, steps, xp)

    def delta(self, read: Read, steps: Any, now: Any, xp: Any = np) -> Any:
        """[B, K, S] from `now` [B, 1] to `steps` [B, K], one for each scale."""

        def values(name: str) -> Any:
            return delta_values(self.layout.state[name], read, steps, now, xp)

        return _pack(self.structure.delta, self._delta, values, steps, xp)

    def commands(self, actions: np.ndarray, read: Read, now: np.ndarray) -> dict[str, np.ndarray]:
        """The inverse of `action`: each declared field's columns, in the stored units."""
        commands = {}
        for name, encoded in _unpack(self.structure.action, self._action, actions).items():
            slot = self.layout.action[name]
            plain = slot.decode(encoded)
            if slot.relative_to:
                base = self.layout.state[slot.relative_to]
                plain = slot.add(plain, base.select(read(base.key, now)), base.kind)
            commands[name] = slot.unselect(plain)
        return commands

    def unnormalize_action(self, actions: np.ndarray) -> dict[str, np.ndarray]:
        """Each declared field as it was before normalisation: still encoded, still relative."""
        return _unpack(self.structure.action, self._action, actions)


def _present(widths: Mapping[str, int], normalizers: Mapping[str, Normalizer]) -> np.ndarray:
    own = {name: normalizer.width for name, normalizer in normalizers.items()}
    flags = [column < own.get(name, 0) for name, width in widths.items() for column in range(width)]
    return np.array(flags, bool)


def _pack(
    widths: Mapping[str, int],
    normalizers: Mapping[str, Normalizer],
    values: Callable[[str], Any],
    steps: Any,
    xp: Any,
) -> Any:
    """Normalise each field and concatenate, with zeros for what this dataset lacks."""
    parts = []
    for name, padding in widths.items():
        if name in normalizers:
            parts.append(normalizers[name].normalize(values(name), xp))
            padding -= normalizers[name].width
        if padding:
            parts.append(_zeros(steps, padding, xp))
    if len(parts) == 1:
        return parts[0]
    return xp.concatenate(parts, axis=-1) if parts else _zeros(steps, 0, xp)


def _zeros(steps: Any, width: int, xp: Any) -> Any:
    return xp.zeros_like(steps, dtype=xp.float32)[..., None] + np.zeros(width, np.float32)


def _unpack(
    widths: Mapping[str, int], normalizers: Mapping[str, Normalizer], vectors: np.ndarray
) -> dict[str, np.ndarray]:
    fields, start = {}, 0
    for name, width in widths.items():
        if normalizer := normalizers.get(name):
            fields[name] = normalizer.unnormalize(vectors[..., start : start + normalizer.width])
        start += width
    return fields
