"""`trackway.open_x` on generated episodes of every schema, against rules written as plain loops."""

import itertools
import json

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import trackway
from benchmarks.open_x_data import with_frames_of
from benchmarks.open_x_schemas import SCHEMAS, SECOND_SPLITS, SUFFIX, VERSIONS
from tests.support.open_x import (
    BLANK,
    SIZE,
    TRAIN_LENGTHS,
    colour,
    episodes_of,
    schema_of,
    write_open_x,
)
from trackway.data.storage.schema import read_schema
from trackway.trees import flatten, map_leaves

SHORT_NAMES = {
    "fractal": "fractal20220817_data",
    "kuka": "kuka",
    "bridge": "bridge_dataset",
    "taco": "taco_play",
    "jaco": "jaco_play",
    "cable": "berkeley_cable_routing",
    "roboturk": "roboturk",
    "door": "nyu_door_opening_surprising_effectiveness",
    "viola": "viola",
    "ur5": "berkeley_autolab_ur5",
    "toto": "toto",
    "table": "language_table",
    "hydra": f"stanford_hydra_dataset{SUFFIX}",
    "buds": f"austin_buds_dataset{SUFFIX}",
    "franka": f"nyu_franka_play_dataset{SUFFIX}",
    "furniture": f"furniture_bench_dataset{SUFFIX}",
    "kitchen": f"ucsd_kitchen_dataset{SUFFIX}",
    "sailor": f"austin_sailor_dataset{SUFFIX}",
    "sirius": f"austin_sirius_dataset{SUFFIX}",
    "bc_z": "bc_z",
    "edan": f"dlr_edan_shared_control{SUFFIX}",
    "iamlab": f"iamlab_cmu_pickup_insert{SUFFIX}",
    "mutex": "utaustin_mutex",
    "fanuc": "berkeley_fanuc_manipulation",
    "stretch": "cmu_stretch",
    "droid": "droid",
    "libero": "libero_spatial_no_noops",
}
ROLES = ("primary", "secondary", "wrist")
CAMERAS = {
    **dict.fromkeys(
        ("fractal", "kuka", "toto", "kitchen", "bc_z", "edan", "stretch"), ("image", None, None)
    ),
    **dict.fromkeys(
        ("hydra", "buds", "mutex", "furniture", "sailor", "sirius", "iamlab", "fanuc", "libero"),
        ("image", None, "wrist_image"),
    ),
    "bridge": ("image_0", "image_1", None),
    "taco": ("rgb_static", None, "rgb_gripper"),
    "jaco": ("image", None, "image_wrist"),
    "cable": ("image", "top_image", "wrist45_image"),
    "roboturk": ("front_rgb", None, None),
    "door": (None, None, "image"),
    "viola": ("agentview_rgb", None, "eye_in_hand_rgb"),
    "ur5": ("image", None, "hand_image"),
    "table": ("rgb", None, None),
    "franka": ("image", "image_additional_view", None),
    "droid": ("exterior_image_1_left", "exterior_image_2_left", "wrist_image_left"),
}
OCTO_BLANKS = {"kuka", "cable", "roboturk", "door", "viola", "toto"}
OCTO_BLANKS |= {"hydra", "buds", "mutex", "franka", "sailor", "sirius"}
# Between them: zlib, bools, integers, float64, text codes, constants and each of the operations.
EVERY_OPERATION = ("kuka", "bridge", "toto", "table", "furniture", "bc_z", "droid")

OCTO_SOUP = {
    **dict.fromkeys(list(SHORT_NAMES)[:25], 1),
    **dict.fromkeys(("taco", "roboturk", "viola", "ur5", "hydra", "kitchen", "fanuc"), 2),
    "fractal": 0.54087122203,
    "kuka": 0.8341046294,
    "franka": 3,
    "table": 0.1,
    "furniture": 0.1,
    "bc_z": 0.2,
}
OCTO_RTX = {short: OCTO_SOUP[short] for short in list(SHORT_NAMES)[:11]}
OCTO_RTX |= {"jaco": 2, "cable": 3, "roboturk": 1, "door": 5, "ur5": 1}
# A weight of 0 marks a dataset that is left out.
MIXTURES = {
    "octo_magic_soup": OCTO_SOUP,
    "octo_rtx": OCTO_RTX,
    "openvla_magic_soup": OCTO_SOUP | {"door": 0, "bc_z": 0},
    "openvla_magic_soup_plus": OCTO_SOUP | {"door": 0, "droid": 0.06},
    "openvla_magic_soup_plus_minus": OCTO_SOUP | {"door": 0, "table": 0, "fractal": 1},
    "openvla_rtx": OCTO_RTX | {"door": 0},
}


