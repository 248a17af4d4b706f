"""What a network's builder is told of the data."""

from typing import Protocol

from trackway.data.fields.structure import BatchSpec


class NetworkSpec(Protocol):
    """The part of a `PolicySpec` that sizes a network."""

    @property
    def structure(self) -> BatchSpec: ...

    @property
    def scales(self) -> tuple[int, ...]: ...

    @property
    def action_shape(self) -> tuple[int, int]:
        """(T, A): the steps of a chunk, and the width of an action."""

    @property
    def denoising_steps(self) -> int | None:
        """How many steps to sample in, if not in as many as training used."""
