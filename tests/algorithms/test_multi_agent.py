import functools

import pytest
import torch
from gymnasium import spaces
from torch.testing import assert_close

from alf_lite import AlgStep, Checkpointer, Collectors, LossInfo, TensorSpec, UserError, algorithms, play
from alf_lite.algorithms import ActorCriticAlgorithm, MultiAgentAlgorithm, PPOAlgorithm
from alf_lite.algorithms.algorithm import engine_of
from alf_lite.transformers import ObservationNormalizer
from tests.building import (
    REPLAY,
    OffPolicySpy,
    Spy,
    build,
    collected,
    metrics_of,
    trained,
    trainer_for,
    with_adam,
    world,
)


def multi(policies, **kwargs):
    return functools.partial(MultiAgentAlgorithm, policies=policies, **kwargs)


def stay(start, end):
    return [(time, time + 1, float(time + 1 < end)) for time in range(start, end)]


def test_an_agent_that_leaves_gives_no_more_samples_and_keeps_its_own_return():
    trainer = trainer_for(lambda: world("Party"), multi(Spy), num_iterations=3, unroll_length=4)
    trainer.train()
    early, late = trainer.algorithm.policies.values()
    assert (early.transitions(), late.transitions()) == (stay(0, 2) * 2, stay(0, 5) * 2)
    assert (metrics_of()[-1]["return/early"], metrics_of()[-1]["return/late"]) == (2, 5)
    result = play(
        "run",
        world("Party", render_mode="rgb_array"),
        trainer.algorithm,
        num_episodes=1,
        record_file="party.mp4",
        render_prediction=True,
    )
    assert (result["returns"], result["return/early"]) == ([[2, 5]], [2])


def test_agents_that_join_share_a_policy_and_absent_ones_stay_out_of_its_statistics():
    env = world("Party", 1, {"spans": {"a": (0, 3), "b": (2, 5)}})
    ctor = multi(Spy, agent_to_policy={"*": "all"})
    assert sorted(trained(ctor, env, 1, unroll_length=6).policies["all"].transitions()) == sorted(
        stay(0, 3) + stay(2, 5)
    )
    policy = trained(ctor, env, 1, unroll_length=6, data_transformer_ctor=ObservationNormalizer).policies["all"]
    (moments,) = policy.data_transformer.stages[0].moments
    assert (moments.count.item(), moments.mean.item()) == (8, 2.5)


def test_a_time_limit_cuts_every_agent_off():
    late = trained(multi(Spy), world("Party", max_episode_steps=3), 1, unroll_length=4).policies["late"]
    assert late.transitions() == [(0, 1, 1), (1, 2, 1), (2, 3, 1)]


def test_policies_of_different_kinds_learn_side_by_side_and_a_frozen_one_does_not():
    env = world("Party", 8, {"spans": dict.fromkeys(["a2c", "dqn", "ppo", "still"], (0, 2)), "choices": 3})
    kinds = {
        "a2c": algorithms.ActorCriticAlgorithm,
        "dqn": algorithms.DqnAlgorithm,
        "ppo": algorithms.PPOAlgorithm,
        "still": algorithms.PPOAlgorithm,
    }
    ctor = multi(
        {name: with_adam(kind, 3e-3, gamma=0.1) for name, kind in kinds.items()},
        frozen=["still"],
        policy_configs={"dqn": REPLAY},
    )
    algorithm, restored = build(ctor, env), build(ctor, env)
    frozen = {name: value.clone() for name, value in algorithm.policies["still"].state_dict().items()}
    for _ in range(40):
        algorithm.train_iter()
    assert_close(algorithm.policies["still"].state_dict(), frozen)
    Checkpointer("run/train/algorithm", algorithm=algorithm).save(40)
    assert play("run", env, restored, num_episodes=1, render=False)["returns"][0][:3] == [6, 6, 6]
    Checkpointer("run/train/algorithm", algorithm=restored).load()
    assert engine_of(restored.policies["dqn"]).source.shards.buffer.position == 320


@pytest.mark.parametrize(("shared", "end"), [([], 2), (["early", "late"], 5)])
def test_peers_that_share_samples_replay_each_others_steps(shared, end):
    early = trained(multi(OffPolicySpy, share_samples=shared), world("Party"), 2, **REPLAY).policies["early"]
    assert set(early.transitions()) == {*stay(0, 2), *stay(0, end)}


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("Counter", {}, "needs a PettingZoo"),
        ("Party", {"frozen": ["nobody"]}, "no agent uses"),
        ("Party", {"agent_to_policy": {"early": "x"}}, "the agent 'late'"),
        ("Party", {"agent_to_policy": {"*": "train"}}, "the name 'train'"),
        ("Party", {"policy_configs": {"early": {"unroll_length": 2}}}, "all policies share"),
        ("Party", {"share_samples": ["early", "late"]}, "off-policy"),
    ],
)
def test_a_mistake_is_named(name, options, message):
    with pytest.raises(UserError, match=message):
        build(multi(Spy, **options), world(name))


