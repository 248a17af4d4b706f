"""Reads an MJCF file, and changes it as the `env.physics` settings ask."""

from pathlib import Path

import mujoco
import numpy as np

from trackway.errors import TrackwayError
from train.tracking.config import PhysicsConfig


def load_model(path: Path, physics: PhysicsConfig) -> mujoco.MjModel:
    """The model that a run simulates, which is also the one that its policy's controls are for.

    Args:
        path: An MJCF file.
        physics: The run's `env.physics`.

    Returns:
        The compiled model, with the scale, actuators and solver that `physics` asks for.
    """
    try:
        if physics.scale == 1:
            model = mujoco.MjModel.from_xml_path(str(path))
        else:
            model = _scaled(mujoco.MjSpec.from_file(str(path)), physics.scale).compile()
    except ValueError as error:
        raise TrackwayError(f"MuJoCo cannot load {path}: {error}. Repair the file.") from None
    if not (model.nu and model.njnt):
        raise TrackwayError(f"{path} has no actuated joint, so it cannot track. Add actuators.")
    options = model.opt
    options.timestep = physics.timestep or options.timestep
    options.iterations = physics.iterations or options.iterations
    options.ls_iterations = physics.line_search_iterations or options.ls_iterations
    if physics.integrator:
        options.integrator = getattr(mujoco.mjtIntegrator, f"mjINT_{physics.integrator.upper()}")
    if physics.solver:
        options.solver = getattr(mujoco.mjtSolver, f"mjSOL_{physics.solver.upper()}")
    if physics.jacobian:
        options.jacobian = getattr(mujoco.mjtJacobian, f"mjJAC_{physics.jacobian.upper()}")
    if not physics.contacts:
        model.geom_contype[:] = model.geom_conaffinity[:] = 0
        options.disableflags |= mujoco.mjtDisableBit.mjDSBL_CONTACT
    if physics.torque_actuators:
        _drive_by_torque(model, path)
    return model


def _scaled(spec: mujoco.MjSpec, scale: float) -> mujoco.MjSpec:
    """Densities stay, and so do masses that the file states."""
    shapes = [*spec.geoms, *spec.sites]
    for part in (*spec.bodies, *spec.frames, *spec.joints, *spec.cameras, *shapes):
        part.pos *= scale
    for shape in shapes:
        shape.size *= scale
        shape.fromto *= scale
    for mesh in spec.meshes:
        mesh.scale *= scale
    for body in spec.bodies:
        body.ipos *= scale
        body.inertia *= scale**2
        body.fullinertia *= scale**2
    return spec


def _drive_by_torque(model: mujoco.MjModel, path: Path) -> None:
    greatest = model.actuator_forcerange[:, 1]
    for actuator in np.flatnonzero(greatest <= 0)[:1]:
        raise TrackwayError(
            f"The actuator '{model.actuator(actuator).name or actuator}' of {path} has no "
            "`forcerange` to take its torque from. Give it one, or drop env.physics.torque_actuators."
        )
    model.actuator_gaintype[:] = mujoco.mjtGain.mjGAIN_FIXED
    model.actuator_biastype[:] = mujoco.mjtBias.mjBIAS_NONE
    model.actuator_gainprm[:] = model.actuator_biasprm[:] = 0
    model.actuator_gainprm[:, 0] = greatest
    model.actuator_ctrllimited[:], model.actuator_ctrlrange[:] = True, (-1, 1)
