from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import alf_lite
from alf_lite import UserError
from tests.building import quickly


def balance(observation):
    return int(observation @ [0.1, 0.5, 10, 2] > 0)


class Reusing(gym.Env):
    """It returns one array again and again, and a list that gets longer than the first padding."""

    observation_space = spaces.Dict(count=spaces.Box(0, 99, (1,)), jobs=spaces.Sequence(spaces.Discrete(5)))
    action_space = spaces.Dict(speed=spaces.Box(-1, 1, (1,)), pick=spaces.Discrete(3, start=1))

    def reset(self, *, seed=None, options=None):
        self._count = np.zeros(1, np.float32)
        return {"count": self._count, "jobs": ()}, {}

    def step(self, action):
        self._count += 1
        jobs, action["speed"][:] = (4,) * int(40 * self._count[0]), 0
        return {"count": self._count, "jobs": jobs}, self._count[0], self._count[0] == 2, False, {}


def test_the_files_hold_what_the_environment_gave_for_those_actions():
    result = alf_lite.record(balance, "CartPole-v1", "demos", episodes=3, max_episode_steps=20)
    files = [np.load(each) for each in sorted(Path("demos").iterdir())]
    assert [each["reward"].sum() for each in files] == result.returns.tolist() == [20] * 3
    env = gym.make("CartPole-v1").unwrapped
    for file in files:
        assert not file["terminated"] and file["action"].tolist() == [*map(balance, file["observation"][:-1])]
        env.state = file["observation"][4]
        np.testing.assert_allclose(env.step(file["action"][4])[0], file["observation"][5], atol=1e-6)


def test_it_adds_to_a_folder_and_never_records_the_episodes_of_evaluate():
    starts = []
    alf_lite.evaluate(lambda seen: starts.append(seen[0]) or 0, "CartPole-v1", 2, max_episode_steps=1)
    for seed in 0, 1:
        alf_lite.record(balance, "CartPole-v1", "demos", 2, seed, max_episode_steps=1)
    assert len({*starts, *(np.load(each)["observation"][0, 0] for each in Path("demos").iterdir())}) == 6


def test_nests_long_lists_and_arrays_that_are_written_into_are_kept_and_train():
    alf_lite.record(lambda seen: {"speed": np.full(1, 0.5), "pick": 3}, Reusing, "demos", 1)
    file = np.load("demos/episode-000000.npz")
    assert file["observation.count"].tolist() == [[0], [1], [2]] and file["terminated"]
    assert file["observation.jobs.present"].sum(1).tolist() == [0, 40, 80]
    assert (file["action.speed"].tolist(), file["action.pick"].tolist()) == ([[0.5], [0.5]], [3, 3])
    options = {"demonstration_share": 0.25, "data_transformer_ctor": None, "mini_batch_size": 4}
    policy = quickly("bc", None, dataset="demos", **options)
    assert policy({"count": np.zeros(1), "jobs": (4,)}).keys() == {"speed", "pick"}


def test_an_action_that_is_no_number_is_refused_and_earlier_episodes_stay():
    actions = iter([0.5, np.nan])
    with pytest.raises(UserError, match=r"(?i)nan"):
        alf_lite.record(lambda seen: np.array([next(actions)]), "Pendulum-v1", "demos", 2, max_episode_steps=1)
    assert len([*Path("demos").iterdir()]) == 1


def test_an_action_beyond_its_bounds_is_executed_and_saved_at_the_bound():
    result = alf_lite.record(lambda seen: {"aim": [50.0], "gear": 0}, "tests.worlds:Mixed", "demos", 1)
    assert np.load("demos/episode-000000.npz")["action.aim"].tolist() == [[20]] and result.mean == -9 / 5


class Reporting(gym.Wrapper):
    def __init__(self):
        super().__init__(gym.make("CartPole-v1"))

    def step(self, action):
        others = {"name": "left", "path": [1, 2], "../../x": 1, "a\0b": 1, "Reward/alive": np.True_}
        return *self.env.step(action)[:4], {"cost": 2.5, **others} if action else {}


def test_the_numbers_of_the_info_are_kept_with_nan_where_a_step_lacks_one():
    actions = iter([1, 0, 1])
    alf_lite.record(lambda seen: next(actions), Reporting, "demos", 1, max_episode_steps=3)
    file = np.load("demos/episode-000000.npz")
    assert {name for name in file if name.startswith("env_info")} == {"env_info.cost", "env_info.Reward/alive"}
    np.testing.assert_equal(file["env_info.cost"], [np.nan, 2.5, np.nan, 2.5])
