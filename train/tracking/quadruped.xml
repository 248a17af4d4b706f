<mujoco model="quadruped">
  <compiler angle="radian"/>
  <option timestep="0.005" integrator="implicitfast" iterations="2" ls_iterations="4"/>
  <default>
    <!-- Only the feet touch the floor, which keeps MJX's contact list short. -->
    <geom type="capsule" size="0.02" contype="0" conaffinity="0" rgba="0.85 0.55 0.2 1"/>
    <joint axis="0 1 0" damping="0.3" armature="0.01"/>
    <position kp="15"/>
    <default class="thigh">
      <joint range="-0.4 1.4"/>
      <geom fromto="0 0 0 0 0 -0.12"/>
      <position ctrlrange="-0.2 1.2"/>
    </default>
    <default class="shin">
      <joint range="-2 0"/>
      <geom fromto="0 0 0 0 0 -0.12"/>
      <position ctrlrange="-1.8 -0.2"/>
    </default>
    <default class="foot">
      <geom type="sphere" size="0.025" pos="0 0 -0.12" contype="1"/>
    </default>
  </default>
  <asset>
    <texture name="tiles" type="2d" builtin="checker" width="64" height="64" rgb1="0.8 0.8 0.8" rgb2="0.6 0.6 0.6"/>
    <material name="tiles" texture="tiles" texrepeat="2 2" texuniform="true"/>
  </asset>
  <worldbody>
    <light directional="true" dir="0.3 0.3 -1"/>
    <geom name="floor" type="plane" size="20 20 1" conaffinity="1" material="tiles" rgba="1 1 1 1"/>
    <body name="torso" pos="0 0 0.24">
      <freejoint/>
      <geom type="box" size="0.2 0.09 0.03" mass="2"/>
      <body name="front_left_thigh" pos="0.17 0.12 0" childclass="thigh">
        <joint name="front_left_hip"/><geom/>
        <body name="front_left_shin" pos="0 0 -0.12" childclass="shin">
          <joint name="front_left_knee"/><geom/><geom class="foot"/>
        </body>
      </body>
      <body name="front_right_thigh" pos="0.17 -0.12 0" childclass="thigh">
        <joint name="front_right_hip"/><geom/>
        <body name="front_right_shin" pos="0 0 -0.12" childclass="shin">
          <joint name="front_right_knee"/><geom/><geom class="foot"/>
        </body>
      </body>
      <body name="hind_left_thigh" pos="-0.17 0.12 0" childclass="thigh">
        <joint name="hind_left_hip"/><geom/>
        <body name="hind_left_shin" pos="0 0 -0.12" childclass="shin">
          <joint name="hind_left_knee"/><geom/><geom class="foot"/>
        </body>
      </body>
      <body name="hind_right_thigh" pos="-0.17 -0.12 0" childclass="thigh">
        <joint name="hind_right_hip"/><geom/>
        <body name="hind_right_shin" pos="0 0 -0.12" childclass="shin">
          <joint name="hind_right_knee"/><geom/><geom class="foot"/>
        </body>
      </body>
    </body>
  </worldbody>
  <actuator>
    <position class="thigh" joint="front_left_hip"/>
    <position class="shin" joint="front_left_knee"/>
    <position class="thigh" joint="front_right_hip"/>
    <position class="shin" joint="front_right_knee"/>
    <position class="thigh" joint="hind_left_hip"/>
    <position class="shin" joint="hind_left_knee"/>
    <position class="thigh" joint="hind_right_hip"/>
    <position class="shin" joint="hind_right_knee"/>
  </actuator>
</mujoco>
