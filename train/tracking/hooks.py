"""Where a user's own environment, randomisation and callbacks join a tracking run.

Each is registered under a name, its kind, with a frozen dataclass of its settings. A run saves the
kind and the settings, never a path to code. docs/tracking-parts.md has an example of each.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from trackway.errors import TrackwayError
from trackway.registry import Registered, Registry

T = TypeVar("T", bound=Callable[..., Any])


class Environment(Protocol):
    """What training and evaluation ask of an environment. `TrackingEnv` is one to inherit from.

    Every method is a pure JAX function of one episode, and is run under `jax.vmap`.
    """

    config: Any  # the run's `env` settings
    body: Any
    randomization: "Randomization"
    control_seconds: float

    def start(self, clips: Any, clip: Any, frame: Any) -> Any:
        """The `Episode` that lies exactly on a frame of a clip, as evaluation begins."""

    def reset(self, clips: Any, key: Any, factors: dict[str, Any]) -> Any:
        """A new `Episode` to learn from, which keeps the randomisation's `factors`."""

    def frame(self, clips: Any, episode: Any) -> Any:
        """The frame of its clip that the episode has reached."""

    def observe(self, clips: Any, episode: Any) -> dict[str, Any]:
        """The vectors `proprioception`, which the decoder sees, and `reference`."""

    def step(self, clips: Any, episode: Any, action: Any) -> tuple[Any, Any]:
        """The next `Episode` and its `Outcome`, after an action within ±1."""


class Randomization(Protocol):
    """Gives each environment its own physics. Its factors are float32 arrays, by name."""

    def draw(self, key: Any) -> dict[str, Any]:
        """One environment's factors, which it keeps for the whole run."""

    def nominal(self) -> dict[str, Any]:
        """The factors that evaluation uses, with the same names and shapes."""

    def apply(self, model: Any, factors: dict[str, Any]) -> Any:
        """The `mjx.Model` that these factors make of `model`."""


class PlayedClip(NamedTuple):
    """A held-out clip as the policy played it, with a row for each of its T actions."""

    name: str
    poses: np.ndarray  # [T, nq], after each action
    target_poses: np.ndarray  # [T, nq], the reference at those moments
    rewards: np.ndarray  # [T]


class Evaluation(NamedTuple):
    """What a callback is told of an evaluation."""

    step: int | None  # None outside training
    policy: Any  # as `trackway.load_policy` gives it
    scores: Mapping[str, Any]  # as in eval.json
    clips: list[PlayedClip]
    seconds: float  # between two actions
    body: Any  # whose `model` is the MuJoCo model
    folder: Path  # the run's


class Callback:
    """Watches a run, in its first process alone. A subclass overrides either method, or both."""

    def on_log(self, step: int, metrics: Mapping[str, float]) -> None:
        """Called with whatever the run logs, the scores of evaluations included."""

    def on_evaluation(self, evaluation: Evaluation) -> list[str] | None:
        """Called after each evaluation. Returns the names of any files that it left in the folder."""
        return None


@dataclass(frozen=True, eq=False)
class _Hooks(Registry):
    def lookup(self, kind: Any) -> Registered:
        if isinstance(kind, str) and kind in self:
            return super().lookup(kind)
        raise TrackwayError(
            f"There is no {self.noun} {kind!r}. Known: {', '.join(map(repr, self)) or 'none'}. "
            f"If it is your own, call {__name__}.register_{self.noun} first: in your config file, "
            "in your program, or in a file given as --plugin."
        )

    def add_builtin(self, kind: str, config_class: type, build: Callable[..., Any]) -> None:
        """Its settings have their own `kind`, so they are kept as they are."""
        self._kinds[kind] = Registered(config_class, build)


def _import_builtins() -> None:
    from train.tracking import config  # noqa: F401


ENVIRONMENTS = _Hooks("environment", "tracking", _import_builtins)
RANDOMIZATIONS = _Hooks("randomization", "factors", _import_builtins)
CALLBACKS = _Hooks("callback", "", _import_builtins)


def register_environment(kind: str, config_class: type) -> Callable[[T], T]:
    """Make a class the environment that `env.variant.kind` names.

    Args:
        kind: Its name in configs.
        config_class: A frozen dataclass of its settings, which it finds in `config.variant`.

    Returns:
        A decorator for `build(config, body)`, which gives an `Environment` from the run's `env`
        settings and its `Body`. A subclass of `TrackingEnv` is such a builder.
    """
    return ENVIRONMENTS.register(kind, config_class)


def register_randomization(kind: str, config_class: type) -> Callable[[T], T]:
    """Make a class the randomisation that `env.randomization.kind` names.

    Args:
        kind: Its name in configs.
        config_class: A frozen dataclass of its settings.

    Returns:
        A decorator for `build(config, body)`, which gives a `Randomization` from those settings
        and the run's `Body`.
    """
    return RANDOMIZATIONS.register(kind, config_class)


def register_callback(kind: str, config_class: type) -> Callable[[T], T]:
    """Make a class a callback that the list `callbacks` may name.

    Args:
        kind: Its name in configs.
        config_class: A frozen dataclass of its settings.

    Returns:
        A decorator for `build(config)`, which gives a `Callback` from those settings.
    """
    return CALLBACKS.register(kind, config_class)
