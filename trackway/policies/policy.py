"""A trained policy: raw observations in, commands in the dataset's own units out."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from trackway.data.fields.instructions import BLANK
from trackway.data.observations import instructions_in
from trackway.data.processor import Action, Observation, Processor, as_one_row
from trackway.data.sampling import mixing
from trackway.data.stats.statistics import Statistics
from trackway.data.storage.schema import Field
from trackway.errors import TrackwayError
from trackway.policies.execution import Chunks, Fields, overlap_weights
from trackway.policies.pretrained.text import TextEncoder
from trackway.policies.spec import PolicySpec
from trackway.trees import map_leaves


@functools.partial(jax.jit, static_argnums=0)
def predict(network: Any, params: Any, inputs: Mapping[str, Any], keys: np.ndarray) -> Any:
    # GPUs multiply at reduced precision by default, and a policy should act alike everywhere.
    with jax.default_matmul_precision("highest"):
        return network.apply({"params": params}, inputs, keys)


class Policy:
    """A trained network that takes raw observations, and gives commands in the dataset's units.

    `trackway.load_policy` makes one. Call `reset` at the start of each episode, and `act` at each
    step. The policy keeps the history, and carries out its own chunks and skills. It warns once of
    each field that lies far outside its training data, such as degrees given for radians.

    Attributes:
        spec: The network's settings, and the shapes that it was trained on.
        params: The network's weights.
        dataset: The name of the dataset whose field names and units it uses.
        statistics: That dataset's statistics.
        text_encoder: What embeds its instructions, if it was trained with `data.language`.
        processor: The `Processor` around the network, which holds the history.
        codec: The processor's map from stored values to the network's vectors, and back.
        network: The Flax module.

    Examples:
        >>> import numpy as np, trackway
        >>> policy = trackway.load_policy("runs/first")
        >>> policy.reset(seed=0)
        >>> for _ in range(10):
        ...     action = policy.act({"state": [0.1, 0.2, 0.3]})
        >>> action.shape, action.dtype.name
        ((2,), 'float32')

        Ask what it needs:

        >>> print(policy.observation_fields["state"])
        float32[3]
        >>> policy.fps, policy.names, policy.goal_fields
        (20.0, {}, {})
        >>> policy.needs_instruction, policy.chunks_in_real_time, policy.longest_episode
        (False, False, None)

        Carry out its chunks yourself:

        >>> policy.forget_observations()
        >>> policy.observe({"state": [0.1, 0.2, 0.3]})
        >>> policy.chunk().shape, policy.plan()
        ((4, 2), {})

        Run five episodes together:

        >>> policy.reset_batch(seeds=range(5))
        >>> policy.act_batch({"state": np.zeros((5, 3))}).shape
        (5, 2)
        >>> policy.chunk_batch().shape
        (5, 4, 2)

        Call the network yourself:

        >>> inputs = policy.observe_batch({"state": np.ones((5, 3))})
        >>> chunks = policy.predict(inputs, keys=np.zeros(5, np.uint32))["action"]
        >>> chunks.shape, policy.commands(np.asarray(chunks)).shape
        ((5, 4, 2), (5, 2))
        >>> weights, keys = {"params": policy.params}, np.zeros(5, np.uint32)
        >>> policy.network.apply(weights, policy.network_input(), keys)["action"].shape
        (5, 4, 2)
        >>> policy.codec is policy.processor.codec
        True
    """

    def __init__(
        self,
        spec: PolicySpec,
        params: Any,
        dataset: str,
        statistics: Statistics,
        text_encoder: TextEncoder | None = None,
    ) -> None:
        self.spec, self.params, self.dataset, self.statistics = spec, params, dataset, statistics
        self.text_encoder = text_encoder
        self.processor = Processor(spec.processor, dataset, statistics)
        self.codec, self._history = self.processor.codec, self.processor.history
        self.network = spec.build_network()
        self.reset(seed=0)

    @property
    def observation_fields(self) -> dict[str, Field]:
        """The fields that `act` needs, by the dataset's own names, with their shapes and types."""
        return self.processor.observation_fields

    @property
    def goal_fields(self) -> dict[str, Field]:
        """The fields that a goal needs. Empty unless it was trained on goals from the episodes' steps."""
        return self.processor.goal_fields

    @property
    def needs_instruction(self) -> bool:
        """Whether it was trained with this dataset's instructions, and so acts only when given one."""
        return bool(self.spec.instruction_width) and self.codec.layout.language not in (None, BLANK)

    @property
    def chunks_in_real_time(self) -> bool:
        """Whether `chunk` can go on smoothly from a chunk that is under way. Only a `flow` head can."""
        return self.spec.head_kind == "flow"

    @property
    def fps(self) -> float | None:
        """How many times in a second to call `act`. None if its dataset's rate is unknown."""
        return self.processor.fps

    @property
    def names(self) -> dict[str, list[str]]:
        """The names of each field's dimensions, such as joints, in the stored order, where it has any."""
        return self.processor.names

    @property
    def longest_episode(self) -> int | None:
        """The steps L by which `add_return_to_go` divided the return.

        To ask for a return R, observe `return_to_go` = R / L at every step. It is None for a policy
        without a return to go, and for one whose return to go was over each episode's own steps.
        """
        return self.codec.layout.longest_episode

    def reset(self, seed: int | None = None) -> None:
        """Start an episode.

        Args:
            seed: Fixes the episode's random draws. Without one, they follow from the last
                episode's.
        """
        self.reset_batch([int(self._keys[0]) if seed is None else seed])

    def act(self, observation: Observation, goal: Observation | None = None) -> Action:
        """Take one step.

        Args:
            observation: Each of `observation_fields`, in the dataset's units. Frames are uint8 RGB
                `[H, W, 3]` or depth `[H, W]`, of any size. A lone field may be given as its array.
                A `language_instruction` or a `prompt` holds until the next one, or until `reset`.
            goal: Each of `goal_fields`. It holds until the next goal, or until `reset`.

        Returns:
            One command, in the stored action's shape, units and type. It is a dict if the stored
            action is one, or if the declared fields cover only part of it.
        """
        return map_leaves(
            lambda rows: rows[0], self.act_batch(*map(as_one_row, (observation, goal)))
        )

    def observe(self, observation: Observation, goal: Observation | None = None) -> None:
        """Add an observation to the history, without acting.

        Args:
            observation: As for `act`.
            goal: As for `act`.
        """
        self._add(as_one_row(observation), as_one_row(goal), 1)

    def chunk(self, elapsed: int | None = None, delay: int = 0) -> Action:
        """Plan from what `observe` has seen, for a caller that carries out the chunk itself.

        Args:
            elapsed: For real-time chunking, the steps since the observation of the last chunk. The
                new chunk then agrees with the rest of the last one. It needs `chunks_in_real_time`.
            delay: How many more of the last chunk's actions will run before the new one is ready.

        Returns:
            The commands `[T, ...]` from the newest observation on, in the units of `act`.
        """
        return map_leaves(lambda rows: rows[0], self.chunk_batch(elapsed, delay))

    def forget_observations(self) -> None:
        """Forget the history, the goal and the instruction. Unlike `reset`, it keeps the last chunk."""
        self.processor.reset()
        self._language: dict[str, np.ndarray] | None = None

    def reset_batch(self, seeds: Sequence[int]) -> None:
        """Start N episodes, to run together. Each goes as it would alone.

        Args:
            seeds: A seed for each episode.
        """
        self._keys = np.array([mixing.make_key(int(seed)) for seed in seeds])
        self.forget_observations()
        self._chunks = Chunks(self.spec.execution, self.spec.n_action)
        self._last_chunk: Fields = {}
        self._chunks_given = 0
        self._plan: Fields = {}
        self._skill: np.ndarray | None = None

    def observe_batch(
        self, observations: Observation, goals: Observation | None = None
    ) -> dict[str, Any]:
        """Add an observation of each of the N episodes to the history, without acting.

        Args:
            observations: As for `act`, but each array is `[N, ...]`.
            goals: Their goals, in the same form.

        Returns:
            What `network_input` then gives.
        """
        self._add(observations, goals, len(self._keys))
        return self.network_input()

    def act_batch(self, observations: Observation, goals: Observation | None = None) -> Action:
        """Take one step in each of the N episodes.

        Args:
            observations: As for `act`, but each array is `[N, ...]`.
            goals: Their goals, in the same form.

        Returns:
            The commands `[N, ...]`, in the units of `act`.
        """
        self._add(observations, goals, len(self._keys))
        if self._chunks.needs_plan:
            self._chunks.add(self._replan(self._chunks.step, self.network_input()))
        actions, weights = self._chunks.take()
        specs = self.codec.layout.action.items()
        return self.processor.as_stored(
            {n: s.unselect(s.average(actions[n], weights)) for n, s in specs}
        )

    def chunk_batch(self, elapsed: int | None = None, delay: int = 0) -> Action:
        """Plan a chunk for each of the N episodes.

        Args:
            elapsed: As for `chunk`.
            delay: As for `chunk`.

        Returns:
            The commands `[N, T, ...]`, in the units of `act`.
        """
        if self._history.is_empty:
            raise TrackwayError("The policy has seen nothing to plan from. Call `observe` first.")
        inputs = self.network_input()
        if elapsed is not None:
            inputs["previous"] = self._under_way(elapsed, delay)
        chunk = self._replan(self._chunks_given, inputs)
        self._chunks_given += 1
        specs, leading = self.codec.layout.action, next(iter(chunk.values())).shape[:2]
        commands = {
            n: specs[n].unselect(plain.reshape(-1, plain.shape[2])) for n, plain in chunk.items()
        }
        stored = self.processor.as_stored(commands)
        return map_leaves(lambda rows: rows.reshape(*leading, *rows.shape[1:]), stored)

    def plan(self, episode: int = 0) -> Fields:
        """Give the waypoints of a planner's latest plan.

        Args:
            episode: Its place among the episodes that run together.

        Returns:
            For each field, where it will be after each of the K `spec.scales` steps: `[K, D]`, in
            the dataset's units. A policy that is no planner gives an empty dict.
        """
        return {name: waypoints[episode] for name, waypoints in self._plan.items()}

    def network_input(self) -> dict[str, Any]:
        """Give the history as the loader would.

        Returns:
            A normalised batch of N rows, with `observation` and any `goal`. A policy that reads
            instructions also gets `language`, which holds their `embedding` and its `mask`.
        """
        return self._history.batch() | ({"language": self._language} if self._language else {})

    def predict(self, inputs: Mapping[str, Any], keys: np.ndarray) -> dict[str, Any]:
        """Run the network alone.

        Args:
            inputs: A batch of N rows, as `network_input` gives it.
            keys: uint32 `[N]`, from which a head that samples draws its noise.

        Returns:
            The normalised `action` `[N, T, A]`, and any further outputs, such as a planner's
            `delta`.
        """
        return predict(self.network, self.params, inputs, keys)

    def commands(self, chunks: np.ndarray) -> Action:
        """Turn the first action of each chunk into a command, from the newest observation.

        Args:
            chunks: Normalised actions `[N, T, A]`.

        Returns:
            The commands `[N, ...]`, in the units of `act`.
        """
        commands = self.codec.commands(chunks, self._history.read, self._history.now)
        return self.processor.as_stored({name: values[:, 0] for name, values in commands.items()})

    def _add(self, observations: Any, goals: Any, count: int) -> None:
        """Nothing is kept of a step that is refused."""
        language = self._language
        if self.text_encoder:
            texts = instructions_in(observations, count)
            if texts or language is None:
                language = self.text_encoder.embed(texts or [""] * count)
            if self.needs_instruction and not language["mask"].all():
                raise TrackwayError(
                    "This policy was trained with instructions, and has none, or a blank one. Give "
                    "the observation a `language_instruction` or a `prompt`, such as 'open the drawer'."
                )
        self.processor.add(observations, goals, count)
        self._language = language

    def _under_way(self, elapsed: int, delay: int) -> dict[str, np.ndarray]:
        """The rest of the last chunk, as the network would give it from the newest observation."""
        if not self.chunks_in_real_time:
            raise TrackwayError("Real-time chunking needs the `flow` head. Drop `elapsed`.")
        if not self._last_chunk:
            raise TrackwayError("There is no earlier chunk to go on from. Drop `elapsed` at first.")
        if min(elapsed, delay) < 0:
            raise TrackwayError("`elapsed` and `delay` count steps. Give 0 or more.")
        length = self.spec.n_action
        steps = np.minimum(np.arange(length) + min(elapsed, length), length - 1)
        rest = {name: plain[:, steps] for name, plain in self._last_chunk.items()}
        return {
            "action": self.codec.normalized_actions(rest, self._history.read, self._history.now),
            "weights": overlap_weights(length, elapsed, delay),
        }

    def _replan(self, step: int, inputs: dict[str, Any]) -> Fields:
        if self._skill is not None and (age := step % self.spec.n_action):
            inputs |= {"skill": self._skill, "age": age}  # A skill is under way.
        keys = mixing.fold(self._keys, np.full_like(self._keys, step))
        outputs = jax.device_get(self.predict(inputs, keys))
        place = self._history.read, self._history.now
        chunk = self.codec.plain_actions(outputs["action"], *place)
        # Here, because a cast to stored integers would make a valid command of a NaN.
        if not all(np.isfinite(values).all() for values in chunk.values()):
            causes = self.processor.far_outside().values()
            raise TrackwayError(" ".join(["The policy's actions are not finite.", *causes]))
        self._last_chunk, self._skill = chunk, outputs.get("skill")
        if "delta" in outputs:
            self._plan = self.codec.waypoints(outputs["delta"], *place)
        return self._last_chunk
