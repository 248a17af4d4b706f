"""Different robots in one batch: declared fields, their transforms, and trajectory transforms."""

import json
import shutil

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import pipelines
import trackway
from tests.support import demo, make_dataset, run, solid
from trackway import TrackwayError
from trackway.data.fields import rotations
from trackway.data.sampling import measure
from trackway.data.sampling.function_hash import function_hash
from trackway.trees import map_leaves

SCIPY = {
    "euler": lambda r: r.as_euler("xyz"),
    "quaternion": lambda r: r.as_quat(canonical=True),
    "quaternion_wxyz": lambda r: r.as_quat(canonical=True, scalar_first=True),
    "axis_angle": lambda r: r.as_rotvec(),
    "rot6d": lambda r: r.as_matrix()[:, :2].reshape(-1, 6),
}


def load(folder, dataset=None, **config):
    return trackway.load({"datasets": {"d": {"path": folder, **(dataset or {})}}, **config})


def commands(data, step, state):
    """What a policy that copies the data would command."""
    chunk = data.sample("d", 0, step)["action"]
    return data.codecs["d"].commands(chunk, lambda *_: state[None, step : step + 1], None)


@pytest.mark.parametrize("kind", SCIPY)
@pytest.mark.parametrize("wanted", SCIPY)
def test_rotations_convert_as_scipy_does(kind, wanted):
    turns = Rotation.concatenate(
        [Rotation.random(300, rng=0), Rotation.identity(), Rotation.from_rotvec(np.eye(3) * 3.14)]
    )
    turns = turns[np.abs(np.cos(turns.as_euler("xyz")[:, 1])) > 1e-3]
    found = rotations.from_quaternion(
        rotations.to_quaternion(SCIPY[kind](turns), kind, np), wanted, np
    )
    np.testing.assert_allclose(rotations.wrap(found - SCIPY[wanted](turns), np), 0, atol=1e-8)


def test_euler_angles_survive_gimbal_lock():
    locked = Rotation.from_euler("xyz", [[0.3, np.pi / 2, -1.0], [2.0, -np.pi / 2, 0.5]])
    angles = rotations.from_quaternion(tuple(locked.as_quat().T), "euler", np)
    assert (Rotation.from_euler("xyz", angles) * locked.inv()).magnitude().max() < 1e-6


def test_named_fields_align_and_absent_ones_are_masked(tmp_path):
    one = demo(4, 0, state=7, action=7, front=solid((200, 0, 0)))
    two = demo(
        4,
        1,
        state=14,
        action=14,
        scale=50,
        **{c: solid((0, 0, 200)) for c in ("top", "left", "right")},
    )
    mapping = {"arm": "{}[7:13]", "grip": "{}[13]", "other_arm": "{}[0:7]"}
    datasets = {
        "one": {"path": make_dataset(tmp_path / "one", [one]), "images": {"main": "front"}},
        "two": {"path": make_dataset(tmp_path / "two", [two]), "images": {"main": "top"}},
    }
    for group in ("state", "action"):
        datasets["one"][group] = {"arm": f"{group}[0:6]", "grip": f"{group}[6]"}
        datasets["two"][group] = {name: text.format(group) for name, text in mapping.items()}
    config = {"datasets": datasets, "images": {"main": [8, 8], "left": [8, 8]}, "scales": [1]}
    data = trackway.load(config | {"normalize": "none"})
    first, second = data.sample("one", 0, 2), data.sample("two", 0, 2)
    np.testing.assert_array_equal(first["action"][0, 0], [*one["actions"][2], *[0] * 7])
    np.testing.assert_array_equal(second["action"][0, 0], np.roll(two["actions"][2], 7))
    np.testing.assert_array_equal(
        second["observation"]["state"][0, 0], np.roll(two["obs"]["state"][2], 7)
    )
    batch = data.batch(0)
    is_two, seen = batch["dataset_id"] == 1, batch["observation"]
    for mask in (batch["action_mask"][:, 0], seen["state_mask"], batch["delta_state_mask"]):
        np.testing.assert_array_equal(mask, is_two[:, None] | (np.arange(14) < 7))
    assert seen["image_mask"]["main"].all() and (seen["image_mask"]["left"] == is_two).all()
    assert (
        not seen["image"]["left"][~is_two].any()
        and (seen["image"]["main"][~is_two, ..., 0] > 190).all()
    )
    assert "action/other_arm" not in data.statistics["one"]
    np.testing.assert_allclose(
        data.statistics["two"]["action/grip"]["std"], two["actions"][:, 13].std(), rtol=1e-6
    )

    unnamed = trackway.load(
        {"datasets": {name: {"path": d["path"]} for name, d in datasets.items()}}
    ).batch(0)
    np.testing.assert_array_equal(
        unnamed["action_mask"].sum(axis=(1, 2)), 7 + 7 * unnamed["dataset_id"]
    )


