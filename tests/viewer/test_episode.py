"""What the server gives of one episode: frames, lines and times."""

import cv2
import numpy as np
import pytest

from tests.support.foreign import sequences_rlds, varied_rlds
from tests.support.lerobot import read_painted
from tests.viewer import rlds
from tests.viewer.rlds import MARKUP, encoded, write_arm
from trackway.trees import flatten


def pixels(frame):
    return cv2.imdecode(frame, cv2.IMREAD_COLOR_RGB).astype(int)


def one_episode(tmp_path, columns, **options):
    return rlds.write(tmp_path / "d", {"train": [columns]}, **options)


@pytest.mark.parametrize("indexed", [True, False])
def test_every_frame_and_value_is_its_steps_own(view, tmp_path, indexed):
    client = view(write_arm(tmp_path / "arm", indexed))
    chunks = client.frames(5, 0), client.frames(5, 1)
    for camera, key in enumerate(["observation/front", "observation/wrist"]):
        shown = [read_painted(pixels(frame)) for chunk in chunks for frame in chunk[key]]
        assert shown == [(step, camera) for step in range(39)]
    assert client.lines(5, "observation/state", 1, 2, start=3, stop=6) == [
        {"steps": [3, 4, 5], "values": [-3, -4, -5]},
        {"steps": [3, 4, 5], "values": [5, 5, 5]},
    ]
    assert client.lines(3, "observation/state", 1, start=6, stop=8)[0]["values"] == [-6, "nan"]
    state, action, *others = client.get("dataset")["fields"]
    assert state["names"] == ["shoulder", "elbow", MARKUP] and action["key"] == "action"
    assert state["is_open"] and action["is_open"] and not any(f["is_open"] for f in others)


def test_a_filler_action_is_not_plotted_and_the_final_observation_is(view, arm):
    client = view(arm)
    assert client.lines(0, "action")[0]["values"] == [2 * step for step in range(39)]
    assert client.lines(0, "observation/state")[0]["values"] == list(range(40))


@pytest.mark.parametrize("indexed", [True, False])
@pytest.mark.parametrize("kind", ["uint16", "float32", "tensor"])
def test_depth_keeps_one_scale_over_the_episode(view, tmp_path, kind, indexed):
    """The left strip stays at 2000, the middle moves from 1000 to 3000, the right is not measured."""
    depth = np.zeros((3, 16, 48, 1), "uint16" if kind == "uint16" else "float32")
    depth[:, :, :16], depth[:, :, 16:32] = 2000, np.reshape([1000, 2000, 3000], (3, 1, 1, 1))
    if kind != "uint16":
        depth[1, :, 32:], depth[2, :, 32:] = np.nan, np.inf
    column = depth[..., 0] if kind == "tensor" else encoded(depth, "png")
    client = view(one_episode(tmp_path, {"observation/d": column}, indexed=indexed))
    assert client.get("episodes/0")["depth_scales"] == {"observation/d": [1000, 3000]}
    frames = np.array([pixels(frame)[8, 8::16] for frame in client.frames(0)["observation/d"]])
    near, *_, far = client.get("dataset")["depth_colours"]
    assert np.abs(np.subtract(near, far)).max() > 50
    np.testing.assert_allclose(frames[:, 1], [near, frames[0, 0], far], atol=6)
    np.testing.assert_allclose(frames[:, 0], frames[[0, 0, 0], 0], atol=6)
    assert frames[:, 0].max() > 200 and frames[:, 2].max() < 6


def test_colour_that_is_stored_as_a_tensor_is_a_camera(view, tmp_path):
    red = np.tile(np.uint8([250, 10, 10]), (2, 16, 16, 1))
    matrix = np.zeros((2, 4, 4), np.float32)
    client = view(one_episode(tmp_path, {"observation/rgb": red, "observation/pose": matrix}))
    np.testing.assert_allclose(pixels(client.frames(0)["observation/rgb"][1]), red[1], atol=4)
    assert [(f["key"], f["width"]) for f in client.get("dataset")["fields"]] == [
        ("observation/pose", 16)
    ]


def test_a_depth_frame_that_is_no_image_is_sent_empty(view, tmp_path):
    field, images = encoded(np.ones((2, 16, 16, 1), np.uint16), "png")
    client = view(one_episode(tmp_path, {"observation/d": (field, [b"junk", images[1]])}))
    assert [len(frame) > 0 for frame in client.frames(0)["observation/d"]] == [False, True]


