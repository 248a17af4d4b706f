"""Turns one dataset's stored values into model vectors, and model actions back into commands.

The three feeds and the policy all go through here, so they cannot disagree.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from trackway.data.config import Mode
from trackway.data.fields.field_spec import FieldSpec
from trackway.data.fields.structure import BatchSpec
from trackway.data.stats.normalization import Normalizer
from trackway.data.stats.statistics import Statistics, delta_key

# (stored key, steps [B, K]) -> floats [B, K, D]
Read = Callable[[str, Any], Any]


class Spans(NamedTuple):
    """The stored steps that pass during each of K actions, in order."""

    steps: list[Any]  # each [B, K]
    shares: list[Any]  # each [B, K, 1]: how much of that step lies within the action


def state_key(name: str) -> str:
    return f"observation/{name}"


def action_key(name: str) -> str:
    return "action" if name == "action" else f"action/{name}"


def values(
    spec: FieldSpec, read: Read, steps: Any, now: Any, xp: Any = np, spans: Spans | None = None
) -> Any:
    """A field at `steps`, as seen from the state at `now`, and not yet normalised."""
    if spec.increment and spans:
        increments = [spec.select(read(spec.key, at), xp) for at in spans.steps]
        shares = [xp.astype(share, increments[0].dtype) for share in spans.shares]
        plain = spec.compose(increments, shares, xp)
    else:
        plain = spec.select(read(spec.key, steps), xp)
    return _seen_from(spec, plain, read, now, xp)


def _seen_from(spec: FieldSpec, plain: Any, read: Read, now: Any, xp: Any = np) -> Any:
    if origin := spec.origin:
        plain = spec.subtract(plain, origin.select(read(origin.key, now), xp), origin.kind, xp)
    if heading := spec.heading:
        plain = _turned(plain, -heading.select(read(heading.key, now), xp), xp)
    return spec.encode(plain, xp)


def _turned(points: Any, angle: Any, xp: Any) -> Any:
    x, y, cos, sin = points[..., :1], points[..., 1:], xp.cos(angle), xp.sin(angle)
    return xp.concatenate([cos * x - sin * y, sin * x + cos * y], axis=-1)


def delta_values(spec: FieldSpec, read: Read, steps: Any, now: Any, xp: Any = np) -> Any:
    future, present = (spec.select(read(spec.key, at), xp) for at in (steps, now))
    return spec.delta(future, present, xp)


class Codec:
    def __init__(
        self, structure: BatchSpec, dataset: str, statistics: Statistics, scales: Sequence[int]
    ) -> None:
        self.structure = structure
        self.layout = layout = structure.layouts[dataset]

        def fit(key: str, mode: Mode, width: int, is_input: bool = False) -> Normalizer:
            if mode == "none" and key not in statistics:  # Supplied ones need not have it.
                return Normalizer.identity(width)
            return Normalizer.fit(statistics[key], mode, is_input)

        self.state_normalizers = {
            name: fit(state_key(name), spec.mode, spec.width, is_input=True)
            for name, spec in layout.state.items()
        }
        self.action_normalizers = {
            name: fit(action_key(name), spec.mode, spec.width)
            for name, spec in layout.action.items()
        }
        self.delta_normalizers = {
            name: Normalizer.stack(
                [fit(delta_key(k, name), spec.delta_mode, spec.delta_width) for k in scales]
            )
            for name, spec in layout.state.items()
            if name in structure.delta
        }
        self.state_mask = _present(structure.state, self.state_normalizers)
        self.action_mask = _present(structure.action, self.action_normalizers)
        self.delta_mask = _present(structure.delta, self.delta_normalizers)
        self.goal_mask = _present(structure.goal, self.state_normalizers)

    def state(self, read: Read, steps: Any, xp: Any = np, goal: bool = False) -> Any:
        """[B, K, S] at `steps` [B, K]: the observed fields, or the goal's."""
        widths = self.structure.goal if goal else self.structure.state
        specs = self.layout.state
        return _pack(
            widths,
            self.state_normalizers,
            lambda n: values(specs[n], read, steps, steps, xp),
            steps,
            xp,
        )

    def action(
        self, read: Read, steps: Any, now: Any, xp: Any = np, spans: Spans | None = None
    ) -> Any:
        """[B, K, A] at `steps` [B, K], for a policy that stands at `now` [B, 1]."""
        widths, specs = self.structure.action, self.layout.action
        return _pack(
            widths,
            self.action_normalizers,
            lambda n: values(specs[n], read, steps, now, xp, spans),
            steps,
            xp,
        )

    def delta(self, read: Read, steps: Any, now: Any, xp: Any = np) -> Any:
        """[B, K, S] from `now` [B, 1] to `steps` [B, K], one for each scale."""

        def changes(name: str) -> Any:
            return delta_values(self.layout.state[name], read, steps, now, xp)

        return _pack(self.structure.delta, self.delta_normalizers, changes, steps, xp)

    def commands(self, actions: np.ndarray, read: Read, now: np.ndarray) -> dict[str, np.ndarray]:
        """The inverse of `action`: each declared field's columns, in the stored units."""
        plain = self.plain_actions(actions, read, now)
        return {name: self.layout.action[name].unselect(values) for name, values in plain.items()}

    def plain_actions(
        self, actions: np.ndarray, read: Read, now: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Each declared field decoded and no longer relative, but not yet in the stored units."""
        fields = {}
        for name, encoded in self.unnormalize_action(actions).items():
            spec = self.layout.action[name]
            fields[name] = spec.decode(encoded)
            if heading := spec.heading:
                fields[name] = _turned(fields[name], heading.select(read(heading.key, now)), np)
            if origin := spec.origin:
                fields[name] = spec.add(
                    fields[name], origin.select(read(origin.key, now)), origin.kind
                )
        return fields

    def normalized_actions(
        self, fields: Mapping[str, np.ndarray], read: Read, now: np.ndarray
    ) -> np.ndarray:
        """The inverse of `plain_actions`, for a policy that may since have moved on to `now`."""
        specs, steps = self.layout.action, next(iter(fields.values()))[..., 0]
        return _pack(
            self.structure.action,
            self.action_normalizers,
            lambda name: _seen_from(specs[name], fields[name], read, now),
            steps,
            np,
        )

    def waypoints(self, deltas: np.ndarray, read: Read, now: np.ndarray) -> dict[str, np.ndarray]:
        """The inverse of `delta`: where each field will be, [B, K, D] in the stored units."""
        fields = {}
        for name, delta in _unpack(self.structure.delta, self.delta_normalizers, deltas).items():
            spec = self.layout.state[name]
            fields[name] = spec.unselect(spec.advance(spec.select(read(spec.key, now)), delta))
        return fields

    @functools.cached_property
    def action_units(self) -> dict[str, tuple[slice, np.ndarray]]:
        """Each field's columns of an action, and how many stored units one normalised unit is."""
        units, start = {}, 0
        for name, width in self.structure.action.items():
            if normalizer := self.action_normalizers.get(name):
                spec, spread = self.layout.action[name], normalizer.table[1]
                if not spec.encoding:
                    spread = np.abs(spec.in_stored_units(spread) - spec.in_stored_units(0 * spread))
                units[name] = slice(start, start + normalizer.width), spread
            start += width
        return units

    def clip_action(self, actions: np.ndarray) -> np.ndarray:
        """Normalised actions as they will be carried out."""
        clipped = actions.copy()
        for name, (columns, _) in self.action_units.items():
            clipped[..., columns] = actions[..., columns].clip(
                *self.action_normalizers[name].table[2:]
            )
        return clipped

    def unnormalize_state(self, states: np.ndarray) -> dict[str, np.ndarray]:
        return _unpack(self.structure.state, self.state_normalizers, states)

    def unnormalize_action(self, actions: np.ndarray) -> dict[str, np.ndarray]:
        """Each declared field as it was before normalisation: still encoded, still relative."""
        return _unpack(self.structure.action, self.action_normalizers, actions)


def _present(widths: Mapping[str, int], normalizers: Mapping[str, Normalizer]) -> np.ndarray:
    present = {name: normalizer.width for name, normalizer in normalizers.items()}
    flags = [
        column < present.get(name, 0) for name, width in widths.items() for column in range(width)
    ]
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
