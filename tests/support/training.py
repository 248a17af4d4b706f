"""Tiny runs in this process, and what they log."""

import csv

import jax
import numpy as np

from trackway.config import merged, parse
from trackway.policies.policy import predict
from train import bc, gciql, ppo, skills, spirl, supe, tseq

CONFIG_CLASSES = {
    "bc": bc.BCConfig,
    "tseq": tseq.TSeqConfig,
    "gciql": gciql.GCIQLConfig,
    "skills": skills.SkillsConfig,
    "supe": supe.SUPEConfig,
    "spirl": spirl.SPiRLConfig,
    "ppo": ppo.PPOConfig,
}
TINY = {"steps": 30, "network": {"hidden_dims": [16], "encoder": {"channels": [4]}}, "log_freq": 1}


def configure(config_class, datasets, data=None, **settings):
    datasets = {
        name: own if isinstance(own, dict) else {"path": own} for name, own in datasets.items()
    }
    data = {"datasets": datasets, "batch_size": 16, **(data or {})}
    return parse(config_class, {"log_freq": 1, "curves": False, **settings, "data": data})


def train(folder, datasets, data=None, **settings):
    """Clone in this process, and return the final weights."""
    config = configure(bc.BCConfig, datasets, data, **merged(TINY, settings))
    return jax.device_get(bc.train(config, folder).params)


def outputs(policy, batch):
    """What the policy's network makes of a loader's batch."""
    keys = np.zeros(len(batch["step_id"]), np.uint32)
    return jax.device_get(predict(policy.network, policy.params, batch, keys))


def metric(folder, name):
    with (folder / "metrics.csv").open() as file:
        return [(int(row["step"]), float(row[name])) for row in csv.DictReader(file) if row[name]]
