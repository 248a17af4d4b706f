"""A dataset's edits on one episode's tensors."""

from collections.abc import Mapping
from typing import Any

from pipelines.stream.arrays import tf
from trackway.data.sampling.edited import BOUNDARY_KEYS, Curation, at_boundaries
from trackway.data.storage.schema import Schema

Columns = dict[str, Any]


def is_selected(curation: Curation, episode_id: Any) -> Any:
    is_kept = ~_is_among(episode_id, curation.excluded)
    return is_kept if curation.only is None else is_kept & _is_among(episode_id, curation.only)


def trimmed(
    curation: Curation, of_steps: Columns, of_episode: Columns, episode_id: Any
) -> tuple[Columns, Columns, Any, Any]:
    """The kept part of each column, its first stored step, and whether it lost its end."""
    length = tf.shape(next(iter(of_steps.values())), tf.int64)[0]
    start, stop = tf.unstack(
        _looked_up(curation.trims, episode_id, tf.stack([0 * length, length])), 2
    )
    message = tf.strings.format(
        "The edits keep steps [{}, {}] of episode {}, which has {}. Lower the second number.",
        (start, stop, episode_id, length),
    )
    with tf.control_dependencies([tf.debugging.Assert(stop <= length, [message])]):
        is_truncated = stop < length
        of_steps = {key: column[start:stop] for key, column in of_steps.items()}
    of_episode = dict(of_episode)
    for columns in (of_steps, of_episode):
        for key in sorted(BOUNDARY_KEYS & columns.keys()):
            values = columns[key]
            steps = tf.range(tf.shape(values, tf.int64)[0])
            steps = tf.reshape(steps, (-1, *[1] * (values.shape.rank - 1)))
            masks = (steps == 0) & (start > 0), steps == stop - start - 1, is_truncated
            columns[key] = at_boundaries(key, values, *masks, tf)
    return of_steps, of_episode, start, is_truncated


def reword(
    curation: Curation,
    schema: Schema,
    key: str,
    of_steps: Columns,
    of_episode: Columns,
    episode_id: Any,
) -> None:
    """Replace the text under `key`, which the shards may lack."""
    columns = of_steps if key in schema.steps else of_episode
    blanks = tf.fill(tf.shape(next(iter(of_steps.values())))[:1], "")
    columns[key] = reworded(curation, columns.get(key, blanks), episode_id)


def reworded(curation: Curation, texts: Any, episode_id: Any) -> Any:
    return _looked_up(curation.instructions, episode_id, texts) if curation.instructions else texts


def _is_among(episode_id: Any, ids: list[int]) -> Any:
    return tf.reduce_any(episode_id == tf.constant(ids, tf.int64))


def _looked_up(table: Mapping[int, Any], episode_id: Any, default: Any) -> Any:
    """`table` is in the order of its ids."""
    ids = tf.constant(list(table), tf.int64)
    place = tf.minimum(tf.searchsorted(ids, [episode_id])[0], len(table) - 1)
    values = tf.constant(list(table.values()), default.dtype)
    return tf.where(ids[place] == episode_id, values[place], default)
