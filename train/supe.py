"""SUPE: `trackway train supe --config configs/supe/pointmaze.py`.

SAC over frozen skills z, as in Wilcoxson et al., "Leveraging Skills from Unlabeled Prior Data for
Efficient Online Exploration". Part of each minibatch is offline data. The encoder labels it with skills,
and a bonus from random network distillation (RND) makes its rewards optimistic:

    reward      = (the true reward online, an estimate offline) + the RND bonus
    target_q    = reward + discount * mask * min of some target critics(next state, z')
    critic loss = (critic(state, z) - target_q)^2
    actor loss  = temperature * log pi(z | state) - mean of the critics(state, z)

Unlike in the reference, observations are normalised by default, and the offline share may be any from
0 to 1. An episode that ends within a skill earns only its own steps. The least reward is also looked
for online, so that the data need not carry the task's rewards.

`SUPE.minibatches` holds the relabelling and the bonus, `SUPE.sample_actions` the log density,
`SAC.update_critic` and `SAC.update_actor` the losses, `SUPE._update_models` those of RND and the
estimates, and `SUPE.learn` their order. `OnlineLearner` runs the environments. docs/skills.md has the
settings.
"""

from train.common.arguments import check_command

if __name__ == "__main__":
    check_command("supe", __doc__)

import dataclasses
import logging
import math
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from trackway.config import merged
from trackway.data.loader import Loader
from trackway.errors import TrackwayError
from trackway.files import AnyPath
from trackway.policies.networks.layers import gaussian_nll, log_tanh_slope
from train.common.cli import run_trainer
from train.common.optimizer import TrainState
from train.online import data_settings, pretrained
from train.online.config import OnlineConfig
from train.online.execution import Windows
from train.online.learner import OnlineLearner, State, repeat
from train.online.replay import Replay, Transitions
from train.online.sac import Agent, Metrics, StateActionMLP
from train.runs.run import Run

log = logging.getLogger("trackway.train")

_DEBUG_STEPS = 1_000
_RND_WAVES = 32


@dataclass(frozen=True)
class SUPEConfig(OnlineConfig):
    use_skills: bool = True  # false acts at every step: plain SAC, once the rest is off too
    start_training: NonNegativeInt = 5_000  # The prior acts until this step.
    start_models: NonNegativeInt | None = None  # RND and the estimates; by default twice that
    utd_ratio: PositiveInt = 4  # critic minibatches in each update
    offline_ratio: Annotated[float, Field(ge=0, le=1)] = 0.5  # of each minibatch
    offline_windows: PositiveInt = 1_000_000  # the most that are labelled and kept
    # Offline rewards: the least that is known, a learned estimate, or the data's own.
    relabel: Literal["min", "pred", "gt"] = "min"
    rnd_online: bool = True  # add the bonus to online rewards
    rnd_offline: bool = True
    rnd_scale: NonNegativeFloat = 8.0  # The bonus is this times RND's mean squared error.
    rnd_features: PositiveInt = 256  # the outputs of its networks
    rnd_frequency: NonNegativeFloat = 0.0  # above 0, RND sees random Fourier features of the state
    interpolate: bool = False  # also store the windows that straddle two skills

    @classmethod
    def defaults(cls, values: dict[str, Any]) -> dict[str, Any]:
        return merged(super().defaults(values), {"sac": {"critics": 4, "backup_entropy": False}})

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.env.sparse_reward and self.relabel == "gt" and self.offline_ratio:
            raise TrackwayError(
                "`env.sparse_reward` pays -1 and 0 online, while `relabel=gt` keeps the data's own "
                "rewards. Use `relabel=min`, or put `reward_shift=-1` in place of `env.sparse_reward`."
            )


class Models(NamedTuple):
    reward: TrainState  # estimates an offline skill's reward
    mask: TrainState  # estimates its mask, as a logit
    novelty: TrainState  # RND's predictor
    novelty_target: Any  # RND's fixed, random target
    last_windows: Windows  # of each environment, to interpolate


