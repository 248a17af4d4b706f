"""Runs in the legacy environment, without Trackway. Prints what the rlds package finds, as JSON."""

import json
import sys

import rlds
import tensorflow as tf
import tensorflow_datasets as tfds

found = []
for episode in tfds.builder_from_directory(sys.argv[1]).as_dataset("all"):
    steps = episode[rlds.STEPS]
    first = next(iter(steps))
    pairs = rlds.transformations.batch(
        steps.map(lambda step: step[rlds.ACTION]), size=2, shift=1, drop_remainder=True
    )
    found.append(
        {
            "id": int(episode["episode_metadata"]["episode_id"]),
            "length": int(rlds.transformations.episode_length(steps)),
            "return": float(
                rlds.transformations.sum_dataset(steps, lambda step: step[rlds.REWARD])
            ),
            "terminal": bool(rlds.transformations.final_step(steps)[rlds.IS_TERMINAL]),
            "action_pairs": [pair.numpy().tolist() for pair in pairs],
            "first_chunk": first["action_chunk"].numpy().tolist(),
            "first_exact": first[rlds.OBSERVATION]["exact"].numpy().tolist(),
            "first_colour": tf.reduce_mean(
                tf.cast(first[rlds.OBSERVATION]["cam"], tf.float32), (0, 1)
            )
            .numpy()
            .tolist(),
        }
    )
print(json.dumps(sorted(found, key=lambda episode: episode["id"])))
