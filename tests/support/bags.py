"""Writes ROS recordings with the `rosbags` writers, and reads them through the format's reader."""

import functools

import numpy as np
from rosbags import rosbag1, rosbag2
from rosbags.interfaces import Nodetype
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from pipelines.conversion.settings import Settings
from pipelines.conversion.source import Source
from pipelines.sources.formats import Format
from trackway.config import parse

CONTAINERS = ("ros1", "sqlite3", "mcap")
EPOCH = 1_700_000_000_123_456_789  # float64 cannot hold it
CUSTOM = {
    "lab/msg/JointCommand": "string name\nfloat32 cmd",
    "lab/msg/Goal": "trajectory_msgs/JointTrajectory trajectory\nfloat64 tolerance",
    "lab/msg/Finger": "bool touching\nfloat64[2] force",
    "lab/msg/Hand": "std_msgs/Header header\nuint32 seq\nstring mode\nint16 width\nFinger[] fingers",
}


@functools.cache
def typestore(is_ros1):
    store = get_typestore(Stores.ROS1_NOETIC if is_ros1 else Stores.ROS2_HUMBLE)
    texts = CUSTOM | {"tf2_msgs/msg/TFMessage": "geometry_msgs/TransformStamped[] transforms"}
    for name, text in texts.items():
        store.register(get_types_from_msg(text, name))
    return store


def at(seconds):
    return EPOCH + round(seconds * 1e9)


def header(time):
    return {"stamp": {"sec": time // 10**9, "nanosec": time % 10**9}}


def build(store, node, value):
    """A message from nested dicts. Whatever they leave out is zero or empty."""
    kind, detail = node
    if kind == Nodetype.NAME:
        fields = store.fielddefs[detail][1]
        assert set(value or ()) <= {name for name, _ in fields}
        return store.types[detail](
            *(build(store, n, (value or {}).get(name)) for name, n in fields)
        )
    if kind == Nodetype.BASE:
        return value if value is not None else "" if detail[0] == "string" else 0
    item, length = detail
    if item[0] == Nodetype.BASE and item[1][0] != "string":
        return np.array([0] * length if value is None else value, item[1][0])
    return [build(store, item, entry) for entry in value or ()]


def serialize(kind, values, is_ros1, **options):
    store = typestore(is_ros1)
    message = build(store, (Nodetype.NAME, kind), values)
    return bytes(
        (store.serialize_ros1 if is_ros1 else store.serialize_cdr)(message, kind, **options)
    )


def write_bag(path, container, messages, compression=None, **options):
    """Messages are (topic, seconds, type, values). With no seconds, the topic is only declared."""
    is_ros1 = container == "ros1"
    path.parent.mkdir(parents=True, exist_ok=True)
    if is_ros1:
        writer = rosbag1.Writer(path := path.with_name(f"{path.name}.bag"))
        writer.chunk_threshold = 2000
        if compression:
            writer.set_compression(writer.CompressionFormat[compression.upper()])
    else:
        plugin = rosbag2.StoragePlugin[container.upper()]
        writer = rosbag2.Writer(path, version=9, storage_plugin=plugin)
        if compression:
            mode = rosbag2.CompressionMode[compression.upper()]
            writer.set_compression(mode, rosbag2.CompressionFormat.ZSTD)
    connections = {}
    with writer:
        for topic, seconds, kind, values in messages:
            kind = kind.replace("/", "/msg/")
            if topic not in connections:
                connections[topic] = writer.add_connection(
                    topic, kind, typestore=typestore(is_ros1)
                )
            if seconds is not None:
                writer.write(
                    connections[topic], at(seconds), serialize(kind, values, is_ros1, **options)
                )
    return path


def joints(seconds, topic="/joint_states", more=None, **positions):
    values = {"name": list(positions), "position": list(positions.values()), **(more or {})}
    return topic, seconds, "sensor_msgs/JointState", values


def number(topic, seconds, value):
    return topic, seconds, "std_msgs/Float64", {"data": value}


def arm_messages(start=0, stop=1):
    """States at 50 Hz and commands at 10 Hz, which hold the time at which they were sent."""
    messages = []
    for tick in range(round(start * 50), round(stop * 50)):
        time = tick / 50
        messages.append(joints(time, more={"velocity": [1, -1]}, shoulder=time, elbow=-time))
        if tick % 5 == 0:
            messages.append(("/command", time, "std_msgs/Float64MultiArray", {"data": [time, 7]}))
    return messages


def widowx_messages():
    """Like a real WidowX's: states at 100 Hz, and custom commands that pause after the first."""
    states = [
        joints(n / 100, "/wx200/joint_states", waist=n / 100, shoulder=-n / 100) for n in range(200)
    ]
    commands = [
        (
            "/wx200/commands/joint_single",
            n / 10 + 0.005,
            "lab/JointCommand",
            {"name": "waist", "cmd": n / 10},
        )
        for n in (2, *range(12, 18))
    ]
    return sorted(states + commands, key=lambda message: message[1])


@functools.cache
def ros_format():
    return Format.find("ros_bag")


def read_bag(path, observation, action=(), fps=10, keep=(), exclude=(), **options):
    """The episodes of the recording that `path` begins, as `Steps`, and the warnings about it."""
    if path.is_dir():
        path = min(file for file in path.iterdir() if file.name != "metadata.yaml")
    names = {"observation": observation, "action": action, "keep": keep, "exclude": exclude}
    source = Source(
        str(path.parent), ros_format(), parse(Settings, {**names, "fps": fps, "options": options})
    )
    try:
        entries, warnings = source.entries(path.name)
        episodes = [source.steps(path.name, entry.name, None) for entry in entries]
    finally:
        source.close()
    assert [entry.steps for entry in entries] == [episode.length for episode in episodes]
    return episodes, " ".join(warnings)
