"""The kinds of encoder, head, network and goal sampler, built in or a user's own.

A config or a checkpoint holds a kind's name and its settings, never a path to its code.
"""

import dataclasses
import functools
import importlib.metadata
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, NamedTuple, TypeVar

from pydantic import PlainValidator

from trackway.config import KIND_TAG, Config, parse, to_json_data, type_hints, validator_of
from trackway.errors import TrackwayError

T = TypeVar("T", bound=Callable[..., Any])

PLUGIN_GROUP = "trackway.plugins"


class Registered(NamedTuple):
    config_class: Any
    build: Callable[..., Any]


@dataclasses.dataclass(frozen=True, eq=False)
class Registry(Mapping[str, Callable[..., Any]]):
    """Each kind's builder, by name. In `Annotated[...]`, it parses a setting by the kind it names."""

    noun: str
    default: str
    import_builtins: Callable[[], object]
    key: str = "kind"  # the setting that names the kind
    _kinds: dict[str, Registered] = dataclasses.field(default_factory=dict, repr=False)

    def register(self, kind: str, config_class: type, base: type | None = None) -> Callable[[T], T]:
        """Return a decorator. `base` has the settings that every kind of this sort has."""
        if not getattr(getattr(config_class, "__dataclass_params__", None), "frozen", False):
            raise TrackwayError(
                f"The settings of the {self.noun} '{kind}' must be a class under "
                "@dataclass(frozen=True), so that they can be saved and compiled."
            )

        def decorate(build: T) -> T:
            if not _is_ours(build):
                self.import_builtins()
            # A config file or a notebook's cell may run twice, so a part may replace its namesake.
            taken = self._kinds[kind].build if kind in self._kinds else build
            if (_is_ours(taken), taken.__qualname__) != (_is_ours(build), build.__qualname__):
                raise TrackwayError(
                    f"The {self.noun} '{kind}' is already {taken.__module__}.{taken.__qualname__}. "
                    "Register yours under another name."
                )
            self._kinds[kind] = Registered(self._completed(kind, config_class, base), build)
            return build

        return decorate

    def __getitem__(self, kind: str) -> Callable[..., Any]:
        return self.lookup(kind).build

    def __contains__(self, kind: object) -> bool:
        return kind in set(iter(self))

    def __iter__(self) -> Iterator[str]:
        self.import_builtins()
        load_plugins()
        return iter(self._kinds)

    def __len__(self) -> int:
        return len(list(iter(self)))

    # `Annotated` hashes and compares its notes, which must not import JAX.
    __hash__, __eq__ = object.__hash__, object.__eq__

    def lookup(self, kind: Any) -> Registered:
        for load in (self.import_builtins, load_plugins):
            if isinstance(kind, str) and kind not in self._kinds:
                load()
        if not isinstance(kind, str) or kind not in self._kinds:
            register = f"trackway.register_{self.noun.replace(' ', '_')}"
            raise TrackwayError(
                f"There is no {self.noun} {kind!r}. Known: {', '.join(map(repr, self))}. "
                f"If it is your own, call {register} first: in your config file, in your program, "
                f"in a file given as --plugin, or through a `{PLUGIN_GROUP}` entry point."
            )
        return self._kinds[kind]

    def config_classes(self) -> list[Any]:
        return list(dict.fromkeys(self._kinds[kind].config_class for kind in self))

    def parse(self, values: Any) -> Any:
        """A kind's settings, from a mapping or from the kind's name alone."""
        if not isinstance(values, Mapping):
            values = {self.key: values}
        kind = values.get(self.key, self.default)
        return validator_of(self.lookup(kind).config_class).validate_python(
            {**values, self.key: kind}
        )

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        return handler.generate_schema(Annotated[Any, PlainValidator(self.parse)])

    def _completed(self, kind: str, config_class: type, base: type | None) -> type:
        """A user's dataclass, with the kind's name and the shared settings added to it."""
        if _is_ours(config_class):
            return config_class
        base = base or Config
        names = {field.name for field in dataclasses.fields(config_class)}
        shared = {
            field.name: (type_hints(base)[field.name], field.default)
            for field in getattr(base, "__dataclass_fields__", {}).values()
            if field.name not in names
        }
        completed = dataclasses.make_dataclass(
            config_class.__name__,
            [
                (name, annotation, dataclasses.field(default=default, kw_only=True))
                for name, (annotation, default) in (shared | {self.key: (str, kind)}).items()
            ],
            bases=(config_class,) if issubclass(config_class, base) else (config_class, base),
            namespace={"__reduce__": lambda config: (_unpickle, (self.noun, to_json_data(config)))},
            frozen=True,
        )
        # A policy's network is a static argument of `jit`, and a setting may be a list.
        completed.__hash__ = lambda config: hash(repr(to_json_data(config)))  # type: ignore[method-assign, assignment, misc]
        # A config may hold an instance of the user's own class, which must not lose its kind.
        # One of a class with several kinds gets a name that is none, and so is refused.
        kinds = [
            k for k, entry in self._kinds.items() if config_class in entry.config_class.__bases__
        ]
        if self.key not in names:
            setattr(config_class, KIND_TAG, {self.key: " or ".join(sorted({*kinds, kind}))})
        # Now, while a config file's own names can still be looked up.
        type_hints(completed), validator_of(completed)
        return completed


