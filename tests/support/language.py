"""A tiny BERT with random weights, and demonstrations whose action only the instruction tells."""

import json

import numpy as np
import safetensors.numpy
import tokenizers

from tests.support import convert, demo, write_hdf5

DIRECTIONS = {"go left": -1.0, "go right": 1.0, "": 0.0}
WIDTH = 8


def write_bert(folder, seed=0):
    words = ["[UNK]", "go", "left", "right"]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "[UNK]")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    rows = {"word": len(words), "position": 16, "token_type": 2}
    shapes = {
        f"embeddings.{name}_embeddings.weight": (count, WIDTH) for name, count in rows.items()
    }
    dense = ["attention.self.query", "attention.self.key", "attention.self.value"]
    for name in (*dense, "attention.output.dense", "intermediate.dense", "output.dense"):
        shapes[f"encoder.layer.0.{name}.weight"] = WIDTH, WIDTH
        shapes[f"encoder.layer.0.{name}.bias"] = (WIDTH,)
    rng = np.random.default_rng(seed)
    weights = {name: rng.normal(0, 0.3, shape) for name, shape in shapes.items()}
    for name in ("embeddings", "encoder.layer.0.attention.output", "encoder.layer.0.output"):
        weights[f"{name}.LayerNorm.weight"] = np.ones(WIDTH)
        weights[f"{name}.LayerNorm.bias"] = np.zeros(WIDTH)
    config = {
        "model_type": "bert",
        "hidden_act": "gelu",
        "hidden_size": WIDTH,
        "layer_norm_eps": 1e-12,
    }
    config |= {"num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 16}
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    tokenizer.save(str(folder / "tokenizer.json"))
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    return str(folder)


def instructed_dataset(folder, action=1, **more_obs):
    """Episodes of 20 steps."""
    texts = [*DIRECTIONS] * 2
    episodes = {
        f"demo_{n}": demo(20, n, **more_obs)
        | {"actions": np.full((20, action), DIRECTIONS[text], np.float32)}
        for n, text in enumerate(texts)
    }
    attrs = {
        f"data/demo_{n}": {"ep_meta": json.dumps({"lang": text})} for n, text in enumerate(texts)
    }
    convert(write_hdf5(folder.with_suffix(".hdf5"), {"data": episodes}, attrs), folder)
    return str(folder)
