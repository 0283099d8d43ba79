import functools
import traceback
from pathlib import Path

import pytest
import torch
from torch import nn

from alf_lite import (
    Algorithm,
    AlgStep,
    BoundedTensorSpec,
    LossInfo,
    TensorSpec,
    TimeStep,
    TrainerConfig,
    UserError,
    algorithms,
    check_algorithm,
    optimizers,
    summary,
)
from alf_lite.compile.backends import without_compiler
from alf_lite.training.evaluation import run_episodes
from alf_lite.transformers import RewardScaling
from examples.greedy import Greedy, ReplayedGreedy
from tests.building import REPLAY, OffPolicySpy, Spy, build, episodes_of, quickly, trained, trainer_for, world


class Tally(Spy):
    """Its state counts the steps of the episode."""

    def __init__(self, observation_spec, action_spec, **kwargs):
        super().__init__(observation_spec, action_spec, train_state_spec={"count": TensorSpec((1,))}, **kwargs)
        self.infos = []

    def rollout_step(self, time_step, state):
        return super().rollout_step(time_step, state)._replace(state={"count": state["count"] + 1}, info=state["count"])

    def calc_loss(self, experience, train_info):
        self.infos.append(train_info)
        return super().calc_loss(experience, train_info)


class Foreign:
    """No base class, a discount that is always 0, a stale ``prev_action``, and one buffer for every step."""

    batch_size = 3

    def __init__(self):
        self.step_number, self.observation = 0, torch.zeros(3, 2)

    def observation_spec(self):
        return TensorSpec((2,))

    def action_spec(self):
        return BoundedTensorSpec((), "int32", 0, 2)

    def reward_spec(self):
        return TensorSpec(())

    def reset(self):
        return self.step(torch.zeros(3, dtype=torch.int64))

    def step(self, action):
        step_type = torch.full((3,), self.step_number % 3, dtype=torch.int32)
        self.step_number += 1
        reward = torch.tensor([0.5, 1.0, -1.0])[action]
        return TimeStep(step_type, reward, torch.zeros(3), self.observation.normal_(), torch.zeros(3), torch.arange(3))


@pytest.mark.parametrize("ctor", [Greedy, ReplayedGreedy])
def test_any_object_with_the_methods_is_an_environment(ctor):
    env = Foreign()
    algorithm = ctor(
        env.observation_spec(), env.action_spec(), env=env, config=TrainerConfig("run", num_updates_per_train_iter=1)
    )
    for _ in range(40):
        algorithm.train_iter()
    assert summary.get_global_counter() == 40
    assert algorithm.rollout_step(env.reset(), ()).info.probs.mean(0).argmax() == 1
    assert len(algorithm.unroll(5).observation.unique()) == 30


@pytest.mark.parametrize(
    "config", [{}, {"mini_batch_length": 2, "mini_batch_size": 1}, {"mini_batch_length": 1, "burn_in_length": 2}]
)
@pytest.mark.parametrize("ctor", [Spy, OffPolicySpy])
def test_every_transition_is_trained_on_once_across_unroll_edges(ctor, config):
    spy = trained(
        ctor,
        world("Counter", 1, {"length": 4, "terminates": True}),
        5,
        unroll_length=3,
        num_updates_per_train_iter=1,
        **config,
    )
    assert sorted(spy.transitions()) == sorted([(0, 1, 1), (1, 2, 1), (2, 3, 1), (3, 4, 0)] * 3)
    assert spy._run.env_steps == 12


def test_the_step_that_opens_an_unroll_is_stored_with_the_action_that_was_executed():
    spy = trained(Spy, world("Counter", 4, {"length": 99}), 5, unroll_length=2)
    for batch in spy.batches:
        assert batch.action[:-1].equal(batch.prev_action[1:]) and not batch.valid[-1].any()


@pytest.mark.parametrize(
    "config", [{"on": True}, {}, {"mini_batch_length": 2}, {**REPLAY, "mini_batch_length": 4, "burn_in_length": 2}]
)
def test_state_resets_for_each_environment_alone_and_is_replayed_as_stored(config):
    config = dict(config)
    ctor = functools.partial(Tally, on_policy=config.pop("on", False))
    tally = trained(ctor, world("Counter", 2, [{"length": 2}, {"length": 5}]), 3, **config)
    for batch, counts in zip(tally.batches, tally.infos, strict=True):
        assert counts[batch.valid].equal(batch.observation[batch.valid])
        assert not batch.valid[: config.get("burn_in_length", 0)].any()


def test_only_whole_episodes_are_logged():
    spy = build(Spy, world("Counter", 2, [{"length": 2}, {"length": 5}]), unroll_length=3)
    episodes = episodes_of(spy)
    for _ in range(6):
        spy.train_iter()
    assert {(each.env_id, each.total_reward.item(), each.length) for each in episodes} == {(0, 2, 2), (1, 5, 5)}


def test_complete_episodes_leave_open_ones_out():
    spy = trained(Spy, world("Counter", 2, [{"length": 2}, {"length": 4}]), 2, unroll_length=1, complete_episodes=True)
    assert [batch.valid.T.int().tolist() for batch in spy.batches] == [[[1, 1, 0, 0, 0], [1, 1, 1, 1, 0]]] * 2


def test_complete_episodes_reach_replay_and_trajectories_with_their_last_step():
    options = {"unroll_length": 1, "complete_episodes": True, "save_trajectories": True, "num_iterations": 2}
    trainer = trainer_for(lambda: world("Counter", 1, {"terminates": True}), OffPolicySpy, **options, **REPLAY)
    trainer.train()
    assert set(trainer.algorithm.transitions()) == {(0, 1, 1), (1, 2, 1), (2, 3, 0)}
    assert len(list(Path("run/trajectories").iterdir())) == 2