def test_grippers_stay_out_of_deltas_and_clipping_and_commands_round_trip(tmp_path):
    episode = demo(200, state=14, action=14)
    state, action = episode["obs"]["state"], episode["actions"]
    action[:, 6], action[:, 13] = np.arange(200) % 2, np.linspace(45, 65, 200)
    mapping = {
        "state": {"arms": "state[0:6,7:13]", "grippers": "state[6,13]"},
        "action": {
            "arms": "action[0:6,7:13]",
            "left": "action[6]",
            "right": {"key": "action[13]", "gripper": [65, 45]},
        },
    }
    data = load(
        make_dataset(tmp_path / "d", [episode]),
        mapping,
        action={"arms": {"relative_to": "arms"}, "left": {}, "right": {}},
        normalize={"default": "bounds", "left": "none", "right": "none"},
        scales=[1],
        delta_fields=["arms"],
        n_action=2,
    )
    batch = data.sample("d", 0, 0)
    assert batch["delta"].shape == (1, 1, 12)
    np.testing.assert_allclose(batch["action"][0, :, 12:], [[0, 1], [1, 1 - 1 / 199]], atol=1e-6)
    for step in (0, 100, 198):
        found = commands(data, step, state)
        joined = np.concatenate(
            [found["arms"][..., :6], found["left"], found["arms"][..., 6:], found["right"]], -1
        )
        np.testing.assert_allclose(joined[0], action[step : step + 2], atol=1e-4)


def test_deltas_respect_angles_and_rotations(tmp_path):
    q = Rotation.from_rotvec([0.3, -0.2, 1.0]).as_quat()
    fields = {
        "yaw": [[179.0], [-179]],
        "rpy": np.radians([[0, 0, 179], [0, 0, -179]]),
        "quat": [q, -q],
    }
    kinds = {
        "yaw": {"kind": "angle", "degrees": True},
        "rpy": {"kind": "euler"},
        "quat": {"kind": "quaternion"},
    }
    mapping = {"state": {name: {"key": name, **kind} for name, kind in kinds.items()}}
    folder = make_dataset(
        tmp_path / "d", [demo(2, **fields)], scales=[1], delta_fields=list(fields)
    )
    data = load(
        folder,
        mapping,
        scales=[1],
        normalize="none",
        state={"quat": {}, "rpy": {}, "yaw": {"encoding": "sincos"}},
    )
    batch = data.sample("d", 0, 0)
    np.testing.assert_allclose(np.degrees(batch["delta"][0, 0]), [0, 0, 0, 0, 0, 2, 2], atol=1e-5)
    np.testing.assert_allclose(
        batch["observation"]["state"][0, 0, -2:], [0.017452, -0.999848], atol=1e-6
    )
    assert data.statistics["d"]["delta/1/yaw"]["mean"] == pytest.approx([np.radians(2)])


@pytest.mark.parametrize("encoding", [None, "rot6d", "euler", "axis_angle"])
def test_relative_rotations_and_angles_round_trip(tmp_path, encoding):
    now, target = Rotation.random(20, rng=0), Rotation.random(20, rng=1)
    headings = np.random.default_rng(0).uniform(-180, 180, (2, 20, 1))
    state, action = (
        np.hstack([now.as_euler("xyz"), headings[0]]),
        np.hstack([target.as_quat(canonical=True), headings[1]]),
    )
    angle = {"kind": "angle", "degrees": True}
    mapping = {
        "state": {
            "rot": {"key": "state[:3]", "kind": "euler"},
            "yaw": {"key": "state[3]", **angle},
        },
        "action": {
            "rot": {"key": "action[:4]", "kind": "quaternion"},
            "yaw": {"key": "action[-1]", **angle},
        },
    }
    declared = {
        "rot": {"relative_to": "rot", "encoding": encoding},
        "yaw": {"relative_to": "yaw", "encoding": "sincos"},
    }
    folder = make_dataset(tmp_path / "d", [{"obs": {"state": state}, "actions": action}])
    raw = load(folder, mapping, action=declared, n_action=3, normalize="none").sample("d", 0, 5)[
        "action"
    ][0]
    np.testing.assert_allclose(
        raw[:, :-2], SCIPY[encoding or "quaternion"](target[5:8] * now[5].inv()), atol=1e-5
    )
    np.testing.assert_allclose(
        raw[:, -2], np.sin(np.radians(headings[1, 5:8, 0] - headings[0, 5, 0])), atol=1e-5
    )
    found = commands(load(folder, mapping, action=declared, n_action=3), 5, state)
    np.testing.assert_allclose(found["rot"][0], action[5:8, :4], atol=1e-5)
    np.testing.assert_allclose((found["yaw"][0] - action[5:8, 4:] + 180) % 360, 180, atol=1e-3)


