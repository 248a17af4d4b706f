"""What each kind of ROS message becomes."""

import sqlite3
import struct

import cv2
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from pipelines.conversion.source import Rejected
from tests.support import smooth_frames
from tests.support.bags import CONTAINERS, CUSTOM, arm_messages, joints, number, read_bag, write_bag

NAN, INF = float("nan"), float("inf")


@pytest.fixture(params=["ros1", "mcap"])
def one_episode(request, tmp_path):
    """In each of the two encodings."""

    def read(messages, *arguments, **options):
        path = write_bag(tmp_path / str(len(list(tmp_path.iterdir()))), request.param, messages)
        [episode], episode.file_warnings = read_bag(path, *arguments, **options)
        return episode

    return read


def observed(episode):
    return {
        key.removeprefix("observation/"): np.asarray(column).tolist()
        for key, column in episode.columns.items()
        if key.startswith("observation/")
    }


@pytest.mark.parametrize("container", CONTAINERS)
def test_joints_are_taken_by_name_from_each_message(tmp_path, container):
    messages = [
        joints(0.0, hip=1, toe=2),
        joints(0.05, grip=9),  # Another publisher, which the grid waits for.
        joints(0.1, toe=4, hip=3),
        joints(0.2, hip=NAN, toe=6),
        joints(0.21, more={"name": ["hip", "toe"], "velocity": [8, 8]}),
        joints(0.35, grip=10),
    ]
    [episode], _ = read_bag(write_bag(tmp_path / "a", container, messages), "/joint_states")
    assert observed(episode) == {"joint_states": [[1, 2, 9], [3, 4, 9], [3, 6, 9], [3, 6, 10]]}
    assert episode.names == {"observation/joint_states": ["hip", "toe", "grip"]}
    assert episode.unused == ["/joint_states/velocity"]


def test_big_endian_messages_give_the_same_values(tmp_path):
    messages = [
        joints(n / 10, more={"header": {"stamp": {"sec": 5, "nanosec": n * 10**8}}}, a=n)
        for n in range(3)
    ]
    path = write_bag(tmp_path / "a", "mcap", messages, little_endian=False)
    [episode], _ = read_bag(path, "/joint_states", clock="header")
    assert observed(episode) == {"joint_states": [[0], [1], [2]]}
    assert episode.metadata["episode_metadata/start_time_ns"][1] == 5 * 10**9


def test_joints_without_names_go_by_position_and_unmeasured_ones_are_listed(one_episode):
    episode = one_episode([joints(0, more={"position": [1, 2]})], "/joint_states")
    assert observed(episode) == {"joint_states": [[1, 2]]} and not episode.names
    episode = one_episode([joints(0, a=1, b=NAN)], "/joint_states")
    assert observed(episode) == {"joint_states": [[1]]} and episode.unused == [
        "/joint_states/position/b"
    ]
    episode = one_episode(
        [joints(0, a=1), joints(0.1, more={"position": [5, 6]}), joints(0.2, a=2)], "/joint_states"
    )
    assert observed(episode) == {"joint_states": [[1], [1], [2]]}
    assert "do not have one name for each `position`" in episode.file_warnings


def test_a_velocity_command_gives_its_velocities(one_episode):
    command = joints(0, "/command", {"name": ["a", "b"], "velocity": [3, 4]})
    episode = one_episode([joints(0, a=1), command], "/joint_states", "/command")
    assert episode.columns["action"].tolist() == [[3, 4]] and episode.names["action"] == ["a", "b"]


