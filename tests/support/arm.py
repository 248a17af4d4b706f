"""A two-jointed arm that compiles quickly, and clips for it."""

import numpy as np

from tests.support import make_dataset

ARM = """
<mujoco>
  <compiler angle="radian"/>
  <option timestep="0.01" gravity="0 0 0"><flag constraint="disable"/></option>
  <default>
    <joint axis="0 1 0" range="-2 2" damping="1" armature="0.05"/>
    <geom type="capsule" size="0.02" fromto="0 0 0 0.3 0 0" mass="0.1" contype="0"/>
    <motor ctrlrange="-4 6"/>
  </default>
  <worldbody>
    <body name="upper"><joint name="shoulder"/><geom/>
      <body name="lower" pos="0.3 0 0"><joint name="elbow"/><geom/></body>
    </body>
  </worldbody>
  <actuator><motor joint="shoulder"/><motor joint="elbow"/></actuator>
</mujoco>
"""


def write_arm(folder):
    (folder / "arm.xml").write_text(ARM)
    return str(folder / "arm.xml")


def write_clips(folder, clips, **settings):
    return make_dataset(folder, [{"obs": {"qpos": np.float32(clip)}} for clip in clips], **settings)


def waves(count, seed=0, pace=0.12):
    rng = np.random.default_rng(seed)
    return [np.sin(pace * np.arange(30)[:, None] + rng.uniform(0, 6, 2)) for _ in range(count)]
