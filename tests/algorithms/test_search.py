import functools

import pytest
import torch

import alf_lite
from alf_lite import check_algorithm
from alf_lite.algorithms import RandomAlgorithm, SearchController
from alf_lite.environments import create_environment
from alf_lite.tuning import MathEnv
from tests.building import build, collected, metrics_of, with_adam, world


@pytest.mark.parametrize(("rule", "returns"), [("last", [7 / 4, 7 / 2, 7]), ("every_step", [7 * 1.75, 7 * 1.5, 7])])
def test_the_reward_rule_pays_the_score_of_whole_episodes_only(rule, returns):
    ctor = with_adam(SearchController, reward_rule=rule, gamma=0.5, td_lambda=1.0)
    controller = build(ctor, world("Counter", 1, {"terminates": True, "rewards": [1.0, 2.0, 4.0]}))
    collected(controller, 2, False)
    rows = controller.preprocess_experience(collected(controller, 8, False, bootstrap=True).experience)
    assert rows.valid.flatten().int().tolist() == [0, 0, 1, 1, 1, 0, 0, 0, 0]
    assert rows.rollout_info.value_target[rows.valid].tolist() == pytest.approx(returns)


def test_the_choices_so_far_are_observed():
    env = MathEnv(1, size=3, observe_choices=True)
    seen = [env.reset()[0], *(env.step(torch.tensor([action]).numpy())[0] for action in (4, 0, 2, 1))]
    assert [each["choices"][0].tolist() for each in seen] == [[-1] * 3, [4, -1, -1], [4, 0, -1], [4, 0, 2], [-1] * 3]
    assert all(env.observation_space.contains(each) for each in seen)


@pytest.mark.parametrize("rule", ["last", "every_step"])
def test_a_controller_with_no_recurrent_state_beats_random_search_from_the_same_command(rule):
    task = {"MathEnv.observe_choices": True}
    own = {"EncodingNetwork.lstm_hidden_size": None, "SearchController.reward_rule": rule}
    search = functools.partial(alf_lite.train, seed=0, num_env_steps=12_000, num_checkpoints=1)
    search("ppo_math", root_dir="controller", algorithm_ctor=SearchController, params=task | own)
    search(["ppo_math", "random_search"], root_dir="random", params=task)
    controller, random = metrics_of("controller")[-1], metrics_of("random")[-1]
    assert controller["return"] > 0.8 and random["return"] < 0.3 and controller["env_steps"] == random["env_steps"]


def test_random_choices_are_uniform_among_the_allowed_ones():
    space = {"first": [0, 1, 2, 3], "second": [0, 1]}
    env = create_environment(
        "alf_lite.tuning:ArchitectureSearchEnv", 4000, 0, {"search_space": space, "evaluator": len}
    )
    first, second = collected(build(RandomAlgorithm, env), 2, False).raw.action
    assert (first.bincount() / 4000).tolist() == pytest.approx([0.25] * 4, abs=0.03)
    assert (second.bincount() / 4000).tolist() == pytest.approx([0.5] * 2, abs=0.03)
    assert check_algorithm(RandomAlgorithm, world("Mixed", 2)) == []
