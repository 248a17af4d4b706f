"""The published weights of the image encoders, under the names and axes of their Flax modules."""

from collections.abc import Mapping
from typing import Any

import cv2
import jax
import numpy as np

from trackway.errors import TrackwayError
from trackway.policies.networks.pretrained_encoders import PretrainedConfig
from trackway.policies.pretrained import hub

Weights = Mapping[str, np.ndarray]

_BATCH_NORM_EPSILON = 1e-5
_DINOV2_DENSE = {
    **{name: f"attention.attention.{name}" for name in ("query", "key", "value")},
    "attention_out": "attention.output.dense",
    "mlp_in": "mlp.fc1",
    "mlp_out": "mlp.fc2",
}


def source_of(config: PretrainedConfig) -> str:
    return config.weights or (hub.DINOV2_SMALL if config.kind == "dinov2_small" else hub.RESNET18)


def published_backbone(config: PretrainedConfig, like: Any) -> dict[str, Any]:
    """The weights for a backbone whose parameters have the shapes of `like`."""
    model, setting = source_of(config), "network.encoder.weights"
    path = hub.fetch(model, config.revision, [hub.WEIGHTS_FILE], setting)[hub.WEIGHTS_FILE]
    convert = _dinov2 if config.kind == "dinov2_small" else _resnet
    weights = hub.read_weights(path)
    try:
        params = convert(weights, like)
    except KeyError as error:
        fault = f"it lacks {error}"
    else:
        deeper = ("layer1.2.conv1.weight", "encoder.layer.12.norm1.weight")
        has_same_shapes = jax.tree.map(np.shape, params) == jax.tree.map(np.shape, dict(like))
        if has_same_shapes and not weights.keys() & deeper:
            return params
        fault = "its layers have other sizes"
    raise TrackwayError(
        f"{model} holds no {config.kind}: {fault}. Set `{setting}` to a model in the form of "
        f"{source_of(PretrainedConfig(config.kind))}."
    )


def _resnet(weights: Weights, like: Any) -> dict[str, Any]:
    def layer(name: str) -> dict[str, Any]:
        conv, norm = "conv1", "bn1"
        if name != "stem":
            _, stage, block, part = name.split("_")
            ends = {
                "0": (conv, norm),
                "1": ("conv2", "bn2"),
                "skip": ("downsample.0", "downsample.1"),
            }
            conv, norm = (f"layer{int(stage) + 1}.{block}.{end}" for end in ends[part])
        spread = np.sqrt(weights[f"{norm}.running_var"] + _BATCH_NORM_EPSILON)
        scale = weights[f"{norm}.weight"] / spread
        return {
            "conv": {"kernel": weights[f"{conv}.weight"].transpose(2, 3, 1, 0)},
            "scale": scale,
            "bias": weights[f"{norm}.bias"] - scale * weights[f"{norm}.running_mean"],
        }

    return {name: layer(name) for name in like}


def _dinov2(weights: Weights, like: Any) -> dict[str, Any]:
    def linear(name: str, axes: tuple[int, ...] = (1, 0)) -> dict[str, np.ndarray]:
        return {
            "kernel": weights[f"{name}.weight"].transpose(axes),
            "bias": weights[f"{name}.bias"],
        }

    def norm(name: str) -> dict[str, np.ndarray]:
        return {"scale": weights[f"{name}.weight"], "bias": weights[f"{name}.bias"]}

    def block(name: str) -> dict[str, Any]:
        params: dict[str, Any] = {k: linear(f"{name}.{v}") for k, v in _DINOV2_DENSE.items()}
        for number, branch in enumerate(("attention", "mlp"), 1):
            params[f"{branch}_norm"] = norm(f"{name}.norm{number}")
            params[f"{branch}_scale"] = weights[f"{name}.layer_scale{number}.lambda1"]
        return params

    positions = weights["embeddings.position_embeddings"][0]
    side, (rows, columns, _) = round((len(positions) - 1) ** 0.5), like["positions"].shape
    # OpenCV's cubic is PyTorch's, and JAX's is another. It takes few channels at once.
    grids = positions[1:].T.reshape(-1, side, side)
    resized = [cv2.resize(grid, (columns, rows), interpolation=cv2.INTER_CUBIC) for grid in grids]
    layers = (name for name in like if name.startswith("layer_"))
    return {
        "embed": linear("embeddings.patch_embeddings.projection", (2, 3, 1, 0)),
        "positions": np.stack(resized, axis=-1),
        "class_token": weights["embeddings.cls_token"][0, 0] + positions[0],
        "norm": norm("layernorm"),
        **{name: block(f"encoder.{name.replace('_', '.')}") for name in layers},
    }
