"""A trained policy: raw observations in, commands in the dataset's own units out."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from trackway.data import mixing
from trackway.data.codec import Codec
from trackway.data.schema import Field
from trackway.data.statistics import Statistics
from trackway.errors import TrackwayError
from trackway.policies.execution import Chunks, Fields
from trackway.policies.inputs import Inputs
from trackway.policies.spec import PolicySpec
from trackway.trees import map_leaves

Observation = Mapping[str, Any] | np.ndarray
Action = np.ndarray | dict[str, np.ndarray]


@functools.partial(jax.jit, static_argnums=0)
def predict(network: Any, params: Any, inputs: Mapping[str, Any], keys: np.ndarray) -> Any:
    # GPUs multiply at reduced precision by default, and a policy should act alike everywhere.
    with jax.default_matmul_precision("highest"):
        return network.apply({"params": params}, inputs, keys)


class Policy:
    """Owns every transform, the observation history and the execution of action chunks."""

    def __init__(self, spec: PolicySpec, params: Any, dataset: str, statistics: Statistics) -> None:
        self.spec, self.params, self.dataset, self.statistics = spec, params, dataset, statistics
        self.codec = Codec(spec.structure, dataset, statistics, spec.scales)
        self.network = spec.build_network()
        self._inputs = Inputs(spec, self.codec)
        self.reset(seed=0)

    @property
    def observation_fields(self) -> dict[str, Field]:
        """What `act` needs, by the dataset's own names."""
        return self._inputs.stored_fields()

    @property
    def goal_fields(self) -> dict[str, Field]:
        """What its `goal` needs. Empty unless it was trained on relabelled goals."""
        return self._inputs.stored_fields(of_goal=True)

    def reset(self, seed: int | None = None) -> None:
        """Start an episode. Without a seed, its draws follow from those of the last one."""
        self.reset_batch([int(self._keys[0]) if seed is None else seed])

    def act(self, observation: Observation, goal: Observation | None = None) -> Action:
        """Take one step. A policy with a single field also takes that field's array alone."""
        return map_leaves(lambda rows: rows[0], self.act_batch(*map(_one_row, (observation, goal))))

    def observe(self, observation: Observation, goal: Observation | None = None) -> None:
        """Add an observation to the history without acting."""
        self._inputs.add(_one_row(observation), _one_row(goal), 1)

    def reset_batch(self, seeds: Sequence[int]) -> None:
        """Start an episode for each seed. Each goes as it would alone."""
        self._keys = np.array([mixing.make_key(int(seed)) for seed in seeds])
        self._inputs.clear()
        self._chunks = Chunks(self.spec.execution, self.spec.n_action)
        self._plan: Fields = {}
        self._choice: np.ndarray | None = None

    def observe_batch(
        self, observations: Observation, goals: Observation | None = None
    ) -> dict[str, Any]:
        """As `observe`, with a leading axis over the episodes. Return `network_input()`."""
        self._inputs.add(observations, goals, len(self._keys))
        return self._inputs.batch()

    def act_batch(self, observations: Observation, goals: Observation | None = None) -> Action:
        """As `act`, with a leading axis over the episodes."""
        self._inputs.add(observations, goals, len(self._keys))
        if self._chunks.needs_plan:
            self._replan()
        actions, weights = self._chunks.take()
        slots = self.codec.layout.action.items()
        return self._as_stored({n: s.unselect(s.average(actions[n], weights)) for n, s in slots})

    def plan(self, episode: int = 0) -> Fields:
        """A planner's latest plan: where each field will be after each of `spec.scales` steps.

        Each is [K, D] in the dataset's units. Other policies give an empty dict.
        """
        return {name: waypoints[episode] for name, waypoints in self._plan.items()}

    def network_input(self) -> dict[str, Any]:
        """The history as the loader would give it: a batch's `observation`, and any `goal`."""
        return self._inputs.batch()

    def predict(self, inputs: Mapping[str, Any], keys: np.ndarray) -> dict[str, Any]:
        """The network's normalised outputs. `keys` holds a uint32 for each row."""
        return predict(self.network, self.params, inputs, keys)

    def commands(self, chunks: np.ndarray) -> Action:
        """The first action of normalised chunks [N, T, A], as `act_batch` would give it now."""
        commands = self.codec.commands(chunks, self._inputs.read, self._inputs.now)
        return self._as_stored({name: values[:, 0] for name, values in commands.items()})

    def _replan(self) -> None:
        step, inputs = self._chunks.step, self._inputs.batch()
        if self._choice is not None and (age := step % self.spec.n_action):
            inputs |= {"choice": self._choice, "age": age}  # A skill is under way.
        keys = mixing.fold(self._keys, np.full_like(self._keys, step))
        outputs = jax.device_get(self.predict(inputs, keys))
        place, self._choice = (self._inputs.read, self._inputs.now), outputs.get("choice")
        self._chunks.add(self.codec.plain_actions(outputs["action"], *place))
        if "delta" in outputs:
            self._plan = self.codec.waypoints(outputs["delta"], *place)

    def _as_stored(self, commands: Fields) -> Action:
        """Put declared fields back into the stored ones, if together they cover every column."""
        slots = self.codec.layout.action
        if not slots:
            raise TrackwayError(
                f"Dataset '{self.dataset}' has no actions, so they have no units. "
                "Set `dataset` to one that has."
            )
        stored = {slot.key: slot.stored for slot in slots.values()}
        vectors = {key: np.zeros((len(self._keys), field.size)) for key, field in stored.items()}
        covered = {key: np.zeros(field.size, bool) for key, field in stored.items()}
        for name, slot in slots.items():
            columns = slice(None) if slot.columns is None else list(slot.columns)
            vectors[slot.key][:, columns], covered[slot.key][columns] = commands[name], True
        if not all(flags.all() for flags in covered.values()):
            return commands
        actions = {key: _in_stored_type(vectors[key], field) for key, field in stored.items()}
        if len(actions) == 1 and not next(iter(actions)).startswith("action/"):
            return actions.popitem()[1]
        return {key.removeprefix("action/"): action for key, action in actions.items()}


def _one_row(values: Any) -> Any:
    if isinstance(values, Mapping):
        return {name: _one_row(value) for name, value in values.items()}
    return None if values is None else [values]


def _in_stored_type(values: np.ndarray, field: Field) -> np.ndarray:
    dtype = np.dtype(field.dtype)
    if dtype.kind != "f":
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        values = np.clip(np.rint(values), low, high)
    return values.astype(dtype).reshape(len(values), *field.shape)