def test_a_collector_brings_each_policy_all_its_steps_whatever_the_others_train_on():
    own = {"late": {"whole_replay_buffer_training": True, "priority_replay": False}}
    options = {"collectors": Collectors(1), "priority_replay": True, "unroll_length": 3, "num_iterations": 2, **REPLAY}
    trainer = trainer_for(lambda: world("Party"), multi(OffPolicySpy, policy_configs=own), **options)
    trainer.train()
    assert set(trainer.algorithm.policies["late"].transitions()) == set(stay(0, 5))


class Tagged(Spy):
    """Acts 0 while collecting. In play it acts its epsilon, and its state counts its steps."""

    def __init__(self, *specs, **options):
        super().__init__(*specs, train_state_spec=TensorSpec((2,)), **options)

    def rollout_step(self, time_step, state):
        return AlgStep(torch.zeros_like(time_step.env_id).long(), state + time_step.env_id[:, None] + 1)

    def predict_step(self, time_step, state, epsilon_greedy):
        return AlgStep(torch.full_like(time_step.env_id, int(1 + epsilon_greedy)).long(), state)

    def calc_loss(self, experience, train_info):
        return LossInfo({"own/loss": super().calc_loss(experience, train_info).loss})


def party(count=2, **options):
    spans = dict.fromkeys(["a1", "a2", "b"], (0, 9))
    env = world("Party", count, {"spans": spans, "choices": 3}, max_episode_steps=3)
    return build(
        with_adam(MultiAgentAlgorithm, agent_to_policy=lambda agent: agent[0], **options), env, unroll_length=4
    )


def test_each_agent_keeps_its_own_state_and_a_frozen_policy_plays_its_mode():
    algorithm = party(policies={"a": Tagged, "b": Tagged}, frozen=["b"], policy_configs={"a": {"mini_batch_size": 7}})
    rows = collected(algorithm, 4, False).experience
    assert rows.state["a"][1][1].tolist() == [[[1, 1], [2, 2]], [[3, 3], [4, 4]]] and list(rows.rollout_info) == ["a"]
    assert [rows.action[name].unique().tolist() for name in ("a1", "b")] == [[0], [1]]
    played = algorithm.predict_step(algorithm.env.reset(), algorithm.get_initial_predict_state(2), 1.0)
    assert played.output["b"].tolist() == [2, 2] and algorithm.policies["a"].config.mini_batch_size == 7
    assert not algorithm.policies["b"].training and not algorithm.policies["b"].weight.requires_grad


def test_a_team_sees_the_time_limit_and_reports_its_mean_return_and_its_losses():
    algorithm = party(policies=Tagged)
    algorithm.train_iter()
    batch, found = algorithm.policies["a"].batches[0], engine_of(algorithm).statistics()
    assert batch.step_type[:, 0].tolist() == [0, 1, 1, 2, 0] and batch.env_id[0].tolist() == [0, 1, 2, 3]
    assert found["return/a"] == 3 and "loss/a/own/loss" in found


@pytest.mark.parametrize("with_graph", [True, False])
def test_an_on_policy_member_is_updated_with_the_rollouts_graph_or_without_it(with_graph):
    algorithm = party(policies={"a": ActorCriticAlgorithm, "b": PPOAlgorithm})
    before = algorithm.policies["a"].value.value.bias.item()
    algorithm.train_on(collected(algorithm, 4, with_graph, bootstrap=True))
    assert algorithm.is_on_policy() and algorithm.policies["a"].value.value.bias.item() > before


def test_an_environment_that_is_only_partly_of_agents_is_refused():
    space = spaces.Dict(agent=spaces.Dict(present=spaces.Discrete(2)), other=spaces.Discrete(2))
    with pytest.raises(UserError, match="needs a PettingZoo environment"):
        build(with_adam(MultiAgentAlgorithm, policies=Spy), world("Echo", 1, {"space": space}))


def test_an_absent_agent_has_the_id_minus_one():
    algorithm = trained(with_adam(MultiAgentAlgorithm, policies=Spy), world("Party"), 1, unroll_length=4)
    assert algorithm.policies["early"].batches[0].env_id.flatten().tolist() == [0, 0, 0, -1, -1]
