"""The `device` feed: columns live on the accelerator, and many updates run in one compiled call."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, subjaxprs

from trackway.data.indexed import IndexedData
from trackway.data.loader import Loader
from trackway.data.sampling import mixing, samples
from trackway.data.sampling.features import Batch
from trackway.data.sampling.footprint import numeric_keys
from trackway.data.sampling.goals import with_goals
from trackway.data.sampling.measure import lost_in_float32
from trackway.data.sampling.rows import SampleRows
from trackway.data.stride import Stride
from trackway.errors import TrackwayError
from trackway.policies.pretrained.text import TextEncoder
from train.common.device_frames import DeviceFrames
from train.common.precision import in_32_bits, is_resolved
from train.distributed.sharding import Placement

# (state, batch) -> (state, metrics)
Update = Callable[[Any, Batch], tuple[Any, Any]]
Columns = dict[str, np.ndarray]


class DeviceFeed:
    """Keeps a mixture on the accelerator, and runs many updates in one compiled call.

    Its batches are those of `Loader.batch`, row for row, computed in 32 bits.

    Args:
        data: What `trackway.load` returned, with no depth camera and no `layout`. Frames are
            decoded once and kept on the devices, so they must fit there.
        placement: The devices to use. By default, all of them.
        text_encoder: What embeds the instructions. It is required with `language`, because devices
            hold no text. A batch then has `language`, as the encoder's `embed` gives it, in place
            of `language_instruction`.

    Raises:
        TrackwayError: float32 cannot resolve the data, as with small steps on a large offset.

    Examples:
        >>> import jax.numpy as jnp, trackway
        >>> from train.common.device_feed import DeviceFeed
        >>> feed = DeviceFeed(trackway.load({"datasets": {"demos": {"path": "data/demos"}}}))
        >>> def update(total, batch):
        ...     return total + batch["action"].mean(axis=(0, 1)), {"spread": batch["action"].std()}
        >>> total, metrics = feed.scan(update, jnp.zeros(2), start_step=0, count=100)
        >>> total.shape, metrics["spread"].shape
        ((2,), (100,))
        >>> feed.batch(0)["action"].shape
        (256, 1, 2)
    """

    def __init__(
        self,
        data: Loader,
        placement: Placement | None = None,
        text_encoder: TextEncoder | None = None,
    ) -> None:
        if not isinstance(data, IndexedData):
            raise TrackwayError('The `device` feed needs an index. Load with "feed": "device".')
        if data.config.layout:
            raise TrackwayError(
                "The `device` feed gives Trackway's own batches alone. Drop `layout`, or use `indexed`."
            )
        if data.config.language and not text_encoder:
            raise TrackwayError(
                "The `device` feed holds no text. Drop `language`, or give it a `text_encoder`."
            )
        self._text_encoder = text_encoder if data.config.language else None
        self._frames = DeviceFrames(data)
        self._data, self._placement = data, placement or Placement()
        self._placement.check_batch_size(data.config.batch_size)
        self._tables = self._placement.replicate([self._table(name) for name in data.names])
        self._scan = jax.jit(self._run, static_argnums=0)
        self._slow_in_a_loop: dict[Update, bool] = {}

    def scan(self, update: Update, state: Any, start_step: int, count: int) -> tuple[Any, Any]:
        """Run an update on each of several consecutive batches.

        Each new `update` function or `count` compiles once. On a CPU, an update with convolutions
        is called once for each step, because XLA takes their gradients far more slowly inside a
        loop.

        Args:
            update: A function from `(state, batch)` to `(state, metrics)` that JAX can trace.
            state: The first state, as any tree of arrays.
            start_step: The step of the first batch.
            count: How many updates to run.

        Returns:
            The last state, and the metrics of every step, stacked as `[count, ...]`.
        """
        cursors = self._cursors(start_step, count)
        if update not in self._slow_in_a_loop:  # A loop slows a convolution's gradient 20-fold.
            self._slow_in_a_loop[update] = jax.default_backend() == "cpu" and _convolves(
                self._scan.trace(update, self._tables, state, cursors).jaxpr.jaxpr
            )
        if not self._slow_in_a_loop[update]:
            return self._scan(update, self._tables, state, cursors)
        metrics = []
        for step in range(count):
            cursor = {key: values[step : step + 1] for key, values in cursors.items()}
            state, latest = jax.block_until_ready(self._scan(update, self._tables, state, cursor))
            metrics.append(latest)
        return state, jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *metrics)

    def batch(self, step: int) -> Batch:
        """Make the batch of one training step.

        Args:
            step: Any step from 0 on.

        Returns:
            The whole batch, as JAX arrays with the keys, shapes and units of `Loader.batch`.
        """
        return jax.tree.map(lambda leaf: leaf[0], self.scan(_emit_batch, None, step, 1)[1])

    def _table(self, name: str) -> dict[str, Any]:
        data = self._data
        train, layout = data.train[name], data.structure.layouts[name]
        lengths = train.source.lengths
        if lengths.sum() >= 1 << 30:
            raise TrackwayError(
                f"Dataset '{name}' is too large for the `device` feed. Use `indexed`."
            )
        keys = numeric_keys(data.config, layout)
        episodes = np.repeat(np.arange(len(lengths)), lengths)
        firsts = np.cumsum(lengths) - lengths
        steps = np.arange(len(episodes)) - firsts[episodes]
        everything = np.arange(len(lengths)), 0 * lengths, lengths - 1
        spoken = [layout.language] if self._text_encoder and layout.language else []
        _hold = train.source.hold(dict.fromkeys([*keys, *spoken], everything))
        stored = {key: train.values(key, episodes, steps) for key in keys}
        columns = {key: in_32_bits(values) for key, values in stored.items()}
        self._check_precision(name, stored, columns)
        integers = {
            "firsts": firsts,
            "starts": train.starts,
            "ends": train.ends,
            "last": train.last,
            "last_action": train.last_action,
            "ids": train.source.ids,
            "stored_steps": train.source.stored_steps(episodes, steps),
        }
        table: dict[str, Any] = {key: values.astype(np.int32) for key, values in integers.items()}
        if self._text_encoder:
            texts = train.texts(layout.language, episodes, steps)
            numbers = {text: number for number, text in enumerate(dict.fromkeys(texts))}
            table["instructions"] = np.array([numbers[text] for text in texts], np.int32)
            table["language"] = self._text_encoder.embed(numbers)
        frames = self._frames.decoded(name, episodes, steps)
        return table | {"terminal": train.terminal, "columns": columns, "frames": frames}

    def _check_precision(self, name: str, stored: Columns, narrowed: Columns) -> None:
        data = self._data
        lost = [key for key in data.config.extra if not is_resolved(stored[key], narrowed[key])]
        if not lost and any(
            (values.astype(np.float32) != values).any() for values in stored.values()
        ):
            blocks = functools.partial(data.train[name].every_step, stored)
            lost = lost_in_float32(data.config, data.structure, name, data.statistics[name], blocks)
        if lost:
            raise TrackwayError(
                f"Dataset '{name}': float32 cannot resolve how {lost[0]} varies around its large "
                "offset, and the `device` feed has no wider type. Set `feed` to `indexed`, or "
                "remove the offset with `transform`."
            )

    def _cursors(self, start_step: int, count: int) -> dict[str, np.ndarray]:
        """Where each step stands in each dataset. Sample counts outgrow the devices' 32 bits."""
        mixer, size = self._data.mixer, self._data.config.batch_size
        steps = range(start_step, start_step + count)
        keys = np.array([mixer.step_key(step) for step in steps])
        if self._data.config.order == "runs":  # Its arithmetic needs 64 bits, so the host draws.
            draws = np.array(self._data.schedule.order.draw(steps, slice(0, size))[:2], np.int32)
            return {"key": keys, "draws": draws.reshape(2, count, size).swapaxes(0, 1)}
        taken = np.array([mixer.counts(step * size) for step in (*steps, steps.stop)], np.int64)
        epochs, positions = np.divmod(taken[:-1], mixer.sizes)
        return {
            "key": keys,
            "epochs": epochs.astype(np.uint32),
            "positions": positions.astype(np.uint32),
            "counts": np.diff(taken, axis=0).astype(np.uint32),
        }

    def _run(self, update: Update, tables: Any, state: Any, cursors: Any) -> tuple[Any, Any]:
        def step(state: Any, draws: Any) -> tuple[Any, Any]:
            batch = self._assemble(tables, *draws)
            return update(state, jax.lax.with_sharding_constraint(batch, self._placement.by_row))

        # Drawn for all steps at once: the permutation loops until it lands, which suits no scan body.
        with np.errstate(over="ignore"):  # The hash wraps around, also in its NumPy constants.
            draws = jax.vmap(self._draw)(cursors)
        if len(cursors["key"]) > 1:
            return jax.lax.scan(step, state, draws)
        # Even a scan of one step would compile to a loop.
        state, metrics = step(state, jax.tree.map(lambda rows: rows[0], draws))
        return state, jax.tree.map(lambda value: jnp.asarray(value)[None], metrics)

    def _draw(self, cursor: Any) -> tuple[Any, Any, Any]:
        mixer, size = self._data.mixer, self._data.config.batch_size
        if "draws" in cursor:
            return cursor["draws"][0], cursor["draws"][1], mixing.row_keys(cursor["key"], size, jnp)
        places = jnp.arange(size, dtype=jnp.uint32)
        if len(mixer.sizes) > 1:
            key = mixing.fold(cursor["key"], jnp.uint32(0))
            places = _permute(places, np.uint32(size), mixing.half_bits(size), key)
        ends = jnp.cumsum(cursor["counts"])
        datasets = (places[:, None] >= ends).sum(axis=1)
        sizes = jnp.array(mixer.sizes, jnp.uint32)[datasets]
        positions = cursor["positions"][datasets] + places - (ends - cursor["counts"])[datasets]
        keys = mixing.fold(
            jnp.array(mixer.keys)[datasets], cursor["epochs"][datasets] + positions // sizes
        )
        halves = jnp.array([mixing.half_bits(size) for size in mixer.sizes])[datasets]
        numbers = _permute(positions % sizes, sizes, halves, keys).astype(jnp.int32)
        return datasets, numbers, mixing.row_keys(cursor["key"], size, jnp)

    def _assemble(self, tables: Any, datasets: Any, numbers: Any, keys: Any) -> Batch:
        data, parts = self._data, []
        for number, (name, table) in enumerate(zip(data.names, tables, strict=True)):
            train = data.train[name]
            source = _DeviceSource(table, train.size, train.dataset_id, train.stride)
            rows = source.rows(*source.locate(jnp.where(datasets == number, numbers, 0)))
            rows = rows._replace(keys=keys, goal_draw=source.uniform(keys, 0))
            rows = with_goals(data.config.goal, rows, jnp)
            batch, steps = samples.build(data.config, data.codecs[name], rows, jnp)
            if self._text_encoder:
                at = batch.pop("language_instruction")
                batch["language"] = {key: values[at] for key, values in table["language"].items()}
            places = {
                part: table["firsts"][(rows.goal if part == "goal" else rows).episode, None] + at
                for part, at in steps.items()
            }
            parts.append(self._frames.fill(batch, table["frames"], places, keys))
        if len(parts) == 1:
            return parts[0]
        every = jnp.arange(len(datasets))
        return jax.tree.map(lambda *leaves: jnp.stack(leaves)[datasets, every], *parts)


