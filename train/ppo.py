"""Intention PPO: `trackway train ppo --config configs/ppo/quadruped.py`.

A body learns to track reference clips in MJX, as in track-mjx (Zhang et al., "MIMIC-MJX:
Neuromechanical Emulation of Animal Behavior"). An encoder turns the reference into an intention, and a
decoder turns that into the action:

    loss = -min(ratio * advantage, clip(ratio) * advantage) + (value - target)^2 / 4
           + kl_weight * KL(intention || N(0, I)) - entropy_cost * entropy

Unlike in the reference, the loss reuses the intention's noise from the rollout, so that the ratio
starts at 1. A deterministic policy takes the intention's mean. configs/ppo/paper.py has the published
settings, and lists the smaller differences.

`estimate_advantages` holds GAE, `ppo_loss` the loss, `PPO.collect` the rollouts and `PPO._learn` the
epochs. `steps` counts control steps over all environments. docs/tracking.md has the settings.
"""

from train.common.arguments import check_command

if __name__ == "__main__":
    check_command("ppo", __doc__)

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from trackway.config import to_json_data
from trackway.data.config import FieldConfig
from trackway.data.stats.statistics import Statistics
from trackway.errors import TrackwayError
from trackway.extras import needs_extra
from trackway.files import AnyPath
from trackway.policies.networks.intention import PROPRIOCEPTION, IntentionConfig, TrackingNetwork
from trackway.policies.networks.layers import Normal, gaussian_nll, log_tanh_slope
from trackway.policies.probe import Examples
from trackway.registry import NETWORKS
from train.common.cli import run_trainer
from train.common.config import TrainConfig
from train.common.data_settings import EPISODES, check_data_settings
from train.common.loop import Advance, Learner, fit
from train.common.optimizer import Optimizer, OptimizerConfig, TrainState
from train.distributed.sharding import Placement
from train.runs.run import Run
from train.tracking.callbacks import WatchedRun
from train.tracking.config import RewardConfig, TrackingConfig, TrackingEvalConfig
from train.tracking.hooks import CALLBACKS
from train.tracking.moments import Moments, network_state
from train.tracking.simulator import Rollout, Simulator, restart
from train.tracking.transfer import transferred

Share = Annotated[float, Field(ge=0, le=1)]
Metrics = dict[str, jax.Array]


