"""One episode's tensors as a `RowSource`."""

from typing import Any, NoReturn

from pipelines.stream.arrays import tf
from trackway.data.sampling.functions import FRAME_INDEX, METADATA
from trackway.data.sampling.rows import SampleRows, in_one_episode
from trackway.data.stride import ONE_TO_ONE, Stride
from trackway.trees import flatten


def columns_by_key(trajectory: Any) -> dict[str, Any]:
    """Under their stored keys. A step's field hides an episode's of the same name."""
    steps = {key: value for key, value in trajectory.items() if key != METADATA}
    return flatten(trajectory.get(METADATA, {})) | flatten(steps)


class EpisodeSource:
    def __init__(
        self, trajectory: Any, episode_info: Any, dataset_id: int, stride: Stride = ONE_TO_ONE
    ) -> None:
        self._columns, self._info = columns_by_key(trajectory), episode_info
        self.dataset_id, self._stride = dataset_id, stride

    def own_rows(self, steps: Any, seed: Any) -> SampleRows:
        last = tf.zeros_like(steps) + tf.cast(self._info["length"] - 1, tf.int64)
        last_action = last - tf.cast(self._info["has_filler"], tf.int64)
        terminal, keys = (steps >= 0) & self._info["terminal"], (tf.shape(steps), seed)
        bounds = last, last_action, terminal
        return SampleRows(
            self._read,
            steps,
            *bounds,
            self.uniform(keys, 0),
            tf.zeros_like(steps),
            self,
            keys,
            stride=self._stride,
        )

    def rows(self, episodes: Any, steps: Any) -> NoReturn:
        raise in_one_episode()

    def anywhere(self, keys: Any) -> NoReturn:
        raise in_one_episode()

    def uniform(self, keys: Any, draw: int) -> Any:
        shape, seed = keys
        return tf.random.stateless_uniform(shape, tf.stack([seed, seed + draw]))

    def other_keys(self, keys: Any) -> Any:
        shape, seed = keys
        return shape, tf.bitwise.invert(seed)

    def episode_ids(self, episodes: Any) -> Any:
        return episodes + self._info["id"]

    def stored_steps(self, episodes: Any, steps: Any) -> Any:
        return tf.gather(tf.cast(self._columns[FRAME_INDEX], tf.int64), steps) + self._info["first"]

    def values(self, key: str, episodes: Any, steps: Any) -> Any:
        return tf.gather(self._columns[key], steps)

    def texts(self, key: str | None, episodes: Any, steps: Any) -> Any:
        """Also encoded frames, at `steps` of any shape."""
        return tf.gather(self._columns[key], steps) if key else tf.zeros_like(steps, tf.string)

    def _read(self, key: str, steps: Any) -> Any:
        column = self._columns[key]
        rows = tf.reshape(column, (-1, column.shape[1:].num_elements()))
        return tf.cast(tf.gather(rows, steps), tf.float64)
