"""How a server reads requests, and what it may answer."""

from dataclasses import dataclass, field
from typing import Annotated, Any

import pydantic
from pydantic import Field, PositiveInt

from trackway.config import Config

# A list on the command line arrives as words.
Limit = Annotated[
    float | None, pydantic.BeforeValidator(lambda word: None if word == "null" else word)
]


@dataclass(frozen=True)
class RequestField(Config):
    """Where a request holds one of the policy's fields, and in what form. A key alone may stand for it.

    Attributes:
        key: Its key, with `/` between the parts of a nested one. Several are joined, in order.
        channels_first: The frame is [3, H, W].
        rotated: The frame is turned by 180° from the dataset's.
        padded: The frame has black bars, as from openpi's `resize_with_pad`, and the dataset's have
            none. It is cropped at the centre, to their shape.
    """

    key: Annotated[tuple[str, ...], Field(min_length=1)]
    channels_first: bool = False
    rotated: bool = False
    padded: bool = False

    @pydantic.model_validator(mode="before")
    @classmethod
    def _from_keys(cls, values: Any) -> Any:
        values = values if isinstance(values, dict) else {"key": values}
        keys = values.get("key")
        return values | {"key": keys.split(",")} if isinstance(keys, str) else values


@dataclass(frozen=True)
class Limits(Config):
    """The least and the greatest command, in the dataset's units: one for all columns, or one each.

    None leaves a column free.
    """

    low: tuple[Limit, ...] = (None,)
    high: tuple[Limit, ...] = (None,)


@dataclass(frozen=True)
class ServeConfig(Config):
    """A server's settings.

    Attributes:
        fields: For each field of the policy that a request names otherwise, where to find it.
        default_prompt: The instruction of a request that has none.
        chunk_length: How many of a chunk's actions to send. By default all.
        limits: Commands are clipped to these.
        metadata: Further entries to announce, such as ALOHA's `reset_pose`.
        execution: Changes to the run's `execution` settings.
        max_message_bytes: A larger message ends its connection.
        max_clients: Further connections are refused.
    """

    fields: dict[str, RequestField] = field(default_factory=dict)
    default_prompt: str | None = None
    chunk_length: PositiveInt | None = None
    limits: Limits = field(default_factory=Limits)
    metadata: dict[str, Any] = field(default_factory=dict)
    execution: dict[str, Any] = field(default_factory=dict)
    max_message_bytes: PositiveInt = 32 << 20
    max_clients: PositiveInt = 32
