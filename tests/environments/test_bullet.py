import gymnasium as gym
import numpy as np
import pybullet
import pytest
import torch
from torch.testing import assert_close

from alf_lite.environments import create_environment
from alf_lite.environments.suites.bullet import ROBOTS
from alf_lite.environments.suites.bullet.locomotion import LocomotionEnv, LocomotionVectorEnv


@pytest.mark.parametrize("task", ROBOTS)
def test_each_task_is_the_reference_task(task):
    ours = LocomotionVectorEnv(task, 2, max_episode_steps=80)
    references = [gym.make(f"pybullet_envs_gymnasium:{task}", max_episode_steps=80) for _ in range(2)]
    for reference in references:
        reference.reset()  # Its very first reset leaves the floor out of the mean position.
    observations, _ = ours.reset(seed=[3, 4])
    np.testing.assert_allclose(
        observations, [each.reset(seed=3 + i)[0] for i, each in enumerate(references)], atol=1e-5
    )
    generator, ended, episodes = np.random.default_rng(0), [False, False], 0
    for _ in range(250):
        actions = generator.uniform(-1.2, 1.2, ours.action_space.shape).astype(np.float32)
        results = ours.step(actions)
        for index, reference in enumerate(references):
            expected = (reference.reset()[0], 0, False, False) if ended[index] else reference.step(actions[index])[:4]
            for found, wanted in zip(results, expected, strict=False):
                np.testing.assert_allclose(found[index], wanted, atol=1e-5, rtol=0)
            ended[index] = expected[2] or expected[3]
        episodes += sum(ended)
    assert episodes >= 6
    for env in (ours, *references):
        env.close()


@pytest.mark.parametrize("task", [task for task, robot in ROBOTS.items() if robot.mirror_map])
def test_a_state_and_its_mirror_image_stay_mirrored(task):
    env, generator = LocomotionVectorEnv(task, 2), np.random.default_rng(0)
    env.reset(seed=0)
    actions, observations = (
        env.mirror_map.action_matrix(),
        env.mirror_map.observation_matrix(env.observation_space.shape[1]),
    )
    lowest, highest = env.worlds[0].joint_limits
    angles = lowest + (highest - lowest) * generator.uniform(0.6, 0.8, len(lowest))
    env.worlds[0].reset(angles)
    env.worlds[1].reset(angles @ actions)
    for _ in range(3):
        action = generator.uniform(-0.1, 0.1, len(lowest))
        (plain, image), *_ = env.step(np.array([action, action @ actions], np.float32))
        np.testing.assert_allclose(image, plain @ observations, atol=2e-3)
    assert np.abs(image - plain).max() > 0.05
    env.close()


def test_one_seed_and_the_same_actions_give_equal_trajectories_in_any_process():
    actions, runs = 2 * torch.rand(20, 2, 17) - 1, []
    for workers in (0, 0, 2):
        env = create_environment("HumanoidBulletEnv-v0", 2, workers, seed=5)
        runs.append([env.step(action)[:4] for action in actions])
        env.close()
    assert_close(runs[0], runs[1], atol=0, rtol=0)
    assert_close(runs[0], runs[2], atol=0, rtol=0)


def test_the_camera_follows_the_robot():
    env = LocomotionEnv("HumanoidBulletEnv-v0", "rgb_array")
    env.reset(seed=0)
    world = env._batch.worlds[0]
    pybullet.resetBasePositionAndOrientation(world.body, (40, 7, 1.4), (0, 0, 0, 1), world.client)
    frame = env.render().astype(int)
    rows, columns = (frame[..., 0] > frame[..., 2] + 60).nonzero()
    assert frame.shape == (480, 640, 3)
    assert abs(np.median(columns) - 320) < 40 and np.ptp(rows) > 250
    env.close()