@pytest.mark.parametrize(
    ("observation", "exclude", "expected"),
    [
        ("joint_states/velocity", "", {"joint_states_velocity": [4, 5, 6]}),
        (
            "/joint_states/*",
            "",
            {"joint_states_position": [1, 2, 3], "joint_states_velocity": [4, 5, 6]},
        ),
        ("/joint_states/position/*finger", "", {"joint_states_position": [2, 3]}),
        ("/joint_states/waist", "", {"joint_states_waist": [1]}),
        ("/joint_states", "*_finger", {"joint_states": [1]}),
        ("/joint_states", "/joint_states/waist", {"joint_states": [2, 3]}),
        (
            "/cmd_vel/linear/x,/cmd_vel/angular.z",
            "",
            {"cmd_vel_linear_x": [7], "cmd_vel_angular_z": [8]},
        ),
        ("/CMD*", "/cmd_vel/linear", {"cmd_vel": [0, 0, 8]}),
        ("*", "joint_states", {"cmd_vel": [7, 0, 0, 0, 0, 8]}),
        ("*/linear", "", {"cmd_vel_linear": [7, 0, 0]}),
    ],
)
def test_parts_and_joints_are_chosen_by_name_or_glob(tmp_path, observation, exclude, expected):
    messages = [
        joints(0, more={"velocity": [4, 5, 6]}, waist=1, left_finger=2, right_finger=3),
        ("/cmd_vel", 0, "geometry_msgs/Twist", {"linear": {"x": 7}, "angular": {"z": 8}}),
    ]
    [episode], warnings = read_bag(
        write_bag(tmp_path / "a", "ros1", messages), observation, exclude=exclude
    )
    assert observed(episode) == {name: [row] for name, row in expected.items()} and not warnings


def test_actions_are_joined_in_the_order_named(one_episode):
    messages = [
        joints(0, a=1, b=2),
        ("/cmd_vel", 0, "geometry_msgs/Twist", {"linear": {"x": 7}}),
        number("/gripper", 0, 0.5),
        number("/battery", 0, 12),
    ]
    action = "/gripper,/cmd_vel/linear/x,/joint_states/b"
    episode = one_episode(messages, "/joint_states", action, keep="/battery")
    assert episode.columns["action"].tolist() == [[0.5, 7, 2]]
    assert episode.names["action"] == ["gripper", "linear.x", "b"]
    assert episode.columns["battery"].tolist() == [[12]]


def test_quaternions_keep_their_sign_unless_they_are_no_rotations(one_episode):
    def poses(scale):
        turns = [(0.6, 0.8), (-0.8, -0.6), (-1, 0), (0.8, -0.6)]
        return [
            (
                "/pose",
                n / 10,
                "geometry_msgs/Pose",
                {"orientation": {"z": scale * z, "w": scale * w}},
            )
            for n, (z, w) in enumerate(turns)
        ]

    episode = one_episode(poses(1), "/pose/orientation/z")
    assert observed(episode) == {"pose_orientation_z": [[0.6], [0.8], [1], [0.8]]}
    assert one_episode(poses(5), "/pose").columns["observation/pose"][:, 5].tolist() == [
        3,
        -4,
        -5,
        4,
    ]


def test_odometry_is_its_pose_and_twist_without_covariances(one_episode):
    values = {
        "child_frame_id": "base",
        "pose": {"pose": {"position": {"y": 2}}},
        "twist": {"twist": {"angular": {"z": 3}}},
    }
    episode = one_episode([("/odom", 0, "nav_msgs/Odometry", values)], "/odom")
    assert observed(episode) == {"odom": [[0, 2, *[0] * 10, 3]]}
    assert episode.names["observation/odom"][1] == "pose.pose.position.y"
    assert episode.unused == ["/odom/pose/covariance", "/odom/twist/covariance"]


def test_transforms_are_taken_by_their_frame(one_episode):
    def transforms(seconds, **heights):
        entries = [
            {"child_frame_id": k, "transform": {"translation": {"z": z}}}
            for k, z in heights.items()
        ]
        return "/tf", seconds, "tf2_msgs/TFMessage", {"transforms": entries}

    messages = [
        transforms(0, base=1, tool=2),
        transforms(0.1, tool=3, base=4),
        transforms(0.2, tool=5),
    ]
    episode = one_episode(messages, "/tf/transforms/tool/transform/translation")
    assert list(observed(episode).values()) == [[[0, 0, 2], [0, 0, 3], [0, 0, 5]]]


