import random

import gymnasium as gym
import numpy as np
import pytest

import alf_lite
from alf_lite import UserError, evaluate
from tests import games, worlds
from tests.building import quickly


class Lottery(gym.Env):
    """Pays its own draw, a global one, and the action. A positive action makes it draw more."""

    observation_space, action_space = gym.spaces.Box(0, 1, ()), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.prize = self.np_random.normal() + np.random.normal()
        return np.float32(0), {}

    def step(self, action):
        self.np_random.random(action), np.random.random(action)
        return np.float32(0), self.prize + action, True, False, {"won": self.prize > 0, "note": "text"}


def test_every_function_meets_the_same_episodes_so_their_difference_is_exact():
    state = random.getstate()
    passive, active = (evaluate(lambda _, action=action: action, Lottery, 30, seed=4) for action in (0, 1))
    assert len(set(passive.returns)) == 30 and random.getstate() == state
    assert (active - passive).interval == pytest.approx((1, 1)) and passive.interval[1] - passive.interval[0] > 0.5
    assert passive.infos.keys() == {"won"} and (passive.infos["won"] == (passive.returns > 0)).all()
    assert (evaluate(lambda _: 0, Lottery, 10, seed=4).returns == passive.returns[:10]).all()
    other = evaluate(lambda _: 0, Lottery, 30, seed=5)
    assert not set(other.returns) & set(passive.returns)
    with pytest.raises(UserError, match="other episodes"):
        other - passive


def test_the_interval_is_students():
    result = alf_lite.Evaluation(np.array([0.0, 1, 2]), np.ones(3), {}, 0)
    assert result.mean == 1 and result.interval == pytest.approx((1 - 4.303 / 3**0.5, 1 + 4.303 / 3**0.5), abs=2e-3)
    assert evaluate(lambda _: 0, Lottery, 1).interval == (-np.inf, np.inf)


def test_a_policy_its_folder_and_a_function_of_it_score_alike():
    policy = quickly("ppo", "CartPole-v1")
    results = [
        evaluate(each, "CartPole-v1", 5) for each in (policy, "run", policy.algorithm, lambda seen: policy(seen))
    ]
    assert len({tuple(each.returns) for each in results}) == 1 and (results[0].lengths == results[0].returns).all()
    assert tuple(evaluate(policy, "CartPole-v1", 5, sample=True).returns) != tuple(results[0].returns)


def test_a_heuristic_gets_the_environments_own_observations_and_its_time_limit():
    def lean(observation):
        assert type(observation) is np.ndarray and observation.shape == (4,)
        return int(observation[2] + observation[3] > 0)

    assert evaluate(lean, gym.make("CartPole-v1"), 3, max_episode_steps=40).returns.tolist() == [40] * 3


def test_a_controller_is_reset_before_each_episode():
    class Controller:
        def reset(self):
            self.steps = 0

        def __call__(self, observation):
            self.steps += 1
            assert self.steps == observation[0] + 1
            return 0

    assert evaluate(Controller(), worlds.Counter, 3, env_kwargs={"length": 4}).lengths.tolist() == [4] * 3


def test_a_parallel_game_is_played_with_dicts_by_agent():
    env = "mpe2.simple_spread_v4:parallel_env"
    idle = evaluate(lambda seen: dict.fromkeys(seen, 0), env, 2)
    assert idle.lengths.tolist() == [25, 25] and idle.mean < 0
    assert evaluate(quickly("multi_agent", env, params={}), env, 1).lengths.tolist() == [25]


def test_atari_gives_the_frames_that_training_sees():
    shapes = set()
    evaluate(lambda frame: shapes.add(frame.shape) or 0, "ALE/Pong-v5", 1, max_episode_steps=20)
    assert shapes == {(1, 84, 84)}


@pytest.mark.parametrize(
    ("function", "env", "options", "cause"),
    [
        (lambda _: None, Lottery, {}, "returned None"),
        (lambda _: 0, Lottery, {"episodes": 0}, "episodes"),
        (lambda _: 0, Lottery, {"sample": True}, "for a Policy"),
        (lambda _: 0, lambda: gym.make_vec("CartPole-v1", 2), {}, "a batch"),
        (lambda _: 0, games.Higher, {}, "turns"),
        ("nowhere", Lottery, {}, "holds no run"),
        (3, Lottery, {}, "policy"),
    ],
)
def test_a_mistake_is_named(function, env, options, cause):
    with pytest.raises(UserError, match=cause):
        evaluate(function, env, **options)
