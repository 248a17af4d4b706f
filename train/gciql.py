"""Goal-conditioned implicit Q-learning: `trackway train gciql --data DATASET`.

It is the GCIQL of Park et al., "OGBench: Benchmarking Offline Goal-Conditioned RL", and needs no
rewards. Each sample draws a value goal g and an actor goal h. Where g is the sample's own step, the
reward r and the mask m are 0. Otherwise they are -1 and 1.

    value loss   = |expectile - 1[d < 0]| * d^2,  with d = min of the target critics(s, g, a) - V(s, g)
    critic loss  = sum over two critics of (r + discount * m * V(s', g) - Q(s, g, a))^2
    actor loss   = -q / mean |q| - alpha * log pi(a | s, h),  with q = min Q(s, h, pi's clipped mean)

Unlike in the reference, states are standardised and actions scaled to their bounds by default.

`GCIQL.losses` holds the three losses, and `GCIQL.update` the step. docs/goals.md has the settings.
"""

from train.common.arguments import check_command

if __name__ == "__main__":
    check_command("gciql", __doc__)

import contextlib
import dataclasses
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from pydantic import Field, NonNegativeFloat, TypeAdapter, ValidationError

from trackway.data.loader import Loader
from trackway.data.sampling.features import Batch
from trackway.errors import TrackwayError
from trackway.files import AnyPath
from trackway.policies.networks.gciql import GCIQLNetworkConfig, GeluMLP
from trackway.policies.networks.layers import gaussian_nll
from trackway.policies.spec import PolicySpec
from trackway.trees import flatten
from train.common.action_bounds import require_bounded_actions
from train.common.cli import run_trainer
from train.common.config import OfflineConfig
from train.common.data import open_training_data, require_actions, require_state_alone
from train.common.data_settings import BATCHES, check_data_settings
from train.common.offline import OfflineLearner, Stage, action_error_sums, open_run
from train.common.optimizer import Optimizer, TrainState

_DATA_SETTINGS = BATCHES - {"n_action"} | {"n_obs", "goal", "value_goal", "transitions", "fps"}


Discount = Annotated[float, Field(gt=0, lt=1)]


@dataclass(frozen=True)
class GCIQLConfig(OfflineConfig):
    network: GCIQLNetworkConfig = field(default_factory=GCIQLNetworkConfig)
    discount: Discount = 0.99  # also spaces the default value goals
    expectile: Annotated[float, Field(gt=0, lt=1)] = 0.9  # V fits this expectile of Q
    tau: Annotated[float, Field(gt=0, le=1)] = 0.005  # how fast the target critics follow
    alpha: NonNegativeFloat = 0.3  # the weight of cloning in the actor's loss

    @classmethod
    def defaults(cls, values: dict[str, Any]) -> dict[str, Any]:
        discount = values.get("discount", cls.discount)
        value_goal = {"source": "mixed", "p_curgoal": 0.2, "p_randomgoal": 0.3}
        with contextlib.suppress(ValidationError):  # Parsing then names the key that was set.
            value_goal["discount"] = TypeAdapter(Discount).validate_python(discount)
        if flatten(values).get("data/value_goal/source", "mixed") != "mixed":
            value_goal = {}  # Another sampler has other settings.
        data = {"feed": "device", "normalize": {"action": "bounds"}}
        data |= {"goal": {"source": "mixed"}, "value_goal": value_goal}
        optimizer = {"learning_rate": 3e-4, "schedule": "constant", "weight_decay": 0}
        return {"steps": 100_000, "save_freq": 50_000, "data": data, "optimizer": optimizer}

    def __post_init__(self) -> None:
        if not self.data.value_goal:
            raise TrackwayError("GCIQL learns its values from `data.value_goal`. Leave that set.")


class State(NamedTuple):
    learning: TrainState  # of the actor, the value and the critics
    target: Any  # the critics' moving average


