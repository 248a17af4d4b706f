"""The `device` feed: columns live on the accelerator, and many updates run in one compiled call."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trackway.data import mixing, samples
from trackway.data.indexed import IndexedData
from trackway.data.samples import Batch, Drawn
from trackway.errors import TrackwayError
from train.common.sharding import Placement

# (state, batch) -> (state, metrics)
Update = Callable[[Any, Batch], tuple[Any, Any]]


class DeviceFeed:
    """Gives the batches of `data.batch`, row for row, computed in float32 and int32."""

    def __init__(self, data: IndexedData, placement: Placement | None = None) -> None:
        if data.config.images or data.config.language:
            raise TrackwayError(
                "The `device` feed holds numbers only. Drop `images` and `language`."
            )
        self._data, self._placement = data, placement or Placement()
        self._placement.check_batch_size(data.config.batch_size)
        self._tables = self._placement.replicate([self._table(name) for name in data.names])
        self._scan = jax.jit(self._run, static_argnums=0)

    def scan(self, update: Update, state: Any, start_step: int, count: int) -> tuple[Any, Any]:
        """Run `count` updates from `start_step`. Return the state and each step's metrics.

        Each new `update` function or `count` compiles once.
        """
        return self._scan(update, self._tables, state, self._cursors(start_step, count))

    def batch(self, step: int) -> Batch:
        return jax.tree.map(lambda leaf: leaf[0], self.scan(_emit_batch, None, step, 1)[1])

    def _table(self, name: str) -> dict[str, Any]:
        train, layout = self._data.train[name], self._data.structure.layouts[name]
        lengths = train.source.lengths
        if lengths.sum() >= 1 << 30:
            raise TrackwayError(
                f"Dataset '{name}' is too large for the `device` feed. Use `indexed`."
            )
        keys = {slot.key for slot in (*layout.state.values(), *layout.action.values())}
        keys |= {"reward"} if self._data.config.transitions else set()
        keys |= {layout.action_mask} if layout.action_mask else set()
        episodes = np.repeat(np.arange(len(lengths)), lengths)
        firsts = np.cumsum(lengths) - lengths
        steps = np.arange(len(episodes)) - firsts[episodes]
        columns = {
            key: train.source.numbers(key, episodes, steps[:, None])[:, 0] for key in sorted(keys)
        }
        for key, values in columns.items():
            rounding, spread = np.abs(values - values.astype(np.float32)).max(0), np.ptp(values, 0)
            if ((spread > 0) & (rounding > 0.01 * spread)).any():
                raise TrackwayError(
                    f"Dataset '{name}': float32 cannot resolve how {key} varies around its large "
                    "offset. Use the `indexed` feed, or remove the offset with `transform`."
                )
        integers = {
            "firsts": firsts,
            "starts": train.starts,
            "ends": train.ends,
            "last": train.last,
            "last_action": train.last_action,
            "ids": train.source.ids,
            "stored_steps": train.source.stored_steps(episodes, steps),
        }
        table = {key: values.astype(np.int32) for key, values in integers.items()}
        floats = {key: values.astype(np.float32) for key, values in columns.items()}
        return table | {"terminal": train.terminal, "columns": floats}

    def _cursors(self, start_step: int, count: int) -> dict[str, np.ndarray]:
        """Where each step stands in each dataset. Sample counts outgrow the devices' 32 bits."""
        mixer, size = self._data.mixer, self._data.config.batch_size
        steps = range(start_step, start_step + count)
        taken = np.array([mixer.counts(step * size) for step in (*steps, steps.stop)], np.int64)
        epochs, positions = np.divmod(taken[:-1], mixer.sizes)
        return {
            "key": np.array([mixer.step_key(step) for step in steps]),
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
        return jax.lax.scan(step, state, draws)

    def _draw(self, cursor: Any) -> tuple[Any, Any, Any]:
        mixer, size = self._data.mixer, self._data.config.batch_size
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
            own = jnp.where(datasets == number, numbers, 0)
            episodes = jnp.searchsorted(table["ends"], own, side="right", method="scan_unrolled")
            steps, firsts = own - table["starts"][episodes], table["firsts"][episodes]
            drawn = Drawn(
                functools.partial(_read, table["columns"], firsts),
                steps,
                table["last"][episodes],
                table["last_action"][episodes],
                table["terminal"][episodes],
                mixing.uniform(keys, [0], jnp),
            )
            part, _ = samples.build(data.config, data.codecs[name], drawn, jnp)
            part["dataset_id"] = jnp.full_like(steps, data.config.dataset_id(name))
            part["episode_id"] = table["ids"][episodes]
            part["step_id"] = table["stored_steps"][firsts + steps]
            if data.config.goal:
                part["goal"]["step_id"] = table["stored_steps"][firsts + part["goal"]["step_id"]]
            parts.append(part)
        if len(parts) == 1:
            return parts[0]
        rows = jnp.arange(len(datasets))
        return jax.tree.map(lambda *leaves: jnp.stack(leaves)[datasets, rows], *parts)


def _read(columns: Any, firsts: Any, key: str, steps: Any) -> Any:
    return columns[key][firsts[:, None] + steps]


def _permute(values: Any, size: Any, half: Any, key: Any) -> Any:
    return jax.lax.while_loop(
        lambda values: (values >= size).any(),
        lambda values: jnp.where(values >= size, mixing.feistel(values, half, key), values),
        mixing.feistel(values, half, key),
    )


def _emit_batch(state: None, batch: Batch) -> tuple[None, Batch]:
    return state, batch
