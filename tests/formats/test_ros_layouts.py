"""Numbers are taken from a message's bytes by offset. They must be those that the library wrote."""

import importlib
import itertools

import numpy as np
import pytest
from rosbags.interfaces import Nodetype

from tests.support.bags import ros_format, serialize, typestore

PACKAGES = ("geometry_msgs", "nav_msgs", "sensor_msgs", "std_msgs", "tf2_msgs", "lab")
NO_MEASUREMENTS = ("/Header", "/Time", "/Duration", "/MultiArrayLayout")


def fill(store, node, counter, numbers):
    """Values for `serialize`, with texts and lists of all lengths. `numbers` gets those stored."""
    kind, detail = node
    if kind == Nodetype.NAME:
        numbers = [] if detail.endswith(NO_MEASUREMENTS) else numbers
        fields = [f for f in store.fielddefs[detail][1] if not f[0].startswith("structure_needs")]
        return {name: fill(store, inner, counter, numbers) for name, inner in fields}
    if kind != Nodetype.BASE:
        length = detail[1] if kind == Nodetype.ARRAY else next(counter) % 4
        return [fill(store, detail[0], counter, numbers) for _ in range(length)]
    number = next(counter)
    if detail[0] == "string":
        return str(number) + "x" * (number % 8)
    numbers.append(bool(number % 2) if detail[0] == "bool" else number % 100)
    return numbers[-1]


@pytest.mark.long
@pytest.mark.parametrize("encoding", ["ros1", "cdr", "big-endian cdr"])
def test_every_number_of_every_stock_message_is_found(encoding):
    package = ros_format().reader.__module__.rpartition(".")[0]
    layouts, part = (importlib.import_module(f"{package}.{name}") for name in ("layouts", "part"))
    store = typestore(is_ros1 := encoding == "ros1")
    kinds = [kind for kind in store.fielddefs if kind.startswith(PACKAGES) and "Goal" not in kind]
    assert len(kinds) > 80
    for kind in kinds:
        text = (
            store.generate_msgdef(kind, 2 - is_ros1)[0] if kind.startswith(("lab", "tf2")) else ""
        )
        decoder = layouts.Decoder(part.Topic("/a", kind, encoding.split()[-1], text, False), ())
        for first in range(4):
            numbers = []
            values = fill(store, (Nodetype.NAME, kind), itertools.count(first), numbers)
            options = {"little_endian": False} if encoding.startswith("big") else {}
            data = serialize(kind, values, is_ros1, **options)
            layout = layouts.Layout(decoder, data, -1)
            [found] = layout.read(np.frombuffer(data, np.uint8)[None], tuple(layout.values))
            assert found.tolist() == numbers, kind