@pytest.mark.parametrize(
    ("point", "expected"), [("last", [[3, 4], [6, 5]]), ("first", [[1, 2], [6, 5]])]
)
def test_a_trajectory_gives_one_point_by_joint_name(one_episode, point, expected):
    def trajectory(seconds, names, *points):
        values = {"joint_names": names, "points": [{"positions": p} for p in points]}
        return "/arm", seconds, "trajectory_msgs/JointTrajectory", values

    messages = [
        joints(0, a=0),
        trajectory(0, ["a", "b"], [1, 2], [3, 4]),
        trajectory(0.05, ["a", "b"]),
    ]
    messages.append(trajectory(0.1, ["b", "a"], [5, 6]))
    episode = one_episode(messages, "/joint_states", "/arm", trajectory_point=point)
    assert episode.columns["action"].tolist() == expected and episode.names["action"] == ["a", "b"]
    assert f"up to 2 points, and only the {point}" in episode.file_warnings


def test_a_goals_trajectory_is_read_by_name_though_it_has_as_many_points_as_joints(one_episode):
    def goal(seconds, names, *points):
        values = {"joint_names": names, "points": [{"positions": p} for p in points]}
        return "/goal", seconds, "lab/Goal", {"trajectory": values}

    messages = [joints(0, a=0), goal(0, ["a", "b"], [1, 2], [3, 4]), goal(0.1, ["b", "a"], [5, 6])]
    episode = one_episode(messages, "/joint_states", "/goal/trajectory/positions")
    assert episode.columns["action"].tolist() == [[3, 4], [6, 5]]
    assert episode.names["action"] == ["a", "b"]


def test_an_array_keeps_its_type_and_must_keep_its_length(one_episode):
    def array(seconds, *data):
        layout = {"dim": [{"label": "row" * len(data), "size": len(data)}]}
        return "/grid", seconds, "std_msgs/Int16MultiArray", {"layout": layout, "data": data}

    episode = one_episode([array(0, 1, -2), array(0.1, 3, 4)], "/grid")
    assert observed(episode) == {"grid": [[1, -2], [3, 4]]} and not episode.names
    assert episode.fields["observation/grid"].dtype == "int16"
    for other in ((3,), (3, 4, 5)):
        with pytest.raises(Rejected, match="/grid/data changes its length"):
            one_episode([array(0, 1, 2), array(0.1, *other)], "/grid")
    episode = one_episode([array(0, 1, 2), array(0.1, 3, 4, 5)], "/grid/data/1")
    assert observed(episode) == {"grid_data_1": [[2], [4]]} and episode.unused == [
        "the rest of /grid/data"
    ]


def test_laser_ranges_beyond_the_limits_become_the_limits(one_episode):
    scan = {
        "range_min": 0.25,
        "range_max": 8,
        "ranges": [1, INF, -INF, NAN],
        "intensities": [1] * 4,
    }
    episode = one_episode([("/scan", 0, "sensor_msgs/LaserScan", scan)], "/scan")
    assert observed(episode) == {"scan": [[1, 8, 0.25, 8]]} and "`range_max`" in episode.warnings[0]


def test_a_point_clouds_bytes_are_not_taken_for_numbers(one_episode):
    with pytest.raises(Rejected, match="/cloud holds point clouds"):
        one_episode([("/cloud", 0, "sensor_msgs/PointCloud2", {"data": [0, 0, 128, 63]})], "/cloud")


def hand(seconds, mode, width):
    fingers = [{"touching": True, "force": [1, 2]}, {"force": [3, 4]}]
    return (
        "/hand",
        seconds,
        "lab/Hand",
        {"seq": 77, "mode": mode, "width": width, "fingers": fingers},
    )


def test_a_custom_message_gives_its_numbers_but_no_counters(one_episode):
    episode = one_episode([hand(0, "open", -5), hand(0.1, "closing", 6)], "/hand")
    assert observed(episode) == {"hand": [[-5, 1, 1, 2, 0, 3, 4], [6, 1, 1, 2, 0, 3, 4]]}
    assert episode.names["observation/hand"][:3] == [
        "width",
        "fingers.0.touching",
        "fingers.0.force.0",
    ]
    assert episode.unused == ["/hand/seq", "/hand/mode"]


def test_commands_that_each_name_one_joint_become_a_column_each(one_episode):
    sent = [(0, "hip", 1), (0, "toe", 2), (0.1, "toe", 3), (0.2, "hip", 4)]
    messages = [
        ("/one", time, "lab/JointCommand", {"name": name, "cmd": cmd}) for time, name, cmd in sent
    ]
    episode = one_episode([joints(0, a=0), *messages], "/joint_states", "/one")
    assert episode.columns["action"].tolist() == [[1, 2], [1, 3], [4, 3]]
    assert episode.names["action"] == ["hip", "toe"]


