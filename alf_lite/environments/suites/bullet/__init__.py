"""The Bullet tasks, batched. pybullet is imported only when one is made."""

from gymnasium.envs.registration import EnvSpec

from alf_lite.environments.suites.bullet.robots import ROBOTS

VECTOR_ENTRY_POINT = f"{__name__}.locomotion:LocomotionVectorEnv"
MOTION_ENTRY_POINT = f"{__name__}.motion:MotionVectorEnv"
MOTION = "HumanoidMotion-v0"

SPECS = {
    name: EnvSpec(
        name,
        entry_point=f"{__name__}.locomotion:LocomotionEnv",
        vector_entry_point=VECTOR_ENTRY_POINT,
        max_episode_steps=1000,
        kwargs={"task": name},
    )
    for name in ROBOTS
}
SPECS[MOTION] = EnvSpec(
    MOTION, f"{__name__}.motion:MotionEnv", vector_entry_point=MOTION_ENTRY_POINT, max_episode_steps=600
)
