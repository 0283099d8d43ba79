"""Under every general conf, a seeded run learns the same whatever the observations' units, dtypes and keys."""

import functools
import tempfile

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from torch.nn.utils import parameters_to_vector

import alf_lite
from alf_lite import Conf, UserError
from alf_lite.config import reading
from alf_lite.environments import create_environment
from tests.games import InTurns, SideBySide

# The conf ``random`` has no weights.
GENERAL = sorted({path.stem for path in (reading.PACKAGED / "algorithms").glob("*.gin")} - {"random"})
DISCRETE = {"dqn", "rainbow", "apex", "pqn", "cql", "muzero", "self_play", "search"}
OFFLINE = {"iql", "td3_bc", "cql"}
GAMES = {"multi_agent": SideBySide, "self_play": InTurns}
QUICK = {"ppo", "dqn"}
SMALL = {"create_environment.num_parallel_environments": 4, "create_environment.num_workers": 0}
# What rounding does to the mean weight, once Adam and a planner have magnified it.
ROUNDING = 2e-4
# For each of three readings, in the order of the space: its key, its dtype, its unit and its offset.
USUAL = [(key, "float32", 1, 0) for key in "abc"]
RESCALED = [("c", "float32", 1e-8, 0), ("b", "float32", 1e8, 0), ("a", "float64", 1, -1e6)]
INTEGERS = [(2, "int64", 1, 10**12), (0, "uint8", 1, 0), (1, "int16", 3, -300)]


class Dials(gym.Env):
    """Shows three whole numbers from 0 to 200, and pays for an action near the first. Keys sort as the numbers do."""

    def __init__(self, form, continuous):
        self.form = sorted(form)
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)
        boxes = [(key, spaces.Box(*self._bounds(dtype), (1,), dtype)) for key, dtype, *_ in form]
        self.observation_space = spaces.Dict(boxes)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return self._observe(), {}

    def step(self, action):
        reward, self.count = 1 - abs(np.mean(action) - self.numbers[0] / 200), self.count + 1
        return self._observe(), reward, self.count == 4, False, {}

    def _observe(self):
        self.numbers = self.np_random.integers(201, size=3).tolist()
        pairs = zip(self.form, self.numbers, strict=True)
        return {key: np.array([number * unit + offset], dtype) for (key, dtype, unit, offset), number in pairs}

    @staticmethod
    def _bounds(dtype):
        return (-np.inf, np.inf) if dtype.startswith("float") else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def train(conf, env, params=(), **config):
    config = {"root_dir": tempfile.mkdtemp(dir="."), "compile": False, "device": "cpu", "num_checkpoints": 1, **config}
    return alf_lite.train(conf, env, seed=0, params={**SMALL, **dict(params)}, show_progress=False, **config)


def weights(conf, form, **config):
    env, params = functools.partial(Dials, form, conf not in DISCRETE), {}
    config |= {"num_iterations": 4, "unroll_length": 6, "collectors": None}
    if Conf(conf).get("TrainerConfig.whole_replay_buffer_training") is False:
        config |= {"mini_batch_size": 8, "num_updates_per_train_iter": 2}
        config |= {} if conf in OFFLINE else {"initial_collect_steps": 0, "replay_buffer_length": 200}
    if conf in OFFLINE or conf in ("bc", "distill"):
        earlier = train("random", env, num_iterations=3, save_trajectories=True).root_dir
        params = {"DistillationAlgorithm.teacher": str(earlier)} if conf == "distill" else {}
        config |= {"dataset": f"{earlier}/trajectories", "evaluate": False} if conf in OFFLINE else {}
        config |= {"demonstrations": f"{earlier}/trajectories"} if conf == "bc" else {}
    env = functools.partial(GAMES[conf], env) if conf in GAMES else env
    return parameters_to_vector(train(conf, env, params, **config).algorithm.parameters()).detach()


@pytest.mark.parametrize(
    "conf", [pytest.param(each, marks=[pytest.mark.slow] * (each not in QUICK)) for each in GENERAL]
)
def test_the_units_dtypes_and_keys_of_observations_do_not_matter(conf):
    usual = weights(conf, USUAL)
    for form in (RESCALED, INTEGERS):
        assert (weights(conf, form) - usual).abs().mean() < ROUNDING


def test_those_runs_are_long_enough_for_the_units_to_show_without_a_normaliser():
    usual, rescaled = (weights("ppo", form, data_transformer_ctor=None) for form in (USUAL, RESCALED))
    assert (rescaled - usual).abs().mean() > 10 * ROUNDING


def test_an_offset_that_would_leave_no_digits_is_refused_in_the_first_steps():
    env = functools.partial(Dials, [("a", "float64", 1, 1e12), *USUAL[1:]], False)
    with pytest.raises(UserError, match=r"entry 0 of observation\.a varies by 2e\+02 around 1e\+12.*Subtract"):
        train("ppo", env, num_iterations=1)
    for options in ({"model_version": 2}, {"batch_size": 1}):  # A stored run goes on, and a policy plays.
        batch = create_environment(env, 1, num_workers=0, **options)
        assert [batch.step(batch.action_spec().zeros((1,))) for _ in range(40)]