def test_an_old_bag_takes_stock_definitions_and_the_users_own(tmp_path):
    path = write_bag(tmp_path / "a", "sqlite3", [*arm_messages(0, 0.1), hand(0, "open", 5)])
    with sqlite3.connect(path / "a.db3") as database:
        database.execute("DELETE FROM message_definitions")
    assert observed(read_bag(path, "/joint_states")[0][0]) == {"joint_states": [[0, 0]]}
    with pytest.raises(Rejected, match=r"definition of lab/msg/Hand.*options\.definitions"):
        read_bag(path, "/hand")
    for folder in (tmp_path / "src/lab/msg", tmp_path / "loose"):
        folder.mkdir(parents=True)
        for name in ("Hand", "Finger"):
            (folder / f"{name}.msg").write_text(CUSTOM[f"lab/msg/{name}"])
    for location in ("src", "loose"):
        [episode], _ = read_bag(path, "/hand/width", definitions=[str(tmp_path / location)])
        assert observed(episode) == {"hand_width": [[5]]}
    (tmp_path / "loose/Finger.msg").write_text("bool touching")
    with pytest.raises(Rejected, match="does not fit the definition"):
        read_bag(path, "/hand", definitions=[str(tmp_path / "loose")])


def test_a_text_topic_is_the_instruction_and_never_goes_stale(one_episode):
    texts = [
        ("/task", time, "std_msgs/String", {"data": text})
        for time, text in ((0, "lift"), (0.75, "pöur"))
    ]
    episode = one_episode(arm_messages() + texts, "/joint_states,/task")
    assert episode.columns["language_instruction"] == [b"lift"] * 8 + ["pöur".encode()] * 2
    assert list(observed(episode)) == ["joint_states"]


def raw_image(pixels, encoding, padding=3, height=None):
    rows = pixels.view(np.uint8).reshape(len(pixels), -1)
    rows = np.pad(rows, ((0, 0), (0, padding)), constant_values=99)
    values = {"height": height or len(pixels), "width": pixels.shape[1], "encoding": encoding}
    values |= {
        "is_bigendian": pixels.dtype.byteorder == ">",
        "step": rows.shape[1],
        "data": rows.ravel(),
    }
    return "/camera", 0, "sensor_msgs/Image", values


def compressed_image(data, text, seconds=0):
    values = {"format": text, "data": np.frombuffer(data, np.uint8)}
    return "/camera", seconds, "sensor_msgs/CompressedImage", values


def stored_frame(tmp_path, message):
    [episode], _ = read_bag(write_bag(tmp_path / "a", "ros1", [message]), "/camera")
    data = np.frombuffer(episode.columns["observation/camera"][0], np.uint8)
    pixels = cv2.imdecode(data, cv2.IMREAD_UNCHANGED)
    if episode.fields["observation/camera"].dtype == "float32":
        return np.ascontiguousarray(pixels[..., [2, 1, 0, 3]]).view(np.float32)[..., 0]
    return pixels[..., ::-1] if pixels.ndim == 3 else pixels


