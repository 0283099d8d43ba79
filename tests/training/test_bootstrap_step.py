"""Every transition of a user's own ``unroll`` is trained on once."""

import functools

import pytest
import torch
from torch.testing import assert_close

from alf_lite import AlgStep, UserError, algorithms, common, nest, networks, transformers
from alf_lite.data_structures import make_experience
from alf_lite.training.loop import loop_of
from tests.building import Spy, build, trained, with_adam, world

ENDLESS = {"length": -1}
either_kind = pytest.mark.parametrize("on_policy", [True, False])


class Loop:
    current, bonus, closes = None, 0, False

    def unroll(self, unroll_length):
        size = self.env.batch_size
        initial = self.get_initial_transform_state(size), self.get_initial_rollout_state(size)
        time_step, states = self.current or (common.get_initial_time_step(self.env), initial)
        rows = []
        for index in range(unroll_length + self.closes):
            transform_state, state = common.reset_state_if_necessary(states, initial, time_step.is_first())
            seen, transform_state = self.transform_timestep(time_step, transform_state)
            step = self.rollout_step(seen, state)
            rows.append(make_experience(seen, step, state))
            if len(self.data_transformer.stages):
                self.observe_for_replay(make_experience(time_step, step, state))
            if index < unroll_length:
                time_step, states = self.env.step(common.detach(step.output)), (transform_state, step.state)
                time_step = time_step._replace(reward=time_step.reward + self.bonus)
        self.current = time_step, common.detach(states)
        return nest.stack_nests(rows)


def own(kind, **attributes):
    return type("Own", (Loop, kind), attributes)


def spy_after(iterations, on_policy, env, length=8, **attributes):
    ctor = functools.partial(own(Spy, **attributes), on_policy=on_policy)
    return trained(ctor, env, iterations, unroll_length=length, num_updates_per_train_iter=1)


@either_kind
def test_all_of_2560_transitions_are_trained_on(on_policy):
    spy = spy_after(10, on_policy, world("Counter", 32, ENDLESS))
    assert sorted(spy.transitions()) == sorted([(step, step + 1, 1) for step in range(80)] * 32)


@pytest.mark.parametrize("closes", [False, True])
def test_that_holds_for_unrolls_of_one_step_across_episodes_and_each_step_counts_once(closes):
    spy = spy_after(9, True, world("Counter", 1, {"terminates": True}), length=1, closes=closes)
    assert spy.transitions() == [(0, 1, 1), (1, 2, 1), (2, 3, 0)] * 2 + [(0, 1, 1)]
    assert loop_of(spy).metrics.results()["return"] == 3


@either_kind
def test_an_unroll_that_changes_its_steps_is_trained_on_its_own_steps_alone(on_policy):
    spy = spy_after(4, on_policy, world("Counter", 1, ENDLESS), length=3, bonus=10)
    assert sorted(spy.transitions()) == [(step, step + 1, 1) for step in range(11)]
    assert {reward for batch in spy.batches for reward in batch.reward[1:][batch.valid[:-1]].tolist()} == {11}


@pytest.mark.parametrize(
    "kind", [algorithms.ActorCriticAlgorithm, pytest.param(algorithms.PPOAlgorithm, marks=pytest.mark.slow)]
)
def test_it_trains_as_the_built_in_unroll_does_with_recurrent_state_and_transformers(kind):
    def after(ctor):
        torch.manual_seed(0)
        value = functools.partial(networks.ValueNetwork, lstm_hidden_size=3)
        stages = [transformers.FrameStacker, functools.partial(transformers.RewardScaling, scale=2)]
        env = world("Counter", 2, [{"length": 3}, {"length": 4}])
        return trained(with_adam(ctor, value_network_ctor=value), env, 3, unroll_length=3, data_transformer_ctor=stages)

    assert_close(after(own(kind)).state_dict(), after(kind).state_dict(), atol=1e-5, rtol=0)


def test_a_step_that_is_carried_over_has_a_gradient():
    class Watching(own(algorithms.ActorCriticAlgorithm, bonus=1)):
        def calc_loss(self, experience, train_info):
            (gradient,) = torch.autograd.grad(train_info.value[0].sum(), self.value.value.bias, retain_graph=True)
            seen.append((len(experience.valid), gradient.item()))
            return super().calc_loss(experience, train_info)

    seen = []
    trained(with_adam(Watching), world("Counter", 1, ENDLESS), 2, unroll_length=3)
    assert seen == [(3, 1), (4, 1)]


def test_changed_steps_whose_info_cannot_be_computed_again_are_refused_before_training():
    class Drawing(Spy):
        def rollout_step(self, time_step, state):
            return AlgStep(super().rollout_step(time_step, state).output, state, torch.rand(len(time_step.reward)))

    spy = build(own(Drawing, bonus=1), world("Counter"))
    with pytest.raises(UserError, match="Return one more step"):
        spy.train_iter()
    assert not spy.batches and len(trained(own(Drawing, bonus=1, closes=True), world("Counter"), 2).transitions()) == 12
