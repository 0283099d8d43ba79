"""Lives, stable-retro's games, and the wrappers for buttons and goals."""

import contextlib
import functools

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import alf_lite
from alf_lite import UserError, algorithms
from alf_lite.bin import play
from alf_lite.environments import create_environment, wrappers
from tests.building import REPLAY, build, collected, first_prediction, metrics_of, quickly, trained, with_adam, world

AIRSTRIKER = "Retro/Airstriker-Genesis-v0"


class ThreeLives(gym.Env):
    """Pays 1 a step, and takes a life every two steps. It observes the steps since the last loss."""

    observation_space, action_space = spaces.Discrete(2), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return 0, {}

    def step(self, action):
        self.count += 1
        return self.count % 2, 1.0, self.count == 6, False, {"lives": 3 - self.count // 2}


@pytest.mark.parametrize(
    ("ctor", "config"),
    [(algorithms.ActorCriticAlgorithm, {}), (functools.partial(algorithms.DqnAlgorithm, n_step=3), REPLAY)],
)
def test_a_value_ends_with_the_life(ctor, config):
    env = create_environment(ThreeLives, 4, lives_as_episodes=True)
    algorithm = trained(with_adam(ctor, 3e-3, gamma=1.0), env, 120, **config)
    info = first_prediction(algorithm).info
    assert torch.as_tensor(alf_lite.nest.get_field(info, "value")).mean() == pytest.approx(2, abs=0.2)


def test_training_and_evaluation_report_whole_games():
    quickly(env=ThreeLives, params={"create_environment.lives_as_episodes": True}, evaluate=True)
    assert (metrics_of()[-1]["return"], metrics_of()[-1]["eval_return"]) == (6, 6)
    with pytest.raises(UserError, match="needs 'lives' in the info"):
        collected(build(algorithms.RandomAlgorithm, world("Counter", lives_as_episodes=True)), 2, False)


def test_breakout_has_five_lives_in_one_episode():
    with contextlib.closing(create_environment("BreakoutNoFrameskip-v4", seed=0, lives_as_episodes=True)) as env:
        steps = collected(build(algorithms.RandomAlgorithm, env), 1, False, complete_episodes=True).raw
    assert (steps.discount == 0).sum() == 5 and steps.is_last().sum() == 1


def test_a_combination_presses_its_buttons():
    class Pad(ThreeLives):
        buttons, action_space = ("B", None, "LEFT"), spaces.MultiBinary(3)

    env = wrappers.DiscretizeButtons(Pad(), [[], ["LEFT", "B"]])
    assert env.action_space == spaces.Discrete(2) and [env.action(at).tolist() for at in (0, 1)] == [[0] * 3, [1, 0, 1]]
    for given, combinations, cause in (
        (Pad, [["left"]], "'B', 'LEFT'"),
        (Pad, ["LEFT"], "a list"),
        (ThreeLives, [[]], "Multi"),
    ):
        with pytest.raises(UserError, match=cause):
            wrappers.DiscretizeButtons(given(), combinations)


def test_shooting_scores_in_airstriker_and_a_crash_costs_a_life():
    buttons = functools.partial(wrappers.DiscretizeButtons, combinations=[[], ["B"]])
    env = create_environment(AIRSTRIKER, 2, gym_env_wrappers=[buttons], lives_as_episodes=True)
    with contextlib.closing(env):
        steps = [env.step(torch.tensor([0, count % 2]))[:3] for count in range(500)]
    step_type, reward, discount = map(torch.stack, zip(*steps, strict=True))
    assert reward[:, 0].sum() < reward[:, 1].sum() and ((discount == 0) & (step_type == 1)).any()
    with pytest.raises(UserError, match="no ROM of 'Nothing'"):
        create_environment("Retro/Nothing")


@pytest.mark.slow
def test_the_airstriker_conf_trains_evaluates_and_records():
    quickly("ppo_airstriker", None, evaluate=True, num_eval_episodes=1, episode_step_limit=20)
    assert play.main(["--root_dir=run", "--record_file=out.mp4", "--num_steps=5"]) == 0
    assert metrics_of()[-1]["env_steps"] == 64


def test_chosen_keys_are_flattened_in_their_order():
    class Goal(gym.Env):
        action_space = spaces.Discrete(2)
        observation_space = spaces.Dict({key: spaces.Box(0, 9, (2,)) for key in ("achieved", "desired", "state")})

        def reset(self, *, seed=None, options=None):
            return {key: np.float32([at, at + 5]) for at, key in enumerate(self.observation_space)}, {}

    flat = functools.partial(wrappers.FlattenObservation, keys=["state", "desired"])
    assert create_environment(Goal, gym_env_wrappers=[flat]).reset().observation.tolist() == [[2, 7, 1, 6]]
    with pytest.raises(UserError, match=r"has the keys \['goal'\]"):
        wrappers.FlattenObservation(Goal(), ["goal"])