@pytest.mark.parametrize("feed", ["indexed", "stream"])
def test_points_can_be_seen_from_an_objects_own_frame(tmp_path, feed):
    """The block at (1, 1) faces +y, so a point north of it is ahead, and one to the west is left."""
    states = np.array([[1.0, 3, 1, 1, 90], [5, 5, 4, 5, 180]])
    path = make_dataset(
        tmp_path / "d", [{"obs": {"state": states}, "actions": np.array([[0.0, 3], [1, 7]])}]
    )
    angle = {"key": "state[4]", "kind": "angle", "degrees": True}
    config = {
        "datasets": {
            "d": {
                "path": path,
                "state": {"angle": angle, "block": "state[2:4]", "hand": "state[:2]"},
            }
        },
        "state": {"angle": {}, "block": {}, "hand": {"relative_to": "block", "heading": "angle"}},
        "action": {"action": {"relative_to": "hand", "heading": "angle"}},
        "n_action": 2,
        "normalize": "none",
    }
    data = pipelines.open_data(config | {"feed": feed})
    batch = data.example("d")[1]
    np.testing.assert_allclose(batch["observation"]["state"][0, 0, 3:], [2, 0], atol=1e-6)
    np.testing.assert_allclose(batch["action"][0], [[0, 1], [4, 0]], atol=1e-6)
    assert data.statistics["d"]["observation/hand"]["mean"] == pytest.approx([0.5, 0], abs=1e-6)
    commands = data.codecs["d"].commands(
        batch["action"], lambda _, at: states[at], np.zeros((1, 1), int)
    )
    np.testing.assert_allclose(commands["action"][0], [[0, 3], [1, 7]], atol=1e-5)
    with pytest.raises(TrackwayError, match="cannot take the heading 'block'"):
        trackway.load(config | {"action": {"action": {"heading": "block"}}})


def test_datasets_that_disagree_on_a_rotation_need_one_encoding(tmp_path):
    turns = Rotation.random(3, rng=0)
    datasets = {
        kind: {
            "path": make_dataset(tmp_path / kind, [demo(3, r=SCIPY[kind](turns))]),
            "state": {"r": {"key": "r", "kind": kind}},
        }
        for kind in ("euler", "quaternion")
    }
    with pytest.raises(TrackwayError, match="as euler and quaternion"):
        trackway.load({"datasets": datasets})
    data = trackway.load(
        {"datasets": datasets, "state": {"r": {"encoding": "rot6d"}}, "normalize": "none"}
    )
    for name in datasets:
        np.testing.assert_allclose(
            data.sample(name, 0, 1)["observation"]["state"][0, 0],
            SCIPY["rot6d"](turns)[1],
            atol=1e-6,
        )


def skip_two(trajectory):
    trajectory["action"] *= 2
    trajectory["observation"]["speed"] = trajectory["observation"]["state"][:, :1] + 1
    trajectory["language_instruction"] = np.array([f"step {t}" for t in trajectory["_frame_index"]])
    return map_leaves(lambda column: column[2:], trajectory)


def test_a_transform_changes_fields_and_drops_steps_with_their_images(tmp_path):
    episode = demo(5, final=True, cam=np.concatenate([solid((40 * t, 0, 0), 1) for t in range(5)]))
    folder = make_dataset(tmp_path / "d", [episode], images={"*": {"encoding": "png"}})
    data = load(
        folder,
        {"transform": skip_two},
        normalize="none",
        images={"cam": [4, 4]},
        language=True,
        n_obs=2,
    )
    assert data.sizes == {"d": 3} and set(data.batch(0)["step_id"]) == {2, 3, 4}
    batch = data.sample("d", 0, 2)
    np.testing.assert_array_equal(batch["action"][0, 0], 2 * episode["actions"][2])
    np.testing.assert_array_equal(
        batch["observation"]["state"][0, :, 0], episode["obs"]["state"][[2, 2], 0] + 1
    )
    assert batch["observation"]["image"]["cam"][0, :, 0, 0, 0].tolist() == [80, 80]
    assert batch["language_instruction"].tolist() == ["step 2"]
    np.testing.assert_allclose(
        data.statistics["d"]["action"]["mean"], 2 * episode["actions"][2:].mean(0), rtol=1e-6
    )
    with pytest.raises(TrackwayError, match="Slice every entry alike"):
        load(folder, {"transform": lambda t: t | {"action": t["action"][1:]}})


