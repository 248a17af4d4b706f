"""Four robots' recordings through the command: the public ones, and imitations written here.

The public figures were computed from the raw bytes, without Trackway or `rosbags`.
"""

import json
import shlex
import sqlite3
import struct

import cv2
import numpy as np
import pytest
from numpy.testing import assert_allclose

import trackway
from pipelines import cli
from tests.support import read_episodes, run
from tests.support.bags import CONTAINERS, header, widowx_messages, write_bag
from tests.support.commands import trackway_prints
from trackway import TrackwayError

pytestmark = pytest.mark.long

STATES, COMMANDS = "/wx200/joint_states", "/wx200/commands/joint_single"
MOCAP = "/vicon/Group466CF/Group466CF/pose"


@pytest.fixture(params=["written", "public"])
def public(request):
    """The folder of public bags, or None where the test is to write its own."""
    return request.getfixturevalue("public_data") / "bags" if request.param == "public" else None


@pytest.fixture
def command(tmp_path, capsys):
    return Command(tmp_path, capsys)


class Command:
    def __init__(self, folder, capsys):
        self._folder, self._capsys = folder, capsys

    def listing(self, bag):
        """Each topic's count and rate, and the flags that are suggested."""
        self._capsys.readouterr()
        with pytest.raises(TrackwayError, match="Name the topics"):
            cli.run(["convert", str(bag), str(self._folder / "none")])
        lines = self._capsys.readouterr().out.strip().splitlines()
        rows = [line.replace(",", "").split() for line in lines if line.startswith("/")]
        return {row[0]: tuple(map(float, row[2:])) for row in rows}, shlex.split(lines[-1])[4:]

    def convert(self, bag, *flags):
        """The episodes, and the warnings about the bag."""
        self.out = self._folder / f"out{len(list(self._folder.iterdir()))}"
        trackway_prints("convert", bag, self.out, "--workers", 1, *flags)
        self.manifest = json.loads((self.out / "manifest.json").read_text())
        warnings = [text for file in self.manifest["sources"].values() for text in file["warnings"]]
        return list(trackway.episodes(self.out)), " ".join(warnings)

    def every_message(self, bag, topic, part=""):
        """A topic that is its own marker gives an episode for each message, here of one step."""
        flags = "--fps", 0.001, "--observation", topic + part, f"--config.options.marker={topic}"
        episodes, _ = self.convert(bag, *flags)
        return np.vstack([*(v for e in episodes for v in e["observation"].values())], dtype=float)


@pytest.mark.parametrize("container", CONTAINERS)
def test_the_arm_is_the_same_in_every_container(public, container, command, tmp_path):
    if public:
        bag = public / "wx200_arm/waist_diagnostics.bag"
        if container != "ros1":
            flags = "--src", bag, "--dst", tmp_path / "arm", "--dst-storage", container
            run("rosbags-convert", *flags)
            bag = tmp_path / "arm"
        topics = {STATES: (10598, 100), COMMANDS: (1002, 10)}
        topics["/wx200/temperatures/joint_group"] = 21, 0.2
        states, commands = [0.06825230, -1.20083456], 0.07984146
        steps, held = 1010, [0.06769107, 0.07901146]
    else:
        bag = write_bag(tmp_path / "arm", container, widowx_messages())
        topics = {STATES: (200, 100), COMMANDS: (7, 10)}
        states, commands = [0.995, -0.995], (0.2 + 1.45 * 6) / 7
        # Steps at 0.205, 0.305 ... 1.705 s. The first command is held for ten of them.
        steps, held = 16, [0.95, (0.2 * 10 + 1.45 * 6) / 16]
    listed, flags = command.listing(bag)
    assert listed == topics
    assert flags == ["--fps", "10", "--observation", STATES, "--action", COMMANDS]

    [episode], _ = command.convert(bag, *flags)
    waist, action = episode["observation"]["wx200_joint_states"][:, 0], episode["action"]
    assert action.shape == (steps, 1) and command.manifest["fps"] == 10
    assert_allclose([waist.mean(), action.mean(dtype=float)], held, 0, 1e-7)
    names = command.manifest["names"]
    assert names["observation/wx200_joint_states"][:2] == ["waist", "shoulder"]
    assert names["action"] == ["waist"]

    values = command.every_message(bag, STATES)
    assert len(values) == topics[STATES][0]
    assert_allclose(values.mean(axis=0)[:2], states, 0, 1e-8)
    values = command.every_message(bag, COMMANDS)
    assert len(values) == topics[COMMANDS][0]
    assert_allclose(values.mean(), commands, 0, 1e-7)