@dataclass(frozen=True)
class PPOConfig(TrainConfig):
    env: TrackingConfig = field(default_factory=TrackingConfig)
    eval: TrackingEvalConfig = field(default_factory=TrackingEvalConfig)  # type: ignore[assignment]
    network: Annotated[Any, NETWORKS] = field(default_factory=IntentionConfig)
    num_envs: PositiveInt = 128
    unroll_length: PositiveInt = 16
    batch_size: PositiveInt = 32  # unrolls in a minibatch
    num_minibatches: PositiveInt = 4
    epochs: PositiveInt = 4  # over each iteration's unrolls
    scan_steps: PositiveInt = 4  # iterations between two chances to log, save or stop
    learning_rate: PositiveFloat = 1e-3
    clip_gradient: PositiveFloat | None = 1.0
    discount: Share = 0.9
    gae_lambda: Share = 0.95
    clipping_epsilon: PositiveFloat = 0.2
    entropy_cost: NonNegativeFloat = 1e-4
    kl_weight: NonNegativeFloat = 1e-3
    reward_scale: PositiveFloat = 1.0
    normalize_advantages: bool = True
    normalize_observations: bool = True
    max_devices_per_host: PositiveInt | None = None
    transfer: str | None = None  # a run or a checkpoint to start from
    freeze_decoder: bool = True  # with `transfer`: keep its decoder, and learn a new encoder
    reset_freq: NonNegativeInt = 0  # steps between restarts of all episodes at once; 0 means never
    schedule: Literal["constant", "cosine"] = "constant"  # of the learning rate, over `steps`
    callbacks: tuple[Annotated[Any, CALLBACKS], ...] = ()

    free_to_change: ClassVar = (
        *TrainConfig.free_to_change,
        *("env.model", "max_devices_per_host", "callbacks"),
    )

    @classmethod
    def defaults(cls, values: dict[str, Any]) -> dict[str, Any]:
        frequencies = {"log_freq": 20_000, "val_freq": 0, "save_freq": 1_000_000}
        parts = {"env": {"reward": to_json_data(RewardConfig())}, "network": {"kind": "intention"}}
        return {"steps": 2_000_000, **parts, **frequencies}

    def __post_init__(self) -> None:
        if self.batch_size * self.num_minibatches % self.num_envs:
            raise TrackwayError(
                f"An iteration's {self.batch_size * self.num_minibatches} unrolls (batch_size times "
                f"num_minibatches) do not divide among {self.num_envs} environments. Change one."
            )

    @property
    def steps_per_iteration(self) -> int:
        return self.batch_size * self.num_minibatches * self.unroll_length * self.env.action_repeat

    @property
    def total_updates(self) -> int:
        advances = -(-self.steps // (self.scan_steps * self.steps_per_iteration))
        return advances * self.scan_steps * self.epochs * self.num_minibatches

    @property
    def adam(self) -> OptimizerConfig:
        plain: dict[str, Any] = {"warmup_steps": 0, "weight_decay": 0}
        return OptimizerConfig(
            "adam", self.learning_rate, self.schedule, clip_gradient=self.clip_gradient, **plain
        )


class State(NamedTuple):
    iteration: Any
    learning: TrainState
    frozen: dict[str, Any]  # the weights that do not learn
    moments: dict[str, Moments]
    episodes: Any  # sharded over the devices

    @property
    def params(self) -> Any:
        return self.frozen | self.learning.params


class Unrolls(NamedTuple):
    """[T, B, ...]"""

    states: Any  # normalised as they were when acted on, and one more: [T + 1, B, S]
    latent_noise: Any  # kept, so that the loss meets the intention that was acted on
    sample: Any  # the action before its tanh
    log_density: Any  # of `sample`; the tanh's slope would cancel in the ratio
    reward: Any
    terminated: Any
    truncated: Any


def estimate_advantages(
    unrolls: Unrolls, values: jax.Array, discount: float, gae_lambda: float
) -> tuple[jax.Array, jax.Array]:
    """GAE's value targets and advantages [T, B], from values [T + 1, B].

    A truncated step has no next state to bootstrap from, so it teaches nothing.
    """
    discounts, mask = discount * (1.0 - unrolls.terminated), 1.0 - unrolls.truncated
    td_errors = mask * (unrolls.reward + discounts * values[1:] - values[:-1])

    def accumulate(next_gae: jax.Array, step: Any) -> tuple[jax.Array, jax.Array]:
        td_error, weight = step
        gae = td_error + weight * next_gae
        return gae, gae

    steps = td_errors, gae_lambda * discounts * mask
    _, gae = jax.lax.scan(accumulate, jnp.zeros_like(td_errors[0]), steps, reverse=True)
    targets = values[:-1] + gae
    next_targets = jnp.concatenate([targets[1:], values[-1:]])
    return targets, mask * (unrolls.reward + discounts * next_targets - values[:-1])


def ppo_loss(
    config: PPOConfig,
    unrolls: Unrolls,
    values: Any,
    intention: Normal | None,
    action: Normal,
    noise: Any,
) -> tuple[jax.Array, Metrics]:
    """`noise` draws the sample that estimates the squashed action's entropy."""
    fixed = jax.lax.stop_gradient(values)
    targets, advantages = estimate_advantages(unrolls, fixed, config.discount, config.gae_lambda)
    if config.normalize_advantages:
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    ratio = jnp.exp(-gaussian_nll(unrolls.sample, *action).sum(axis=-1) - unrolls.log_density)
    clipped = jnp.clip(ratio, 1 - config.clipping_epsilon, 1 + config.clipping_epsilon)
    entropies = action.entropy + log_tanh_slope(action.shifted(noise))
    terms = {
        "policy_loss": -jnp.minimum(ratio * advantages, clipped * advantages).mean(),
        "value_loss": 0.25 * jnp.square(values[:-1] - targets).mean(),
        "entropy": entropies.sum(axis=-1).mean(),
        "kl": intention.divergence_from(Normal.standard()).mean() if intention else jnp.zeros(()),
    }
    loss = terms["policy_loss"] + terms["value_loss"]
    loss += config.kl_weight * terms["kl"] - config.entropy_cost * terms["entropy"]
    return loss, terms | {"clipped_share": (ratio != clipped).mean()}


class PPO(Learner):
    evaluates_at_start = True

    def __init__(self, config: PPOConfig, task: Any) -> None:
        self._config, self._task, self._env = config, task, task.env
        self.spec = task.spec(config.network)
        self.network = self.spec.build_network()
        if not isinstance(self.network, TrackingNetwork):
            raise TrackwayError(
                f"PPO cannot train the network '{config.network.kind}', which is no TrackingNetwork. "
                "Use 'intention', or subclass it as docs/tracking-parts.md shows."
            )
        self.placement = placement = Placement(config.max_devices_per_host)
        for setting in ("num_envs", "batch_size"):
            placement.check_batch_size(getattr(config, setting), setting)
        self.simulator = Simulator(task.env, task.clips.joined(), config.num_envs, placement)
        self.step = 0  # that the last `advance` reached
        self._is_frozen = bool(config.transfer and config.freeze_decoder)
        self._optimizer = Optimizer(config.adam, config.total_updates)
        self._unrolls_per_env = config.batch_size * config.num_minibatches // config.num_envs
        self._key = jax.random.key(config.seed)
        whole: Any = placement.replicated
        layout = State(whole, whole, whole, whole, placement.by_row)
        self._spread = jax.jit(lambda state: state, out_shardings=layout)
        self._gather = jax.jit(lambda state: state, out_shardings=whole)
        length = self._unrolls_per_env * config.unroll_length
        self._rollout = Rollout(self.simulator, self._control, length)
        self._compiled_unrolls = jax.jit(self._unrolls, out_shardings=(whole, None, whole))
        self._compiled_learn = jax.jit(self._learn, out_shardings=whole)

    def initial_state(self, transfer: bool = True) -> State:
        params = jax.jit(self.spec.initial_params)(self._key)
        moments = {name: Moments.empty(size) for name, size in self._task.sizes.items()}
        if transfer and self._config.transfer:
            params, kept = transferred(
                self._config.transfer, params, self._task.sizes, self._is_frozen
            )
            moments |= kept
        frozen = {"decoder": params.pop("decoder")} if self._is_frozen else {}

        def reset(clips: Any, key: jax.Array) -> Any:
            factors = self._env.randomization.draw(jax.random.fold_in(key, 9))
            return self._env.reset(clips, key, factors)

        keys = jax.random.split(jax.random.fold_in(self._key, 1 << 31), self._config.num_envs)
        episodes = jax.jit(jax.vmap(reset, (None, 0)))(self._task.clips.train, keys)
        return State(jnp.int32(0), self._optimizer.init(params), frozen, moments, episodes)

    def placed(self, state: State) -> State:
        return self._spread(self.placement.replicate(state))

    def advance(self, state: State, step: int, until: int) -> Advance:
        """`scan_steps` iterations. Each metric is its mean over all of their steps or updates."""
        config, clips, metrics = self._config, self.simulator.clips, []
        self.step = step  # in Python's integers, because it outgrows the devices' 32 bits
        for _ in range(config.scan_steps):
            collect_key, learn_keys = _keys(self._key, state.iteration)
            state, unrolls, of_rollouts = self.collect(state, clips, collect_key)
            learning, of_updates = self._compiled_learn(
                state.learning, state.frozen, unrolls, learn_keys
            )
            state = state._replace(iteration=state.iteration + 1, learning=learning)
            metrics.append(of_rollouts | of_updates)
            self.step += config.steps_per_iteration
            if config.reset_freq and self.step % config.reset_freq < config.steps_per_iteration:
                keys = jax.random.split(jax.random.fold_in(collect_key, 1 << 31), config.num_envs)
                episodes = self.simulator.reset(clips, keys, state.episodes.factors)
                state = state._replace(episodes=episodes)
        return Advance(state, self.step, _mean(metrics), self.step - step)

    def inference_params(self, state: State) -> Any:
        return state.params

    def to_save(self, state: State) -> State:
        return self._gather(state)

    def statistics_of(self, state: State) -> Mapping[str, Statistics]:
        return self._task.statistics(jax.device_get(state.moments))

    def examples_of(self, state: State) -> Examples:
        raw = self._task.example
        batch = {
            "observation": {"state": network_state(jax.device_get(state.moments), raw)[None, None]}
        }
        return {self.spec.default_dataset or "": (raw, batch)}

    def collect(self, state: State, clips: Any, key: jax.Array) -> tuple[State, Unrolls, Metrics]:
        """One iteration's unrolls. The statistics take them in, for the next iteration."""
        episodes, records = self._rollout(clips, state.episodes, state.params, state.moments, key)
        moments, unrolls, metrics = self._compiled_unrolls(state.moments, records)
        return state._replace(episodes=episodes, moments=moments), unrolls, metrics

    def loss(self, params: Any, unrolls: Unrolls, key: jax.Array) -> tuple[jax.Array, Metrics]:
        intention, action = self.apply(
            params, "distributions", unrolls.states[:-1], unrolls.latent_noise
        )
        values = self.apply(params, "value", unrolls.states)
        noise = jax.random.normal(key, unrolls.sample.shape)
        return ppo_loss(self._config, unrolls, values, intention, action, noise)

    def _control(self, clips: Any, episodes: Any, outcome: Any, number: Any, *context: Any) -> Any:
        """Before an iteration's step `number`: restart the episodes that have ended, and act."""
        (params, moments, key), env, count = context, self._env, self._config.num_envs
        step_keys = jax.random.split(key, self._unrolls_per_env * self._config.unroll_length)
        keys, earlier_keys = (jax.random.split(step_keys[n], 3) for n in (number, number - 1))
        episodes = jax.vmap(functools.partial(restart, env, clips))(
            episodes, outcome, jax.random.split(earlier_keys[2], count)
        )
        observation = jax.vmap(env.observe, (None, 0))(clips, episodes)
        noise = jax.random.normal(keys[0], (count, self.network.latent_size))
        _, action = self.apply(params, "distributions", network_state(moments, observation), noise)
        sample = action.sample(keys[1])
        drawn = noise, sample, -gaussian_nll(sample, *action).sum(axis=-1)
        return episodes, jnp.tanh(sample), (observation, drawn, outcome)

    def _unrolls(self, moments: Any, records: Any) -> tuple[Any, Unrolls, Metrics]:
        """Cut `_control`'s records into unrolls. Each record has the outcome of the step before."""
        observations, drawn, outcome = records
        config, states = self._config, network_state(moments, observations)
        seen, drawn = jax.tree.map(lambda rows: rows[:-1], (observations, drawn))
        outcome = jax.tree.map(lambda rows: rows[1:], outcome)
        length, per_env = config.unroll_length, self._unrolls_per_env

        def cut(steps: jax.Array, more: int = 0) -> jax.Array:
            """[per_env * T, num_envs, ...] to [T, per_env * num_envs, ...]"""
            rows = jnp.arange(length + more)[:, None] + length * jnp.arange(per_env)
            return jax.lax.collapse(steps[rows], 1, 3)

        reward = config.reward_scale * outcome.reward
        columns = *drawn, reward, outcome.terminated, outcome.truncated
        unrolls = Unrolls._make([cut(states, 1), *map(cut, columns)])
        moments = dict(moments)
        for name in moments if config.normalize_observations else ():
            if not (self._is_frozen and name == PROPRIOCEPTION):
                moments[name] = moments[name].including(seen[name])
        return moments, unrolls, _outcome_metrics(outcome)

    def _learn(
        self, learning: TrainState, frozen: Any, unrolls: Unrolls, keys: jax.Array
    ) -> tuple[TrainState, Metrics]:
        config = self._config

        def update(learning: TrainState, inputs: Any) -> tuple[TrainState, Metrics]:
            columns, key = inputs
            minibatch = jax.tree.map(lambda column: column[:, columns], unrolls)
            minibatch = jax.lax.with_sharding_constraint(minibatch, self.simulator.by_column)
            return self._optimizer.apply_loss(
                learning, lambda params: self.loss(frozen | params, minibatch, key)
            )

        count = config.batch_size * config.num_minibatches
        orders = jax.vmap(lambda key: jax.random.permutation(key, count))(
            jax.random.split(keys[0], config.epochs)
        )
        minibatches = orders.reshape(-1, config.batch_size)
        inputs = minibatches, jax.random.split(keys[1], len(minibatches))
        learning, metrics = jax.lax.scan(update, learning, inputs)
        return learning, jax.tree.map(jnp.mean, metrics)


@jax.jit
def _keys(key: jax.Array, iteration: jax.Array) -> tuple[jax.Array, jax.Array]:
    """An iteration's key for its rollouts, and its two for its updates."""
    keys = jax.random.split(jax.random.fold_in(key, iteration), 3)
    return keys[0], keys[1:]


@jax.jit
def _mean(metrics: list[Metrics]) -> Metrics:
    return jax.tree.map(lambda *values: jnp.stack(values).mean(), *metrics)


def _outcome_metrics(outcome: Any) -> Metrics:
    ended = outcome.terminated | outcome.truncated
    endings = jnp.maximum(ended.sum(), 1)
    # Where none has ended, the ages of those under way are all that is known.
    length = jnp.where(
        ended.any(), (ended * outcome.steps).sum() / endings, outcome.steps[-1].mean()
    )
    return {
        "reward": outcome.reward.mean(),
        "episode_length": length,
        **{f"reward/{name}": values.mean() for name, values in outcome.terms.items()},
        **{f"termination/{name}": flags.sum() / endings for name, flags in outcome.causes.items()},
    }


def open_task(config: PPOConfig, run: Run | None = None) -> tuple[Any, Any]:
    """The task, and its evaluator."""
    with needs_extra("sim"):
        from train.tracking.evaluation import TrackingEvaluator
        from train.tracking.task import Task
    task = Task(config.env, config.data, config.record, run)
    return task, TrackingEvaluator(task, config.eval)


def train(config: PPOConfig, folder: AnyPath) -> State:
    run = WatchedRun(folder, config, config.callbacks)
    # Clips are whole episodes of one field, in its own units.
    is_the_pose = config.data.state == {config.env.pose_field: FieldConfig()}
    honoured = {"datasets", "weight_by_size", "disk_cache_bytes"}
    honoured |= {"state"} if is_the_pose else set()
    check_data_settings(run, config, "ppo", honoured, EPISODES | {"val_split", "state"})
    task, evaluator = open_task(config, run)
    run.check_same_data(task.fingerprints)
    learner = PPO(config, task)
    evaluator.join_training(
        learner.simulator, run.callbacks, lambda: learner.step or run.start_step
    )
    state = run.restore(learner.initial_state(transfer=not run.latest))
    return fit(run, learner, learner.placed(state), evaluator)


if __name__ == "__main__":
    run_trainer("ppo", PPOConfig, train)