def test_evaluation_does_not_favour_short_episodes():
    env = world("Counter", 2, [{"length": 1}, {"length": 9}])
    assert sorted(each.length for each in run_episodes(env, build(Spy, env), 0.0, 4, max_episode_length=7)) == [
        1,
        1,
        7,
        7,
    ]


def test_the_loss_is_averaged_over_valid_steps_only():
    class Weighted(Spy):
        def calc_loss(self, experience, train_info):
            return LossInfo(self.weight * experience.observation[..., 0], scalar_loss=10 * self.weight)

    assert trained(Weighted, world("Counter"), 1, unroll_length=4).weight.grad == 11


def test_a_stateless_train_step_runs_once_on_all_steps_and_a_rollout_sees_the_raw_step():
    calls = []

    class Counting(Spy):
        def rollout_step(self, time_step, state):
            assert time_step.untransformed.reward.equal(2 * time_step.reward)
            return super().rollout_step(time_step, state)

        def train_step(self, experience, state):
            calls.append(experience.reward.shape)
            return AlgStep()

    halve = functools.partial(RewardScaling, scale=0.5)
    trained(functools.partial(Counting, on_policy=False), world("Counter", 2), 1, data_transformer_ctor=halve)
    assert calls == [(18,)] * 4


def test_a_childs_optimizer_and_hooks_are_found_without_the_parents_help():
    class Child(Algorithm):
        def __init__(self):
            super().__init__((), (), optimizer=optimizers.SGD(lr=1.0))
            self.weight, self.calls = nn.Parameter(torch.zeros(())), []

        def after_update(self, experience, train_info):
            self.calls.append("update")

        def after_train_iter(self, experience, train_info=None):
            self.calls.append("iteration")

    class Parent(Spy):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.parts = nn.ModuleList([Child()])

        def calc_loss(self, experience, train_info):
            return LossInfo(scalar_loss=self.weight + self.parts[0].weight)

    parent = trained(Parent, world("Counter"), 1)
    assert (parent.weight.item(), parent.parts[0].weight.item(), parent.parts[0].calls) == (
        0,
        -1,
        ["update", "iteration"],
    )


def test_a_parameter_with_no_optimizer_is_named():
    spy = build(Spy, world("Counter"))
    spy.default_optimizer = None
    with pytest.raises(UserError, match="no optimizer for weight"):
        spy.train_iter()


class Faulty(Tally):
    def __init__(self, fault, **kwargs):
        super().__init__(on_policy=False, **kwargs)
        self.fault, self.layer = fault, nn.Linear(1, 1)

    def rollout_step(self, time_step, state):
        step = super().rollout_step(time_step, state)
        changes = {
            "state": {"state": {"count": torch.zeros(2, 3)}},
            "dtype": {"output": step.output.float()},
            "info": {"info": {"x": 1.0}},
        }
        return step._replace(**changes.get(self.fault, {}))

    def train_step(self, experience, state):
        return AlgStep(state={"count": state["count"].long()} if self.fault == "train_state" else state)

    def calc_loss(self, experience, train_info):
        inputs = experience.observation / (self.fault != "forward")
        loss = self.weight + (0 if self.fault == "idle" else self.layer(inputs)[..., 0]) * experience.discount
        if self.fault == "backward":
            loss = loss + self.weight.abs().sqrt()
        return LossInfo(loss.mean() if self.fault == "reduced" else loss)


@pytest.mark.filterwarnings("ignore:Error detected in")
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("state", "Faulty.rollout_step returned state.count of shape (2, 3); its spec says (2, 1)."),
        ("dtype", "output of dtype torch.float32; its spec says torch.int64"),
        ("info", "info.x as a float"),
        ("train_state", "train_step returned state.count of dtype torch.int64"),
        ("reduced", "must be unreduced"),
        ("idle", "layer.weight got no gradient"),
        ("forward", "NaN first appeared in the output of Faulty.layer (Linear)"),
        ("backward", "NaN first appeared in a gradient"),
    ],
)
def test_check_algorithm_names_each_fault(fault, message):
    assert message in check_algorithm(functools.partial(Faulty, fault), world("Counter", 2))[0]


def test_check_algorithm_passes_a_sound_algorithm_and_writes_nothing(tmp_path):
    assert check_algorithm(functools.partial(Faulty, None), world("Counter", 2)) == []
    assert not list(tmp_path.iterdir())


def test_debug_stops_training_at_the_first_nan():
    with pytest.raises(UserError, match=r"Faulty\.layer"):
        trainer_for(lambda: world("Counter", 2), functools.partial(Faulty, "forward"), debug=True).train()


@pytest.mark.parametrize("compile", [False, True])
def test_few_frames_lie_between_train_and_calc_loss(compile):
    class Watched(algorithms.PPOAlgorithm):
        traceable = True

        def calc_loss(self, experience, train_info):
            stacks.append([frame.name for frame in traceback.extract_stack()[:-1] if "/alf_lite/" in frame.filename])
            return super().calc_loss(experience, train_info)

    stacks = []
    with without_compiler():
        quickly(Watched, compile=compile, num_iterations=1)
    # The very first call of a compiled function is traced, which takes further frames.
    assert stacks[-1] == ["train", "train", "iterate", "train_on", *["__call__"] * compile, "update", "learn"]