def drone_messages():
    def pose(x, w):
        return {"position": {"x": x}, "orientation": {"z": 0.6 * w, "w": 0.8 * w}}

    return [
        *(
            (MOCAP, n / 100, "geometry_msgs/PoseStamped", {"pose": pose(n, (-1) ** (n // 20))})
            for n in (*range(60), *range(360, 380))
        ),
        *(("/cf_logpos", n / 10, "geometry_msgs/Pose", pose(-n, 1)) for n in range(39)),
        *(("/cf_controll", n / 10, "geometry_msgs/Pose", pose(n, n - 9)) for n in range(39)),
        ("/cf_command", 1, "geometry_msgs/Point", {}),
        ("/cf_appchannel", None, "geometry_msgs/Pose", {}),
    ]


def test_the_drones_dropout_is_reported_and_never_stored(public, command, tmp_path):
    if public:
        bag, dropout, (start, end) = public / "drone_mcap", "32.6 s from 7.59 s", (7.59, 40.1)
        expected = {MOCAP: (754, 100, -0.22939044), "/cf_logpos": (427, 10, -0.92863236)}
        expected["/cf_controll"] = 427, 10, -2.53340563
    else:
        bag = write_bag(tmp_path / "drone", "mcap", drone_messages())
        dropout, (start, end) = "3.01 s from 0.59 s", (0.59, 3.6)
        expected = {MOCAP: (80, 100, 114.5), "/cf_logpos": (39, 10, -19)}
        expected["/cf_controll"] = 39, 10, 19
    listed, flags = command.listing(bag)
    topics = {topic: figures[:2] for topic, figures in expected.items()}
    assert listed == topics | {"/cf_command": (1,), "/cf_appchannel": (0,)}
    for topic, (count, _, mean) in expected.items():
        x = command.every_message(bag, topic)[:, 0]
        assert len(x) == count and x.mean() == pytest.approx(mean, abs=1e-8)

    (before, after), warnings = command.convert(bag, *flags)
    assert f"{MOCAP} is silent for {dropout}" in warnings
    assert start < before["timestamp"][-1] <= start + 0.5 and after["timestamp"][0] >= end
    [pose] = before["observation"].values()
    assert (np.sum(pose[1:, 3:] * pose[:-1, 3:], axis=1) > 0).all()
    # The warning's own remedy.
    remedy = warnings.partition("pass ")[2].partition("SECONDS")[0]
    [_], warnings = command.convert(bag, *flags, f"{remedy}40")
    assert "silent" not in warnings


def write_rover(path):
    scans = [
        {
            "header": header((7747 + 2 * n) * 10**8),
            "range_max": 99,
            "ranges": np.arange(360) % 4 + n,
        }
        for n in range(11)
    ]
    twists = [{"linear": {"x": n}, "angular": {"z": -n / 2}} for n in range(21)]
    messages = [("/scan", n / 5, "sensor_msgs/LaserScan", scan) for n, scan in enumerate(scans)]
    messages += [("/cmd_vel", 0.5 + n / 20, "geometry_msgs/Twist", t) for n, t in enumerate(twists)]
    write_bag(path, "sqlite3", messages)
    with sqlite3.connect(path / f"{path.name}.db3") as database:
        database.execute("DROP TABLE message_definitions")
    return path


def test_the_rover_needs_no_definitions_and_its_two_clocks_are_not_mixed(public, command, tmp_path):
    if public:
        bag, scans, twists = public / "rover_sqlite3", 177, 578
        ranges, linear, angular = 1.75527547, 0.16419960, 0.11377891
    else:
        bag, scans, twists = write_rover(tmp_path / "rover"), 11, 21
        ranges, linear, angular = 6.5, 10, -5
    listed, flags = command.listing(bag)
    assert listed == {"/scan": (scans, 5), "/cmd_vel": (twists, 20)}
    values = command.every_message(bag, "/scan")
    assert values.shape == (scans, 360) and values.mean() == pytest.approx(ranges, abs=1e-8)
    values = command.every_message(bag, "/cmd_vel")
    assert len(values) == twists
    assert_allclose(values.mean(axis=0), [linear, 0, 0, 0, 0, angular], 0, 1e-8)

    [episode], _ = command.convert(bag, *flags)
    assert episode["action"].shape[1] == 6
    with pytest.raises(TrackwayError, match=r"/cmd_vel has no header stamps.*different clocks"):
        command.convert(bag, *flags, "--config.options.clock=header")


def write_spot(folder):
    """Plain pictures with the public ones' sizes, formats and means."""
    colour = np.full((480, 640, 3), (123, 123, 119), np.uint8)
    colour[256:288, 480:512] = 218, 76, 88
    depth = np.zeros(240 * 424, np.uint16)
    depth[36331:] = 1814
    depth[-8076:] += 1
    png = cv2.imencode(".png", depth.reshape(240, 424))[1].tobytes()

    def jpeg(pixels):
        return cv2.imencode(".jpg", pixels)[1].tobytes()

    def message(topic, seconds, text, data):
        values = {"format": text, "data": np.frombuffer(data, np.uint8)}
        return f"/spot/{topic}", seconds, "sensor_msgs/CompressedImage", values

    grey = "mono8; jpeg compressed "
    pictures = {
        "depth/frontleft": ("16UC1; png compressed ", png),
        "camera/hand_mono": (grey, jpeg(np.full((171, 224), 129, np.uint8))),
        "camera/frontleft": (grey, jpeg(np.full((480, 640), 96, np.uint8))),
        "camera/hand_color": ("rgb8; jpeg compressed bgr8", jpeg(colour[..., ::-1])),
    }
    messages = [
        message(f"{name}/image/compressed", 0.4 * n, *picture)
        for n, (name, picture) in enumerate(pictures.items())
    ]
    write_bag(folder / "compressed", "ros1", messages)
    data = struct.pack("<iff", 0, np.nan, 1e30) + png
    packed = message("depth/frontleft/image/compressedDepth", 0, "16UC1; compressedDepth", data)
    write_bag(folder / "compressedDepth", "ros1", [packed])
    return folder, depth.mean()


def test_spots_cameras_keep_their_colours_and_depths(public, command, tmp_path):
    folder, mean = (public / "spot_cameras", 1166.433579) if public else write_spot(tmp_path / "a")
    frames = {}
    for name in ("compressed.bag", "compressedDepth.bag"):
        flags = "--fps", 1, "--observation", "/spot/*", "--config.options.max_age=2"
        command.convert(folder / name, *flags)
        [episode] = read_episodes(command.out)
        frames |= {
            key.removeprefix("observation/spot_").replace("_image_compressed", ""): values[0]
            for key, values in episode.items()
            if key.startswith("observation/")
        }
        if name == "compressed.bag":
            [episode] = read_episodes(command.out, decode_images=False)
            [jpeg] = episode["observation/spot_camera_hand_color_image_compressed"]
            assert jpeg in (folder / name).read_bytes()
    assert {name: frame.shape for name, frame in frames.items()} == {
        "camera_hand_color": (480, 640, 3),
        "camera_frontleft": (480, 640, 1),
        "camera_hand_mono": (171, 224, 1),
        "depth_frontleft": (240, 424, 1),
        "depth_frontleftDepth": (240, 424, 1),
    }
    assert_allclose(frames["camera_hand_color"].mean(axis=(0, 1)), [123.4, 123.2, 119.3], atol=1.5)
    assert_allclose(frames["camera_hand_color"][270, 500], [218, 76, 88], atol=4)
    assert frames["camera_frontleft"].mean() == pytest.approx(96.1, abs=0.5)
    assert frames["camera_hand_mono"].mean() == pytest.approx(129.0, abs=0.5)
    for depth in (frames["depth_frontleft"], frames["depth_frontleftDepth"]):
        assert depth.dtype == np.uint16 and np.count_nonzero(depth == 0) == 36331
        assert depth.mean() == pytest.approx(mean, abs=1e-6)
