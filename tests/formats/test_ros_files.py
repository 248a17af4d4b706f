"""ROS containers, split and damaged recordings, and the command."""

import json
import shlex
import shutil
import sqlite3

import pytest
from mcap.reader import SeekingReader
from mcap.writer import CompressionType, IndexType, Writer
from numpy.testing import assert_allclose

from pipelines.conversion.source import Rejected
from tests.support import convert, read_episodes
from tests.support.bags import (
    CONTAINERS,
    arm_messages,
    at,
    joints,
    read_bag,
    serialize,
    typestore,
    widowx_messages,
    write_bag,
)
from tests.support.commands import trackway_prints
from tests.support.samples import SETTINGS
from trackway import TrackwayError

ARM = ("/joint_states", "/command")
SUFFIXES = {"ros1": "bag", "sqlite3": "db3", "mcap": "mcap"}


def assert_whole_arm(path, steps, **options):
    [episode], warnings = read_bag(path, *ARM, **options)
    assert_allclose(
        episode.columns["observation/joint_states"], [[n / 10, -n / 10] for n in range(steps)]
    )
    assert_allclose(episode.columns["action"], [[n / 10, 7] for n in range(steps)])
    return warnings


def write_file(path, container, messages):
    """One file, with no folder or metadata around it."""
    written = write_bag(path.parent / ".written" / "a", container, messages)
    (written if container == "ros1" else written / f"a.{SUFFIXES[container]}").rename(path)
    shutil.rmtree(written.parent)
    return path


def write_parts(folder, container, stem, starts, metadata=False):
    """A second of the arm in each file, by its number."""
    names = {number: f"{stem}_{number}.{SUFFIXES[container]}" for number in starts}
    paths = [
        write_file(folder / names[n], container, arm_messages(t, t + 1)) for n, t in starts.items()
    ]
    if metadata:
        listed = "".join(f"    - {name}\n" for name in names.values())
        text = f"rosbag2_bagfile_information:\n  relative_file_paths:\n{listed}  version: 9\n"
        (folder / "metadata.yaml").write_text(text)
    return paths


def write_mcap(path, messages, is_ros1=False, **options):
    """With the other library's writer, and a topic that is no ROS message."""
    writer, channels = Writer(str(path), **{"chunk_size": 1000} | options), {}
    writer.start("ros1" if is_ros1 else "ros2")
    foreign = writer.register_channel(
        "/foreign", "protobuf", writer.register_schema("a.B", "protobuf", b"\xff")
    )
    writer.add_message(foreign, at(0), b"\x08\x01", 0)
    for topic, seconds, kind, values in messages:
        full_name = kind.replace("/", "/msg/")
        if topic not in channels:
            text = typestore(is_ros1).generate_msgdef(full_name, 2 - is_ros1)[0].encode()
            schema = writer.register_schema(
                *((kind, "ros1msg") if is_ros1 else (full_name, "ros2msg")), text
            )
            channels[topic] = writer.register_channel(topic, "ros1" if is_ros1 else "cdr", schema)
        writer.add_message(channels[topic], at(seconds), serialize(full_name, values, is_ros1), 0)
    writer.finish()
    return path


@pytest.mark.parametrize(
    ("container", "compression"),
    [
        *(("ros1", kind) for kind in ("bz2", "lz4")),
        *(("sqlite3", kind) for kind in ("file", "message")),
        *(("mcap", kind) for kind in ("file", "message", "storage")),
    ],
)
def test_compressed_recordings_give_the_same_steps(tmp_path, container, compression):
    path = write_bag(tmp_path / "a", container, arm_messages(), compression)
    assert not assert_whole_arm(path.rename(tmp_path / f"odd #1? {path.name}"), 10)


@pytest.mark.parametrize(
    "options",
    [
        {"is_ros1": True},
        {"compression": CompressionType.LZ4},
        {"use_chunking": False},
        {"index_types": IndexType.CHUNK},
        {"use_statistics": False, "repeat_channels": False},
    ],
    ids=str,
)
def test_mcap_files_of_other_writers_are_read(tmp_path, options):
    path = write_mcap(tmp_path / "a.mcap", arm_messages(), **options)
    assert_whole_arm(path, 10)
    with pytest.raises(Rejected, match="/foreign is encoded as protobuf"):
        read_bag(path, "/foreign")


def test_a_flipped_bit_fails_an_mcap_checksum(tmp_path):
    path = write_mcap(tmp_path / "a.mcap", arm_messages(), compression=CompressionType.NONE)
    path.write_bytes(path.read_bytes().replace(b"elbow", b"elbov", 1))
    with pytest.raises(Rejected, match="crc validation failed"):
        read_bag(path, *ARM)