def latch(commands):
    """The thresholds are float32, as TensorFlow compares them."""
    limit = np.float32(0.1)
    decisive = [command for command in commands if abs(command) > limit]
    state, states = 0 if decisive and decisive[0] < 0 else 1, []
    for command in commands:
        if abs(command) > limit:
            state = 0 if command > 0 else 1
        states.append(state)
    return states


def binarise(values):
    state, states = values[-1], []
    for value in reversed(values):
        if value > np.float32(0.95):
            state = 1
        elif value < np.float32(0.05):
            state = 0
        states.insert(0, state)
    return states


def clip(value):
    return min(max(value, 0), 1)


def euler(quaternion):
    return Rotation.from_quat(quaternion).as_euler("xyz").tolist()


def standard_action(short, steps, t):
    step = steps[t]
    a, grip = step.get("action"), "action/gripper_closedness_action"
    arm = step.get("action/world_vector", []) + step.get("action/rotation_delta", [0, 0, 0])
    match short:
        case "fractal" | "kuka" | "jaco" | "door" | "ur5":
            return [*arm, latch([other[grip][0] for other in steps])[t]]
        case "bridge":
            now, then = step["observation/state"], steps[t + 1]["observation/state"]
            gripper = binarise([other["action"][6] for other in steps])[t]
            return [*(then[column] - now[column] for column in range(6)), gripper]
        case "taco":
            world = step["action/rel_actions_world"]
            return [*world[:6], clip(world[6])]
        case "cable":
            return [*arm, 0]
        case "roboturk" | "viola":
            return [*arm, 1 - clip(step[grip][0])]
        case "toto":
            return arm + step["action/open_gripper"]
        case "table":
            return [*a, 0, 0, 0, 0, 1]
        case "hydra" | "edan":
            return [*a[:6], 1 - a[6]]
        case "buds" | "sailor" | "sirius" | "mutex" | "libero":
            return [*a[:6], 1 - clip(a[6])]
        case "franka":
            return [*a[7:13], clip(a[13])]
        case "furniture":
            return [*a[:3], *euler(a[3:7]), 1 - clip(a[7])]
        case "kitchen" | "stretch":
            return a[:7]
        case "bc_z":
            move, turn = (step[f"action/future/{k}_residual"][:3] for k in ("xyz", "axis_angle"))
            return [*move, *turn, 1 - step["action/future/target_close"][0]]
        case "iamlab":
            return [*a[:3], *euler(a[3:7]), a[7]]
        case "fanuc":
            return [*a, 1 - step["observation/state"][6]]
        case "droid":
            closed = step["action_dict/gripper_position"][0]
            return [*step["action_dict/cartesian_velocity"], 1 - closed]


def proprio(short, step):
    seen = {key.removeprefix("observation/"): value for key, value in step.items()}
    state = seen.get("state")
    match short:
        case "fractal":
            return seen["base_pose_tool_reached"] + seen["gripper_closed"]
        case "kuka":
            return seen["clip_function_input/base_pose_tool_reached"] + seen["gripper_closed"]
        case "bridge" | "toto" | "sailor" | "sirius" | "edan" | "libero":
            return state
        case "taco":
            return [*seen["robot_obs"][:6], seen["robot_obs"][7]]
        case "jaco":
            return seen["end_effector_cartesian_pos"]
        case "cable":
            return seen["robot_state"]
        case "roboturk" | "door":
            return [0]
        case "viola":
            return seen["joint_states"] + seen["gripper_states"]
        case "ur5":
            return seen["robot_state"][6:14]
        case "table":
            return seen["effector_translation"]
        case "hydra":
            return [*state[:3], *state[7:10], state[24]]
        case "buds" | "mutex" | "iamlab":
            return state[:8]
        case "franka":
            return state[7:13]
        case "furniture":
            return [*state[:7], state[34]]
        case "kitchen" | "fanuc":
            return state[:7]
        case "bc_z":
            return seen["present/xyz"] + seen["present/axis_angle"] + seen["present/sensed_close"]
        case "stretch":
            return [*state[:3], 0, 0, 0, state[3]]
        case "droid":
            return seen["cartesian_position"] + seen["gripper_position"]


def steps_of(episode):
    """Each step's numbers, as flat Python lists."""
    numeric = {key: column for key, column in episode.items() if isinstance(column, np.ndarray)}
    return [
        {key: np.ravel(column[t]).tolist() for key, column in numeric.items()}
        for t in range(len(episode["is_last"]))
    ]


def kept_steps(short, length, like):
    return range(like == "openvla", length - 1) if short == "bridge" else range(length)


