"""The real mjlab, which ``make test-mjlab`` installs in an environment of its own."""

import pytest
import torch

import alf_lite
from alf_lite import UserError
from alf_lite.environments import create_environment
from tests.building import Spy, build, episodes_of, quickly

pytest.importorskip("mjlab")
TASK = "Mjlab-Cartpole-Balance"


def test_an_episode_ends_in_its_true_last_observation_and_the_next_starts_upright():
    env = create_environment(TASK, 2, seed=0, env_kwargs={"device": "cpu"})
    env.get_attr("cfg")[0].episode_length_s = 0.5
    steps = [env.reset(), *(env.step(torch.ones(2, 1)) for _ in range(12))]
    assert [step.step_type[0].item() for step in steps] == [0, *[1] * 9, 2, 0, 1]
    position = [step.observation["critic"][0, 0].item() for step in steps]
    assert position[10] > position[9] > 0.5 and abs(position[11]) <= 0.1 and steps[10].discount.tolist() == [1, 1]


def test_the_critic_reads_its_own_group_and_the_policy_does_not_need_it():
    params = {"create_environment.num_parallel_environments": 4}
    policy = alf_lite.train("ppo_mjlab_cartpole", root_dir="run", params=params, num_iterations=1)
    observation = {key: torch.rand(1, 5, requires_grad=True) for key in ("actor", "critic")}
    algorithm = policy.algorithm.cpu()
    algorithm.evaluate(observation, algorithm.get_initial_train_state(1))[0].value.sum().backward()
    assert observation["actor"].grad is None and observation["critic"].grad.any()
    assert alf_lite.load("run")({"actor": torch.zeros(5)}).shape == (1,)


def short_task(**terminations):
    from mjlab.envs import ManagerBasedRlEnv
    from mjlab.managers import TerminationTermCfg
    from mjlab.tasks import registry

    settings = registry.load_env_cfg(TASK)
    settings.scene.num_envs, settings.episode_length_s = 2, 0.5
    settings.terminations |= {name: TerminationTermCfg(func=each) for name, each in terminations.items()}
    return ManagerBasedRlEnv(settings, "cpu")


def test_an_episode_that_nan_ends_is_one_among_others_and_each_has_its_reward_log():
    from mjlab.envs.mdp import nan_detection

    simulator = short_task(nan=nan_detection)
    keys = [f"Episode_Reward/{name}" for name in simulator.reward_manager.active_terms]
    algorithm = build(Spy, create_environment(simulator, info_keys=keys), unroll_length=4)
    episodes = episodes_of(algorithm)
    algorithm.train_iter()
    simulator.sim.data.qvel[0] = torch.nan
    for _ in range(4):
        algorithm.train_iter()
    assert [(each.env_id, each.length) for each in episodes[:3]] == [(0, 5), (1, 10), (0, 10)]
    # mjlab logs each term's sum for a second of the time limit.
    assert [0.5 * sum(each.info.values()) for each in episodes] == pytest.approx(
        [float(each.total_reward) for each in episodes], rel=1e-5
    )


def test_sac_trains_with_action_bounds():
    params = {"create_environment.action_bounds": (-1, 1)}
    policy = quickly("sac", short_task(), params=params, num_iterations=3, initial_collect_steps=0, compile=False)
    assert policy({"actor": torch.zeros(5), "critic": torch.zeros(5)}).abs() <= 1


def test_a_misspelt_task_gets_a_hint():
    with pytest.raises(UserError, match=f"Did you mean '{TASK}'"):
        create_environment("Mjlab-Cartpol-Balance")
