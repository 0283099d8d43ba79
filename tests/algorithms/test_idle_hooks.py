"""An override or an argument is used, or it is refused before training."""

import functools

import pytest

from alf_lite import Algorithm, UserError, algorithms
from alf_lite.environments import create_environment
from tests.building import REPLAY, Spy, trained, with_adam, world
from tests.games import InTurns, SideBySide
from tests.worlds import Counter


def overriding(base, hook):
    return type("Mine", (base,), {hook: lambda self, *arguments: getattr(base, hook)(self, *arguments)})


@pytest.mark.parametrize("kind", ["Sac", "Td3", "TdMpc2", "PPO", "ActorCritic", "Trac"])
def test_a_train_step_under_a_built_in_train_sequence_is_refused(kind):
    mine, config = overriding(getattr(algorithms, f"{kind}Algorithm"), "train_step"), REPLAY
    with pytest.raises(UserError, match=r"Mine.train_step would never be called.*Override train_sequence"):
        trained(with_adam(mine), world("Aim"), 1, **config if kind in ("Sac", "Td3", "TdMpc2") else {})


def test_a_run_that_began_with_such_a_hook_goes_on():
    sac = trained(with_adam(overriding(algorithms.SacAlgorithm, "train_step")), world("Aim"), 1, model_version=2)
    assert sac.model_version == 2


@pytest.mark.parametrize("hook", ["train_step", "train_iter", "unroll", "train_on", "transform_timestep"])
def test_a_hook_that_a_wrapper_does_not_hand_on_is_refused(hook):
    inner = overriding(algorithms.ActorCriticAlgorithm, hook)
    with pytest.raises(UserError, match=f"Mine.{hook} would never be called"):
        trained(with_adam(algorithms.TracAlgorithm, ac_algorithm_cls=inner), world("Counter"), 1)


@pytest.mark.parametrize("hook", ["train_iter", "unroll"])
@pytest.mark.parametrize(
    ("outer", "argument", "game"),
    [(algorithms.MultiAgentAlgorithm, "policies", SideBySide), (algorithms.SelfPlayAlgorithm, "policy_ctor", InTurns)],
)
def test_a_policys_own_loop_is_refused(hook, outer, argument, game):
    ctor = functools.partial(outer, **{argument: with_adam(overriding(algorithms.PPOAlgorithm, hook))})
    with pytest.raises(UserError, match=f"Mine.{hook} would never be called inside {outer.__name__}"):
        trained(ctor, create_environment(functools.partial(game, Counter), 2, 0, seed=0), 1)


@pytest.mark.parametrize("hook", ["train_step", "train_sequence"])
@pytest.mark.parametrize("is_inside", [False, True])
def test_an_on_policy_update_uses_an_override(hook, is_inside):
    calls = []

    def counted(self, *arguments):
        calls.append(hook)
        return getattr(Algorithm, hook)(self, *arguments)

    mine = type("Mine", (Spy,), {hook: counted})
    trained(functools.partial(algorithms.AlgorithmWrapper, inner_ctor=mine) if is_inside else mine, world("Aim"), 3)
    assert len(calls) == 3


@pytest.mark.parametrize(
    ("kind", "task", "options", "message"),
    [
        ("CrossQ", "Aim", {"target_update_tau": 0.1}, "target_update_tau would have no effect"),
        ("Pqn", "Bandit", {"double": False}, "double would have no effect"),
        ("Pqn", "Bandit", {"target_update_period": 5}, "target_update_period would have no effect"),
        ("Pqn", "Bandit", {"target_update_tau": 0.1}, "target_update_tau would have no effect"),
        ("Trpo", "Aim", {"td_loss_weight": 1.0}, "td_loss_weight would have no effect"),
        ("PPO", "Aim", {"kl_target": 0.01}, "adaptive_lr = True, or a kl_penalty"),
        ("Sac", "Bandit", {"target_entropy": 0.1}, "target_entropy_share"),
        ("PolicyGradient", "Aim", {}, "complete_episodes = True"),
    ],
)
def test_a_setting_that_would_do_nothing_or_cut_returns_short_is_refused(kind, task, options, message):
    with pytest.raises(UserError, match=message):
        trained(with_adam(getattr(algorithms, f"{kind}Algorithm"), **options), world(task), 1)