def tiled(pattern):
    pattern = np.uint8(pattern)
    return np.tile(pattern, (8 // len(pattern), 8 // pattern.shape[1], 1)[: pattern.ndim])


R, G, B = 200, 100, 50
Y, U, V = 123, 91, 175  # the same colour in BT.601
ORANGE = {
    "rgb8": tiled([[[R, G, B]]]),
    "bgr8": tiled([[[B, G, R]]]),
    "rgba8": tiled([[[R, G, B, 255]]]),
    "bgra8": tiled([[[B, G, R, 255]]]),
    "bgr16": tiled([[[B, G, R]]]).astype(np.uint16) * 257,
    "bayer_rggb8": tiled([[R, G], [G, B]]),
    "bayer_bggr8": tiled([[B, G], [G, R]]),
    "bayer_gbrg8": tiled([[G, B], [R, G]]),
    "bayer_grbg16": tiled([[G, R], [B, G]]).astype(np.uint16) * 257,
    "yuv422": tiled([[[U, Y], [V, Y]]]),
    "yuv422_yuy2": tiled([[[Y, U], [Y, V]]]),
    "nv21": np.vstack([tiled([[Y]]), tiled([[V, U]])[:4]]),
}


@pytest.mark.parametrize("encoding", ORANGE)
def test_raw_images_with_padded_rows_become_rgb(tmp_path, encoding):
    pixels = stored_frame(tmp_path, raw_image(ORANGE[encoding], encoding, height=8))
    assert_allclose(pixels, ORANGE["rgb8"], atol=2)


@pytest.mark.parametrize(
    ("encoding", "dtype"), [("mono8", "u1"), ("mono16", "<u2"), ("16UC1", ">u2"), ("32FC1", ">f4")]
)
def test_grey_and_depth_images_are_exact(tmp_path, encoding, dtype):
    pixels = np.arange(12).reshape(3, 4).astype(dtype)
    recorded = pixels.copy()
    recorded[0, 0] = NAN if encoding == "32FC1" else 0
    assert_array_equal(stored_frame(tmp_path, raw_image(recorded, encoding)), pixels)


def test_jpegs_are_copied_whatever_their_format_says(one_episode):
    jpegs = [cv2.imencode(".jpg", frame)[1].tobytes() for frame in smooth_frames(3)]
    messages = [
        compressed_image(jpegs[0], "rgb8; jpeg compressed bgr8", 0),
        compressed_image(b"no step holds this, so it is never looked at", "h264", 0.05),
        compressed_image(jpegs[1], "", 0.1),
        compressed_image(jpegs[2] + bytes(9), "png ", 0.3),
    ]
    assert one_episode(messages, "/camera").columns["observation/camera"] == [
        jpegs[n] for n in (0, 1, 1, 2)
    ]
    with pytest.raises(Rejected, match="format 'h264' is no JPEG"):
        one_episode(messages[1:2], "/camera")


def test_a_jpeg_that_is_cut_short_or_of_another_size_is_refused(one_episode):
    first, other = (
        cv2.imencode(".jpg", smooth_frames(1, (n, 64))[0])[1].tobytes() for n in (48, 32)
    )
    for second, error in ((first[:-50], "is cut short"), (other, r"Frame 1 is jpeg uint8\[32")):
        with pytest.raises(Rejected, match=error):
            one_episode([compressed_image(first, ""), compressed_image(second, "", 0.1)], "/camera")


def test_an_episode_of_very_many_frames_is_warned_of(tmp_path):
    jpeg = cv2.imencode(".jpg", smooth_frames(1, (8, 8))[0])[1].tobytes()
    path = write_bag(tmp_path / "a", "ros1", [compressed_image(jpeg, "", t) for t in (0, 1)])
    assert "has 10,001 frames" in read_bag(path, "/camera", fps=10_000)[1]
    assert "frames" not in read_bag(path, "/camera", fps=10_000, max_seconds=0.5)[1]


DEPTH = np.uint16([[0, 0, 5], [3, 0, 1000]])
PNG = cv2.imencode(".png", DEPTH)[1].tobytes()
# 2 zeros and 2 others (+5, -2), then 1 zero and 1 other (+997). Doubled, 997 is 3712 in octal.
RVL = struct.pack("<4I", 3, 2, 0x22A1311A, 0x9F300000)


@pytest.mark.parametrize(
    ("text", "data"),
    [
        ("16UC1; png compressed ", PNG),
        ("16UC1; compressedDepth", b"\xff\xd8" * 6 + PNG),
        ("16UC1; compressedDepth rvl", bytes(12) + RVL),
        ("32FC1; compressedDepth png", struct.pack("<iff", 0, 10, -1) + PNG),
        ("32FC1; compressedDepth rvl", struct.pack("<iff", 0, 10, -1) + RVL),
    ],
    ids=range(5),
)
def test_compressed_depth_is_decoded(tmp_path, text, data):
    expected = [[0, 0, 10 / 6], [10 / 4, 0, 10 / 1001]] if "32FC1" in text else DEPTH
    assert_allclose(stored_frame(tmp_path, compressed_image(data, text)), expected, rtol=1e-6)
