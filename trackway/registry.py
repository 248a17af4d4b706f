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
    """Make a Flax module the image encoder that `network.encoder.kind` names.

    Args:
        kind: Its name in configs and checkpoints.
        config_class: A frozen dataclass of its settings, all of which JSON can hold.

    Returns:
        A decorator for a module with the attributes `config` and `dtype`. The module maps
        frames [N, H, W, C], from 0 to 255, to features [N, F].

    Example:
        >>> import dataclasses, flax.linen as nn, trackway
        >>> @dataclasses.dataclass(frozen=True)
        ... class ColourConfig:
        ...     width: int = 8
        >>> @trackway.register_encoder("colour", ColourConfig)
        ... class MeanColour(nn.Module):
        ...     config: ColourConfig
        ...     dtype: object
        ...     @nn.compact
        ...     def __call__(self, frames):
        ...         return nn.Dense(self.config.width)(frames.mean(axis=(1, 2)) / 255)
    """
    return ENCODERS.register(kind, config_class)


def register_head(kind: str, config_class: type) -> Callable[[T], T]:
    """Make a Flax module the action head that `network.head.kind` names.

    Args:
        kind: Its name in configs and checkpoints.
        config_class: A frozen dataclass of its settings. If it has a true `needs_bounds`, actions
            are normalised to ±1.

    Returns:
        A decorator for a module with the attributes `config`, `shape` (T, A) and `dtype`.
        `__call__(features, keys, columns)` gives normalised actions [B, T, A] from features [B, F]
        and a uint32 key for each row. `losses(features, actions, mask, key)` gives each
        dimension's loss [B, T, A], zero where the mask is false. docs/extending.md has a whole one.
    """
    return HEADS.register(kind, config_class)


def register_network(kind: str, config_class: type) -> Callable[[T], T]:
    """Make a function the builder of the network that `network.kind` names.

    Args:
        kind: Its name in configs and checkpoints.
        config_class: A frozen dataclass of its settings.

    Returns:
        A decorator for `build(config, spec, dtype)`, which returns a Flax module. `spec` has the
        batch's `structure`, and `action_shape` (T, A). The module's `__call__(inputs, keys)` gives
        `{"action": [B, T, A]}`, normalised. For `trackway train bc`, its `loss(batch, key)` gives
        a summed loss and the number of actions in it. docs/extending.md has a whole one.
    """
    return NETWORKS.register(kind, config_class)


def register_goal_sampler(kind: str, config_class: type) -> Callable[[T], T]:
    """Make a function the goal sampler that the loader's `goal.source` names.

    Args:
        kind: Its name in configs.
        config_class: A frozen dataclass of its settings, which stand beside `source`.

    Returns:
        A decorator for `sample(config, rows, uniform, xp)`. `rows` is a `SampleRows` of B samples,
        `uniform` [B] is a draw in [0, 1) for each, and `xp` is the feed's array namespace. It
        returns the goals as rows. A step outside its episode is moved to the nearest one inside.

    Example:
        >>> import dataclasses, trackway
        >>> @dataclasses.dataclass(frozen=True)
        ... class AheadConfig:
        ...     steps: int = 10
        >>> @trackway.register_goal_sampler("ahead", AheadConfig)
        ... def ahead(config, rows, uniform, xp):
        ...     return rows._replace(step=rows.step + config.steps)
        >>> goal = {"source": "ahead", "steps": 3}
        >>> data = trackway.load({"datasets": {"demos": {"path": "data/demos"}}, "goal": goal})
        >>> data.sample("demos", episode_id=0, step_id=4)["goal"]["step_id"]
        array([7])
    """
    from trackway.data.config import GoalConfig

    return GOAL_SAMPLERS.register(kind, config_class, GoalConfig)
