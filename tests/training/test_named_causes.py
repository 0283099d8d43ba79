"""When what an environment returns ruins training, the error names it."""

import functools

import pytest
import torch

from alf_lite import TensorSpec, UserError, algorithms, optimizers, transformers
from examples.greedy import Greedy, ReplayedGreedy
from tests.building import REPLAY, build, trained, with_adam, world
from tests.training.test_loop import Foreign


def with_a_cost(kind, read=lambda cost: cost):
    class Costly(kind):
        def rollout_step(self, time_step, state):
            step = super().rollout_step(time_step, state)
            return step._replace(info={"policy": step.info, "cost": time_step.env_info["cost"].clone()})

        def train_step(self, experience, state):
            step = kind.rollout_step(self, experience.time_step(), state)
            return step._replace(info={"policy": step.info})

        def calc_loss(self, experience, info):
            reward = experience.reward - read(experience.rollout_info["cost"])
            return super().calc_loss(experience._replace(reward=reward), info["policy"])

    return Costly


def lacking_a_cost():
    return world("Counter", 2, info_keys=["cost"])


@pytest.mark.parametrize(("kind", "config"), [(Greedy, {}), (ReplayedGreedy, REPLAY)])
def test_a_missing_info_key_that_reaches_the_loss_is_named(kind, config):
    with pytest.raises(UserError, match=r"diverged: rollout_info\.cost holds NaN.*info lacks 'cost'.*nan_to_num"):
        trained(with_a_cost(kind), lacking_a_cost(), 3, **config)
    trained(with_a_cost(kind, torch.nan_to_num), lacking_a_cost(), 3, **config)


@pytest.mark.parametrize("field", ["reward", "observation"])
def test_a_missing_info_key_that_a_transformer_reads_is_named(field):
    class Adding(transformers.DataTransformer):
        def transform(self, steps):
            own = getattr(steps, field)
            return steps._replace(**{field: own + steps.env_info["cost"].view(-1, *own.shape[1:])})

    with pytest.raises(UserError, match=f"{field} holds NaN.*info lacks 'cost'"):
        trained(with_adam(algorithms.ActorCriticAlgorithm), lacking_a_cost(), 2, data_transformer_ctor=Adding)


def test_a_huge_reward_is_named_if_it_overflows_the_loss_and_passes_if_it_is_clipped(caplog):
    def train(**config):
        env = world("Counter", 1, {"length": 99, "rewards": (1.0, 1.0, 1e30, 1.0)})
        return trained(
            functools.partial(algorithms.ActorCriticAlgorithm, optimizer=optimizers.Adam()), env, 2, **config
        )

    with pytest.raises(UserError, match=r"diverged: .* a reward of size 1e\+30 at step 3.*RewardClipping"):
        train()
    train(data_transformer_ctor=transformers.RewardClipping)
    assert not caplog.text


def test_a_users_batch_that_departs_from_its_specs_is_refused():
    env = Foreign()
    env.reward_spec = lambda: TensorSpec((1,))
    with pytest.raises(UserError, match=r"returned reward of shape \(3,\); its spec says \(3, 1\).*reward_spec\(\)"):
        build(Greedy, env).train_iter()