class GCIQL(OfflineLearner):
    def __init__(self, config: GCIQLConfig, data: Loader) -> None:
        super().__init__(config, data, PolicySpec.for_data(data, config.network))
        self._config, self._optimizer = config, Optimizer(config.optimizer, config.steps)
        dims, dtype = config.network.value_dims, jnp.dtype(config.precision)
        frequencies = config.network.frequencies
        self._value_network = GeluMLP(dims, layer_norm=True, dtype=dtype, frequencies=frequencies)
        self.stages = [Stage(data, self.update, self._validation_sums)]

    def initial_state(self) -> State:
        structure, n_obs = self.spec.structure, self.spec.n_obs
        state, goal, action = (
            jnp.zeros((1, steps * sum(widths.values())))
            for steps, widths in (
                (n_obs, structure.state),
                (1, structure.goal),
                (1, structure.action),
            )
        )
        keys, init = jax.random.split(jax.random.key(self.config.seed), 3), self._value_network.init
        critics = {f"q{n}": init(keys[n], state, goal, action) for n in (1, 2)}
        params = {"actor": self.initial_params(), "value": init(keys[0], state, goal)}
        learning = self._optimizer.init(params | {"critics": critics})
        return State(learning, jax.tree.map(jnp.copy, critics))

    def inference_params(self, state: State) -> Any:
        return state.learning.inference_params["actor"]

    def update(self, state: State, batch: Batch) -> tuple[State, dict[str, Any]]:
        def loss(params: Any) -> tuple[jax.Array, dict[str, Any]]:
            losses, metrics = self.losses(params, state.target, batch)
            return optax.tree.sum(losses), losses | metrics

        learning, metrics = self._optimizer.apply_loss(state.learning, loss)
        target = optax.incremental_update(
            learning.params["critics"], state.target, self._config.tau
        )
        return State(learning, target), metrics

    def losses(self, params: Any, target: Any, batch: Batch) -> tuple[Any, dict[str, Any]]:
        """The three losses, each of which trains its own network alone, and further metrics."""
        config, frozen = self._config, jax.lax.stop_gradient(params)
        state, next_state = (batch[key]["state"] for key in ("observation", "next_observation"))
        value_goal, actor_goal = batch["value_goal"]["state"], batch["goal"]["state"]
        is_real = batch["action_mask"][:, 0]
        action = jnp.where(is_real, batch["action"][:, 0], 0)

        def mean(values: jax.Array) -> jax.Array:
            """Over the samples whose action is known."""
            is_known = is_real.any(axis=1)
            return (values * is_known).sum() / jnp.maximum(is_known.sum(), 1)

        value = self.value(params["value"], state, value_goal)
        advantage = self.q_values(target, state, value_goal, action).min(axis=0) - value
        value_loss = mean(jnp.abs(config.expectile - (advantage < 0)) * jnp.square(advantage))

        mask = 1.0 - batch["value_goal"]["reached"]
        next_value = self.value(frozen["value"], next_state, value_goal)
        target_q = -mask + config.discount * mask * next_value
        errors = self.q_values(params["critics"], state, value_goal, action) - target_q
        critic_loss = mean(jnp.square(errors).sum(axis=0))

        mode = self.apply(params["actor"], "mean", state, actor_goal)
        q_action = is_real * jnp.clip(mode, -1, 1)
        q = self.q_values(frozen["critics"], state, actor_goal, q_action).min(axis=0)
        q_loss = -mean(q) / jax.lax.stop_gradient(mean(jnp.abs(q)) + 1e-6)
        bc_loss = mean((is_real * gaussian_nll(action, mode, jnp.zeros(()))).sum(axis=1))
        actor_loss = q_loss + config.alpha * bc_loss

        losses = {"value_loss": value_loss, "critic_loss": critic_loss, "actor_loss": actor_loss}
        return losses, {"value": mean(value), "q": mean(q), "bc_loss": bc_loss}

    def value(self, params: Any, *inputs: jax.Array) -> jax.Array:
        """[B]: V(state, goal), or one critic's Q(state, goal, action)."""
        return jnp.asarray(self._value_network.apply(params, *inputs))[:, 0]

    def q_values(self, critics: Any, *inputs: jax.Array) -> jax.Array:
        """[2, B]"""
        return jnp.stack([self.value(critic, *inputs) for critic in critics.values()])

    def _validation_sums(self, actor: Any, batch: Batch, key: jax.Array) -> dict[str, Any]:
        return action_error_sums(self.network, actor, batch, key)


def train(config: GCIQLConfig, folder: AnyPath) -> State:
    run = open_run(folder, config)
    check_data_settings(run, config, "gciql", _DATA_SETTINGS)
    samples = dataclasses.replace(config.data, transitions=True)
    data = open_training_data(samples, config.record, run.saved_statistics(), run)
    require_actions(data)
    require_state_alone(data, "gciql")
    require_bounded_actions(data, "GCIQL's actor")
    run.check_same_data(data.fingerprints)
    return GCIQL(config, data).train(run)


if __name__ == "__main__":
    run_trainer("gciql", GCIQLConfig, train)
