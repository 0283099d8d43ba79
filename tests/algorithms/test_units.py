"""Under every general conf, a seeded run learns the same whatever the rewards' unit, and whatever limit goes unused."""

import functools
import tempfile

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from torch.testing import assert_close

import alf_lite
from alf_lite import Conf, DistillationAlgorithm, algorithms
from tests.games import InTurns, SideBySide
from tests.worlds import Steering

CLASSES = [*(getattr(algorithms, name) for name in algorithms.__all__), DistillationAlgorithm]
NAMED = {getattr(each, "general_conf", None) for each in CLASSES} - {None, "random"}
GENERAL = sorted(NAMED | {"rainbow", "apex", "apex_ddpg", "apex_td3"})
DISCRETE = {"dqn", "rainbow", "apex", "pqn", "cql", "muzero", "self_play", "search"}
OFFLINE = {"iql", "td3_bc", "cql", "bc"}
GAMES = {"multi_agent": SideBySide, "self_play": InTurns}
QUICK = {"ppo", "sac", "iql"}
SMALL = {"create_environment.num_parallel_environments": 4, "create_environment.num_workers": 0}


class Paid(Steering):
    """Pays in another unit, and nothing in its first ``unpaid`` steps."""

    def __init__(self, continuous, unit=1.0, unpaid=0):
        super().__init__(continuous)
        self.unit, self.unpaid = unit, unpaid

    def step(self, action):
        observation, reward, *rest = super().step(action)
        self.unpaid -= 1
        return observation, self.unit * float(reward + self.drift) * (self.unpaid < 0), *rest


def train(conf, env, params=(), **config):
    config = {"root_dir": tempfile.mkdtemp(dir="."), "compile": False, "device": "cpu", "num_checkpoints": 1, **config}
    return alf_lite.train(
        conf, env, seed=0, params=(SMALL if env else {}) | dict(params), show_progress=False, **config
    )


def weights(conf, unit, limit, unpaid):
    env = functools.partial(Paid, conf not in DISCRETE, unit, unpaid)
    params = {"create_environment.max_episode_steps": limit}
    config = {"num_iterations": 5, "unroll_length": 6, "collectors": None}
    if Conf(conf).get("TrainerConfig.whole_replay_buffer_training") is False:
        config |= {"mini_batch_size": 8, "num_updates_per_train_iter": 2}
        config |= {} if conf in OFFLINE else {"initial_collect_steps": 30, "replay_buffer_length": 200}
    if conf in OFFLINE or conf == "distill":
        earlier = train("random", env, num_iterations=3, save_trajectories=True).root_dir
        config |= {"dataset": f"{earlier}/trajectories", "evaluate": False} if conf in OFFLINE else {}
        params |= {} if conf in OFFLINE else {"DistillationAlgorithm.teacher": str(earlier)}
    env = functools.partial(GAMES[conf], env) if conf in GAMES else env
    return dict(train(conf, env, params, **config).algorithm.named_parameters())


@pytest.mark.parametrize(
    ("conf", "unpaid"),
    [
        pytest.param(conf, unpaid, marks=[] if conf in QUICK and not unpaid else pytest.mark.slow)
        for conf in GENERAL
        for unpaid in (0, 14)
    ],
)
def test_the_unit_of_reward_and_an_unused_time_limit_do_not_matter(conf, unpaid):
    """Powers of two scale without rounding, which Adam's first steps would magnify."""
    usual = weights(conf, 1.0, 100, unpaid)
    assert_close(weights(conf, 2.0**-14, 1000, unpaid), usual, atol=1e-4, rtol=1e-3)
    assert_close(weights(conf, 2.0**14, 20, unpaid), usual, atol=1e-4, rtol=1e-3)
    if conf in QUICK and not unpaid:  # These runs are long enough for the rewards to matter.
        with pytest.raises(AssertionError, match="not close"):
            assert_close(weights(conf, -1.0, 100, 0), usual, atol=1e-4, rtol=1e-3)


class NowOrLater(gym.Env):
    """A first action above 0 takes 1 and ends the episode. Any other waits 60 steps for 10."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.count += 1
        takes, has_waited = self.count == 1 and action[0] > 0, self.count == 60
        return np.array([self.count / 60], np.float32), takes + 10.0 * has_waited, takes or has_waited, False, {}


@pytest.mark.slow
@pytest.mark.parametrize("limit", [100, 1000])
def test_ppo_waits_for_the_larger_reward_under_any_limit_that_allows_it(limit):
    params = {"create_environment.max_episode_steps": limit, "create_environment.num_parallel_environments": 16}
    policy = train("ppo", NowOrLater, params, num_env_steps=30_000)
    assert policy(np.zeros(1, np.float32))[0] < 0


class Lever(gym.Env):
    """One step, which pays the action."""

    observation_space = action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, unit):
        self.unit = unit

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), self.unit * float(action[0]), True, False, {}


@pytest.mark.slow
@pytest.mark.parametrize("unit", [1, 0.01])
def test_iql_prefers_the_better_recorded_actions_in_any_unit(unit):
    earlier = train("random", functools.partial(Lever, unit), num_env_steps=500, save_trajectories=True).root_dir
    policy = train("iql", None, dataset=f"{earlier}/trajectories", num_iterations=4)
    assert policy(np.zeros(1, np.float32))[0] > 0.65