@pytest.mark.parametrize("container", CONTAINERS)
def test_split_files_are_one_recording_that_may_lack_no_part(tmp_path, container):
    paths = write_parts(tmp_path, container, "run", {n: n for n in range(11)})
    assert f"up to {paths[10].name} are read as one recording" in assert_whole_arm(paths[0], 110)
    assert read_bag(paths[10], *ARM) == ([], "")
    assert len(read_bag(paths[10], *ARM, join_parts=False)[0]) == 1
    paths[4].unlink()
    with pytest.raises(Rejected, match="lacks part 4"):
        read_bag(paths[0], *ARM)
    episodes, warnings = read_bag(paths[0], *ARM, salvage=True)
    assert len(episodes) == 2 and "lacks part 4" in warnings
    paths[0].unlink()
    with pytest.raises(Rejected, match="lacks part 0, part 4"):
        read_bag(paths[1], *ARM)


@pytest.mark.parametrize("container", ["ros1", "mcap"])
@pytest.mark.parametrize("starts", [{0: 0, 1: 3, 3: 5}, {0: 0, 1: 0}, {1: 0, 5: 60}], ids=str)
def test_numbered_takes_stay_apart(tmp_path, container, starts):
    for path in write_parts(tmp_path, container, "demo", starts):
        [episode], warnings = read_bag(path, *ARM)
        assert episode.length == 10 and not warnings


def test_parts_with_dates_in_their_names_are_joined_by_run(tmp_path):
    names = {"10-00-00_0": 0, "10-00-01_1": 1, "11-00-00_0": 50, "11-00-01_1": 51, "11-00-02_2": 52}
    paths = [
        write_file(tmp_path / f"a_2024-05-06-{n}.bag", "ros1", arm_messages(t, t + 1))
        for n, t in names.items()
    ]
    assert [[e.length for e in read_bag(path, *ARM)[0]] for path in paths] == [
        [20],
        [],
        [30],
        [],
        [],
    ]


def test_metadata_says_which_parts_there_must_be(tmp_path):
    paths = write_parts(tmp_path, "sqlite3", "run", {0: 0, 1: 1}, metadata=True)
    assert not assert_whole_arm(paths[0], 20)
    paths[1].unlink()
    with pytest.raises(Rejected, match=r"lacks run_1\.db3"):
        read_bag(paths[0], *ARM)
    paths[0].unlink()
    with pytest.raises(Rejected, match=r"lacks run_0\.db3, run_1\.db3"):
        read_bag(tmp_path / "metadata.yaml", *ARM)