def _is_ours(part: Any) -> bool:
    return part.__module__.startswith("trackway.")


def _import_networks() -> None:
    from trackway.policies.networks import (  # noqa: F401
        cloning,
        gciql,
        hierarchy,
        intention,
        planner,
    )


def _import_encoders() -> None:
    from trackway.policies.networks import encoders, pretrained_encoders  # noqa: F401


def _import_heads() -> None:
    from trackway.policies.networks import heads  # noqa: F401


def _import_goal_samplers() -> None:
    from trackway.data.sampling import goals  # noqa: F401


ENCODERS = Registry("encoder", "conv", _import_encoders)
HEADS = Registry("head", "l2", _import_heads)
NETWORKS = Registry("network", "bc", _import_networks)
GOAL_SAMPLERS = Registry("goal sampler", "future", _import_goal_samplers, key="source")


def _unpickle(noun: str, values: Mapping[str, Any]) -> Any:
    """A PyTorch worker gets a loader's config by pickle, which cannot name a class made here."""
    registry = next(r for r in (ENCODERS, HEADS, NETWORKS, GOAL_SAMPLERS) if r.noun == noun)
    return parse(registry.lookup(values[registry.key]).config_class, values)


@functools.cache
def load_plugins() -> None:
    """Import the modules that installed packages list under `trackway.plugins`."""
    for entry in importlib.metadata.entry_points(group=PLUGIN_GROUP):
        try:
            entry.load()
        except Exception as error:
            raise TrackwayError(
                f"The plugin '{entry.name}' ({entry.value}) cannot be imported: "
                f"{type(error).__name__}: {error}. Repair or uninstall its package."
            ) from error


def register_encoder(kind: str, config_class: type) -> Callable[[T], T]:
    """Register a Flax module as an image encoder, which `network.encoder.kind` can then name.

    Args:
        kind: Its name in configs and checkpoints.
        config_class: A frozen dataclass of its settings. JSON must be able to hold them.

    Returns:
        A decorator for a module with the attributes `config` and `dtype`. The module maps frames
        `[N, H, W, C]`, with values from 0 to 255, to features `[N, F]`.

    Examples:
        >>> import dataclasses, flax.linen as nn, jax, numpy as np, trackway
        >>> @dataclasses.dataclass(frozen=True)
        ... class ColourConfig:
        ...     width: int = 8
        >>> @trackway.register_encoder("colour", ColourConfig)
        ... class MeanColour(nn.Module):
        ...     config: ColourConfig
        ...     dtype: object
        ...
        ...     @nn.compact
        ...     def __call__(self, frames):
        ...         return nn.Dense(self.config.width)(frames.mean(axis=(1, 2)) / 255)
        >>> encoder = MeanColour(ColourConfig(), np.float32)
        >>> encoder.init_with_output(jax.random.key(0), np.zeros((5, 32, 32, 3)))[0].shape
        (5, 8)
    """
    return ENCODERS.register(kind, config_class)


