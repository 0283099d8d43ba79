"""The entropy target's controller and bonus, against values worked out by hand."""

import math

import pytest
import torch
import torch.distributions as td
from torch.testing import assert_close

from alf_lite import UserError, algorithms, schedules
from alf_lite.algorithms import EntropyTarget
from alf_lite.compile import backends
from alf_lite.ops.distributions import MASKED_LOGIT, Categorical, DiagonalNormal
from alf_lite.specs import BoundedTensorSpec
from alf_lite.training.loop import loop_of
from tests.algorithms.by_hand import BOX, CLOSE, check, flat, prepared, ready
from tests.algorithms.test_on_policy_losses import ACTOR_CRITIC, a2c_loss
from tests.building import build, metrics_of, quickly, trained, with_adam, world

AIM = BoundedTensorSpec((2,), minimum=[0, -1], maximum=[8, 1])
GEAR = BoundedTensorSpec((), "int64", 0, 3)
GAINS = {"proportional_gain": 2, "continuous_integral_gain": 0.5, "discrete_integral_gain": 0.25}
VALID = torch.tensor([[True, True, False]])
NO = MASKED_LOGIT
BOTH = {"target_entropy": 2.0, "target_entropy_share": 1.0}


def gaussian(entropy):
    """Each dimension has this entropy in units of half its range. The invalid step has far more."""
    scale = torch.tensor([4.0, 1.0]) * math.exp(entropy) / math.sqrt(2 * math.pi * math.e)
    return DiagonalNormal(torch.zeros(1, 3, 2), scale * torch.tensor([[[1.0], [1], [50]]]))


def choice(*logits):
    return Categorical(torch.tensor([[*logits, [0.0] * 4]]))


def test_the_weight_follows_the_shortfall_of_each_dimension_and_neither_term_goes_below_zero():
    target, found = EntropyTarget(AIM, target_entropy=1.0, **GAINS), []
    for entropy in (0.3, 0.1, 0.55, 3.0, 0.4):
        target.adapt(gaussian(entropy), VALID)
        found.append(target.weight.tolist())
    expected = [0.1 + 0.4, 0.3 + 0.8, 0.275 - 0.1, 0, 0.05 + 0.2]
    assert_close(found, [[float(each), 0.0] for each in expected], **CLOSE)
    logged = {"entropy_target/continuous_weight": 0.25, "entropy_target/continuous_entropy": 0.8}
    assert target.describe() == pytest.approx(logged, abs=1e-5)


def test_a_share_is_of_what_the_mask_allows():
    target = EntropyTarget(GEAR, target_entropy_share=0.5, **GAINS)
    target.adapt(choice([0, NO, NO, NO], [NO, 0, NO, NO]), VALID)
    assert target.weight.tolist() == [0, 0]
    # They have 1 bit of 1, and 0 bits of 2.
    target.adapt(choice([0, 0, NO, NO], [99, 0, 0, 0]), VALID)
    logged = {"entropy_target/discrete_weight": 2.25 * (1 / 2 - 1 / 3), "entropy_target/discrete_share": 1 / 3}
    assert target.describe() == pytest.approx(logged)


@pytest.mark.parametrize(
    "policy",
    [
        td.Independent(Categorical(torch.tensor([[0.0, 0], [99, 0]]).expand(1, 3, 2, 2)), 1),
        td.Bernoulli(logits=torch.tensor([0.0, 99]).expand(1, 3, 2)),
    ],
)
def test_several_choices_add_up(policy):
    target = EntropyTarget(BoundedTensorSpec((2,), "int64", 0, 1), target_entropy_share=0.9)
    target.adapt(policy, VALID)
    assert target.entropy.tolist() == pytest.approx([0, 0.5])


def test_each_kind_of_action_has_its_own_weight():
    target = EntropyTarget({"aim": AIM, "gear": GEAR}, 1.0, 0.75, **GAINS)
    policy = {"aim": gaussian(0.3), "gear": choice([0, 0, -99, -99], [0, 0, -99, -99])}
    target.adapt(policy, VALID)
    assert target.weight.tolist() == pytest.approx([2.5 * 0.2, 2.25 * 0.25], abs=1e-5)
    bonus = 0.5 * (0.6 + math.log(4)) + 0.5625 * math.log(2)
    assert target.bonus(policy)[0, :2].tolist() == pytest.approx([bonus] * 2, abs=1e-5)


@pytest.mark.parametrize(("space", "name", "weight"), [(BOX, "target_entropy", 0), (None, "target_entropy_share", 1)])
def test_the_loss_adds_the_weight_to_entropy_regularization(space, name, weight):
    options = {**ACTOR_CRITIC, "entropy_regularization": 0.05, name: 0.5}
    a2c, rows = prepared(algorithms.ActorCriticAlgorithm, space, **options)
    a2c.entropy_target.weight[weight] = 0.15  # The reference's weight is 0.2.
    check(a2c, ready(a2c, rows), {"loss": (a2c_loss(a2c, rows), a2c)})


def test_trpo_steps_as_it_does_under_a_fixed_weight():
    def weights(**options):
        torch.manual_seed(0)
        trpo, rows = prepared(algorithms.TrpoAlgorithm, BOX, drift=0, cg_iterations=2, value_steps=1, **options)
        if trpo.entropy_target:
            trpo.entropy_target.weight[0] = 0.2
        loop_of(trpo).build().learner.learn(rows)
        return flat(trpo.actor.parameters())

    assert_close(weights(target_entropy=0.0), weights(entropy_regularization=0.2), **CLOSE)


@pytest.mark.compiles
def test_a_traced_update_sees_the_weights_move():
    def after(compile):
        torch.manual_seed(0)
        targets = BOTH | {"target_entropy": schedules.LinearScheduler("percent", [(0, 1), (1, 2)])}
        ctor = with_adam(algorithms.PPOAlgorithm, 1e-3, **targets)
        return trained(ctor, world("Mixed", 4), 7, unroll_length=4, compile=compile)

    with backends.without_compiler():
        traced, eager = after(True), after(False)
    assert loop_of(traced).learner.compiled.runs and (eager.entropy_target.weight > 0).all()
    assert_close(loop_of(traced).statistics(), loop_of(eager).statistics(), atol=1e-3, rtol=1e-3)


def test_the_weight_is_logged_and_resumes():
    params = {"ActorCriticAlgorithm.target_entropy": 9.0, "EntropyTarget.proportional_gain": 0}
    for iterations in (1, 2):
        quickly("a2c", "tests.worlds:Aim", params=params, num_iterations=iterations)
    first, second = (line["entropy_target/continuous_weight"] for line in metrics_of())
    assert first > 0 and second == pytest.approx(2 * first, rel=0.01)


def test_a_share_takes_the_place_of_the_automatic_bonus_and_no_target_stores_nothing():
    plain, aimed = (
        build(with_adam(algorithms.PPOAlgorithm, entropy_regularization="auto", **options), world("Bandit"))
        for options in ({}, {"target_entropy_share": 0.0})
    )
    assert plain.entropy_regularization and aimed.entropy_regularization == 0
    assert not any("entropy" in name for name in plain.state_dict()) and plain.describe_training() == {}


@pytest.mark.parametrize(("task", "remedy"), [("Bandit", "target_entropy_share"), ("Aim", "target_entropy")])
def test_a_target_for_a_kind_of_action_that_the_task_lacks_is_refused(task, remedy):
    with pytest.raises(UserError, match=rf"Set {remedy}\."):
        build(with_adam(algorithms.PPOAlgorithm, **BOTH), world(task))
