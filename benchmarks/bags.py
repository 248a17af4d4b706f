"""Converting ROS recordings beside bare `rosbags` reading and decoding: `python -m benchmarks.bags`.

Arguments choose among the containers: ros1, sqlite3 and mcap.
"""

import argparse
import logging
import multiprocessing
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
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
OBSERVATIONS = {"Joints": STATES, "Joints and cameras": STATES + CAMERAS, "Cameras": CAMERAS}
CUT = {"options": {"max_seconds": EPISODE_SECONDS}}
SECONDS, RECORDINGS_PER_CORE, ROUNDS = 60, 8, 3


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
    """One second of messages, over and over."""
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


def copies(recording: Path, count: int) -> Path:
    """Not links, which a conversion would read only once."""
    folder = recording.with_name(f"{recording.name}-copies")
    for number in range(count):
        shutil.copytree(recording, folder / str(number))
    return folder


def decode(path: Path, topics: list[str]) -> int:
    """The baseline: deserialise each message of the topics, and keep nothing. JPEGs stay JPEGs."""
    count = 0
    with AnyReader([path]) as reader:
        connections = [c for c in reader.connections if c.topic in topics]
        for connection, _, data in reader.messages(connections):
            reader.deserialize(data, connection.msgtype)
            count += 1
    return count


def message_count(observation: list[str], seconds: int) -> int:
    return seconds * sum(RATES[topic] for topic in (*observation, "/command"))


def bare_seconds(pool: ProcessPoolExecutor, raw: Path, observation: list[str], total: int) -> float:
    """`total` is the seconds that `raw` holds, in all."""
    paths = [*raw.glob("*/take"), *raw.glob("*/take.bag")]
    start = time.perf_counter()
    count = sum(pool.map(decode, paths, [[*observation, "/command"]] * len(paths)))
    elapsed = time.perf_counter() - start
    assert count == message_count(observation, total)
    return elapsed


def trackway_seconds(
    raw: Path, observation: list[str], total: int, settings: dict[str, Any], launch: dict[str, Any]
) -> float:
    """A whole conversion, from listing the files to writing the manifest."""
    from pipelines.conversion import convert

    logging.getLogger("trackway.convert").setLevel(logging.ERROR)  # The episodes repeat.
    settings = {"fps": FPS, "observation": observation, "action": ["/command"], **settings}
    os.sync()  # Writing back the last run's files would take from this one's cores.
    start = time.perf_counter()
    manifest = convert(raw, out := raw.with_name("out"), settings, **launch)
    elapsed = time.perf_counter() - start
    shutil.rmtree(out)
    assert manifest and manifest["splits"]["train"]["steps"] >= 0.95 * FPS * total
    return elapsed


def speed_rows(folder: Path, container: str, recording: Path) -> Iterator[tuple[str, ...]]:
    cores = usable_cores()
    raw = copies(recording, cores * RECORDINGS_PER_CORE)
    tiny = copies(write_recording(folder / "tiny", container, 1), cores)
    total = cores * RECORDINGS_PER_CORE * SECONDS
    processes = {"beam_options": ["--direct_running_mode=multi_processing"]}
    start_ups: list[float] = []
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in OBSERVATIONS}
    with ProcessPoolExecutor(cores, multiprocessing.get_context("spawn")) as pool:
        bare_seconds(pool, tiny, STATES + CAMERAS, cores)  # Imports, on both sides.
        trackway_seconds(tiny, STATES + CAMERAS, cores, {}, {})
        # In rounds, so that a slow spell of the machine falls on both alike.
        for _ in range(ROUNDS):
            start_ups.append(trackway_seconds(tiny, STATES, cores, {"shard_bytes": 1}, processes))
            for name, topics in OBSERVATIONS.items():
                # As the command chooses: joints alone give too little to be worth processes.
                ours = trackway_seconds(
                    raw, topics, total, CUT, {} if topics == STATES else processes
                )
                times[name].append((ours, bare_seconds(pool, raw, topics, total)))
    for name, topics in OBSERVATIONS.items():
        ours, bare = map(statistics.median, zip(*times[name], strict=True))
        start_up = 0 if topics == STATES else statistics.median(start_ups)
        count = message_count(topics, total)
        rates = f"{count / (ours - start_up):,.0f}", f"{count / bare:,.0f}"
        yield (
            name,
            *rates,
            f"{bare / (ours - start_up):.2f}",
            f"{start_up:.1f} s",
            f"{bare / ours:.2f}",
        )


def memory_rows(folder: Path, container: str, recording: Path) -> Iterator[tuple[str, ...]]:
    long = write_recording(folder / "long", container, 10 * SECONDS)
    for name, episodes, settings in (
        ("Joints", "one", {}),
        ("Joints and cameras", f"of {EPISODE_SECONDS} s", CUT),
        ("Joints and cameras", "one", {}),
    ):
        one, ten = (
            isolated(trackway_seconds, raw, OBSERVATIONS[name], seconds, settings, {"workers": 1})
            for raw, seconds in ((recording, SECONDS), (long, 10 * SECONDS))
        )
        growth = f"{ten.peak_bytes / one.peak_bytes - 1:+.0%}"
        yield name, episodes, megabytes(one), f"{megabytes(ten)} ({growth})"


def main(containers: Sequence[str] = ()) -> None:
    print_machine()
    speeds, memory = [], []
    for container in containers or CONTAINERS:
        with tempfile.TemporaryDirectory() as name:
            folder, title = Path(name), CONTAINERS[container]
            recording = write_recording(folder / "short", container, SECONDS)
            speeds += [(title, *row) for row in speed_rows(folder, container, recording)]
            memory += [(title, *row) for row in memory_rows(folder, container, recording)]
    rates = "Trackway, messages/s", "Bare `rosbags`", "Ratio"
    print_table(("Container", "Observed", *rates, "Start-up", "Ratio with start-up"), speeds)
    print_table(
        ("Container", "Observed", "Episodes", "Peak memory", "At ten times the length"), memory
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("containers", nargs="*", help=f"of {', '.join(CONTAINERS)}; by default all")
    main(parser.parse_args().containers)
