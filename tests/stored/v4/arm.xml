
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
