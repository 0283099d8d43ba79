from pathlib import Path

import numpy as np
import pytest
import torch

from alf_lite import Conf, RLTrainer, TrainerConfig, UserError
from alf_lite.bin import play
from alf_lite.schedules import value_of
from alf_lite.tuning import OnlineTuneEnv
from tests.building import metrics_of

INNER = ["create_environment.env_name = 'tests.worlds:Bandit'", "TrainerConfig.num_iterations = 6"]
CONTROLS = {"Adam.lr": (0.005, 1e-4, 0.015), "ActorCriticAlgorithm.gamma": (0.9, 0.5, 0.99, True)}


def tuned(**options):
    return OnlineTuneEnv("a2c", INNER, **{"controls": CONTROLS, "iterations_per_step": 2, **options})


def test_actions_multiply_the_inner_trainers_controls_and_rewards_add_up_to_its_metric():
    env = tuned(observation_metrics={"progress": (0, 1), "env_steps": (0, 512)})
    assert env.reset(seed=0)[0][:2].tolist() == [-1, -1] and env._trainer is None
    steps, used = [], []
    for action in ([2, 0], [2, 0], [0, 2]):
        steps.append(env.step(np.array(action)))
        inner = env._trainer._trainer.algorithm
        used.append((value_of(inner.default_optimizer.lr), value_of(inner.gamma)))
    observations, rewards, terminated, truncated, infos = zip(*steps, strict=True)
    np.testing.assert_allclose(used, [(0.01, 0.95), (0.015, 0.975), (0.0075, 0.95)])
    np.testing.assert_allclose(np.array(observations)[:, :2], [(-1 / 3, 0), (1 / 3, 1), (1, 1)], atol=1e-6)
    assert observations[1][2] == 1 and all(map(env.observation_space.contains, observations))
    assert terminated == (False, False, True) and not any(truncated)
    assert sum(rewards) == pytest.approx(infos[-1]["return"]) and sum(rewards) > 0.6
    assert list(Path().iterdir()) == []


def test_an_inner_run_repeats_from_its_seed_and_leaves_the_outer_random_streams_alone():
    def episode(outer_seed):
        torch.manual_seed(outer_seed)
        np.random.seed(outer_seed)
        env = tuned()
        env.reset(seed=1)
        return [env.step(np.array([1, 1]))[1] for _ in range(2)], torch.rand(()).item(), np.random.random()

    first, second = episode(0), episode(1)
    assert first[0] == second[0]
    assert first[1:] == (torch.rand((), generator=torch.manual_seed(0)).item(), np.random.RandomState(0).random())


def test_a_trainer_runs_inside_anothers_environment_and_keeps_its_runs_if_asked():
    params = [f"OnlineTuneEnv.conf_params = {INNER}", "OnlineTuneEnv.output_dir = 'inner'"]
    with Conf("ppo_online_tune", [*params, "create_environment.num_parallel_environments = 1"]).applied():
        trainer = RLTrainer(TrainerConfig("run", num_iterations=1, unroll_length=3))
    trainer.train(show_progress=False)
    assert (metrics_of()[-1]["iteration"], metrics_of()[-1]["env_steps"], metrics_of()[-1]["episode_length"]) == (
        1,
        2,
        2,
    )
    (inner,) = Path("inner").iterdir()
    assert metrics_of(inner)[-1]["iteration"] == 6 and play.main([f"--root_dir={inner}", "--norender"]) == 0


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"controls": {"SGD.lr": (1, 1, 1)}}, "nothing in the inner conf reads"),
        ({"controls": {"ActorCriticAlgorithm.td_loss_weight": (1, 1, 1)}}, "not a schedule"),
        ({"controls": {"Adam.lr": (1, 2, 3)}}, "start within its range"),
        ({"reward_metric": "retrun"}, "Did you mean 'return'"),
    ],
)
def test_a_wrong_control_or_metric_is_named(options, cause):
    with pytest.raises(UserError, match=cause):
        env = tuned(**options)
        env.reset()
        env.step(env.action_space.sample())
