"""The messages, against openpi's own codec, and under seeded fuzzing."""

import contextlib
import pickle
import random
import tracemalloc

import msgpack
import numpy as np
import pytest
from openpi_client import msgpack_numpy

from tests.support import assert_same, smooth_frames
from trackway import TrackwayError
from trackway.config import parse
from trackway.serving.config import ServeConfig
from trackway.serving.protocol import pack, unpack
from trackway.serving.session import Session

MESSAGE = {
    "state": np.arange(6, dtype=">f8").reshape(2, 3).T,
    "images": {"top": np.zeros((2, 2, 3), np.uint8), "none": np.zeros((0, 3), np.int16)},
    "scalars": [np.float32(0.5), np.int64(3), np.bool_(True), 1.5, 2],
    "prompt": "öffne",
    "words": np.array(["ab", "c"]),
}


def array(dtype="<f4", shape=(1,), data=b"\0" * 4):
    return msgpack.packb(
        {"x": {b"__ndarray__": True, b"data": data, b"dtype": dtype, b"shape": shape}}
    )


def test_messages_are_openpis_byte_for_byte():
    assert pack(MESSAGE) == msgpack_numpy.packb(MESSAGE)
    decoded = unpack(msgpack_numpy.packb(MESSAGE))
    assert_same(decoded, MESSAGE)
    assert [type(value) for value in decoded["scalars"]] == [
        type(value) for value in MESSAGE["scalars"]
    ]


@pytest.mark.parametrize("value", [np.array([None]), np.zeros(1, complex), {1}])
def test_what_openpi_cannot_carry_is_not_packed(value):
    with pytest.raises(TrackwayError, match="cannot hold"):
        pack({"x": value})


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (b"", "cannot be decoded"),
        (pickle.dumps({"state": 1}), "cannot be decoded"),
        (msgpack.packb([1]), "no map"),
        (msgpack.packb({1: 1}), "cannot be decoded"),
        (msgpack.packb({"x": {b"data": 1}}), "'x' has keys that are bytes"),
        (msgpack.packb({"x": msgpack.ExtType(1, b"")}), "'x' is a msgpack extension"),
        (b"\x81\xa1x" + b"\x91" * 900 + b"\0", "'x' is nested"),
        (b"\x81\xa1x" + b"\x91" * 9000 + b"\0", "cannot be decoded"),
        (array("|O", data=b"\0" * 8), "'x' is no valid array: its dtype"),
        (array("f4,f4", data=b"\0" * 8), "its dtype"),
        (array(shape=[-1]), "its shape"),
        (array(shape=[1] * 70), "its shape"),
        (array(shape=[1 << 40]), "not the bytes"),
        (array(shape=[0, 1 << 63], data=b""), "no valid array"),
        (array("<U1", data=b"\xff" * 4), "no valid array"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_message_is_refused(message, cause):
    with pytest.raises(TrackwayError, match=cause):
        unpack(message)


def test_a_small_message_cannot_grow_into_a_large_one():
    message = msgpack.packb({"x": [[{}] * 2000] * 2000})  # 4 MB, and 290 MB as dicts
    tracemalloc.start()
    with pytest.raises(TrackwayError, match="more than 65536 entries"):
        unpack(message)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10e6


def test_damaged_bytes_decode_or_are_refused():
    rng, sound, decoded = random.Random(0), pack(MESSAGE), 0
    for _ in range(20_000):
        message = bytearray(sound)
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(message))
            message[at : at + rng.choice([0, 1, 1, 1, 5])] = rng.randbytes(
                rng.choice([0, 1, 1, 1, 5])
            )
        with contextlib.suppress(TrackwayError):
            decoded += bool(unpack(bytes(message)))
    assert 500 < decoded < 15_000


def any_value(rng, depth=0):
    kind = rng.randrange(5 if depth < 2 else 3)
    if kind == 0:
        return rng.choice(
            [None, True, -1, 3, 2**64 - 1, 1e308, float("nan"), "", "go", b"\xff", np.uint8(2)]
        )
    if kind < 3:
        shape = [rng.choice([0, 1, 1, 2, 3, 3, 4, 9]) for _ in range(rng.randrange(5))]
        dtype = rng.choice(["u1", "u1", "u1", "?", ">i2", "f2", "f8", "U2", "S2"])
        return np.full(shape, rng.choice([0, 1, 200])).astype(dtype)
    values = [any_value(rng, depth + 1) for _ in range(rng.randrange(4))]
    return values if kind == 3 else dict(zip(rng.sample(KEYS, 3), values, strict=False))


KEYS = [
    "state",
    "top",
    "prompt",
    "history",
    "goal",
    "real_time",
    "elapsed",
    "delay",
    "observation",
    "a",
    "b",
]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("flow", {}),
        ("goal", {"state": ["a", "b"]}),
        ("camera", {}),
        ("camera", {"top": {"key": "b", "channels_first": True, "rotated": True, "padded": True}}),
    ],
)
def test_any_request_gets_finite_actions_or_a_refusal(policy_of, kind, fields):
    rng, session = (
        random.Random(0),
        Session(policy_of(kind), parse(ServeConfig, {"fields": fields})),
    )
    frame, answered = smooth_frames(1)[0], 0
    sound = {"state": [0, 0, 0], "top": frame, "prompt": "go", "goal": [0, 0, 0], "a": [0, 0]}
    sound["b"] = frame.transpose(2, 0, 1) if kind == "camera" else 0
    for _ in range(1500):
        request = sound | {key: any_value(rng) for key in rng.sample(KEYS, rng.randint(1, 2))}
        if rng.random() < 0.1:
            request["real_time"] = {
                key: rng.choice([-1, 0, 2, 2**64 - 1]) for key in ("elapsed", "delay")
            }
        with contextlib.suppress(TrackwayError):
            assert np.isfinite(session.answer(unpack(pack(request)))["actions"]).all()
            answered += 1
    assert 100 < answered < 1400
