"""What each Open X-Embodiment dataset stores. A test holds this equal to their `features.json`."""

from typing import Any

from trackway.data.storage.schema import TEXT, Field

Tree = dict[str, Any]  # of fields. A name may contain "/".
SUFFIX = "_converted_externally_to_rlds"

FLOAT, INTEGER, BOOL = Field((), "float32"), Field((), "int64"), Field((), "bool")


def floats(*shape: int, encoding: str = "none") -> Field:
    return Field(shape, "float32", encoding)


def vectors(dtype: str = "float32", **widths: int) -> Tree:
    return {name: Field((width,), dtype) for name, width in widths.items()}


def png(height: int, width: int, *names: str) -> Tree:
    return dict.fromkeys(names, Field((height, width, 3), "uint8", "png"))


def jpeg(height: int, width: int, *names: str) -> Tree:
    return dict.fromkeys(names, Field((height, width, 3), "uint8", "jpeg"))


def rlds(observation: Tree, action: Any, step: Tree | None = None, **episode: Any) -> Tree:
    common = dict.fromkeys(("is_first", "is_last", "is_terminal"), BOOL) | {"reward": FLOAT}
    steps = {"observation": observation, "action": action, **common, **(step or {})}
    return {"steps": steps, **episode}


def rt_x(observation: Tree, action: Tree, **episode: Any) -> Tree:
    """Google's conversions: the instruction is an observation, and the action has named parts."""
    language = {"natural_language_instruction": TEXT, "natural_language_embedding": floats(512)}
    return rlds(observation | language, action, **episode)


def contributed(
    observation: Tree, width: int, step: Tree | None = None, metadata: Tree | None = None
) -> Tree:
    """What the example builder for contributors writes."""
    common = {"discount": FLOAT, "language_instruction": TEXT, "language_embedding": floats(512)}
    metadata = {"file_path": TEXT} | (metadata or {})
    return rlds(observation, floats(width), common | (step or {}), episode_metadata=metadata)


_GRIPPER = "gripper_closedness_action"
_ARM = vectors(world_vector=3, rotation_delta=3) | {"terminate_episode": FLOAT}
_MODES = vectors("int32", terminate_episode=3) | {_GRIPPER: floats(1)}
_MOBILE = _ARM | _MODES | vectors(base_displacement_vector=2, base_displacement_vertical_rotation=1)
_BOTH = ("image", "wrist_image")
_AUSTIN = vectors(state=8, state_ee=16, state_gripper=1, state_joint=7)
_ASPECTS = ("already_success", "feasible", "has_aspects", "success", "undesirable")
_ATTRIBUTES = ("collection_mode", "data_type", "env", "location", "objects_family", "task_family")
_DROID = vectors("float64", cartesian_position=6, gripper_position=1, joint_position=7)

