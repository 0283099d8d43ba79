import functools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import alf_lite
from alf_lite import UserError
from alf_lite.environments.wrappers import ActionDelay, ObservationNoise, RandomParameters
from tests.building import quickly


class Slider(gym.Env):
    """The quickest way to 0 is to push by all of the distance, which overshoots for ever if the push comes late."""

    observation_space, action_space = spaces.Box(-9, 9, (1,)), spaces.Box(-1, 1, (1,))

    def __init__(self, gain=1.0):
        self.gain, self.sizes = gain, np.ones(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._place, self._steps = self.np_random.uniform(-1, 1, 1).astype(np.float32), 0
        return self._place, {}

    def step(self, action):
        self._place, self._steps = (self._place + self.gain * action).clip(-9, 9).astype(np.float32), self._steps + 1
        return self._place, -abs(self._place[0]), False, self._steps == 15, {}


def places(env, actions, seed=0):
    return np.array([env.reset(seed=seed)[0], *(env.step(np.array([each], np.float32))[0] for each in actions)])[:, 0]


def test_an_action_arrives_so_many_steps_late_and_none_is_left_over_for_the_next_episode():
    env = ActionDelay(Slider(), 2)
    for _ in range(2):
        np.testing.assert_allclose(np.diff(places(env, [0.1, 0.2, 0.3, 0.4])), [0, 0, 0.1, 0.2], atol=1e-6)
    env = ActionDelay(Slider(), (0, 2))
    assert {int((np.diff(places(env, [1, 1, 1], seed)) == 0).sum()) for seed in range(20)} == {0, 1, 2}


def test_noise_has_its_size_follows_the_seed_and_leaves_the_task_as_it_was():
    env, still = ObservationNoise(Slider(), 0.25), [0] * 2000
    errors = places(env, still) - places(Slider(), still)
    assert errors.std() == pytest.approx(0.25, rel=0.1) and abs(errors.mean()) < 0.02
    assert (places(env, [0]) == places(env, [0])).all() and abs(
        places(ObservationNoise(Slider(), 99), still)
    ).max() == 9


def test_noise_reaches_only_the_keys_that_it_names():
    both = spaces.Dict(true=Slider.observation_space, read=Slider.observation_space)
    env = gym.wrappers.TransformObservation(Slider(), lambda place: {"true": place, "read": place}, both)
    seen = ObservationNoise(env, {"read": [0.1]}).reset(seed=0)[0]
    assert seen["true"] == Slider().reset(seed=0)[0] != seen["read"]


def test_parameters_are_drawn_around_their_first_values_and_arrays_are_written_in_place():
    env = RandomParameters(inner := Slider(gain=4.0), {"gain": (0.5, 1.5), "sizes": (2, 3)})
    sizes, gains = inner.sizes, [np.diff(places(env, [1], seed))[0] for seed in range(200)]
    assert 2 <= min(gains) < 2.2 and 5.8 < max(gains) <= 6
    assert inner.sizes is sizes and len({*sizes}) == 3 and sizes.min() >= 2 and sizes.max() <= 3


@pytest.mark.parametrize(
    ("wrap", "cause"),
    [
        (functools.partial(RandomParameters, factors={"gian": (1, 2)}), "lacks. Did you mean 'gain'"),
        (functools.partial(RandomParameters, factors={"step.__globals__": (1, 2)}), "lacks"),
        (functools.partial(RandomParameters, factors={"action_space": (1, 2)}), "no number"),
        (functools.partial(ObservationNoise, std=[1, 2]), r"in the shape \(1,\)"),
        (functools.partial(ObservationNoise, std={"place": 1}), "a Box of floats"),
        (functools.partial(ActionDelay, steps=(2, 1)), "the least and then the most"),
    ],
)
def test_bad_settings_are_refused(wrap, cause):
    with pytest.raises(UserError, match=cause):
        wrap(Slider())


@pytest.mark.slow
def test_a_policy_that_trained_under_them_survives_a_late_and_strong_motor_that_breaks_one_that_did_not():
    wrappers = [
        functools.partial(RandomParameters, factors={"gain": (0.7, 1.8)}),
        functools.partial(ActionDelay, steps=(0, 1)),
        functools.partial(ObservationNoise, std=0.02),
    ]
    train = functools.partial(quickly, "ppo_base", Slider, num_iterations=40, unroll_length=64, compile=False)
    plain, robust = train(), train(root_dir="robust", params={"create_environment.gym_env_wrappers": wrappers})

    def scores(env):
        return [alf_lite.evaluate(each, env, 20).mean for each in (plain, robust, lambda seen: np.zeros(1))]

    at_home, away = scores(Slider), scores(lambda: ActionDelay(Slider(gain=1.2), 1))
    assert at_home[0] > at_home[2] / 4 and away[0] < away[2] and away[1] > 0.6 * away[2]
