"""Digests of batches of the version 1 dataset. `batches-0.1.0.json` has what that release gave.

To take them from a release, run this file with its checkout first on the path, in a copy of v1.
"""

import hashlib
import json

import numpy as np

import trackway
from trackway.trees import flatten


def halved(trajectory):
    return trajectory | {"action": trajectory["action"] / 2}


ONE = {"corridor": {"path": "corridor"}}
MIXED = {"a": {"path": "corridor", "weight": 3}, "b": {"path": "clips"}}
CAMERA = {"images": {"top": [16, 16]}, "augment": {"scale_range": [0.6, 0.6]}}
CONFIGS = {
    "plain": {"n_obs": 2, "n_action": 4},
    "bounds": {"normalize": "bounds", "seed": 7},
    "deltas": {"scales": [1, 2, 5], "action": {"action": {"relative_to": "state"}}, "n_action": 3},
    "future goals": {"goal": {"horizon": 3}, "scales": [2], "n_action": 4},
    "final goals": {"goal": {"source": "final"}, "n_action": 4},
    "transitions": {"transitions": True, "n_obs": 2},
    "sequences": {"sequences": True, "transitions": True, "n_action": 3},
    "cameras": CAMERA | {"goal": {}, "transitions": True, "n_obs": 2},
    "padded": CAMERA | {"datasets": MIXED, "goal": {}, "scales": [1], "n_action": 2},
    "transformed": {"datasets": {"a": {"path": "corridor", "transform": halved, "exclude": [0]}}},
}


def digest(name):
    data = trackway.load({"datasets": ONE, "batch_size": 8, **CONFIGS[name]})
    batches = [data.batch(0), data.batch(10**6, 1, 2), *data.validation(data.names[0])]
    total = hashlib.sha256(json.dumps(data.fingerprints).encode())
    for batch in batches:
        for key, values in sorted(flatten(batch).items()):
            total.update(f"{key} {values.dtype} {values.shape}".encode())
            total.update(np.ascontiguousarray(values).tobytes())
    return total.hexdigest()[:16]


if __name__ == "__main__":
    print(json.dumps({name: digest(name) for name in CONFIGS}, indent=1))
