"""A tracking task as a policy sees it: its environment, its clips, its fields and their units."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from trackway.config import to_json_data
from trackway.data.config import DataConfig
from trackway.data.fields.codec import action_key, state_key
from trackway.data.fields.field_spec import FieldSpec
from trackway.data.fields.structure import BatchSpec, Layout
from trackway.data.stats.statistics import Statistics
from trackway.data.storage.schema import Field
from trackway.errors import TrackwayError
from trackway.policies.execution import ExecutionConfig
from trackway.policies.networks.intention import PROPRIOCEPTION, REFERENCE, IntentionConfig
from trackway.policies.spec import PolicySpec
from train.envs.config import RecordConfig
from train.runs.run import Run
from train.tracking.body import Body
from train.tracking.clips import load_clips
from train.tracking.config import TrackingConfig
from train.tracking.environment import TrackingEnv
from train.tracking.hooks import ENVIRONMENTS
from train.tracking.moments import Moments

ENVIRONMENT = "environment"  # Statistics are its own, whichever datasets the clips come from.


class Task:
    def __init__(
        self,
        config: TrackingConfig,
        data: DataConfig,
        recordings: Mapping[str, RecordConfig],
        run: Run | None = None,
    ) -> None:
        body = Body(config)
        self.env: TrackingEnv = ENVIRONMENTS[to_json_data(config.variant)["kind"]](config, body)
        self.clips = load_clips(data, recordings, config, body, run)
        self.fingerprints = self.clips.fingerprints | {"env.model": body.fingerprint}
        zero = np.int32(0)
        first = jax.jit(lambda clips: self.env.observe(clips, self.env.start(clips, zero, zero)))
        self.example = jax.device_get(first(self.clips.train))
        self._check_hooks()
        self.sizes = {name: len(values) for name, values in sorted(self.example.items())}

    def spec(self, network: IntentionConfig) -> PolicySpec:
        controls = len(self.env.body.control_range)
        state = {
            n: FieldSpec(state_key(n), Field((size,), "float32")) for n, size in self.sizes.items()
        }
        action = {"action": FieldSpec("action", Field((controls,), "float32"), mode="bounds")}
        layouts = {ENVIRONMENT: Layout(state, action, {}, None, None)}
        return PolicySpec(
            network,
            ExecutionConfig(),
            BatchSpec(self.sizes, {"action": controls}, {}, {}, layouts),
            n_obs=1,
            n_action=1,
            scales=(),
            goal=None,
            images={},
            crop_scale=1.0,
            transformed=(),
            default_dataset=ENVIRONMENT,
        )

    def statistics(self, moments: Mapping[str, Moments]) -> dict[str, Statistics]:
        """The action's bounds are the control ranges, so a policy gives MuJoCo's `ctrl`."""
        low, high = self.env.body.control_range.T
        bounds = {"mean": (low + high) / 2, "std": (high - low) / 2, "min": low, "max": high}
        action = {"count": 1} | {name: values.tolist() for name, values in bounds.items()}
        observed = {state_key(name): running.as_statistics() for name, running in moments.items()}
        return {ENVIRONMENT: observed | {action_key("action"): action}}

    def moments(self, statistics: Mapping[str, Any]) -> dict[str, Moments]:
        entries = statistics[ENVIRONMENT]
        return {name: Moments.from_statistics(entries[state_key(name)]) for name in self.sizes}

    def _check_hooks(self) -> None:
        """A user's own would otherwise fail later, deep inside JAX."""
        shapes = jax.tree.map(np.shape, self.example)
        if jax.tree.map(np.ndim, self.example) != {PROPRIOCEPTION: 1, REFERENCE: 1}:
            raise TrackwayError(
                f"The environment observes {shapes}. Its `observe` must give two vectors, "
                f"'{PROPRIOCEPTION}' and '{REFERENCE}': join any other values to one of them."
            )
        randomization = self.env.randomization
        drawn = jax.tree.map(np.shape, jax.eval_shape(randomization.draw, jax.random.key(0)))
        if drawn != (nominal := jax.tree.map(np.shape, randomization.nominal())):
            raise TrackwayError(
                f"The randomization draws factors of the shapes {drawn}, and its nominal ones have "
                f"{nominal}. Give both the same names and shapes."
            )
