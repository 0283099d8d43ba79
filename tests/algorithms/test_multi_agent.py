import csv
import functools
from pathlib import Path

import pytest
import torch
from gymnasium import spaces
from torch.testing import assert_close

import alf_lite
from alf_lite import (
    AlgStep,
    Checkpointer,
    Collectors,
    LossInfo,
    TensorSpec,
    UserError,
    algorithms,
    nest,
    play,
    schedules,
)
from alf_lite.algorithms import ActorCriticAlgorithm, MultiAgentAlgorithm, PPOAlgorithm
from alf_lite.algorithms.multi_agent.agent_groups import AgentGroup
from alf_lite.compile.backends import without_compiler
from alf_lite.environments import create_environment, wrappers
from alf_lite.training.loop import loop_of
from alf_lite.transformers import ObservationNormalizer
from tests.building import (
    REPLAY,
    ROOT,
    OffPolicySpy,
    Spy,
    build,
    collected,
    first_prediction,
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
    assert loop_of(restored.policies["dqn"]).source.shards.buffer.position == 320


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


def test_a_group_sees_the_time_limit_and_reports_its_mean_return_and_its_losses():
    algorithm = party(policies=Tagged)
    algorithm.train_iter()
    batch, found = algorithm.policies["a"].batches[0], loop_of(algorithm).statistics()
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


class Always(Spy):
    traceable = True

    def __init__(self, observation_spec, action_spec, choice, **kwargs):
        super().__init__(observation_spec, action_spec, **kwargs)
        self.choice = choice

    def rollout_step(self, time_step, state):
        return AlgStep(torch.full_like(time_step.step_type, self.choice, dtype=torch.int64))


def league(on_policy=True, **options):
    policies = {name: functools.partial(Always, choice=at, on_policy=on_policy) for at, name in enumerate("xyz")}
    mappings = [{"early": "x", "late": "y"}, {"early": "z", "late": "x"}]
    return multi(policies, agent_to_policy=mappings, **options)


@pytest.mark.parametrize("config", [{}, REPLAY, pytest.param({"collectors": Collectors(1)}, marks=pytest.mark.slow)])
def test_each_episode_draws_a_mapping_and_a_policy_trains_only_on_the_agents_that_it_played(config):
    ctor = league(on_policy=config is not REPLAY, mapping_weights=[3, 1])
    trainer = trainer_for(
        lambda: world("Party", 40, {"choices": 3}), ctor, num_iterations=9, unroll_length=4, num_checkpoints=1, **config
    )
    trainer.train()
    rows = [*csv.DictReader(Path("run/episodes.csv").read_text().splitlines())]
    # Each agent earns one more than its choice, for 2 steps if early and 5 if late.
    outcomes = [tuple(row[key] for key in ("return_0", "return_1", "return/x", "return/y", "return/z")) for row in rows]
    first, second = ("2.0", "10.0", "2.0", "10.0", ""), ("6.0", "5.0", "5.0", "", "6.0")
    assert set(outcomes) == {first, second} and 0.65 < outcomes.count(first) / len(rows) < 0.85
    assert len(set(outcomes[::40])) == 2 or len(set(outcomes[1::40])) == 2
    for policy in trainer.algorithm.policies.values():
        earned = torch.cat([batch.reward[1:][batch.valid[:-1]] for batch in policy.batches])
        assert set(earned.tolist()) == {policy.choice + 1}
    assert set(trainer.algorithm.policies["z"].transitions()) == set(stay(0, 2))
    played = play("run", world("Party", 1, {"choices": 3}), trainer.algorithm, num_episodes=30, render=False)
    assert set(zip(played["return/y"], played["return/z"], strict=True)) == {(10, None), (None, 6)}


def test_the_weights_of_mappings_follow_schedules():
    falling = schedules.StepScheduler("iterations", [(1, 0), (2, 1)])
    ctor = league(mapping_weights=[lambda: 1 - falling(), falling])
    y, z = map(trained(ctor, world("Party", 4, {"choices": 3}), 2, unroll_length=6).policies.__getitem__, "yz")
    assert [[bool(batch.valid.any()) for batch in each.batches] for each in (y, z)] == [[True, False], [False, True]]
    with pytest.raises(UserError, match="a weight for each"):
        build(league(mapping_weights=[1]), world("Party"))


def test_the_league_example_trains():
    alf_lite.train(ROOT / "examples/league.gin", root_dir="run", seed=0, num_iterations=1, unroll_length=27)
    assert {"return/main", "return/partner", "return/prey"} <= metrics_of()[-1].keys()


@pytest.mark.slow
def test_shared_samples_pay_where_steps_are_scarce():
    scores = []
    for folder, params in (("shared", {}), ("alone", {"MultiAgentAlgorithm.share_samples": []})):
        options = {"evaluate": True, "eval_interval": 1000, "num_eval_episodes": 200, "num_eval_envs": 50}
        alf_lite.train(ROOT / "examples/locks.gin", root_dir=folder, seed=0, params=params, **options)
        scores.append(sum(metrics_of(folder)[-1]["eval_return"]) / 4)
    assert scores[0] > 0.75 and scores[0] > scores[1] + 0.25, scores


def test_with_a_global_state_the_critic_sees_it_and_the_policy_needs_only_each_agents_own_observation():
    policy = alf_lite.train("mappo_simple_spread", root_dir="run", num_iterations=1, unroll_length=2)
    game = alf_lite.environments.resolve.find_spec("mpe2.simple_spread_v4:parallel_env")()
    observations, ppo = game.reset(seed=0)[0], policy.algorithm.policies["team"]
    assert [next(each.parameters()).shape[1] for each in (ppo.actor, ppo.value)] == [18, 18 + 4]
    whole = {agent: {"own": own, "state": game.state()[:4]} for agent, own in observations.items()}
    assert policy(observations) == policy(whole)
    env = create_environment("mpe2.simple_spread_v4:parallel_env", gym_env_wrappers=[wrappers.GlobalState])
    seen = [each["observation"] for each in env.reset().observation.values()]
    assert seen[1]["state"].equal(torch.cat([each["own"] for each in seen], -1))
    with pytest.raises(UserError, match="GlobalState needs a PettingZoo parallel environment"):
        create_environment("CartPole-v1", gym_env_wrappers=[wrappers.GlobalState])


def test_an_agent_that_another_policy_plays_reads_as_absent():
    env = world("Party")
    env.reset()
    step = env.step(nest.map_structure(lambda spec: spec.zeros((1,)), env.action_spec()))
    group, step = AgentGroup(env, ["early"]), step._replace(reward=step.reward + 5)
    seen = [group.view(step, torch.tensor([[plays]])) for plays in (False, True)]
    assert [(each.step_type, each.reward == 0, each.discount, each.env_id) for each in seen] == [
        (2, 1, 0, -1),
        (1, 0, 1, 0),
    ]


def test_drawn_mappings_are_not_compiled_or_shown_and_an_idle_hook_watches_no_policy():
    with without_compiler():
        algorithm = trained(league(on_policy=False), world("Party"), 3, compile="auto")
    assert "in drawn" in loop_of(algorithm).rollout.compiled.refusal
    assert first_prediction(algorithm).info.keys() == {"x", "y", "z"}
    assert not any(loop_of(each).learner._outer for each in algorithm.policies.values())


def test_an_agents_state_can_be_some_entries_of_the_others_observations():
    def made(entries):
        wrapper = functools.partial(wrappers.GlobalState, from_others=entries)
        return create_environment("mpe2.simple_spread_v4:parallel_env", 1, gym_env_wrappers=[wrapper])

    seen = [each["observation"] for _, each in sorted(made([3, 2]).reset().observation.items())]
    assert seen[1]["state"].equal(torch.cat([seen[0]["own"][:, [3, 2]], seen[2]["own"][:, [3, 2]]], 1))
    with pytest.raises(UserError, match=r"with those entries; agent_0 sees \(18,\)"):
        made([18])