def test_an_exclusion_list_in_a_file(tmp_path):
    (tmp_path / "bad.json").write_text(json.dumps([0, 2]))
    folder = make_dataset(tmp_path / "d", [demo(3, seed) for seed in range(4)])
    assert set(load(folder, {"exclude": tmp_path / "bad.json"}).batch(0)["episode_id"]) == {1, 3}


def test_every_change_recomputes_the_statistics_and_nothing_else_does(tmp_path, cache, monkeypatch):
    episodes = [demo(20, seed, action=3) for seed in range(4)]
    folder, passes = make_dataset(tmp_path / "d", episodes), []
    monkeypatch.setattr(
        measure, "_measure", lambda *a, original=measure._measure: passes.append(1) or original(*a)
    )

    def mean(n_action=2, threshold=0, body="t['action'] + 1"):
        transform = eval(f"lambda t: t | {{'action': {body}}}")
        dataset = {"filter": lambda t: t["_traj_index"][0] >= threshold, "transform": transform}
        data = load(folder, dataset, n_action=n_action, action={"action": {"relative_to": "state"}})
        return tuple(data.statistics["d"]["action"]["mean"])

    means = [mean(), mean(n_action=5), mean(threshold=1), mean(body="t['action'] + 2")]
    assert (mean(), len(passes)) == (means[0], 4)
    # Another tool rewrites the shard, to the same size, and leaves our index and statistics behind.
    episodes[1]["actions"][7, 0] += 1
    make_dataset(tmp_path / "changed", episodes)
    for shard in (tmp_path / "changed").glob("*.tfrecord-*"):
        shutil.copyfile(shard, tmp_path / "d" / shard.name)
    assert len({*means, mean()}) == 5
    plain = load(folder).statistics["d"]["action"]["mean"]
    np.testing.assert_allclose(
        plain, np.concatenate([e["actions"] for e in episodes]).mean(0), rtol=1e-5
    )


def test_a_fingerprint_follows_helpers_constants_and_objects():
    template = """
import functools, numpy as np
LIMIT = np.array([{}])
def helper(x): return np.abs(x) * {}
class Scaled:
    def __init__(self, gain): self.gain = gain
    def __call__(self, x, shift): return [helper(v) for v in x if v < LIMIT] * self.gain + shift + {}
function = functools.partial(Scaled({}), shift={})
"""

    def fingerprint(*numbers):
        names = {"__name__": "a_config"}
        exec(template.format(*numbers), names)
        return function_hash(names["function"])

    assert fingerprint(1, 1, 1, 1, 1) == fingerprint(1, 1, 1, 1, 1)
    assert len({fingerprint(*(1 + (np.arange(5) == changed))) for changed in range(-1, 5)}) == 6


@pytest.mark.parametrize(
    "code",
    [
        "import helpers.units\ndef f(t): return helpers.units.fix(t)",
        "def f(t):\n from helpers import units\n return units.fix(t)",
    ],
)
def test_a_fingerprint_follows_a_users_own_package(tmp_path, code):
    (tmp_path / "helpers").mkdir()
    script = f"{code}\nfrom trackway.data.sampling.function_hash import *\nprint(function_hash(f))"
    found = []
    for gain in (1, 1, 1000):
        (tmp_path / "helpers/units.py").write_text(f"def fix(t): return t * {gain}")
        found.append(run("python", "-c", script, cwd=tmp_path).stdout)
    assert found[0] == found[1] != found[2]


def test_a_shared_field_that_normalize_gives_two_modes_gets_a_warning(tmp_path, caplog):
    both = make_dataset(tmp_path / "a", [demo(9, grip=np.arange(9.0))])
    datasets = {"a": {"path": both}, "b": {"path": both, "state": {"grip": "grip"}}}
    trackway.load({"datasets": datasets, "normalize": {"observation": "bounds"}})
    assert "normalise" not in caplog.text
    trackway.load({"datasets": datasets, "normalize": {"state": "bounds"}})
    assert "normalise state field 'grip' as bounds and gaussian" in caplog.text


def test_a_transforms_column_of_one_text_for_each_step_stays_text(tmp_path):
    def worded(count):
        def transform(episode):
            return episode | {"said": np.full((len(episode["action"]), count), "wave")}

        dataset = {"path": folder, "transform": transform, "language": "said"}
        return trackway.load({"datasets": {"d": dataset}, "language": True}).batch(0)

    folder = make_dataset(tmp_path / "d", [demo(9)])
    assert set(worded(1)["language_instruction"]) == {"wave"}
    with pytest.raises(TrackwayError, match="said"):
        worded(2)