SCHEMAS: dict[str, Tree] = {
    "fractal20220817_data": rt_x(
        jpeg(256, 320, "image")
        | vectors(base_pose_tool_reached=7, gripper_closed=1, gripper_closedness_commanded=1)
        | vectors(height_to_bottom=1, orientation_start=4, rotation_delta_to_go=3)
        | vectors(src_rotation=4, vector_to_go=3)
        | {"orientation_box": floats(2, 3)}
        | dict.fromkeys(("robot_orientation_positions_box", "workspace_bounds"), floats(3, 3)),
        _MOBILE,
        aspects=dict.fromkeys(_ASPECTS, BOOL),
        attributes=dict.fromkeys(_ATTRIBUTES, INTEGER) | {f"{a}_name": TEXT for a in _ATTRIBUTES},
    ),
    "kuka": rt_x(
        jpeg(512, 640, "image")
        | {"clip_function_input/base_pose_tool_reached": floats(7, encoding="zlib")}
        | {"clip_function_input/workspace_bounds": floats(3, 3, encoding="zlib")}
        | {
            k: floats(1, encoding="zlib") for k in ("gripper_closed", "height_to_bottom", "task_id")
        },
        _MOBILE,
        success=BOOL,
    ),
    "bridge_dataset": contributed(
        jpeg(256, 256, *(f"image_{n}" for n in range(4))) | vectors(state=7),
        7,
        metadata={f"has_image_{n}": BOOL for n in range(4)}
        | {"episode_id": Field((), "int32"), "has_language": BOOL},
    ),
    "taco_play": rt_x(
        png(150, 200, "rgb_static")
        | png(84, 84, "rgb_gripper")
        | {"depth_static": floats(150, 200), "depth_gripper": floats(84, 84)}
        | {"robot_obs": floats(15), "structured_language_instruction": TEXT},
        vectors(actions=7, rel_actions_gripper=7, rel_actions_world=7)
        | {"terminate_episode": FLOAT},
    ),
    "jaco_play": rt_x(
        png(224, 224, "image", "image_wrist")
        | vectors(end_effector_cartesian_pos=7, end_effector_cartesian_velocity=6, joint_pos=8),
        _MODES | vectors(world_vector=3),
    ),
    "berkeley_cable_routing": rt_x(
        png(128, 128, "image", "top_image", "wrist225_image", "wrist45_image")
        | vectors(robot_state=7),
        _ARM,
    ),
    "roboturk": rt_x(png(480, 640, "front_rgb"), _ARM | {_GRIPPER: floats(1)}),
    "nyu_door_opening_surprising_effectiveness": rt_x(
        png(720, 960, "image"), _ARM | {_GRIPPER: floats(1)}
    ),
    "viola": rt_x(
        png(224, 224, "agentview_rgb", "eye_in_hand_rgb")
        | vectors(ee_states=16, gripper_states=1, joint_states=7),
        _ARM | {_GRIPPER: FLOAT},
    ),
    "berkeley_autolab_ur5": rt_x(
        png(480, 640, "image", "hand_image")
        | {"image_with_depth": Field((480, 640, 1), "float32", "png"), "robot_state": floats(15)},
        _ARM | {_GRIPPER: FLOAT},
    ),
    "toto": rt_x(png(480, 640, "image") | vectors(state=7), _ARM | {"open_gripper": BOOL}),
    "language_table": rlds(
        jpeg(360, 640, "rgb")
        | vectors(effector_target_translation=2, effector_translation=2)
        | vectors("int32", instruction=512),
        floats(2),
        episode_id=TEXT,
    ),
    f"stanford_hydra_dataset{SUFFIX}": contributed(
        png(240, 320, *_BOTH) | vectors(state=27), 7, {"is_dense": BOOL}
    ),
    f"austin_buds_dataset{SUFFIX}": contributed(png(128, 128, *_BOTH) | vectors(state=24), 7),
    f"nyu_franka_play_dataset{SUFFIX}": contributed(
        png(128, 128, "image", "image_additional_view")
        | dict.fromkeys(("depth", "depth_additional_view"), Field((128, 128, 1), "int32"))
        | vectors(state=13),
        15,
    ),
    f"furniture_bench_dataset{SUFFIX}": contributed(
        jpeg(224, 224, *_BOTH) | vectors(state=35),
        8,
        {"skill_completion": FLOAT},
        {"furniture": TEXT, "initial_randomness": TEXT},
    ),
    f"ucsd_kitchen_dataset{SUFFIX}": contributed(png(480, 640, "image") | vectors(state=21), 8),
    f"austin_sailor_dataset{SUFFIX}": contributed(png(128, 128, *_BOTH) | _AUSTIN, 7),
    f"austin_sirius_dataset{SUFFIX}": contributed(
        png(84, 84, *_BOTH) | _AUSTIN, 7, vectors(action_mode=1, intv_label=1)
    ),
    "bc_z": rt_x(
        jpeg(171, 213, "image")
        | {"episode_success": FLOAT, "present/sensed_close": floats(1)}
        | dict.fromkeys(("present/xyz", "present/axis_angle"), floats(3))
        | dict.fromkeys(("present/autonomous", "present/intervention", "sequence_length"), INTEGER),
        dict.fromkeys(("future/xyz_residual", "future/axis_angle_residual"), floats(30))
        | {"future/target_close": Field((10,), "int64")},
    ),
    f"dlr_edan_shared_control{SUFFIX}": contributed(png(360, 640, "image") | vectors(state=7), 7),
    f"iamlab_cmu_pickup_insert{SUFFIX}": contributed(
        png(360, 640, "image") | png(240, 320, "wrist_image") | vectors(state=20), 8
    ),
    "utaustin_mutex": contributed(png(128, 128, *_BOTH) | vectors(state=24), 7),
    "berkeley_fanuc_manipulation": contributed(
        png(224, 224, *_BOTH) | vectors(end_effector_state=7, state=13), 6
    ),
    "cmu_stretch": contributed(png(128, 128, "image") | vectors(state=4), 8),
    "droid": rlds(
        jpeg(180, 320, "exterior_image_1_left", "exterior_image_2_left", "wrist_image_left")
        | _DROID,
        Field((7,), "float64"),
        {f"language_instruction{n}": TEXT for n in ("", "_2", "_3")}
        | {
            "discount": FLOAT,
            "action_dict": _DROID
            | vectors("float64", cartesian_velocity=6, gripper_velocity=1, joint_velocity=7),
        },
        episode_metadata={"file_path": TEXT, "recording_folderpath": TEXT},
    ),
    "libero_spatial_no_noops": rlds(
        jpeg(256, 256, *_BOTH) | vectors(joint_state=7, state=8),
        floats(7),
        {"discount": FLOAT, "language_instruction": TEXT},
        episode_metadata={"file_path": TEXT},
    ),
}

VERSIONS = dict.fromkeys(SCHEMAS, "0.1.0") | {
    "bridge_dataset": "1.0.0",
    "libero_spatial_no_noops": "1.0.0",
    "droid": "1.0.1",
}

# The split that a dataset has besides `train`.
SECOND_SPLITS = dict.fromkeys(
    ("bridge_dataset", "bc_z", f"nyu_franka_play_dataset{SUFFIX}"), "val"
) | dict.fromkeys(
    (
        "taco_play",
        "jaco_play",
        "berkeley_cable_routing",
        "roboturk",
        "nyu_door_opening_surprising_effectiveness",
        "viola",
        "berkeley_autolab_ur5",
        "toto",
    ),
    "test",
)