def expected_samples(short, like=None, is_validation=False):
    """By episode and stored step."""
    name, samples = SHORT_NAMES[short], {}
    if SECOND_SPLITS.get(name) == "val":
        numbers = (12, 13) if is_validation else range(12)
    else:
        numbers = (11,) if is_validation else range(11)
    for number in numbers:
        if like == "openvla" and number in BLANK:
            continue
        is_blank = number in BLANK or (like == "octo" and short in OCTO_BLANKS)
        steps = steps_of(episodes_of(name)[number])
        for t in kept_steps(short, len(steps), like):
            samples[number, t] = {
                "action": standard_action(short, steps, t),
                "proprio": proprio(short, steps[t]),
                "instruction": "" if is_blank else f"tâche {number}",
                "colours": {
                    role: colour(name, f"observation/{key}", number, t)
                    for role, key in zip(ROLES, CAMERAS[short], strict=True)
                    if key
                },
            }
    return samples


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_open_x(tmp_path_factory.mktemp("open_x"))


def load(root, shorts, like=None, **settings):
    """Raw values, and every camera that some dataset has."""
    config = trackway.open_x({SHORT_NAMES[short]: 1 for short in shorts}, root, like=like)
    roles = {r for short in shorts for r, key in zip(ROLES, CAMERAS[short], strict=True) if key}
    shown = {"images": dict.fromkeys(roles, SIZE), "normalize": "none", "batch_size": 48}
    return trackway.load(config | shown | settings)


def check_rows(batch, expected, dataset_id=0):
    """Return the samples that were seen."""
    seen = set()
    for index in np.flatnonzero(batch.get("valid", True) & (batch["dataset_id"] == dataset_id)):
        row = map_leaves(lambda leaf, index=index: leaf[index], batch)
        seen.add(place := (int(row["episode_id"]), int(row["step_id"])))
        sample, observation = expected[place], row["observation"]
        chunk = [expected.get((place[0], place[1] + k)) for k in range(len(row["action"]))]
        real = [later["action"] for later in chunk if later]
        assert row["action_mask"].tolist() == [[bool(later)] * 7 for later in chunk], place
        np.testing.assert_allclose(row["action"][: len(real)], real, 0, 1e-5, err_msg=str(place))
        padding = [0] * (observation["state"].shape[-1] - len(sample["proprio"]))
        np.testing.assert_allclose(observation["state"][-1], sample["proprio"] + padding, 0, 1e-6)
        if (text := row.get("language_instruction")) is not None:
            assert (text.decode() if isinstance(text, bytes) else text) == sample["instruction"]
        for role, frames in observation.get("image", {}).items():
            levels = sample["colours"].get(role, (0, 0, 0))
            assert np.abs(frames[-1] - np.float32(levels)).max() <= 3, (place, role)
    return seen


def test_the_plain_rules_give_the_worked_examples():
    assert latch([0, 0.05, 0.8, 0, -0.6, 0]) == [1, 1, 0, 0, 1, 1]
    assert latch([0, 0, -1, 0, 1, 0]) == [0, 0, 1, 1, 0, 0]
    assert latch(np.float32([0, 0.1, -0.1]).tolist()) == [1, 1, 1]
    assert binarise([1, 0.7, 0.3, 0.01, 0.5, 0.98]) == [1, 0, 0, 0, 1, 1]
    assert binarise([0, 0.96, 0.8, 0.6]) == [0, 1, 0.6, 0.6]
    assert [1 - clip(value) for value in (-1, 0.4, 1)] == [1, 0.6, 0]


def test_generated_schemas_equal_the_published_ones(public_data, root):
    def names(feature):
        """As a tree, since a name with a slash in it looks like a group once it is flattened."""
        feature = feature.get("sequence", {}).get("feature", feature)
        inner = feature.get("featuresDict", {}).get("features", {})
        return {key: names(value) for key, value in inner.items()}

    published = {
        path.parent.name: path.parent for path in public_data.glob("open_x/*/features.json")
    }
    assert published.keys() == SCHEMAS.keys() == set(SHORT_NAMES.values())
    for name, folder in published.items():
        schema, ours = read_schema(folder), SCHEMAS[name]
        if name == "bridge_dataset":  # The published schema is that of a sample with small frames.
            ours = with_frames_of((64, 64), ours)
        assert flatten(ours) == flatten({"steps": schema.steps, **schema.episode}), name
        first, second = (
            json.loads((path / "features.json").read_text())
            for path in (folder, root / name / VERSIONS[name])
        )
        assert names(first) == names(second), name


@pytest.mark.parametrize("short", SHORT_NAMES)
def test_open_x_samples_follow_the_plain_rules(root, short):
    data, expected = load(root, [short], n_action=3), expected_samples(short)
    assert data.sizes == {SHORT_NAMES[short]: len(expected)}
    batch = data.batch(0)
    assert {"language_instruction", "observation/image/" + next(iter(data.config.images))} <= set(
        flatten(batch)
    )
    assert batch["observation"]["state"].shape[-1] == len(expected[0, 0]["proprio"])
    assert check_rows(batch, expected) == expected.keys()
    (batch,) = data.validation(SHORT_NAMES[short])
    expected = expected_samples(short, is_validation=True)
    assert check_rows(batch, expected) == expected.keys()


