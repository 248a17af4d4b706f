"""A dataset's declared operations on one episode's tensors."""

from typing import Any

from pipelines.stream.arrays import tf, xp
from pipelines.stream.edited import reworded
from pipelines.stream.rows import columns_by_key
from trackway.data.config import DatasetConfig
from trackway.data.fields.derivation import derivations
from trackway.data.fields.instructions import Instruction, find_instruction
from trackway.data.fields.operations import Bounds
from trackway.data.sampling.edited import Curation
from trackway.data.storage.schema import Schema
from trackway.trees import map_leaves

_BYTES = [b"", *(bytes([code]) for code in range(1, 256))]


def with_declared(
    config: DatasetConfig,
    schema: Schema,
    trajectory: dict[str, Any],
    episode_info: dict[str, Any],
    curation: Curation | None = None,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Add each derived field under its name, and then drop the first and last steps.

    A `curation` rewords an instruction that was no stored text.
    """
    columns, length = columns_by_key(trajectory), episode_info["length"]
    first = tf.zeros([length], tf.int64)
    bounds = Bounds(first, first + tf.cast(length - 1, tf.int64))
    last_action = bounds.last - tf.cast(episode_info["has_filler"], tf.int64)

    def read(key: str) -> Any:
        return tf.reshape(columns[key], (-1, schema.fields[key].size))

    added = {
        name: tf.cast(derivation.of_episodes(read, bounds, last_action, xp), derivation.field.dtype)
        for name, derivation in derivations(config, schema).items()
    }
    instruction = find_instruction(config, schema)
    if instruction and (curation or instruction.name not in columns):
        texts = _texts(instruction, columns, length)
        added[instruction.name] = (
            reworded(curation, texts, episode_info["id"]) if curation else texts
        )
    start, dropped = config.dropped_steps
    trajectory = map_leaves(lambda column: column[start : length - dropped], trajectory | added)
    episode_info = episode_info | {"length": length - start - dropped}
    if dropped:
        ends = tf.reduce_any(tf.cast(trajectory.get("is_terminal", [False])[-1:], tf.bool))
        lost = (episode_info["lost_terminal"] | episode_info["terminal"]) & ~ends
        episode_info |= {"has_filler": tf.constant(False), "terminal": ends, "lost_terminal": lost}
    return trajectory, episode_info


def is_labelled(
    instruction: Instruction, curation: Curation, trajectory: Any, episode_info: Any
) -> Any:
    texts = _texts(instruction, columns_by_key(trajectory), episode_info["length"])
    return tf.reduce_any(reworded(curation, texts, episode_info["id"]) != "")


def _texts(instruction: Instruction, columns: dict[str, Any], length: Any) -> Any:
    """The instruction [T] at each step."""
    if instruction.key not in columns:  # It is a constant, or only the edits give any.
        return tf.fill([length], instruction.constant)
    if not instruction.is_coded:
        return columns[instruction.key]
    stored = columns[instruction.key]
    codes = tf.cast(tf.cast(stored, tf.uint8) if stored.dtype.size == 1 else stored, tf.int32)
    codes *= tf.math.cumprod(tf.sign(codes), axis=1)
    return tf.strings.reduce_join(tf.gather(_BYTES, codes), axis=1)
