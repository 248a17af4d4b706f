"""The loop of online learning over skills: run a skill in each environment, store it, update."""

import functools
import itertools
import logging
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from trackway.data.loader import Loader
from trackway.data.sampling import mixing
from trackway.errors import TrackwayError
from trackway.policies.checkpoint import make_policy
from trackway.policies.networks.layers import Normal
from trackway.policies.spec import PolicySpec
from train.common.loop import Advance, Learner, fit
from train.distributed.sharding import Placement
from train.online.config import OnlineConfig
from train.online.execution import Windows, open_execution, open_simulator
from train.online.pretrained import Pretrained
from train.online.replay import Replay, Transitions
from train.online.sac import SAC, Agent, Metrics
from train.runs.run import Run

log = logging.getLogger("trackway.train")

_PLOTTED_ROWS = 4_000


class State(NamedTuple):
    agent: Agent
    replay: Replay
    algorithm: Any  # whatever else the algorithm keeps
    frozen: Any  # the skills
    skills_run: Any
    visited: Any  # the cells of a maze


class OnlineLearner(Learner):
    """An algorithm supplies `is_warm`, `initial_parts`, `store` and `learn`."""

    reward_discount = 1.0  # within a skill
    offline: Any = None  # a `Replay` of the offline data

    def __init__(self, config: OnlineConfig, pretrained: Pretrained, spec: PolicySpec) -> None:
        if jax.process_count() > 1:
            raise TrackwayError("Online learning runs in one process. Raise `num_envs` instead.")
        self.spec, self.statistics, self.examples = spec, pretrained.statistics, pretrained.examples
        self._online, self._pretrained = config, pretrained
        self.network, self.sac = spec.build_network(), SAC(config.sac)
        self.placement = Placement()
        self.placement.check_batch_size(config.batch_size, "batch_size")
        # Given its skills, this needs no actor.
        self._decoder = make_policy(
            spec, pretrained.weights, pretrained.dataset, pretrained.statistics[pretrained.dataset]
        )
        self.rounds = round(config.updates_per_skill * config.num_envs)
        self._rewards_met: set[float] = set()  # until there are two
        self._jitted_choose = jax.jit(self._choose, static_argnums=0)
        self._jitted_store = jax.jit(self._store, donate_argnums=0)
        self._jitted_learn = jax.jit(self._learn, donate_argnums=0)

    def is_warm(self, step: int, skills_run: int) -> bool:
        """Until then the prior acts, and nothing is learned."""
        raise NotImplementedError

    def initial_parts(self, key: jax.Array, like: Transitions) -> tuple[Any, Any]:
        """The actor's weights, and the algorithm's own state."""
        raise NotImplementedError

    def store(self, state: State, windows: Windows, new: Transitions, began: Any) -> State:
        """`began` marks the skills that opened an episode."""
        return state._replace(replay=state.replay.add(new))

    def learn(
        self, state: State, new: Transitions, offline: Any, key: jax.Array, step: jax.Array
    ) -> tuple[State, Metrics]:
        """All the updates that follow one skill in each environment."""
        raise NotImplementedError

    def maps(self, state: State, rows: Transitions) -> dict[str, Any]:
        """Values to draw on a maze."""
        skill = self.network.squash(
            self.actor_distribution(state.agent.actor.params, rows.state).mean
        )
        return {"Q": self.sac.values(state.agent.critic.params, rows.state, skill).mean(axis=0)}

    def train(self, run: Run) -> State:
        config = self._online
        state = jax.jit(self._initial_state)(self._pretrained.weights)
        simulator = open_simulator(config.env, self._decoder.observation_fields)
        try:
            simulator.check_fits(self.policy(state, self._pretrained.dataset))
        except TrackwayError as error:
            raise TrackwayError(f"With the skills in {self._pretrained.origin}: {error}") from None
        self._maze = simulator.maze
        cells = self._maze.maze.maze_map.shape if self._maze else (1, 1)
        state = run.restore(state._replace(visited=np.zeros(cells, bool)))
        self._skills_run, self._visited = int(state.skills_run), np.array(state.visited)
        with open_execution(
            config.env, config.num_envs, config.subprocesses, self._decoder
        ) as envs:
            self._envs = envs
            state = fit(run, self, self.placement.replicate(state))
        if len(self._rewards_met) == 1 and not run.start_step:
            log.warning(
                "Every step of training paid %g, so there was nothing to learn from. If the reward "
                "is sparse, it was never found: use longer skills, or more `steps`.",
                *self._rewards_met,
            )
        return state

    def advance(self, state: State, step: int, until: int) -> Advance:
        count, is_warm = self._online.num_envs, self.is_warm(step, self._skills_run)
        seeds = [
            int(mixing.make_key(self._online.seed, self._skills_run + n)) for n in range(count)
        ]
        began = self._envs.is_fresh
        weights = self.inference_params(state)
        choose = functools.partial(self._jitted_choose, is_warm, weights, state.skills_run)
        windows, skill, positions = self._envs.run(choose, seeds)
        if len(self._rewards_met) < 2:
            were_taken = np.arange(self.spec.n_action) < windows.length[:, None]
            self._rewards_met.update(windows.rewards[were_taken].tolist())
        state, new = self._jitted_store(state, windows, skill, began)
        step, self._skills_run = step + int(windows.length.sum()), self._skills_run + count
        metrics: dict[str, Any] = {}
        if is_warm:
            state, metrics = self._jitted_learn(state, new, self.offline, np.float32(step))
        if self._maze:
            self._visited |= self._maze.cells_of(positions)
        if step >= until:
            metrics = metrics | self._envs.recent_results() | self._coverage("train/coverage")
        return Advance(state, step, metrics, int(windows.length.sum()))

    def inference_params(self, state: State) -> Any:
        return state.frozen | {"actor": state.agent.actor.params}

    def to_save(self, state: State) -> State:
        return state._replace(visited=self._visited)

    def describe(self, state: State, folder: Path) -> Mapping[str, Any]:
        if not (self._maze and self._skills_run):
            return {}
        from train.envs.maze_plots import draw_exploration

        source = self.offline or state.replay
        rows = source.sample(jax.random.key(0), (_PLOTTED_ROWS,))
        fields = (
            self._decoder.codec.unnormalize_state(states)
            for states in (rows.state, rows.next_state)
        )
        starts, ends = (
            by_name.get("state", next(iter(by_name.values())))[:, :2] for by_name in fields
        )
        paths = [episode.positions for episode in self._envs.finished]
        maps = jax.jit(self.maps)(state, rows)
        name = "Offline data" if self.offline else "Replay"
        draw_exploration(self._maze, paths, name, starts, ends, maps, folder / "exploration.png")
        return self._coverage("training_coverage")

    def actor_distribution(self, actor: Any, state: jax.Array) -> Normal:
        return self.apply({"actor": actor}, "skill_distribution", state)

    def transitions(self, windows: Windows, skill: Any) -> Transitions:
        config = self._online
        return windows.as_transitions(
            skill, self.reward_discount, config.reward_scale, config.reward_shift
        )

    def sharded(self, batch: Transitions) -> Transitions:
        return jax.lax.with_sharding_constraint(batch, self.placement.by_row)

    def label(self, frozen: Any, windows: Windows) -> Transitions:
        """Name each window by the skill that best explains it."""
        skill = self.apply(frozen, "encode", windows.states[:, :-1], windows.actions)
        return self.transitions(windows, skill)

    def labelled(self, data: Loader, most: int) -> Replay:
        """As many windows as the data has, by the mixture's weights, less any with a masked action."""
        from pipelines.feeds import batches

        count, label, parts = min(sum(data.sizes.values()), most), jax.jit(self.label), []
        for batch in itertools.islice(batches(data), math.ceil(count / data.config.batch_size)):
            steps = [batch[key] for key in ("state_sequence", "action", "reward_sequence")]
            ends = np.full(data.config.batch_size, self.spec.n_action), batch["sequence_terminated"]
            rows = jax.device_get(label(self._pretrained.weights, Windows._make([*steps, *ends])))
            parts.append(rows.take(batch["action_mask"].any(axis=2).all(axis=1)))
        rows = jax.tree.map(lambda *columns: jnp.asarray(np.concatenate(columns)[:count]), *parts)
        if not len(rows.state):
            raise TrackwayError("Every offline window has a masked action. Drop `action_mask`.")
        return Replay.holding(rows)

    def _coverage(self, name: str) -> dict[str, float]:
        return {name: self._maze.coverage(self._visited)} if self._maze else {}

    def _initial_state(self, frozen: Any) -> State:
        sizes = sum(self.spec.structure.state.values()), self.network.skill_size
        replay = Replay.empty(self._online.replay_capacity, *sizes)
        like = replay.rows.take(np.arange(1))
        keys = jax.random.split(jax.random.key(self._online.seed))
        actor, algorithm = self.initial_parts(keys[0], like)
        return State(
            self.sac.init(keys[1], actor, like), replay, algorithm, frozen, jnp.int32(0), None
        )

    def _key(self, skills_run: jax.Array, use: int) -> jax.Array:
        key = jax.random.fold_in(jax.random.key(self._online.seed), skills_run)
        return jax.random.fold_in(key, use)

    def _choose(self, is_warm: bool, weights: Any, skills_run: Any, states: jax.Array) -> jax.Array:
        distribution = self.apply(weights, "skill_distribution" if is_warm else "prior", states)
        return self.network.squash(distribution.sample(self._key(skills_run, 0)))

    def _store(
        self, state: State, windows: Windows, skill: Any, began: Any
    ) -> tuple[State, Transitions]:
        new = self.transitions(windows, skill)
        state = self.store(state, windows, new, began)
        return state._replace(skills_run=state.skills_run + len(skill)), new

    def _learn(
        self, state: State, new: Transitions, offline: Any, step: Any
    ) -> tuple[State, Metrics]:
        return self.learn(state, new, offline, self._key(state.skills_run, 1), step)


def repeat(update: Callable[[Any, Any], tuple[Any, Metrics]], carry: Any, inputs: Any) -> Any:
    """Apply `update` to each of `inputs` in a compiled loop. Return the last one's metrics."""
    carry, metrics = jax.lax.scan(update, carry, inputs)
    return carry, jax.tree.map(lambda values: values[-1], metrics)
