"""Converting ROS recordings beside bare `rosbags` reading and decoding: `python -m benchmarks.bags`."""

import multiprocessing
import os
import shutil
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from rosbags import rosbag1, rosbag2
from rosbags.highlevel import AnyReader
from rosbags.typesys import Stores, get_typestore

from benchmarks import workload
from benchmarks.harness import isolated, megabytes, print_machine, print_table
from trackway.machine import usable_cores

CONTAINERS = {"ros1": "ROS 1", "sqlite3": "sqlite3", "mcap": "MCAP"}
JOINTS, FPS, EPISODE_SECONDS = 14, 30, 30
STATES, CAMERAS = ["/joint_states"], ["/top/compressed", "/wrist/compressed"]
RATES = {"/joint_states": 500, "/command": 100, "/wrench": 100} | dict.fromkeys(CAMERAS, 30)
SECONDS, RECORDINGS_PER_CORE, ROUNDS = 60, 4, 3


def messages_of_a_second(store: Any, is_ros1: bool) -> list[tuple[int, str, Any]]:
    """Times, topics and messages. Nothing chooses /wrench."""
    from pipelines.conversion.frames import DEFAULT_QUALITY, encode_jpeg

    def new(kind: str, *fields: Any) -> Any:
        return store.types[kind.replace("/", "/msg/")](*fields)

    rng, names = np.random.default_rng(0), [f"arm_joint_{n}" for n in range(JOINTS)]
    jpegs = [encode_jpeg(picture, DEFAULT_QUALITY) for picture in workload.photographs(30)]
    messages = []
    for topic, rate in RATES.items():
        for tick in range(rate):
            stamp = new("builtin_interfaces/Time", 1, nanoseconds := tick * 10**9 // rate)
            header = new("std_msgs/Header", *[tick] * is_ros1, stamp, "base")
            if topic in STATES:
                message = new(
                    "sensor_msgs/JointState", header, names, *rng.normal(size=(3, JOINTS))
                )
            elif topic in CAMERAS:
                data = np.frombuffer(jpegs[tick], np.uint8)
                message = new("sensor_msgs/CompressedImage", header, "jpeg", data)
            else:
                layout = new("std_msgs/MultiArrayLayout", [], 0)
                message = new("std_msgs/Float64MultiArray", layout, rng.normal(size=JOINTS))
            messages.append((nanoseconds, topic, message))
    return sorted(messages, key=lambda entry: entry[0])


def write_recording(folder: Path, container: str, seconds: int) -> Path:
    is_ros1 = container == "ros1"
    writer: Any
    store = get_typestore(Stores.ROS1_NOETIC if is_ros1 else Stores.ROS2_HUMBLE)
    serialize = store.serialize_ros1 if is_ros1 else store.serialize_cdr
    folder.mkdir()
    if is_ros1:
        writer = rosbag1.Writer(folder / "take.bag")
    else:
        plugin = rosbag2.StoragePlugin[container.upper()]
        writer = rosbag2.Writer(folder / "take", version=9, storage_plugin=plugin)
    messages = messages_of_a_second(store, is_ros1)
    with writer:
        types = {topic: message.__msgtype__ for _, topic, message in messages}
        connections = {
            t: writer.add_connection(t, kind, typestore=store) for t, kind in types.items()
        }
        records = [(connections[t], ns, bytes(serialize(m, types[t]))) for ns, t, m in messages]
        for second in range(1_700_000_000, 1_700_000_000 + seconds):
            for connection, nanoseconds, data in records:
                writer.write(connection, second * 10**9 + nanoseconds, data)
    return folder


def linked_copies(recording: Path, count: int) -> Path:
    folder = recording.with_name(f"{recording.name}-copies")
    for number in range(count):
        shutil.copytree(recording, folder / str(number), copy_function=os.link)
    return folder


def decode(path: Path, topics: list[str]) -> None:
    with AnyReader([path]) as reader:
        connections = [
            connection for connection in reader.connections if connection.topic in topics
        ]
        for connection, _, data in reader.messages(connections):
            reader.deserialize(data, connection.msgtype)


def bare_seconds(pool: ProcessPoolExecutor, raw: Path, observation: list[str]) -> float:
    paths = [*raw.glob("*/take"), *raw.glob("*/take.bag")]
    start = time.perf_counter()
    list(pool.map(decode, paths, [[*observation, "/command"]] * len(paths)))
    return time.perf_counter() - start


def trackway_seconds(raw: Path, observation: list[str], workers: int | None = None) -> float:
    """Workers are threads, so that no start-up has to be taken off."""
    from pipelines.conversion import convert

    settings: dict[str, Any] = {"fps": FPS, "observation": observation, "action": ["/command"]}
    settings["options"] = {"max_seconds": EPISODE_SECONDS}
    threads = ["--direct_running_mode=multi_threading"]
    start = time.perf_counter()
    convert(raw, out := raw.with_name("out"), settings, workers=workers, beam_options=threads)
    elapsed = time.perf_counter() - start
    shutil.rmtree(out)
    return elapsed


def main() -> None:
    print_machine()
    cores, speeds, memory = usable_cores(), [], []
    recordings, context = cores * RECORDINGS_PER_CORE, multiprocessing.get_context("spawn")
    for container, title in CONTAINERS.items():
        with tempfile.TemporaryDirectory() as name, ProcessPoolExecutor(cores, context) as pool:
            short = write_recording(Path(name, "short"), container, SECONDS)
            raw = linked_copies(short, recordings)
            bare_seconds(pool, raw, CAMERAS)  # Imports, on both sides.
            trackway_seconds(short, STATES)
            for data, topics in {"Joints": STATES, "Joints and cameras": STATES + CAMERAS}.items():
                # In rounds, so that a slow spell of the machine falls on both alike.
                rounds = [
                    (trackway_seconds(raw, topics), bare_seconds(pool, raw, topics))
                    for _ in range(ROUNDS)
                ]
                ours, bare = map(statistics.median, zip(*rounds, strict=True))
                count = recordings * SECONDS * sum(RATES[topic] for topic in (*topics, "/command"))
                rates = f"{count / ours:,.0f}", f"{count / bare:,.0f}"
                speeds.append((title, data, *rates, f"{bare / ours:.2f}", "at least 0.7"))
            long = write_recording(Path(name, "long"), container, 10 * SECONDS)
            one, ten = (isolated(trackway_seconds, r, STATES + CAMERAS, 1) for r in (short, long))
            growth = f"{ten.peak_bytes / one.peak_bytes - 1:+.0%}"
            memory.append((title, megabytes(one), f"{megabytes(ten)} ({growth})", "within 10%"))
    print_table(
        ("Container", "Topics", "Trackway, messages per second", "Bare rosbags", "Ratio", "Target"),
        speeds,
    )
    print_table(("Container", "Peak memory", "At ten times the length", "Target"), memory)


if __name__ == "__main__":
    main()
