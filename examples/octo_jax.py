"""Trains a small JAX model on batches in Octo's layout.

    python examples/octo_jax.py data/bridge_dataset --camera image_0

For Open X-Embodiment, give `train` the config of `trackway.open_x`. docs/layouts.md has the keys.
"""

import argparse
import itertools
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import trackway

Batch = dict[str, Any]


class Model(nn.Module):
    """Like Octo, it gives a chunk for each step of the window: [B, W, H, A]."""

    chunk_shape: tuple[int, int]

    @nn.compact
    def __call__(self, observation: Batch) -> jax.Array:
        features = []
        for key, is_present in observation["pad_mask_dict"].items():
            if key.startswith("image_"):
                patches = nn.Conv(16, (8, 8), strides=8)(observation[key] / 127.5 - 1)
                features.append(nn.relu(patches).mean(axis=(2, 3)) * is_present[..., None])
            elif key == "proprio":
                features.append(observation[key] * is_present[..., None])
        hidden = nn.relu(nn.Dense(128)(jnp.concatenate(features, axis=-1)))
        return nn.DenseGeneral(self.chunk_shape)(hidden)


def without_text(batch: Batch) -> Batch:
    """`jit` takes no text. A model that reads instructions would put their tokens here."""
    task = {key: value for key, value in batch["task"].items() if key != "language_instruction"}
    return {key: value for key, value in batch.items() if key != "dataset_name"} | {"task": task}


def masked_loss(predicted: jax.Array, batch: Batch) -> jax.Array:
    mask = batch["observation"]["timestep_pad_mask"][:, :, None, None] & batch["action_pad_mask"]
    errors = jnp.where(mask, predicted - batch["action"], 0)
    return jnp.square(errors).sum() / jnp.maximum(mask.sum(), 1)


def train(config: Mapping[str, Any], steps: int) -> list[float]:
    """Return each step's loss."""
    data = trackway.load({**config, "layout": "octo", "n_obs": 2, "n_action": 4})
    example = data.batch(0)
    model, optimizer = Model(example["action"].shape[2:]), optax.adam(3e-3)
    params = jax.jit(model.init)(jax.random.key(0), example["observation"])

    @jax.jit
    def update(params: Any, moments: Any, batch: Batch) -> tuple[Any, Any, jax.Array]:
        def loss_of(params: Any) -> jax.Array:
            return masked_loss(jnp.asarray(model.apply(params, batch["observation"])), batch)

        loss, gradients = jax.value_and_grad(loss_of)(params)
        changes, moments = optimizer.update(gradients, moments)
        return optax.apply_updates(params, changes), moments, loss

    moments, losses = optimizer.init(params), []
    for step, batch in enumerate(itertools.islice(data.batches(), steps), 1):
        params, moments, loss = update(params, moments, without_text(batch))
        losses.append(loss)
        if step % 100 == 0 or step == steps:
            print(f"step {step}: loss {loss:.3f}", flush=True)
    return [float(loss) for loss in losses]


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small model on Octo's batches.")
    parser.add_argument("dataset", help="an RLDS dataset")
    parser.add_argument("--camera", help="the stored camera to take as `primary`")
    parser.add_argument("--steps", type=int, default=1000)
    arguments = parser.parse_args()
    dataset = {"path": arguments.dataset}
    config: dict[str, Any] = {"datasets": {"demos": dataset}, "batch_size": 64}
    if arguments.camera:
        dataset["images"], config["images"] = {"primary": arguments.camera}, {"primary": [64, 64]}
    train(config, arguments.steps)


if __name__ == "__main__":
    main()
