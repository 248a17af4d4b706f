import csv

import jax

from trackway.config import parse
from train import bc

TINY = {"steps": 30, "network": {"hidden_dims": [16], "image_channels": [4]}, "log_freq": 1}


def train(folder, datasets, data=None, **settings):
    """Train in this process, and return the final weights."""
    datasets = {
        name: own if isinstance(own, dict) else {"path": own} for name, own in datasets.items()
    }
    values = TINY | settings | {"data": {"datasets": datasets, "batch_size": 16, **(data or {})}}
    return jax.device_get(bc.train(parse(bc.BCConfig, values), folder).params)


def metric(folder, name):
    with (folder / "metrics.csv").open() as file:
        return [(int(row["step"]), float(row[name])) for row in csv.DictReader(file) if row[name]]