def squashed_log_density(sample: jax.Array, mean: jax.Array, log_std: jax.Array) -> jax.Array:
    """Of tanh(sample)."""
    return -(gaussian_nll(sample, mean, log_std) + log_tanh_slope(sample)).sum(axis=-1)


def straddling(before: Windows, after: Windows) -> tuple[Windows, jax.Array]:
    """The H - 1 windows between two consecutive skills, and which end within the episode."""
    horizon = before.rewards.shape[1]
    shifts = jnp.arange(1, horizon)

    def slide(earlier: jax.Array, later: jax.Array) -> jax.Array:
        joined = jnp.concatenate([earlier[:, :horizon], later], axis=1)
        windows = joined[:, shifts[:, None] + jnp.arange(later.shape[1])]
        return windows.reshape(-1, *later.shape[1:])

    ends_there = shifts == after.length[:, None]
    terminated = (ends_there & after.terminated[:, None]).ravel()
    columns = map(slide, before[:3], after[:3])
    windows = Windows._make([*columns, jnp.full(terminated.shape, horizon), terminated])
    return windows, shifts <= after.length[:, None]


class SUPE(OnlineLearner):
    evaluates_at_start = True

    def __init__(
        self, config: SUPEConfig, skills: pretrained.Pretrained, data: Loader | None
    ) -> None:
        """`data` gives the offline windows, or is None."""
        choosing = {"actor_dims": config.sac.hidden_dims, "deterministic": config.deterministic}
        super().__init__(config, skills, skills.with_chooser(chooser="sac", **choosing))
        self._config, self.reward_discount = config, config.sac.discount
        self._estimator = StateActionMLP(config.sac.hidden_dims)
        self._rnd_network = StateActionMLP(config.sac.hidden_dims, config.rnd_features)
        self._offline_rows = round(config.offline_ratio * config.batch_size)
        self._uses_rnd = config.rnd_online or (config.rnd_offline and self._offline_rows > 0)
        self._uses_reward_model = config.relabel != "gt" and self._offline_rows > 0
        if data:
            rows = self.labelled(data, config.offline_windows).rows
            self._has_rewards = bool(jnp.ptp(rows.reward) > 0)
            if config.relabel == "gt" and self._offline_rows and not self._has_rewards:
                log.warning(
                    "Every offline skill has the same reward, which `relabel=gt` takes for the "
                    "task's. If the data has no rewards, use `min`."
                )
            if config.relabel == "min":
                rows = rows._replace(reward=jnp.full_like(rows.reward, rows.reward.min()))
            self.offline = self.placement.replicate(Replay.holding(rows))

    def is_warm(self, step: int, skills_run: int) -> bool:
        return step >= self._config.start_training

    def initial_parts(self, key: jax.Array, like: Transitions) -> tuple[Any, Models]:
        keys, inputs = jax.random.split(key, 5), (like.state, like.action)
        count, (horizon, width) = self._config.num_envs, self.network.action_shape
        shapes = (horizon + 1, like.state.shape[1]), (horizon, width), (horizon,)
        states, actions, rewards = (jnp.zeros((count, *shape)) for shape in shapes)
        return self.spec.initial_params(keys[0])["actor"], Models(
            self.sac.optimizer.init(self._estimator.init(keys[1], *inputs)),
            self.sac.optimizer.init(self._estimator.init(keys[2], *inputs)),
            self.sac.optimizer.init(self._rnd_network.init(keys[3], *self._rnd_inputs(like))),
            self._rnd_network.init(keys[4], *self._rnd_inputs(like)),
            Windows(states, actions, rewards, jnp.zeros(count, int), jnp.zeros(count, bool)),
        )

    def store(self, state: State, windows: Windows, new: Transitions, began: Any) -> State:
        state = super().store(state, windows, new, began)
        if not self._config.interpolate or self.spec.n_action == 1:
            return state
        between, are_whole = straddling(state.algorithm.last_windows, windows)
        keep = (are_whole & ~began[:, None]).ravel()
        replay = state.replay.add(self.label(state.frozen, between), keep)
        return state._replace(
            replay=replay, algorithm=state.algorithm._replace(last_windows=windows)
        )

    def learn(
        self, state: State, new: Transitions, offline: Any, key: jax.Array, step: jax.Array
    ) -> tuple[State, Metrics]:
        config, (model_key, rounds_key) = self._config, jax.random.split(key)
        start = 2 * config.start_training if config.start_models is None else config.start_models
        trained, metrics = self._update_models(state.algorithm, state.replay, new, model_key)
        models = optax.tree.where(step >= start, trained, state.algorithm)
        target_entropy = -self.network.skill_size / 2

        def update_critic(agent: Agent, inputs: Any) -> tuple[Agent, Metrics]:
            batch, key = inputs
            return self.sac.update_critic(agent, self.sharded(batch), self.sample_actions, key)

        def one_round(agent: Agent, key: jax.Array) -> tuple[Agent, Metrics]:
            keys = jax.random.split(key, config.utd_ratio + 2)
            batches, bonuses = self.minibatches(models, state.replay, offline, keys[0])
            agent, of_critic = repeat(update_critic, agent, (batches, keys[2:]))
            states = self.sharded(batches.take(-1)).state
            agent, of_actor = self.sac.update_actor(
                agent, states, self.sample_actions, keys[1], -target_entropy
            )
            return agent, bonuses | of_critic | of_actor

        agent, of_rounds = repeat(one_round, state.agent, jax.random.split(rounds_key, self.rounds))
        return state._replace(agent=agent, algorithm=models), metrics | of_rounds

    def sample_actions(
        self, actor: Any, state: jax.Array, key: jax.Array
    ) -> tuple[Any, Any, Metrics]:
        distribution = self.actor_distribution(actor, state)
        sample = distribution.sample(key)
        log_density = squashed_log_density(sample, *distribution)
        return self.network.squash(sample), log_density, {"entropy": -log_density.mean()}

    def minibatches(
        self, models: Models, replay: Replay, offline: Any, key: jax.Array
    ) -> tuple[Transitions, Metrics]:
        """[utd_ratio, batch_size] rows, each minibatch with its exact share of offline ones."""
        config, keys, parts = self._config, jax.random.split(key), []
        metrics: Metrics = {}
        if count := config.batch_size - self._offline_rows:
            parts.append(("online", replay.sample(keys[0], (config.utd_ratio, count))))
        if count := self._offline_rows:
            rows = offline.sample(keys[1], (config.utd_ratio, count))
            if config.relabel != "gt":
                mask = jax.nn.sigmoid(self._estimate(models.mask.params, rows))
                rows = rows._replace(mask=mask)
            if config.relabel == "min":
                # The data's own least is the task's only if the data carries the task's rewards.
                of_data = rows.reward if self._has_rewards else jnp.full_like(rows.reward, jnp.inf)
                rows = rows._replace(reward=jnp.minimum(of_data, replay.least_reward()))
            if config.relabel == "pred":
                rows = rows._replace(reward=self._estimate(models.reward.params, rows))
            parts.append(("offline", rows))
        rewarded = []
        for name, rows in parts:
            if config.rnd_online if name == "online" else config.rnd_offline:
                bonus = self.bonus(models, rows)
                metrics |= {f"{name}_bonus": bonus.mean(), f"{name}_bonus_max": bonus.max()}
                rows = rows._replace(reward=rows.reward + bonus)
            rewarded.append(rows)
        return jax.tree.map(lambda *columns: jnp.concatenate(columns, axis=1), *rewarded), metrics

    def bonus(self, models: Models, rows: Transitions) -> jax.Array:
        return self._config.rnd_scale * self._rnd_error(models.novelty.params, models, rows)

    def maps(self, state: State, rows: Transitions) -> dict[str, Any]:
        bonus = {"RND bonus": self.bonus(state.algorithm, rows)} if self._uses_rnd else {}
        return super().maps(state, rows) | bonus

    def _update_models(
        self, models: Models, replay: Replay, new: Transitions, key: jax.Array
    ) -> tuple[Models, Metrics]:
        config, apply_loss = self._config, self.sac.optimizer.apply_loss
        metrics: Metrics = {}

        def fit_rnd(novelty: TrainState, row: Transitions) -> tuple[TrainState, Metrics]:
            return apply_loss(novelty, lambda p: (self._rnd_error(p, models, row), {}), "rnd")

        def fit_outcomes(both: Any, rows: Transitions) -> tuple[Any, Metrics]:
            reward, first = apply_loss(
                both[0], lambda p: (self._reward_loss(p, rows), {}), "reward"
            )
            mask, second = apply_loss(both[1], lambda p: (self._mask_loss(p, rows), {}), "mask")
            return (reward, mask), first | second

        if self._uses_rnd:
            novelty, metrics = repeat(fit_rnd, models.novelty, new)
            models = models._replace(novelty=novelty)
        if self._uses_reward_model:
            # The newest skills have true labels, and the models have not met them yet.
            metrics["val/reward_loss"] = self._reward_loss(models.reward.params, new)
            metrics["val/mask_loss"] = self._mask_loss(models.mask.params, new)
            count = math.ceil(config.utd_ratio * config.num_envs * min(1, config.updates_per_skill))
            batches = replay.sample(key, (count, config.batch_size))
            (reward, mask), losses = repeat(fit_outcomes, (models.reward, models.mask), batches)
            models, metrics = models._replace(reward=reward, mask=mask), metrics | losses
        return models, metrics

    def _estimate(self, params: Any, rows: Transitions) -> jax.Array:
        return jnp.asarray(self._estimator.apply(params, rows.state, rows.action))[..., 0]

    def _reward_loss(self, params: Any, rows: Transitions) -> jax.Array:
        return jnp.square(self._estimate(params, rows) - rows.reward).mean()

    def _mask_loss(self, params: Any, rows: Transitions) -> jax.Array:
        return optax.sigmoid_binary_cross_entropy(self._estimate(params, rows), rows.mask).mean()

    def _rnd_inputs(self, rows: Transitions) -> tuple[jax.Array, jax.Array]:
        """A random MLP of a few coordinates is so smooth that it is guessed between visited places."""
        if not (frequency := self._config.rnd_frequency):
            return rows.state, rows.action
        shape = rows.state.shape[-1], _RND_WAVES
        directions = jax.random.normal(jax.random.key(self._config.seed), shape)
        phases = frequency * rows.state @ directions
        return jnp.concatenate([jnp.sin(phases), jnp.cos(phases)], axis=-1), rows.action

    def _rnd_error(self, params: Any, models: Models, rows: Transitions) -> jax.Array:
        prediction, target = (
            jnp.asarray(self._rnd_network.apply(weights, *self._rnd_inputs(rows)))
            for weights in (params, models.novelty_target)
        )
        return jnp.square(prediction - target).mean(axis=-1)


def train(config: SUPEConfig, folder: AnyPath) -> State:
    if config.debug:
        start = min(config.start_training, _DEBUG_STEPS // 4)
        config = dataclasses.replace(config, steps=_DEBUG_STEPS, start_training=start)
    run = Run(folder, config)
    data_settings.check_settings(run, config, "supe", config.use_skills, config.offline_ratio > 0)
    skills = (
        pretrained.find_skills(run, config, {})
        if config.use_skills
        else pretrained.without_skills(run, config)
    )
    data = None
    if config.offline_ratio or config.data.datasets:
        data = pretrained.open_windows(config, skills, run)
        data_settings.check_agrees(run, config, skills, data)
        run.check_same_data(data.fingerprints)
    return SUPE(config, skills, data).train(run)


if __name__ == "__main__":
    run_trainer("supe", SUPEConfig, train)
