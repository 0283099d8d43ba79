import json
from pathlib import Path

import numpy as np
import pytest

from alf_lite import UserError
from alf_lite.environments import create_environment

pybullet = pytest.importorskip("pybullet")

from alf_lite.environments.suites.bullet import figure, rotations  # noqa: E402
from alf_lite.environments.suites.bullet.clips import read_clip  # noqa: E402
from alf_lite.environments.suites.bullet.motion import MotionEnv, MotionVectorEnv  # noqa: E402

STILL = [1, 0, 0, 0]
LIMB = [*STILL, 0, *STILL, *STILL, 0]


def frame(seconds=0.5, place=(0, 0.89, 0), turn=STILL, knee=0):
    return [seconds, *place, *turn, *STILL, *STILL, *STILL, knee, *LIMB[5:], *LIMB]


def written(frames, loop="none", encoding="utf-8"):
    Path("clip.txt").write_text(json.dumps({"Loop": loop, "Frames": frames}), encoding)
    return "clip.txt"


def test_rotations_agree_with_bullets():
    generator = np.random.default_rng(0)
    for first, second, point in generator.uniform(-1.5, 1.5, (10, 3, 3)):
        a, b = (pybullet.getQuaternionFromAxisAngle(each, np.linalg.norm(each)) for each in (first, second))
        np.testing.assert_allclose(rotations.from_vectors(first), a, atol=1e-6)
        np.testing.assert_allclose(rotations.to_vectors(-np.array(a)), first, atol=1e-5)
        moved, both = pybullet.multiplyTransforms([0, 0, 0], a, point, b)
        np.testing.assert_allclose(rotations.rotated(np.array(a), point), moved, atol=1e-5)
        np.testing.assert_allclose(
            rotations.between(rotations.product(np.array(a), np.array(b)), np.array(both)), 0, atol=1e-5
        )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_clip_is_turned_upright_and_resampled(encoding):
    quarter_left = [-(0.5**0.5), 0, -(0.5**0.5), 0]  # Minus a quaternion is the same rotation.
    frames = [frame(), frame(0, (1, 0.89, 2), quarter_left, knee=-1)]
    clip = read_clip(written(frames, encoding=encoding), Path(), 0.25)
    np.testing.assert_allclose(clip.places, [[0, 0, 0.89], [0.5, -1, 0.89], [1, -2, 0.89]], atol=1e-9)
    np.testing.assert_allclose(
        rotations.rotated(clip.turns[1], np.array([1, 0, 0])), [0.5**0.5, 0.5**0.5, 0], atol=1e-9
    )
    np.testing.assert_allclose([clip.speeds[1], clip.spins[1]], [[2, -4, 0], [0, 0, np.pi]], atol=1e-9)
    np.testing.assert_allclose(
        [rotations.to_vectors(clip.joints[1, 3]), clip.joint_speeds[1, 3]], [[0, 0, -0.5], [0, 0, -2]], atol=1e-9
    )


@pytest.mark.parametrize(
    ("frames", "loop", "message"),
    [
        ([frame(), frame()[1:]], "none", "equally long lists"),
        ([frame()[1:]] * 2, "none", "frames of 44 finite numbers"),
        ([frame(0), frame()], "none", "a duration above 0"),
        ([frame(1e9), frame()], "none", "to 600 seconds"),
        ([frame(), frame(turn=[0, 0, 0, 0])], "none", "frame 1 has a rotation"),
        ([frame(), frame()], "yes", '"Loop" must be'),
    ],
)
def test_a_bad_clip_is_refused_by_its_fault(frames, loop, message):
    with pytest.raises(UserError, match=message):
        read_clip(written(frames, loop), Path(), 1 / 30)


def test_a_misspelt_clip_gets_a_hint():
    with pytest.raises(UserError, match="Did you mean 'walk'"):
        create_environment("HumanoidMotion-v0", 2, env_kwargs={"clip": "wlak"})


def test_standing_still_follows_a_clip_of_that_until_it_ends():
    env = MotionEnv(written([frame(1), frame()]))
    env.reset(seed=3)
    while not any((step := env.step(np.zeros(28)))[2:4]):
        assert step[1] > 0.85
    assert step[3] and not step[2] and step[4]["is_success"] and step[4]["pose_error"] < 0.04


def test_one_joint_that_is_far_off_costs_only_its_own_share_of_the_reward(monkeypatch):
    env = MotionVectorEnv("walk")
    observation, _ = env.reset(seed=0)
    joints = np.array([[9.0, 0.1, *[0] * 10]])
    monkeypatch.setattr(env, "_compared", lambda *_: (observation, [joints, *[0 * joints] * 4]))
    assert env.step(np.zeros((1, 28)))[1][0] == pytest.approx(0.55 + 0.45 * (10 + np.exp(-1)) / 12)


def test_servos_with_a_hundredth_of_their_torque_cannot_hold_it_up(monkeypatch):
    monkeypatch.setattr(figure, "_TORQUES", [each / 100 for each in figure._TORQUES])
    env = MotionEnv(written([frame(1, knee=-0.3), frame(knee=-0.3)], "wrap"))
    env.reset(seed=3)
    assert max(env.step(np.zeros(28))[4]["pose_error"] for _ in range(20)) > 0.3


def test_episodes_start_along_the_clip_in_its_pose_and_end_when_the_robot_falls(capfd):
    env = MotionVectorEnv("walk", 6)
    observation, info = env.reset(seed=0)
    assert observation.shape == env.observation_space.shape and len({*observation[:, 24]}) > 3
    assert info["pose_error"].max() < 1e-4 and info["drift"].max() < 1e-4 and capfd.readouterr().out == ""
    steps = [env.step(np.zeros((6, 28))) for _ in range(90)]
    assert steps[0][1].min() > 0.5 and np.any([step[2] for step in steps], axis=0).all()
    assert not any(step[2].any() for step in steps[:8]) and all(
        (step[2] != step[4]["is_success"]).all() for step in steps
    )


def test_the_feet_do_not_sink_into_the_floor():
    env = MotionVectorEnv("walk")
    for seed in range(3):
        env.reset(seed=seed)
        for _ in range(15):
            env.step(np.zeros((1, 28)))
            assert env.worlds[0].lowest_points().min() > -0.025


def test_a_batch_is_its_single_environments_and_a_seed_repeats_an_episode():
    batch, one, actions = (
        MotionVectorEnv("run", 2),
        MotionEnv("run"),
        np.random.default_rng(0).uniform(-1, 1, (5, 2, 28)),
    )
    one.reset(seed=0), one.step(actions[0, 0]), batch.reset(seed=[4, 5]), one.reset(seed=5)
    for action in actions:
        np.testing.assert_allclose(batch.step(action)[0][1], one.step(action[1])[0], atol=1e-4)


def test_a_frame_shows_the_robot_in_orange_and_the_clip_in_blue_to_its_right():
    env = MotionEnv(render_mode="rgb_array", width=160, height=120)
    env.reset(seed=0)
    red, _, blue = env.render()[40:100].astype(int).transpose(2, 0, 1)
    assert (red > blue + 60).nonzero()[1].mean() < 65 and (blue > red + 40).nonzero()[1].mean() > 95