@pytest.mark.parametrize("kind", [*CONTAINERS, "unchunked"])
def test_a_truncated_file_is_refused_by_name_or_salvaged(tmp_path, kind):
    path, messages = tmp_path / f"cut.{SUFFIXES.get(kind, 'mcap')}", arm_messages(0, 20)
    if kind in ("ros1", "sqlite3"):
        write_file(path, kind, messages)
    else:
        write_mcap(path, messages, use_chunking=kind == "mcap")
    whole = path.read_bytes()
    path.write_bytes(cut := whole[: len(whole) * 7 // 10])
    with pytest.raises(Rejected, match=rf"{path.name} is truncated.*salvage=true"):
        read_bag(path, *ARM)
    [episode], warnings = read_bag(path, *ARM, salvage=True)
    assert (
        100 < episode.length < 200 and "Salvaged its first" in warnings and path.read_bytes() == cut
    )
    assert_whole_arm(path, episode.length, salvage=True)
    for size in (0, 5, 60):
        path.write_bytes(whole[:size])
        with pytest.raises(Rejected, match="no message of it survives"):
            read_bag(path, *ARM, salvage=True)


def test_an_absurd_message_length_is_damage_and_no_lack_of_memory(tmp_path):
    path = next(write_bag(tmp_path / "bag", "mcap", arm_messages()).glob("*.mcap"))
    content = bytearray(path.read_bytes())
    with path.open("rb") as file:
        chunk = SeekingReader(file).get_summary().chunk_indexes[0]
    position = chunk.chunk_start_offset + chunk.chunk_length - chunk.compressed_size
    while content[position] != 0x05:  # a message's opcode, which its length follows
        position += 9 + int.from_bytes(content[position + 1 : position + 9], "little")
    content[position + 8] = 0x01
    path.write_bytes(content)
    with pytest.raises(Rejected, match="its index points at no message"):
        read_bag(path, *ARM)


@pytest.mark.parametrize("compression", ["NONE", "ZSTD", "LZ4"])
def test_the_front_of_an_mcap_files_only_chunk_is_salvaged(tmp_path, compression):
    options = {"chunk_size": 1 << 30, "compression": CompressionType[compression]}
    path = write_mcap(tmp_path / "a.mcap", arm_messages(0, 30), **options)
    with path.open("rb") as file:
        [chunk] = SeekingReader(file).get_summary().chunk_indexes
    path.write_bytes(path.read_bytes()[: chunk.chunk_start_offset + chunk.chunk_length - 20])
    [episode], _ = read_bag(path, *ARM, salvage=True)
    assert 100 < episode.length <= 300
    assert_whole_arm(path, episode.length, salvage=True)


def test_the_listing_says_why_it_cannot_suggest_a_custom_command(tmp_path):
    path = write_bag(tmp_path / "a", "sqlite3", widowx_messages())
    with sqlite3.connect(path / "a.db3") as database:
        database.execute("DELETE FROM message_definitions")
    with pytest.raises(TrackwayError, match="joint_single needs the definition of lab/msg/Joint"):
        read_bag(path, ())


def test_options_that_would_do_nothing_are_named(tmp_path):
    path = write_bag(tmp_path / "a", "ros1", arm_messages())
    options = {"max_age": {"/command": 1}, "action_lead": 1, "stop_words": ["halt"]}
    _, warnings = read_bag(path, "/joint_states", **options)
    assert all(f"`{name}`" in warnings for name in options)
    with pytest.raises(TrackwayError, match=r"nowhere, where there is no \.msg file"):
        read_bag(path, *ARM, definitions=[str(tmp_path / "nowhere")])


def test_rows_that_a_killed_recorder_left_in_its_log_are_read(tmp_path):
    live = write_file(tmp_path / "live.db3", "sqlite3", arm_messages())
    database = sqlite3.connect(live, isolation_level=None)
    rows = database.execute("SELECT * FROM messages WHERE id > 30").fetchall()
    database.executescript("DELETE FROM messages WHERE id > 30; PRAGMA journal_mode = WAL")
    database.executemany("INSERT INTO messages VALUES (?, ?, ?, ?)", rows)
    for suffix in ("db3", "db3-wal"):
        shutil.copy(tmp_path / f"live.{suffix}", tmp_path / f"killed.{suffix}")
    database.close()
    assert_whole_arm(tmp_path / "killed.db3", 10)


def test_a_command_without_topics_lists_them_and_suggests_one_that_works(tmp_path, capsys):
    from pipelines import cli

    silent = [m for m in arm_messages(0, 9) if not 1 < m[1] < 8] + [
        ("/empty", None, "std_msgs/Bool", {})
    ]
    path, out = write_bag(tmp_path / "my $bag", "mcap", silent), tmp_path / "it's out"
    with pytest.raises(TrackwayError, match=r"^Name the topics .* --fps\.$"):
        cli.run(["convert", str(path), str(out), "--workers", "1", "--config.options.max_age=0.2"])
    lines = capsys.readouterr().out.strip().splitlines()
    assert [line.split() for line in lines[3:6]] == [
        ["/command", "std_msgs/Float64MultiArray", "21", "10"],
        ["/empty", "std_msgs/Bool", "0"],
        ["/joint_states", "sensor_msgs/JointState", "101", "50"],
    ]
    assert not out.exists()
    printed = trackway_prints(*shlex.split(lines[-1])[1:])
    assert "2 episodes, 23 steps at 10 fps" in printed
    assert "Not stored: /empty, /joint_states/velocity" in printed
    manifest = json.loads((out / "manifest.json").read_text())
    assert "/joint_states is silent for 7 s" in manifest["sources"]["my $bag.mcap"]["warnings"][0]


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"fps": None}, "such as --fps 10"),
        (
            {"observation": "/joints"},
            "'/joints', which matches no topic. Choose from: /command, /joint_states",
        ),
        ({"action": "/empty"}, "/empty, which has no messages"),
        (
            {"action": "/joint_states/wrist"},
            "parts are: position, velocity. Its joints are: shoulder, elbow",
        ),
        ({"options": {"marker": "/mark"}}, "`marker` names '/mark'"),
        ({"options": {"max_age": {"/joints": 1}}}, "`max_age` names '/joints'"),
    ],
)
def test_a_mistake_in_the_command_is_not_blamed_on_the_bags(tmp_path, settings, error):
    for name in "ab":
        write_bag(
            tmp_path / "raw" / name,
            "ros1",
            [*arm_messages(), ("/empty", None, "std_msgs/Bool", {})],
        )
    with pytest.raises(TrackwayError, match=error) as raised:
        convert(tmp_path / "raw", tmp_path / "out", **SETTINGS["ros_bag"] | settings)
    assert "skip-bad" not in str(raised.value)


def test_a_folder_of_recordings_is_appended_to_and_aligned_by_name(tmp_path):
    raw, settings = tmp_path / "raw", SETTINGS["ros_bag"]
    write_parts(raw, "ros1", "a", {0: 0, 1: 1})
    write_parts(raw / "b", "sqlite3", "b", {0: 0, 1: 1}, metadata=True)
    (raw / "metadata.yaml").write_text("operator: somebody")
    assert convert(raw, tmp_path / "out", **settings)["splits"]["train"]["steps"] == 40
    write_bag(raw / "c", "mcap", [joints(0, elbow=2, shoulder=1), arm_messages()[1]])
    convert(raw, tmp_path / "out", **settings)
    first, second, third = read_episodes(tmp_path / "out")
    assert_allclose(first["observation/joint_states"], second["observation/joint_states"])
    assert third["observation/joint_states"].tolist() == [[1, 2]]
    # A late part changes an episode, though the file that stands for the recording is as it was.
    write_parts(raw, "ros1", "a", {2: 2})
    with pytest.raises(TrackwayError, match=r"Episode 0 of a_0\.bag has changed"):
        convert(raw, tmp_path / "out", **settings)
    assert convert(raw / "a_1.bag", tmp_path / "one", **settings)["splits"]["train"]["steps"] == 30
