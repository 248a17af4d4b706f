"""Where each dataset keeps the standard action, its cameras, its state and its instruction.

The standard action is 3 numbers of translation, 3 of rotation, and a gripper where 1 is open. Each
entry is a source as a loader config writes it: a key, a constant, a list to join, or `ops(...)`.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

_X = "_converted_externally_to_rlds"
_NATURAL, _STEPS = "natural_language_instruction", "language_instruction"


class OpenXDataset(NamedTuple):
    fps: float | None
    action: tuple[Any, Any, Any]  # translation, rotation, gripper
    cameras: tuple[str | None, str | None, str | None]  # primary, secondary, wrist
    state: Any
    language: Any
    # Of each field of which only some columns are taken, since another version may have others.
    widths: Mapping[str, int] = {}
    octo_reads_language: bool = True
    depth: Mapping[str, str] = {}
    version: str = "0.1.0"
    download: str = "gs://gresearch/robotics/{name}/{version}"
    has_increments: bool = True  # Its translation and rotation are no pose, and no velocity.


def ops(source: str | list[Any], *names: str) -> dict[str, Any]:
    return {"key" if isinstance(source, str) else "join": source, "ops": list(names)}


_RT_X = "world_vector", "rotation_delta"
_LATCHED = ops("gripper_closedness_action", "latch")
_CLOSEDNESS = ops("gripper_closedness_action", "clip", "invert")
_POSE = "action[0:3]", "action[3:6]"
_QUATERNION_POSE = "action[0:3]", ops("action[3:7]", "euler")
_CLIPPED = ops("action[6]", "clip", "invert")
_ONE_CAMERA, _TWO_CAMERAS = ("image", None, None), ("image", None, "wrist_image")

_LIBERO = OpenXDataset(
    20, (*_POSE, _CLIPPED), _TWO_CAMERAS, "state", _STEPS, {"action": 7},
    version="1.0.0", download="the Hugging Face dataset openvla/modified_libero_rlds",
)  # fmt: skip

# fmt: off
DATASETS = {
    "fractal20220817_data": OpenXDataset(
        3, (*_RT_X, _LATCHED), _ONE_CAMERA, ["base_pose_tool_reached", "gripper_closed"], _NATURAL,
    ),
    "kuka": OpenXDataset(
        10, (*_RT_X, _LATCHED), _ONE_CAMERA,
        ["clip_function_input/base_pose_tool_reached", "gripper_closed"], _NATURAL,
        octo_reads_language=False,
    ),
    "bridge_dataset": OpenXDataset(
        5, (ops("state[0:3]", "reached"), ops("state[3:6]", "reached"), ops("action[6]", "binarize")),
        ("image_0", "image_1", None), "state", _STEPS, {"action": 7, "observation/state": 7},
        version="1.0.0",
        download="https://rail.eecs.berkeley.edu/datasets/bridge_release/data/tfds/bridge_dataset/ "
        "(Open X's own `bridge` is another dataset)",
    ),
    "taco_play": OpenXDataset(
        15, ("rel_actions_world[0:3]", "rel_actions_world[3:6]", ops("rel_actions_world[6]", "clip")),
        ("rgb_static", None, "rgb_gripper"), "robot_obs[0:6,7]", _NATURAL,
        {"action/rel_actions_world": 7, "observation/robot_obs": 15},
        depth={"depth_primary": "depth_static", "depth_wrist": "depth_gripper"},
    ),
    "jaco_play": OpenXDataset(
        10, ("world_vector", [0, 0, 0], _LATCHED), ("image", None, "image_wrist"),
        "end_effector_cartesian_pos", _NATURAL,
    ),
    "berkeley_cable_routing": OpenXDataset(
        10, (*_RT_X, 0), ("image", "top_image", "wrist45_image"), "robot_state", _NATURAL,
        octo_reads_language=False,
    ),
    "roboturk": OpenXDataset(
        10, (*_RT_X, _CLOSEDNESS), ("front_rgb", None, None), 0, _NATURAL, octo_reads_language=False,
    ),
    "nyu_door_opening_surprising_effectiveness": OpenXDataset(
        3, (*_RT_X, _LATCHED), (None, None, "image"), 0, _NATURAL, octo_reads_language=False,
    ),
    "viola": OpenXDataset(
        20, (*_RT_X, _CLOSEDNESS), ("agentview_rgb", None, "eye_in_hand_rgb"),
        ["joint_states", "gripper_states"], _NATURAL, octo_reads_language=False,
    ),
    "berkeley_autolab_ur5": OpenXDataset(
        5, (*_RT_X, _LATCHED), ("image", None, "hand_image"), "robot_state[6:14]", _NATURAL,
        {"observation/robot_state": 15}, depth={"depth_primary": "image_with_depth"},
    ),
    "toto": OpenXDataset(
        30, (*_RT_X, "open_gripper"), _ONE_CAMERA, "state", _NATURAL, octo_reads_language=False,
    ),
    "language_table": OpenXDataset(
        10, (["action[0:2]", 0], [0, 0, 0], 1), ("rgb", None, None), "effector_translation",
        {"codes": "instruction"}, {"action": 2},
    ),
    f"stanford_hydra_dataset{_X}": OpenXDataset(
        10, (*_POSE, ops("action[6]", "invert")), _TWO_CAMERAS, "state[0:3,7:10,24]", _STEPS,
        {"action": 7, "observation/state": 27}, octo_reads_language=False,
    ),
    f"austin_buds_dataset{_X}": OpenXDataset(
        20, (*_POSE, _CLIPPED), _TWO_CAMERAS, "state[0:8]", _STEPS,
        {"action": 7, "observation/state": 24}, octo_reads_language=False,
    ),
    f"nyu_franka_play_dataset{_X}": OpenXDataset(
        3, ("action[7:10]", "action[10:13]", ops("action[13]", "clip")),
        ("image", "image_additional_view", None), "state[7:13]", _STEPS,
        {"action": 15, "observation/state": 13}, octo_reads_language=False,
        depth={"depth_primary": "depth", "depth_secondary": "depth_additional_view"},
    ),
    f"furniture_bench_dataset{_X}": OpenXDataset(
        10, (*_QUATERNION_POSE, ops("action[7]", "clip", "invert")), _TWO_CAMERAS, "state[0:7,34]",
        _STEPS, {"action": 8, "observation/state": 35},
    ),
    f"ucsd_kitchen_dataset{_X}": OpenXDataset(
        2, (*_POSE, "action[6]"), _ONE_CAMERA, "state[0:7]", _STEPS,
        {"action": 8, "observation/state": 21}, has_increments=False,
    ),
    f"austin_sailor_dataset{_X}": OpenXDataset(
        20, (*_POSE, _CLIPPED), _TWO_CAMERAS, "state", _STEPS, {"action": 7},
        octo_reads_language=False,
    ),
    f"austin_sirius_dataset{_X}": OpenXDataset(
        20, (*_POSE, _CLIPPED), _TWO_CAMERAS, "state", _STEPS, {"action": 7},
        octo_reads_language=False,
    ),
    "bc_z": OpenXDataset(
        10,
        (
            "future/xyz_residual[0:3]", "future/axis_angle_residual[0:3]",
            ops("future/target_close[0]", "invert"),
        ),
        _ONE_CAMERA, ["present/xyz", "present/axis_angle", "present/sensed_close"], _NATURAL,
        {
            "action/future/xyz_residual": 30, "action/future/axis_angle_residual": 30,
            "action/future/target_close": 10,
        },
    ),
    f"dlr_edan_shared_control{_X}": OpenXDataset(
        5, (*_POSE, ops("action[6]", "invert")), _ONE_CAMERA, "state", _STEPS, {"action": 7},
    ),
    f"iamlab_cmu_pickup_insert{_X}": OpenXDataset(
        20, (*_QUATERNION_POSE, "action[7]"), _TWO_CAMERAS, "state[0:8]", _STEPS,
        {"action": 8, "observation/state": 20}, has_increments=False,
    ),
    "utaustin_mutex": OpenXDataset(
        20, (*_POSE, _CLIPPED), _TWO_CAMERAS, "state[0:8]", _STEPS,
        {"action": 7, "observation/state": 24}, octo_reads_language=False,
    ),
    "berkeley_fanuc_manipulation": OpenXDataset(
        10, (*_POSE, ops("state[6]", "invert")), _TWO_CAMERAS, "state[0:7]", _STEPS,
        {"action": 6, "observation/state": 13},
    ),
    "cmu_stretch": OpenXDataset(
        10, (*_POSE, "action[6]"), _ONE_CAMERA, ["state[0:3]", 0, 0, 0, "state[3]"], _STEPS,
        {"action": 8, "observation/state": 4},
    ),
    "droid": OpenXDataset(
        15,
        (
            "action_dict/cartesian_velocity[0:3]", "action_dict/cartesian_velocity[3:6]",
            ops("action_dict/gripper_position", "invert"),
        ),
        ("exterior_image_1_left", "exterior_image_2_left", "wrist_image_left"),
        ["cartesian_position", "gripper_position"], _STEPS, {"action_dict/cartesian_velocity": 6},
        version="1.0.1", has_increments=False,
    ),
    **{f"libero_{suite}_no_noops": _LIBERO for suite in ("spatial", "object", "goal", "10")},
    # These two follow OpenVLA's source, and have not been compared with a published schema.
    "fmb_dataset": OpenXDataset(
        None, (*_POSE, "action[6]"), ("image_side_1", "image_side_2", "image_wrist_1"),
        ["eef_pose", "state_gripper_pose"], _STEPS, {"action": 7}, version="",
        download="the sources that OpenVLA's README names",
    ),
    "dobbe": OpenXDataset(
        None, (*_POSE, "action[6]"), ("wrist_image", None, None), "state", _STEPS, {"action": 7},
        version="", download="the sources that OpenVLA's README names",
    ),
}
# fmt: on
