"""An algorithm's result does not depend on how its parts are wrapped, and no hook or setting is silently ignored."""

import functools
from pathlib import Path

import gin
import pytest
import torch
import torch.distributions as td
from torch import nn

from alf_lite import TrainerConfig, UserError, algorithms, networks, optimizers, summary
from alf_lite.environments import MirrorMap
from alf_lite.ops.distributions import SquashedNormal
from alf_lite.training.loop import loop_of
from tests.building import REPLAY, Spy, build, collected, first_prediction, mean_return, trained, with_adam, world

ACTOR = networks.ActorDistributionNetwork


class Holding(nn.Module):
    def __init__(self, observation_spec, action_spec):
        super().__init__()
        self.inner = ACTOR(observation_spec, action_spec)

    def forward(self, observation, state):
        return self.inner(observation, state)


class Wide(nn.Linear):
    def __init__(self, kind):
        super().__init__(1, 1)
        self.kind = kind

    def forward(self, observation):
        return self.kind(15 + super().forward(observation), 10.0)


@gin.configurable
class ChosenHead(networks.NormalProjectionNetwork):
    def __init__(self, input_size, action_spec):
        super().__init__(input_size, action_spec, init_std=2.0)


MIRRORED = functools.partial(networks.MirrorSymmetric, network_ctor=ACTOR, mirror_map=MirrorMap([0], [1], [0], [1]))
ACTORS = {
    "mirrored": MIRRORED,
    "lambda": lambda *specs: ACTOR(*specs),
    "module": Holding,
    "normal": Wide(td.Normal),
    "laplace": Wide(td.Laplace),
    "head": functools.partial(ACTOR, continuous_projection_net_ctor=ChosenHead),
}


@pytest.mark.parametrize("actor", ACTORS.values(), ids=ACTORS)
def test_sac_squashes_whatever_builds_its_actor(actor):
    sac = trained(with_adam(algorithms.SacAlgorithm, 1e-3, actor_network_ctor=actor), world("Aim", 8), 3, **REPLAY)
    actions = loop_of(sac).source.shards.buffer.everything().action
    assert 10 <= actions.min() < 13 and 17 < actions.max() <= 20 and 10 < first_prediction(sac).output[0] < 20
    assert all(parameter.isfinite().all() for parameter in sac.parameters())


def test_squashing_keeps_the_mean_and_deviation_in_units_of_the_range():
    sac = build(with_adam(algorithms.SacAlgorithm, actor_network_ctor=ACTORS["normal"]), world("Aim"))
    sac.actor.module.weight.data.zero_(), sac.actor.module.bias.data.fill_(2.5)
    policy = first_prediction(sac).info["action_distribution"]
    assert type(policy) is SquashedNormal and (policy.loc.item(), policy.scale.item()) == (0.5, 2)


def test_sac_uses_a_head_that_gin_chooses_and_leaves_a_bounded_one_alone():
    gin.parse_config("ActorDistributionNetwork.continuous_projection_net_ctor = @ChosenHead")
    assert type(build(with_adam(algorithms.SacAlgorithm), world("Aim")).actor.projections[0]) is ChosenHead
    bounded = Wide(lambda center, _: td.Uniform(center - 1, center + 1))
    sac = build(with_adam(algorithms.SacAlgorithm, actor_network_ctor=bounded), world("Aim"))
    assert type(sac._within_bounds(sac.actor(torch.ones(1, 1))[0])) is td.Uniform


def test_sequences_that_would_cut_ppos_advantages_short_are_refused():
    with pytest.raises(UserError, match="learns from 'epochs' or 'buffer'"):
        trained(with_adam(algorithms.PPOAlgorithm), world("Bandit"), 1, whole_replay_buffer_training=False)


def test_recurrent_trac_keeps_its_updates_when_sequences_start_from_zero_state():
    gin.parse_config("EncodingNetwork.lstm_hidden_size = 8\nCategoricalProjectionNetwork.output_gain = 20")
    ctor = with_adam(algorithms.TracAlgorithm, 1e-5, ac_algorithm_cls=algorithms.PPOAlgorithm, max_kl=1e-3)
    algorithm = build(ctor, world("Counter", 4, {"length": 50}), use_rollout_state=False, mini_batch_length=2)
    algorithm.train_iter()
    before = algorithm.inner.actor.projections[0].logits.bias.clone()
    algorithm.train_iter()
    assert (algorithm.inner.actor.projections[0].logits.bias - before).abs().max() > 1e-6


@pytest.mark.parametrize("module", [algorithms.RNDAlgorithm, algorithms.ICMAlgorithm])
def test_curiosity_trains_beside_a_recurrent_policy(module):
    gin.parse_config("EncodingNetwork.lstm_hidden_size = 8")
    ctor = with_adam(algorithms.Agent, intrinsic_reward_module=module, intrinsic_reward_coef=0.01)
    assert mean_return(trained(ctor, world("Bandit", 16), 40, unroll_length=4)) == 1


def test_a_ruled_out_action_has_no_say_in_impalas_standardised_loss():
    impala = build(with_adam(algorithms.ImpalaAlgorithm, normalize_advantages=True), world("Counter", 4))
    rows = collected(impala, 6, False, bootstrap=True).experience
    impala.actor.projections[0].logits.bias.data = torch.tensor([40.0, 0.0])
    policy_loss = impala.calc_loss(rows, impala.train_sequence(rows, impala.get_initial_train_state(4))).extra
    assert policy_loss["policy_loss"][rows.action[:-1] == 1].abs().max() < 1e-9


class Describing(algorithms.ActorCriticAlgorithm):
    def describe_episode(self, episode):
        return {"twice": 2 * float(episode.total_reward)}


def test_a_wrapped_algorithm_describes_episodes():
    algorithm = trained(with_adam(algorithms.TracAlgorithm, ac_algorithm_cls=Describing), world("Counter"), 1)
    assert loop_of(algorithm).statistics()["twice"] == 6


def test_a_multi_agent_algorithms_own_hooks_are_called_or_refused():
    class Hooked(algorithms.MultiAgentAlgorithm):
        calls = ""

        def after_update(self, experience, train_info):
            self.calls += "u"

        def after_train_iter(self, experience, train_info=None):
            self.calls += "i"

    algorithm = trained(with_adam(Hooked, policies=Describing), world("Party"), 2)
    assert algorithm.calls == "uuiuui" and loop_of(algorithm).statistics()["twice/late"] == 10
    with pytest.raises(UserError, match="calc_loss would never be called"):
        build(with_adam(type("Own", (Hooked,), {"calc_loss": Spy.calc_loss}), policies=Describing), world("Party"))


def test_an_optimizer_that_comes_too_late_is_refused():
    algorithm = trained(Spy, world("Counter"), 1)
    with pytest.raises(UserError, match="Call it in __init__"):
        algorithm.add_optimizer(optimizers.Adam(), [algorithm.weight])


def test_summaries_that_were_enabled_before_an_algorithm_was_built_are_written():
    env = world("Counter")
    summary.enable_summary()
    Spy(env.observation_spec(), env.action_spec(), env=env, config=TrainerConfig("run")).train_iter()
    assert list(Path("run/train").glob("events*"))
