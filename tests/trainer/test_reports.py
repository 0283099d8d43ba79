import math

import pytest
import torch
from torch import distributions as td

from alf_lite import Algorithm, AlgStep, Checkpointer, LossInfo, UserError
from alf_lite.ops.distributions import MASKED_LOGIT, Categorical, DiagonalNormal, SquashedNormal, tempered
from tests.building import Spy, metrics_of, quickly, trainer_for, world


def test_the_deviation_of_recent_returns_is_logged():
    trainer_for(lambda: world("Counter", 2, [{"rewards": [1.0]}, {"rewards": [3.0]}]), Spy, num_iterations=1).train()
    assert (metrics_of()[-1]["return"], metrics_of()[-1]["return_std"]) == (6, 3)


class FourToOne(Algorithm):
    """In Bandit, where each context has its own right action, this takes that four times as often as each other."""

    def rollout_step(self, time_step, state):
        policy = Categorical(math.log(4) * torch.nn.functional.one_hot(time_step.observation, 3))
        return AlgStep(policy.sample(), state, policy)

    def calc_loss(self, experience, train_info):
        return LossInfo(torch.zeros_like(experience.discount))


def test_evaluation_samples_at_each_temperature():
    quickly(FourToOne, evaluate=True, eval_temperatures=[0, 0.5, 1, 2], num_eval_episodes=2000, num_eval_envs=200)
    line = metrics_of()[-1]
    returns = [line[f"eval_temperature_{each}/return"] for each in (0, 0.5, 1, 2)]
    assert returns == pytest.approx([1, 16 / 18, 4 / 6, 2 / 4], abs=0.03)
    assert (line["eval_return"], line["eval_return_std"]) == (1, 0)


def test_a_temperature_scales_a_deviation_and_keeps_a_mask():
    mean, scale = torch.ones(1, 2), torch.full((1, 2), 0.5)
    shifted = td.TransformedDistribution(td.Normal(mean, scale), [td.AffineTransform(1.0, 2.0)])
    for each in (DiagonalNormal(mean, scale), SquashedNormal(mean, scale, mean[0], mean[0]), shifted):
        hot = getattr(hot := tempered(each, 3), "base_dist", hot)
        assert (hot.loc.tolist(), hot.scale.tolist()) == ([[1, 1]], [[1.5, 1.5]])
    masked = tempered(Categorical(torch.tensor([[0.0, 5.0, MASKED_LOGIT]]), lowest=2), 1e12)
    assert masked.probs.tolist() == [[0.5, 0.5, 0]] and masked.lowest == 2
    with pytest.raises(UserError, match="no meaning for a Beta"):
        tempered(td.Beta(mean, mean), 2)


@pytest.mark.parametrize(("evaluate", "cause"), [(False, "evaluate = True"), (True, "an action_distribution")])
def test_temperatures_that_cannot_apply_are_refused_at_start_up(evaluate, cause):
    with pytest.raises(UserError, match=cause):
        trainer_for(lambda: world("Counter"), Spy, evaluate=evaluate, eval_temperatures=[1])


@pytest.mark.parametrize(("keep", "steps"), [(0, [3, 6, 9, 10]), (2, [9, 10])])
def test_a_checkpoint_is_kept_every_so_many_iterations(keep, steps):
    quickly(Spy, num_iterations=10, num_checkpoints=1, checkpoint_interval=3, keep_checkpoints=keep)
    assert Checkpointer("run/train/algorithm").steps() == steps
