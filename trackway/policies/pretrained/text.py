"""Instructions as vectors, through a frozen BERT such as all-MiniLM-L6-v2.

It runs in NumPy, one text at a time. So no length of text compiles anything, and an embedding does
not depend on the texts beside it or on the accelerator.
"""

import functools
import logging
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from trackway.config import Config
from trackway.errors import TrackwayError
from trackway.extras import needs_extra
from trackway.files import read_json, write_json
from trackway.policies.pretrained import hub

log = logging.getLogger(__name__)

_CONFIG_FILE, _TOKENIZER_FILE = "config.json", "tokenizer.json"
_FILES = (_CONFIG_FILE, _TOKENIZER_FILE, hub.WEIGHTS_FILE)
_MOST_TOKENS = 256  # as sentence-transformers has it for MiniLM
_REMEMBERED_WHEN_ACTING = 1024


@dataclass(frozen=True)
class TextEncoderConfig(Config):
    weights: str = hub.MINILM  # a name on the Hugging Face Hub, or a folder
    revision: str | None = None  # a commit; the default model's is pinned


def is_blank(text: str) -> bool:
    return not any(letter.isprintable() and not letter.isspace() for letter in text)


class TextEncoder:
    """The mean of a BERT's last tokens, at unit length.

    Args:
        model: A name on the Hugging Face Hub, or a folder such as the one that `save` writes.
        revision: Its commit on the Hub.
        remembered: How many texts' embeddings to keep. None keeps them all.

    Attributes:
        width: The length of an embedding.
    """

    def __init__(
        self,
        model: str | Path = hub.MINILM,
        revision: str | None = None,
        remembered: int | None = _REMEMBERED_WHEN_ACTING,
    ) -> None:
        with needs_extra("pretrained"):
            from scipy.special import erf
            from tokenizers import Tokenizer
        files = hub.fetch(str(model), revision, _FILES, "text_encoder.weights")
        self._config = config = read_json(files[_CONFIG_FILE])
        is_bert = config.get("model_type") == "bert" and config.get("hidden_act") == "gelu"
        if not is_bert or config.get("position_embedding_type", "absolute") != "absolute":
            raise TrackwayError(
                f"{model} is no BERT with GELU and absolute positions. "
                f"Set `text_encoder.weights` to one that is, such as {hub.MINILM}."
            )
        try:
            self._tokenizer = Tokenizer.from_file(str(files[_TOKENIZER_FILE]))
        except Exception as error:  # It raises nothing more particular.
            raise TrackwayError(
                f"{files[_TOKENIZER_FILE]} cannot be read ({error}). Download it again."
            ) from None
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(min(_MOST_TOKENS, config["max_position_embeddings"]))
        self._weights = {
            name.removeprefix("bert."): array
            for name, array in hub.read_weights(files[hub.WEIGHTS_FILE]).items()
        }
        self._erf, self.width = erf, int(config["hidden_size"])
        self._embedding = functools.lru_cache(remembered)(self._compute)
        try:
            self._compute("a")
        except KeyError as error:
            raise TrackwayError(
                f"{files[hub.WEIGHTS_FILE]} lacks {error}. Give the weights of its {_CONFIG_FILE}."
            ) from None

    def embed(self, texts: Iterable[str | bytes]) -> dict[str, Any]:
        """A network's `language`: `embedding` float32 [N, width], and `mask` [N]. A blank is zeros."""
        decoded = (
            text if isinstance(text, str) else text.decode(errors="replace") for text in texts
        )
        embeddings = np.stack(list(map(self._embedding, decoded)))
        return {"embedding": embeddings, "mask": embeddings.any(axis=1)}

    def save(self, folder: Path) -> None:
        import safetensors.numpy

        folder.mkdir(parents=True)
        write_json(folder / _CONFIG_FILE, self._config)
        self._tokenizer.save(str(folder / _TOKENIZER_FILE), pretty=False)
        (folder / hub.WEIGHTS_FILE).write_bytes(safetensors.numpy.save(self._weights))

    def _compute(self, text: str) -> np.ndarray:
        if is_blank(text):
            return np.zeros(self.width, np.float32)
        # A Python string may hold half of a surrogate pair, which the tokenizer refuses.
        encoding = self._tokenizer.encode(text.encode(errors="replace").decode())
        if encoding.overflowing:
            log.warning("Only the first %d tokens of %r… are read.", len(encoding), text[:60])
        words, positions, types = (
            self._weights[f"embeddings.{name}_embeddings.weight"]
            for name in ("word", "position", "token_type")
        )
        tokens = words[encoding.ids] + positions[: len(encoding)] + types[0]
        tokens = self._normed("embeddings", tokens)
        for number in range(self._config["num_hidden_layers"]):
            tokens = self._layer(f"encoder.layer.{number}", tokens)
        mean = tokens.mean(axis=0)
        return mean / np.linalg.norm(mean)

    def _layer(self, name: str, tokens: np.ndarray) -> np.ndarray:
        heads = self._config["num_attention_heads"]
        query, key, value = (
            self._dense(f"{name}.attention.self.{part}", tokens)
            .reshape(len(tokens), heads, -1)
            .swapaxes(0, 1)
            for part in ("query", "key", "value")
        )
        logits = query @ key.mT / query.shape[-1] ** 0.5
        attention = np.exp(logits - logits.max(axis=-1, keepdims=True))
        mixed = (attention / attention.sum(axis=-1, keepdims=True) @ value).swapaxes(0, 1)
        mixed = self._dense(f"{name}.attention.output.dense", mixed.reshape(tokens.shape))
        tokens = self._normed(f"{name}.attention.output", tokens + mixed)
        hidden = self._dense(f"{name}.intermediate.dense", tokens)
        hidden = hidden * (1 + self._erf(hidden / 2**0.5)) / 2
        return self._normed(f"{name}.output", tokens + self._dense(f"{name}.output.dense", hidden))

    def _dense(self, name: str, tokens: np.ndarray) -> Any:
        return tokens @ self._weights[f"{name}.weight"].T + self._weights[f"{name}.bias"]

    def _normed(self, name: str, tokens: np.ndarray) -> np.ndarray:
        centred = tokens - tokens.mean(axis=-1, keepdims=True)
        spread = np.sqrt(centred.var(axis=-1, keepdims=True) + self._config["layer_norm_eps"])
        scale, bias = (self._weights[f"{name}.LayerNorm.{part}"] for part in ("weight", "bias"))
        return centred / spread * scale + bias
