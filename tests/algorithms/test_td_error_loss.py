"""``td_error_loss`` gives every algorithm that has it the loss that it names."""

import gin
import pytest
import torch

from alf_lite import UserError, algorithms
from alf_lite.algorithms.off_policy.ddpg import DdpgInfo
from alf_lite.algorithms.off_policy.dqn import DqnInfo
from alf_lite.algorithms.off_policy.sac import SacInfo
from alf_lite.algorithms.offline.iql import IqlInfo
from alf_lite.algorithms.on_policy.actor_critic import ActorCriticInfo
from alf_lite.ops.losses import td_loss
from tests.building import build, collected, rows_of, with_adam, world

ERRORS = torch.tensor([[0.5], [-3.0], [2.0]])
LOSSES = {"squared": [0.25, 9, 4], "huber": [0.25, 5, 3]}
TARGET, ZERO = torch.full((3, 1), 7.0), torch.zeros(3, 1)
VALUE = TARGET + ERRORS
TWINS = torch.stack([VALUE, TARGET - ERRORS], -1)
either_kind = pytest.mark.parametrize("kind", LOSSES)


def made(name, task, **options):
    return build(with_adam(getattr(algorithms, f"{name}Algorithm"), **options), world(task))


@pytest.mark.parametrize(("kind", "slopes"), [("squared", [1, -6, 4]), ("huber", [1, -2, 2])])
def test_the_slope_of_hubers_loss_stops_growing_at_an_error_of_one(kind, slopes):
    errors = ERRORS.flatten().requires_grad_()
    assert td_loss(errors, kind).tolist() == LOSSES[kind]
    assert torch.autograd.grad(td_loss(errors, kind).sum(), errors)[0].tolist() == slopes


@either_kind
@pytest.mark.parametrize(
    ("name", "task", "info", "factor"),
    [
        ("Sac", "Aim", SacInfo(TWINS, TARGET), 1),
        ("CrossQ", "Aim", SacInfo(TWINS, TARGET), 1),
        ("Ddpg", "Aim", DdpgInfo(VALUE[..., None], TARGET, ()), 1),
        ("Td3Bc", "Aim", DdpgInfo(TWINS, TARGET, ()), 2),
        ("Iql", "Aim", IqlInfo(TWINS, TARGET, ZERO, ZERO), 2),
        ("Dqn", "Bandit", DqnInfo(VALUE, TARGET), 0.5),
        ("Pqn", "Bandit", DqnInfo(VALUE, TARGET), 0.5),
        ("Cql", "Bandit", (DqnInfo(VALUE, TARGET), ZERO), 0.5),
    ],
)
def test_the_critics_loss(name, task, info, factor, kind):
    loss = made(name, task, td_error_loss=kind).calc_loss(rows_of([0, 1, 1, 1]), info).loss
    critic = loss["critic"] if isinstance(loss, dict) else loss
    assert critic.flatten().tolist() == [factor * each for each in LOSSES[kind]]


@either_kind
def test_the_value_loss_of_an_actor_critic(kind):
    ppo = made("PPO", "Bandit", td_error_loss=kind, td_loss_weight=0.25)
    loss = ppo.total_loss(ActorCriticInfo((), VALUE), ZERO, TARGET).loss
    assert loss.flatten().tolist() == [each / 4 for each in LOSSES[kind]]


@either_kind
def test_the_value_loss_of_trpo(kind):
    trpo = made("Trpo", "Bandit", td_error_loss=kind, gamma=0)
    for parameter in trpo.value.parameters():
        parameter.data.zero_()
    rows = collected(trpo, 3, False, bootstrap=True).experience
    rows = rows._replace(step_type=torch.ones_like(rows.step_type), reward=torch.cat([ZERO[:1], -ERRORS]))
    assert trpo.calc_loss(rows, rows.rollout_info).loss.flatten().tolist() == LOSSES[kind]


@either_kind
def test_it_is_refused_where_a_distribution_of_returns_is_learned(kind):
    for name, task, options in (("Tqc", "Aim", {}), ("Dqn", "Bandit", {"num_atoms": 5})):
        with pytest.raises(UserError, match=f"{name}Algorithm.td_error_loss would have no effect"):
            made(name, task, td_error_loss=kind, **options)


def test_tqc_also_refuses_it_under_the_name_of_its_base_class():
    gin.parse_config("SacAlgorithm.td_error_loss = 'huber'")
    with pytest.raises(UserError, match="td_error_loss would have no effect"):
        made("Tqc", "Aim")


def test_an_unknown_kind_is_refused():
    with pytest.raises(UserError, match="td_error_loss must be one of 'squared', 'huber', not 'l1'"):
        made("Sac", "Aim", td_error_loss="l1")
    with pytest.raises(UserError, match="'squared' or 'huber', not 'l1'"):
        td_loss(ERRORS, "l1")
