"""The published rodent run. Give --data and --config.env.model; it needs a GPU.

The model is `models/rodent.xml` of charles-zhng/Brax-Rodent-Run, with its floor and free base, as
it is: the settings below scale it and change its actuators. Clips have 250 frames at 50 Hz.
Settings that are left out have their published values by default. It differs from that run in these:

- Batches are for one device, with 128 environments and 128 unrolls in a minibatch, and `kl_weight`
  is 1e-4. The repository's script of December 2024 has 4,096 and 1,024 for each device, and 5e-4.
- Every length is scaled. The reference skips those that a default class gives, which moves six
  joints by up to 0.3 mm.
- Output layers start with a tenth of the reference's variance.
- Observations are clipped at ten deviations, and their statistics change after an iteration's
  updates, not before them. The base's turn is q⁻¹ q_ref, not q q_ref⁻¹.
- Evaluation plays whole held-out clips, on the means of the intention and the action.
- These faults are not reproduced: offsets turned by the root's quaternion in place of its inverse,
  observed joints that are off by one, resets that ignore the clip's joints and velocities, restarts
  that repeat one clip, and a loss that draws the intention anew.

It has not been trained to the end.
"""

from typing import Any

_HIND_JOINTS = "hip_{}_supinate hip_{}_abduct hip_{}_extend knee_{} ankle_{} toe_{}"
_FORE_JOINTS = (
    "scapula_{}_supinate scapula_{}_abduct scapula_{}_extend shoulder_{} shoulder_sup_{} "
    "elbow_{} wrist_{}"
)
_HEAD_JOINTS = "vertebra_C11_extend vertebra_cervical_1_bend vertebra_axis_twist atlas mandible"


def _on_both_sides(names: str) -> list[str]:
    return [name.format(side) for side in "LR" for name in names.split()]


def get_config() -> dict[str, Any]:
    layers = dict.fromkeys(("encoder_dims", "decoder_dims", "value_dims"), (512, 512))
    return {
        "steps": 20_000_000_000,
        "log_freq": 1_000_000,
        **dict.fromkeys(("eval_freq", "save_freq", "reset_freq"), 200_000_000),
        "network": layers | {"latent_size": 60, "layers": "relu_norm", "initial_latent_std": 1},
        "env": {
            "physics": {
                "scale": 0.9,
                "torque_actuators": True,
                "solver": "cg",
                "iterations": 8,
                "line_search_iterations": 8,
                "jacobian": "dense",
                "timestep": 0.002,
                "substeps": 5,  # control at 100 Hz
            },
            "joints": [
                "vertebra_1_extend",
                *_on_both_sides(_HIND_JOINTS),
                *_HEAD_JOINTS.split(),
                *_on_both_sides(_FORE_JOINTS),
                "finger_R",  # The reference has no left one.
            ],
            "bodies": [
                *("torso", "pelvis"),
                *_on_both_sides("upper_leg_{} lower_leg_{} foot_{}"),
                *("skull", "jaw"),
                *_on_both_sides("scapula_{} upper_arm_{} lower_arm_{} finger_{}"),
            ],
            "end_effectors": ["foot_L", "foot_R", "hand_L", "hand_R", "skull"],
            "episode_length": 390,  # 195 frames
            "start_frames": 44,
            "termination": {"height": [0.0325, 0.5], "height_body": "torso"},
        },
        "num_envs": 128,
        "unroll_length": 20,
        "batch_size": 128,
        "num_minibatches": 4,
        "epochs": 4,
        "learning_rate": 1e-4,
        "clip_gradient": None,
        "discount": 0.95,
        "gae_lambda": 0.95,
        "clipping_epsilon": 0.2,
        "entropy_cost": 1e-2,
        "kl_weight": 1e-4,
    }