def _convolves(program: Jaxpr) -> bool:
    is_here = any(step.primitive is jax.lax.conv_general_dilated_p for step in program.eqns)
    return is_here or any(map(_convolves, subjaxprs(program)))


class _DeviceSource(NamedTuple):
    """One dataset's table as a `RowSource`."""

    table: dict[str, Any]
    size: int
    dataset_id: int
    stride: Stride

    def locate(self, numbers: Any) -> tuple[Any, Any]:
        episodes = jnp.searchsorted(self.table["ends"], numbers, "right", method="scan_unrolled")
        return episodes, numbers - self.table["starts"][episodes]

    def rows(self, episodes: Any, steps: Any) -> SampleRows:
        firsts = self.table["firsts"][episodes]

        def read(key: str, at: Any) -> Any:
            values = self.table["columns"][key][firsts[:, None] + at]
            return values.reshape(*at.shape, -1).astype(jnp.float32)

        last, last_action, terminal = (
            self.table[key][episodes] for key in ("last", "last_action", "terminal")
        )
        return SampleRows(
            read, steps, last, last_action, terminal, None, episodes, self, stride=self.stride
        )

    def uniform(self, keys: Any, draw: int) -> Any:
        return mixing.uniform(keys, [draw], jnp)

    def other_keys(self, keys: Any) -> Any:
        return mixing.other_keys(keys, jnp)

    def anywhere(self, keys: Any) -> tuple[Any, Any]:
        return self.locate(mixing.below(keys, self.size, jnp).astype(jnp.int32))

    def episode_ids(self, episodes: Any) -> Any:
        return self.table["ids"][episodes]

    def stored_steps(self, episodes: Any, steps: Any) -> Any:
        return self.table["stored_steps"][self.table["firsts"][episodes] + steps]

    def texts(self, key: str | None, episodes: Any, steps: Any) -> Any:
        """As rows of the table's `language`."""
        return self.table["instructions"][self.table["firsts"][episodes] + steps]

    def values(self, key: str, episodes: Any, steps: Any) -> Any:
        return self.table["columns"][key][self.table["firsts"][episodes] + steps]


def _permute(values: Any, size: Any, half: Any, key: Any) -> Any:
    return jax.lax.while_loop(
        lambda values: (values >= size).any(),
        lambda values: jnp.where(values >= size, mixing.feistel(values, half, key), values),
        mixing.feistel(values, half, key),
    )


def _emit_batch(state: None, batch: Batch) -> tuple[None, Batch]:
    return state, batch