def register_head(kind: str, config_class: type) -> Callable[[T], T]:
    """Register a Flax module as an action head, which `network.head.kind` can then name.

    Args:
        kind: Its name in configs and checkpoints.
        config_class: A frozen dataclass of its settings. If it has a true `needs_bounds`, actions
            are normalised to ±1.

    Returns:
        A decorator for a module with the attributes `config`, `shape` and `dtype`. `shape` is a
        chunk's `(T, A)`. The module has two methods:

        - `__call__(features, keys, columns)` maps features `[B, F]` to normalised actions
          `[B, T, A]`. `keys` has a uint32 for each row, from which to draw noise. `columns` marks
          the action columns that the robot has.
        - `losses(features, actions, mask, key)` gives each dimension's loss `[B, T, A]`. It must be
          zero where the mask is false.

    Examples:
        >>> import dataclasses, flax.linen as nn, jax, jax.numpy as jnp, trackway
        >>> @dataclasses.dataclass(frozen=True)
        ... class PowerConfig:
        ...     power: float = 1.5
        >>> @trackway.register_head("power", PowerConfig)
        ... class PowerHead(nn.Module):
        ...     config: PowerConfig
        ...     shape: tuple[int, int]
        ...     dtype: object
        ...
        ...     @nn.compact
        ...     def __call__(self, features, keys=None, columns=True):
        ...         return nn.DenseGeneral(self.shape)(features)
        ...
        ...     def losses(self, features, actions, mask, key):
        ...         errors = jnp.where(mask, self(features) - actions, 0)
        ...         return jnp.abs(errors) ** self.config.power
        >>> head = PowerHead(PowerConfig(), (4, 2), jnp.float32)
        >>> inputs = jnp.ones((5, 8)), jnp.zeros((5, 4, 2)), True, None
        >>> head.init_with_output(jax.random.key(0), *inputs, method="losses")[0].shape
        (5, 4, 2)
    """
    return HEADS.register(kind, config_class)


def register_network(kind: str, config_class: type) -> Callable[[T], T]:
    """Register a function that builds a whole network, which `network.kind` can then name.

    Args:
        kind: Its name in configs and checkpoints.
        config_class: A frozen dataclass of its settings.

    Returns:
        A decorator for `build(config, spec, dtype)`, which returns a Flax module. `spec.structure`
        has the widths of a batch's fields, and `spec.action_shape` is a chunk's `(T, A)`. The
        module has two methods:

        - `__call__(inputs, keys)` maps a batch's `observation` and any `goal` to a dict. Its
          `action` is normalised, and `[B, T, A]`.
        - `loss(batch, key)` gives a summed loss, and the number of actions in that sum.
          `trackway train bc` needs it.

    Examples:
        >>> import dataclasses, flax.linen as nn, jax, jax.numpy as jnp, trackway
        >>> @dataclasses.dataclass(frozen=True)
        ... class AffineConfig:
        ...     use_bias: bool = True
        >>> class Affine(nn.Module):
        ...     config: AffineConfig
        ...     shape: tuple[int, int]
        ...
        ...     @nn.compact
        ...     def __call__(self, inputs, keys):
        ...         layer = nn.DenseGeneral(self.shape, use_bias=self.config.use_bias)
        ...         return {"action": layer(inputs["observation"]["state"][:, -1])}
        ...
        ...     def loss(self, batch, key):
        ...         mask = batch["action_mask"]
        ...         errors = jnp.where(mask, self(batch, None)["action"] - batch["action"], 0)
        ...         return jnp.square(errors).sum(), mask.any(axis=-1).sum()
        >>> @trackway.register_network("affine", AffineConfig)
        ... def build_affine(config, spec, dtype):
        ...     return Affine(config, spec.action_shape)
        >>> batch = trackway.load({"datasets": {"demos": {"path": "data/demos"}}}).batch(0)
        >>> network, key = Affine(AffineConfig(), (1, 2)), jax.random.key(0)
        >>> (loss, count), weights = network.init_with_output(key, batch, None, method="loss")
        >>> loss.shape, int(count)
        ((), 256)
    """
    return NETWORKS.register(kind, config_class)


def register_goal_sampler(kind: str, config_class: type) -> Callable[[T], T]:
    """Register a function that draws goals, which the loader's `goal.source` can then name.

    Args:
        kind: Its name in configs.
        config_class: A frozen dataclass of its settings. In a config they stand beside `source`.

    Returns:
        A decorator for `sample(config, rows, uniform, xp)`, which returns the goals as
        `SampleRows`. A step outside its episode is moved to the nearest one inside. The function
        gets:

        - `config`: its settings.
        - `rows`: the B samples, as `SampleRows`.
        - `uniform`: a draw `[B]` from 0 up to 1.
        - `xp`: the feed's array namespace, such as NumPy or `jax.numpy`.

    Examples:
        >>> import dataclasses, trackway
        >>> @dataclasses.dataclass(frozen=True)
        ... class AheadConfig:
        ...     steps: int = 10
        >>> @trackway.register_goal_sampler("ahead", AheadConfig)
        ... def ahead(config, rows, uniform, xp):
        ...     return rows._replace(step=rows.step + config.steps)
        >>> goal = {"source": "ahead", "steps": 3}
        >>> data = trackway.load({"datasets": {"demos": {"path": "data/demos"}}, "goal": goal})
        >>> data.sample("demos", episode_id=0, step_id=4)["goal"]["step_id"].tolist()
        [7]
    """
    from trackway.data.config import GoalConfig

    return GOAL_SAMPLERS.register(kind, config_class, GoalConfig)
