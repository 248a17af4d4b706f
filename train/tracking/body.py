"""An MJCF model, and the parts of it that tracking compares."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.scipy.spatial.transform import Rotation

from trackway.errors import TrackwayError
from train.tracking.config import TrackingConfig
from train.tracking.model import load_model

QUADRUPED = "quadruped"

_FREE, _BALL, _SLIDE, _HINGE = range(4)  # MuJoCo's joint types
_RANGE_TOLERANCE = 0.25  # of a joint's range: fitted motion capture strays a little past limits


def find_model(name: str | None) -> Path:
    if name is None:
        raise TrackwayError("Name the model that should track: --config.env.model=FILE.xml.")
    path = (
        Path(__file__).with_name("quadruped.xml") if name == QUADRUPED else Path(name).expanduser()
    )
    if not path.is_file():
        raise TrackwayError(f"The model {name} does not exist. Give an MJCF file.")
    return path


def rotation(quaternion: Any) -> Rotation:
    """From MuJoCo's (w, x, y, z)."""
    return Rotation.from_quat(jnp.roll(quaternion, -1, axis=-1))


class Body:
    def __init__(self, config: TrackingConfig) -> None:
        self.path = find_model(config.model)
        self.model = model = load_model(self.path, config.physics)
        self.fingerprint = hashlib.sha256(self.path.read_bytes()).hexdigest()[:16]
        self.is_free = bool(model.jnt_type[0] == _FREE)
        self._joints = range(self.is_free, model.njnt)
        # Where qpos has single coordinates, and where it has quaternions, apart from the base's.
        self._scalars: list[int] = []
        self._quaternions: list[int] = []
        for joint in self._joints:
            kind, at = model.jnt_type[joint], int(model.jnt_qposadr[joint])
            self._scalars += range(at, at + {_FREE: 3, _BALL: 0}.get(kind, 1))
            self._quaternions += {_FREE: [at + 3], _BALL: [at]}.get(kind, [])
        moving = [body for body in range(model.nbody) if model.body_weldid[body]]
        ends = [body for body in moving if body not in model.body_parentid]
        self.bodies = self._find(config.bodies, moving)
        self.end_effectors = self._find(config.end_effectors, ends)
        height_body = config.termination.height_body
        self.height_body = None if height_body is None else int(self._find([height_body], [])[0])
        self.observed_joints = self._error_columns(config.joints)
        limits = model.actuator_ctrlrange
        self.control_range = np.where(model.actuator_ctrllimited[:, None], limits, [-1.0, 1.0])

    def plotted_joints(self) -> dict[str, int]:
        """The place in qpos of each hinge and slide."""
        model = self.model
        return {
            model.joint(joint).name or f"joint {joint}": int(model.jnt_qposadr[joint])
            for joint in self._joints
            if model.jnt_type[joint] in (_SLIDE, _HINGE)
        }

    def joint_errors(self, reference: Any, pose: Any) -> Any:
        """Reference minus actual, for poses [..., nq]. A ball joint gives a rotation vector."""
        reference, pose = jnp.broadcast_arrays(reference, pose)
        parts = [(reference - pose)[..., np.array(self._scalars, int)]]
        for at in self._quaternions:
            target, actual = (rotation(qpos[..., at : at + 4]) for qpos in (reference, pose))
            parts.append((actual.inv() * target).as_rotvec())
        return jnp.concatenate(parts, axis=-1)

    def misfit(self, poses: np.ndarray) -> str | None:
        """Why a clip [T, D] cannot be this model's, if it cannot."""
        model = self.model
        if poses.shape[1] != model.nq:
            names = ["a free base"] * self.is_free + [model.joint(j).name for j in self._joints]
            return f"it has {poses.shape[1]} values, and the model {model.nq} ({', '.join(names)})"
        for at in [3] * self.is_free + self._quaternions:
            if not np.allclose(np.linalg.norm(poses[:, at : at + 4], axis=1), 1, atol=0.05):
                return f"its columns {at} to {at + 3} are not a unit quaternion"
        for name, at in self.plotted_joints().items():
            joint = list(model.jnt_qposadr).index(at)
            (low, high), values = model.jnt_range[joint], poses[:, at]
            slack = _RANGE_TOLERANCE * (high - low)
            if model.jnt_limited[joint] and (
                values.min() < low - slack or values.max() > high + slack
            ):
                return (
                    f"'{name}' runs from {values.min():.3g} to {values.max():.3g}, far outside the "
                    f"model's {low:.3g} to {high:.3g}"
                )
        return None

    def _error_columns(self, names: Sequence[str] | None) -> np.ndarray | slice:
        """Where `joint_errors` has these joints."""
        if names is None:
            return slice(None)
        model = self.model
        known = {model.joint(joint).name: joint for joint in self._joints}
        # The place in qpos that each column comes from.
        places = np.array([*self._scalars, *np.repeat(self._quaternions, 3)])
        joint_of = np.searchsorted(model.jnt_qposadr, places, side="right") - 1
        if unknown := set(names) - set(known):
            raise TrackwayError(
                f"{self.path} has no joint '{min(unknown)}' to observe. "
                f"Choose `env.joints` from: {', '.join(filter(None, known))}."
            )
        return np.array([at for n in names for at in np.flatnonzero(joint_of == known[n])], int)

    def _find(self, names: Sequence[str] | None, usual: list[int]) -> np.ndarray:
        known = [self.model.body(body).name for body in range(self.model.nbody)]
        if unknown := set(names or ()) - set(known):
            raise TrackwayError(
                f"{self.path} has no body '{min(unknown)}'. Choose from: {', '.join(known[1:])}."
            )
        return np.array(usual if names is None else [known.index(name) for name in names], int)
