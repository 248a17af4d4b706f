"""A trained policy: raw observations in, commands in the dataset's own units out."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from trackway.data.processor import Action, Observation, Processor, as_one_row
from trackway.data.sampling import mixing
from trackway.data.stats.statistics import Statistics
from trackway.data.storage.schema import Field
from trackway.policies.execution import Chunks, Fields
from trackway.policies.spec import PolicySpec
from trackway.trees import map_leaves


@functools.partial(jax.jit, static_argnums=0)
def predict(network: Any, params: Any, inputs: Mapping[str, Any], keys: np.ndarray) -> Any:
    # GPUs multiply at reduced precision by default, and a policy should act alike everywhere.
    with jax.default_matmul_precision("highest"):
        return network.apply({"params": params}, inputs, keys)


class Policy:
    """A `Processor` around a network, which also carries out its chunks and skills.

    `trackway.load_policy` makes one. Call `reset` at the start of each episode, then `act` at each step.

    Attributes:
        spec: The network's settings and the shapes that it was trained on.
        params: Its weights.
        dataset: The dataset whose names and units it takes and gives.
        statistics: That dataset's statistics.
        processor: Its transforms, which hold the observation history.
    """

    def __init__(self, spec: PolicySpec, params: Any, dataset: str, statistics: Statistics) -> None:
        self.spec, self.params, self.dataset, self.statistics = spec, params, dataset, statistics
        self.processor = Processor(spec.processor, dataset, statistics)
        self.codec, self._history = self.processor.codec, self.processor.history
        self.network = spec.build_network()
        self.reset(seed=0)

    @property
    def observation_fields(self) -> dict[str, Field]:
        """What `act` needs, by the dataset's own names."""
        return self.processor.observation_fields

    @property
    def goal_fields(self) -> dict[str, Field]:
        """What its `goal` needs. Empty unless it was trained on relabelled goals."""
        return self.processor.goal_fields

    @property
    def fps(self) -> float | None:
        """How many times in a second to call `act`. None if its dataset's rate is unknown."""
        return self.processor.fps

    @property
    def names(self) -> dict[str, list[str]]:
        """The dimensions of each stored observation and action that has names, in the stored order."""
        return self.processor.names

    @property
    def longest_episode(self) -> int | None:
        """L, where `add_return_to_go` divided by its steps: observe target return / L throughout.

        None for any other policy, and for one whose return to go was over each episode's own steps.
        """
        return self.codec.layout.longest_episode

    def reset(self, seed: int | None = None) -> None:
        """Start an episode. Without a seed, its draws follow from those of the last one."""
        self.reset_batch([int(self._keys[0]) if seed is None else seed])

    def act(self, observation: Observation, goal: Observation | None = None) -> Action:
        """Take one step.

        Args:
            observation: Each of `observation_fields`, in the dataset's units. Frames are uint8 RGB
                [H, W, 3], or depth [H, W], of any size. A lone field may be given as its array.
            goal: Each of `goal_fields`. It holds until the next goal or `reset`.

        Returns:
            One stored action, in the dataset's shape, units and type. It is a dict if the stored
            action is one, or if the declared fields cover only some of it.
        """
        return map_leaves(
            lambda rows: rows[0], self.act_batch(*map(as_one_row, (observation, goal)))
        )

    def observe(self, observation: Observation, goal: Observation | None = None) -> None:
        """Add an observation to the history without acting."""
        self._history.add(as_one_row(observation), as_one_row(goal), 1)

    def reset_batch(self, seeds: Sequence[int]) -> None:
        """Start an episode for each seed. Each goes as it would alone."""
        self._keys = np.array([mixing.make_key(int(seed)) for seed in seeds])
        self.processor.reset()
        self._chunks = Chunks(self.spec.execution, self.spec.n_action)
        self._plan: Fields = {}
        self._skill: np.ndarray | None = None

    def observe_batch(
        self, observations: Observation, goals: Observation | None = None
    ) -> dict[str, Any]:
        """As `observe`, with a leading axis over the episodes. Return `network_input()`."""
        self._history.add(observations, goals, len(self._keys))
        return self._history.batch()

    def act_batch(self, observations: Observation, goals: Observation | None = None) -> Action:
        """As `act`, with a leading axis over the episodes."""
        self._history.add(observations, goals, len(self._keys))
        if self._chunks.needs_plan:
            self._replan()
        actions, weights = self._chunks.take()
        specs = self.codec.layout.action.items()
        return self.processor.as_stored(
            {n: s.unselect(s.average(actions[n], weights)) for n, s in specs}
        )

    def plan(self, episode: int = 0) -> Fields:
        """A planner's latest plan: where each field will be after each of `spec.scales` steps.

        Each is [K, D] in the dataset's units. Other policies give an empty dict.
        """
        return {name: waypoints[episode] for name, waypoints in self._plan.items()}

    def network_input(self) -> dict[str, Any]:
        """The history as the loader would give it: a batch's `observation`, and any `goal`."""
        return self._history.batch()

    def predict(self, inputs: Mapping[str, Any], keys: np.ndarray) -> dict[str, Any]:
        """The network's normalised outputs. `keys` holds a uint32 for each row."""
        return predict(self.network, self.params, inputs, keys)

    def commands(self, chunks: np.ndarray) -> Action:
        """The first action of normalised chunks [N, T, A], as `act_batch` would give it now."""
        commands = self.codec.commands(chunks, self._history.read, self._history.now)
        return self.processor.as_stored({name: values[:, 0] for name, values in commands.items()})

    def _replan(self) -> None:
        step, inputs = self._chunks.step, self._history.batch()
        if self._skill is not None and (age := step % self.spec.n_action):
            inputs |= {"skill": self._skill, "age": age}  # A skill is under way.
        keys = mixing.fold(self._keys, np.full_like(self._keys, step))
        outputs = jax.device_get(self.predict(inputs, keys))
        place, self._skill = (self._history.read, self._history.now), outputs.get("skill")
        self._chunks.add(self.codec.plain_actions(outputs["action"], *place))
        if "delta" in outputs:
            self._plan = self.codec.waypoints(outputs["delta"], *place)
