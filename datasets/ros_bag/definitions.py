"""Decodes a topic's messages, by the definition in the bag, the user's, or the stock one."""

import functools
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from rosbags.interfaces import Nodetype
from rosbags.serde import SerdeError
from rosbags.typesys import (
    Stores,
    TypesysError,
    get_types_from_idl,
    get_types_from_msg,
    get_typestore,
)
from rosbags.typesys.store import Typestore

from pipelines.sources import BadSource
from pipelines.sources.listing import absolute
from pipelines.sources.outcomes import IncompleteRequest

from .part import Topic

_IDL_SEPARATOR = "=" * 80 + "\nIDL: "
_REGISTERING = threading.Lock()  # The library builds every store's classes under one module name.


class Decoder:
    """The library's decoder for one topic. `definitions` are the user's .msg files or folders."""

    def __init__(self, topic: Topic, definitions: Sequence[str]) -> None:
        self.topic, self.is_ros1 = topic, topic.encoding == "ros1"
        if topic.encoding not in ("ros1", "cdr"):
            raise BadSource(
                f"{topic.name} is encoded as {topic.encoding}, and only ROS messages can be read. "
                "Choose another topic"
            )
        files = _definition_files(definitions)  # A wrong path is refused, even if none is needed.
        texts = () if topic.definition else tuple(_read_definitions(files, topic.type))
        try:
            with _REGISTERING:
                self._store = _store(topic._replace(name=""), texts)
        except KeyError as error:
            raise BadSource(
                f"{topic.name} needs the definition of {error.args[0]}, which the bag lacks. "
                "Give its .msg file, or a folder that holds it, with --config.options.definitions=PATH"
            ) from None
        except TypesysError as error:
            raise BadSource(
                f"The definition of {topic.type} cannot be parsed ({str(error)[:200]}). "
                f"Correct it, or choose another topic than {topic.name}"
            ) from None

    def fields(self, kind: str) -> Sequence[tuple[str, Any]]:
        return self._store.fielddefs[kind][1]

    @property
    def has_header(self) -> bool:
        return [kind for _, kind in self.fields(self.topic.type)[:1]] == [
            (Nodetype.NAME, "std_msgs/msg/Header")
        ]

    def decode(self, data: bytes) -> Any:
        decode = self._store.deserialize_ros1 if self.is_ros1 else self._store.deserialize_cdr
        try:
            return decode(memoryview(data), self.topic.type)
        except (SerdeError, IndexError, AssertionError) as error:
            raise BadSource(
                f"A message of {self.topic.name} does not fit the definition of {self.topic.type} "
                f"({error}). Repair the bag, or give the right .msg file if the bag has none"
            ) from None


@functools.lru_cache(256)
def _store(topic: Topic, texts: tuple[tuple[str, str], ...]) -> Typestore:
    """One for each type, so that a type that cannot be parsed spoils no other topic."""
    known: dict[str, Any] = {}
    if topic.is_idl and topic.definition:
        first, *others = topic.definition.split(_IDL_SEPARATOR)
        for text in [other.partition("\n")[2] for other in others] or [first]:
            known |= get_types_from_idl(text)
    elif topic.definition:
        known = get_types_from_msg(topic.definition, topic.type)
    store, written = get_typestore(Stores.EMPTY), dict(texts)
    needed: dict[str, Any] = {}
    pending = [topic.type]
    while pending:
        if (kind := pending.pop()) in needed or kind in store.fielddefs:
            continue
        if kind not in known and kind in written:
            known |= get_types_from_msg(written[kind], kind)
        # Later releases than Humble put definitions into their bags.
        stock = Stores.ROS1_NOETIC if topic.encoding == "ros1" else Stores.ROS2_HUMBLE
        needed[kind] = known.get(kind) or get_typestore(stock).fielddefs[kind]
        for _, (node, detail) in needed[kind][1]:
            if node in (Nodetype.ARRAY, Nodetype.SEQUENCE):
                node, detail = detail[0]
            if node == Nodetype.NAME:
                pending.append(detail)
    store.register(needed)
    return store


def _definition_files(locations: Sequence[str]) -> list[tuple[Any, bool]]:
    """Each .msg file, and whether it was named itself."""
    listed = []
    for location in locations:
        path: Any = absolute(location)
        files = sorted(path.rglob("*.msg"), key=str) if path.is_dir() else [path]
        if not files or not path.exists():
            raise IncompleteRequest(f"`definitions` names {path}, where there is no .msg file.")
        listed += [(file, file == path) for file in files]
    return listed


def _read_definitions(files: Sequence[tuple[Any, bool]], kind: str) -> Iterator[tuple[str, str]]:
    """Types and their texts. A file outside any PACKAGE/msg is taken for the package of `kind`."""
    for file, is_named in files:
        text = file.read_text("utf-8")
        if file.parent.name == "msg":
            yield f"{file.parent.parent.name}/msg/{file.stem}", text
        if file.parent.name != "msg" or is_named:
            yield f"{kind.split('/')[0]}/msg/{file.stem}", text