@pytest.mark.parametrize("like", ["octo", "openvla"])
def test_open_x_like_a_project_has_its_instructions_steps_and_episodes(root, like):
    """Octo blanks some instructions. OpenVLA drops blank episodes, and Bridge's first step."""
    data = load(root, SHORT_NAMES, like, weight_by_size=False, batch_size=27 * 48)
    batch = data.batch(0)
    for short, name in SHORT_NAMES.items():
        expected = expected_samples(short, like)
        assert data.sizes[name] == len(expected), name
        assert check_rows(batch, expected, data.names.index(name)) == expected.keys(), name


@pytest.mark.parametrize("mixture", MIXTURES)
def test_open_x_mixture_shares_are_weights_times_steps_in_all_splits(root, mixture):
    # The training split has 45 steps in 12 episodes, and a second one has 8 in 2.
    assert (sum(TRAIN_LENGTHS), len(TRAIN_LENGTHS)) == (45, 12)
    steps = {name: 53 if name in SECOND_SPLITS else 45 for name in SCHEMAS}
    # Every episode loses its last step. For OpenVLA, the 12 that have another lose their first too.
    steps["bridge_dataset"] = 53 - 14 - (12 if mixture.startswith("openvla") else 0)
    weights = {SHORT_NAMES[short]: weight for short, weight in MIXTURES[mixture].items() if weight}
    total = sum(weight * steps[name] for name, weight in weights.items())
    config = trackway.open_x(mixture, root, without=["fmb_dataset", "dobbe"])  # of unknown schemas
    assert trackway.load(config).shares == pytest.approx(
        {name: weight * steps[name] / total for name, weight in weights.items()}
    )


@pytest.mark.long
@pytest.mark.parametrize("like", [None, "openvla"])
def test_open_x_samples_follow_the_plain_rules_on_stream(root, like):
    data = load(root, EVERY_OPERATION, like, n_action=3, feed="stream", shuffle_bytes=1 << 16)
    batches = list(itertools.islice(data.batches(), 40))
    for short in EVERY_OPERATION:
        name, expected = SHORT_NAMES[short], expected_samples(short, like)
        seen = [check_rows(batch, expected, data.names.index(name)) for batch in batches]
        assert data.sizes[name] == len(expected) and set().union(*seen) == expected.keys(), name
    assert data.shares == pytest.approx(load(root, EVERY_OPERATION, like).shares)


@pytest.mark.long
@pytest.mark.parametrize("like", [None, "openvla"])
def test_open_x_samples_follow_the_plain_rules_on_device(root, like):
    from train.common.device_feed import DeviceFeed

    numbers = {"images": {}, "language": False, "resize": "bilinear", "weight_by_size": False}
    size = 48 * len(EVERY_OPERATION)
    data = load(root, EVERY_OPERATION, like, n_action=3, feed="device", batch_size=size, **numbers)
    batch = map_leaves(np.asarray, DeviceFeed(data).batch(0))
    for short in EVERY_OPERATION:
        name, expected = SHORT_NAMES[short], expected_samples(short, like)
        assert check_rows(batch, expected, data.names.index(name)) == expected.keys(), name


@pytest.mark.long
@pytest.mark.parametrize("short", SHORT_NAMES)
def test_generated_episodes_read_the_same_in_stock_tfds(root, short):
    import tensorflow_datasets as tfds

    name = SHORT_NAMES[short]
    builder = tfds.builder_from_directory(str(root / name / VERSIONS[name]))
    in_file_order = tfds.ReadConfig(interleave_cycle_length=1)
    splits = "+".join(["train", *builder.info.splits.keys() - {"train"}])
    episodes = builder.as_dataset(split=splits, read_config=in_file_order).map(
        lambda episode: episode["steps"].batch(100).get_single_element()
    )
    pairs = zip(episodes.as_numpy_iterator(), episodes_of(name), strict=True)
    for number, (read, written) in enumerate(pairs):
        read = flatten(read)
        assert read.keys() == written.keys()
        for key, field in flatten(schema_of(name)["steps"]).items():
            if not field.is_image:
                np.testing.assert_array_equal(read[key], written[key], err_msg=key)
                continue
            for t, frame in enumerate(read[key]):
                levels = colour(name, key, number, t)[: field.shape[2]]
                assert frame.shape == field.shape and np.abs(frame - np.float32(levels)).max() <= 3