def test_a_long_episode_is_thinned_without_losing_a_spike_or_a_gap(view, tmp_path):
    state = np.sin(np.arange(100_000, dtype=np.float32) / 999)
    state[[12_345, 54_321, 77_777]] = 50, -50, np.nan
    client = view(one_episode(tmp_path, {"observation": state}))
    (line,) = client.lines(0, "observation")
    points = dict(zip(line["steps"], line["values"], strict=True))
    assert len(points) <= 2048 and {0, 99_999} <= points.keys()
    assert [points[12_345], points[54_321], points[77_777]] == [50, -50, "nan"]
    np.testing.assert_array_equal(np.float32(line["values"]), state[line["steps"]])
    (exact,) = client.lines(0, "observation", start=90_000, stop=92_048)
    assert exact["values"] == state[90_000:92_048].tolist()


@pytest.mark.parametrize(
    ("stamps", "recorded", "flag", "expected"),
    [
        ([7, 7.5, 8, 11, np.nan], 9, None, ["timestamps", 2, [0, 0.5, 1, 4, 4.5]]),
        ([7, 7.5, 2, 2.5, 3], None, None, ["timestamps", 2, [0, 0.5, 1, 1.5, 2]]),
        ([7, 7.5, 8, 8.5, 9], 9, 30, ["flag", 30, None]),
        ([np.nan] * 5, 9, None, ["dataset", 9, None]),
        ([0, 100, 200, 300, 400], None, None, ["unknown", None, None]),  # perhaps milliseconds
    ],
)
def test_the_rate_comes_from_the_flag_the_timestamps_or_the_dataset(
    view, tmp_path, stamps, recorded, flag, expected
):
    client = view(one_episode(tmp_path, {"timestamp": np.float64(stamps)}, fps=recorded), fps=flag)
    assert list(client.get("episodes/0")["timing"].values()) == expected


@pytest.mark.parametrize("indexed", [True, False])
def test_episodes_of_no_step_and_of_one_open(view, tmp_path, indexed):
    episodes = [
        {
            "observation/state": np.ones((length, 300), np.float32),
            "action": np.ones(length, np.float32),
            "is_last": np.ones(length, bool),
            "language_instruction": ["go"] * length,
        }
        for length in (0, 1)
    ]
    client = view(rlds.write(tmp_path / "d", {"train": episodes}, indexed=indexed)).scan()
    assert [client.get(f"episodes/{row}")["instructions"] for row in (0, 1)] == [[], [[0, "go"]]]
    assert client.lines(1, "observation/state", 299) == [{"steps": [0], "values": [1]}]
    assert client.lines(1, "action") == [{"steps": [], "values": []}]
    assert client.get("status")["scan"]["examined"] == 2


@pytest.mark.parametrize(
    "path",
    [
        "episodes/10",
        "episodes/-1",
        "episodes/x/review",
        "episodes/0/frames/2",
        "episodes/0/lines?key=observation/front&first=0&count=1&start=0&stop=9",
        "episodes/0/lines?key=action&first=1&count=1&start=0&stop=9",
        "episodes?sort=id;DROP TABLE episodes",
        "episodes?colour=red",
        f"ids/{10**30}",
        "ids/10",
    ],
)
def test_a_request_for_what_is_not_there_is_refused_with_a_reason(view, arm, path):
    response = view(arm).http.get(f"/api/{path}")
    assert response.status_code == 400 and response.json()["error"]


@pytest.mark.long
def test_every_kind_of_field_that_tfds_writes_is_shown(view, tmp_path):
    folder, splits = varied_rlds(tmp_path / "varied")
    client, expected = view(folder).scan(), flatten(splits["train"][2])
    fields = client.get("dataset")["fields"]
    assert {"action/move", "action/grip", "observation/packed"} <= {f["key"] for f in fields}
    for field in fields:
        lines = client.lines(2, field["key"], count=field["width"], stop=8)
        values = expected[field["key"]][:8].reshape(8, -1).T
        assert [line["values"] for line in lines] == values.tolist(), field
    side = pixels(client.frames(2)["observation/side"][4])
    np.testing.assert_array_equal(side, expected["observation/side"][4])
    assert client.get("episodes/2")["metadata"] == {"robot": "arm 0", "target": "2.0, -2.0"}
    assert client.ids(search="TÂCHE 9") == [4]

    client = view(sequences_rlds(tmp_path / "sequences")).scan()
    assert client.lines(0, "observation/joints")[0]["values"] == [0, 1, 2, 3]
    assert "error" not in client.get("episodes/0") and not client.get("status")["scan"]["error"]
