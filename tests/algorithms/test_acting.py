"""What each algorithm does while it acts, and which setups it refuses."""

import functools
from pathlib import Path

import gin
import pytest
import torch
from gymnasium import spaces
from torch import nn
from torch.testing import assert_close

from alf_lite import Algorithm, AlgStep, LossInfo, TensorSpec, TrainerConfig, UserError, algorithms, nest
from alf_lite.ops.losses import masked_mean, reduce_losses
from alf_lite.ops.returns import total_reward
from alf_lite.training.loop import loop_of
from tests.building import REPLAY, ROOT, Spy, build, collected, first_prediction, rows_of, trained, with_adam, world

BOX, FROM_FIVE = spaces.Box(-1, 1, (1,)), spaces.Discrete(2, start=5)
SPECS = TensorSpec((1,)), TensorSpec((1,))


def counter(action_space=None, count=1):
    return world("Counter", count, {"action_space": action_space})


def predicted(algorithm, epsilon):
    return algorithm.predict_step(
        algorithm.env.reset(), algorithm.get_initial_predict_state(algorithm.env.batch_size), epsilon
    )


@pytest.mark.parametrize(
    ("kind", "action_space", "options", "words"),
    [
        ("Ars", spaces.MultiDiscrete([2, 2]), {}, "one continuous action or one discrete choice"),
        ("Ddpg", spaces.Tuple([BOX, FROM_FIVE]), {}, "needs continuous actions"),
        ("Dqn", spaces.MultiDiscrete([2, 2]), {}, "needs one discrete action"),
        ("Sac", spaces.MultiDiscrete([2, 2]), {}, "at most one discrete choice"),
        ("Sac", spaces.Tuple([FROM_FIVE] * 2), {}, "at most one discrete choice"),
        ("PPO", None, {"adaptive_lr": True}, "needs a kl_target"),
        ("RND", None, {"encoder_ctor": nn.Linear(1, 2)}, "must not start as its target"),
    ],
)
def test_what_an_algorithm_cannot_use_is_refused(kind, action_space, options, words):
    with pytest.raises(UserError, match=words):
        build(with_adam(getattr(algorithms, f"{kind}Algorithm"), **options), counter(action_space))


def test_cloning_refuses_a_batch_that_is_partly_its_own_steps():
    with pytest.raises(UserError, match="demonstration_share = 1"):
        build(with_adam(algorithms.BehaviorCloningAlgorithm), counter(), demonstrations="anywhere").train_iter()


def test_an_algorithm_needs_its_environment_its_config_and_an_optimizer_to_train():
    env, config = counter(), TrainerConfig(None)
    for given, lack in (({"env": env}, "cannot train without"), ({"config": config}, "has no environment; pass env=")):
        with pytest.raises(UserError, match=lack):
            Spy(*SPECS, **given).train_iter()
        with pytest.raises(UserError, match="needs env= and config="):
            algorithms.MultiAgentAlgorithm(*SPECS, policies=Spy, **given)
        assert Spy(*SPECS, **given).checkpoint_parts("replay") == {}
    with pytest.raises(UserError, match="env="):
        build(lambda env, config, **_: Spy(*SPECS, env=env), env)
    with pytest.raises(UserError, match="no optimizer for"):
        trained(algorithms.ActorCriticAlgorithm, env, 1)
    assert Spy(*SPECS).checkpoint_parts("optimizer").keys() == {"moments"}
    assert build(Spy, env).checkpoint_parts("replay") == {}


def test_specs_default_to_the_environments_and_to_each_other():
    own, other = TensorSpec((3,)), TensorSpec((4,))
    assert (build(Spy, world("TwoRewards")).reward_spec, Spy(*SPECS, reward_spec=own).reward_spec) == (
        TensorSpec((2,)),
        own,
    )
    assert Spy(*SPECS, rollout_state_spec=own).predict_state_spec == own
    assert Spy(*SPECS, rollout_state_spec=own, predict_state_spec=other).predict_state_spec == other


def test_a_dataset_takes_no_steps():
    config = {**REPLAY, "dataset": str(Path(ROOT, "tests/fixtures/v1/episode-000000.npz"))}
    algorithm = trained(
        with_adam(algorithms.BehaviorCloningAlgorithm), world("Track", 1, {"action_space": BOX}), 0, **config
    )
    assert algorithm.train_iter() == 0


def test_the_default_prediction_samples_by_chance_and_keeps_an_action_that_it_has_no_policy_for():
    pg = build(with_adam(algorithms.PolicyGradientAlgorithm), counter(BOX, 400))
    assert (predicted(pg, 0.5).output == predicted(pg, 0).output).float().mean() == pytest.approx(0.5, abs=0.1)
    own = type("Own", (Spy,), {"rollout_step": lambda self, step, state: AlgStep(step.env_id, state, step.reward)})
    assert predicted(build(own, counter(count=2)), 0).output.tolist() == [0, 1]


def test_the_default_training_sequence_starts_its_state_afresh_on_first():
    class Counting(Algorithm):
        def train_step(self, experience, state):
            return AlgStep(state=state + 1, info=state)

    counts = Counting(*SPECS, train_state_spec=TensorSpec(())).train_sequence(
        rows_of([1, 2, 0, 1]), torch.tensor([7.0])
    )
    assert counts.flatten().tolist() == [7, 8, 0, 1]


def test_a_loss_of_another_shape_or_type_is_named():
    rows = rows_of([0, 1, 1, 1])
    assert reduce_losses(rows, LossInfo(torch.ones(3, 1)), bootstrap_rows=0) == {"loss": 1}
    for loss, words in ((torch.ones(2, 1), r"of shape \(2, 1\)"), (0.5, "as a float")):
        with pytest.raises(UserError, match=words):
            reduce_losses(rows, LossInfo(loss))
    assert masked_mean(torch.tensor([3.0, 9.0]), torch.tensor([True, False])) == 3
    assert total_reward(torch.ones(1, 1, 3)).tolist() == [[3]] and total_reward(torch.ones(1, 1, 2, 3)).tolist() == [
        [6]
    ]


def test_an_actor_critic_evaluates_only_what_is_asked_for():
    a2c = build(with_adam(algorithms.ActorCriticAlgorithm), counter())
    assert a2c.evaluate_unroll(rows_of([0]), policy=False, value=False) == ((), ())


@pytest.mark.parametrize(("kind", "config"), [("Ars", {"complete_episodes": True}), ("Dqn", {}), ("Sac", {})])
def test_a_choice_keeps_its_start(kind, config):
    ctor = with_adam(getattr(algorithms, f"{kind}Algorithm"))
    algorithm = build(ctor, counter(FROM_FIVE, 20), initial_collect_steps=10**6, **config)
    taken = collected(algorithm, 3, False).experience.action
    assert taken.unique().tolist() == [5, 6] and set(first_prediction(algorithm).output.tolist()) <= {5, 6}


@pytest.mark.parametrize("kind", ["Dqn", "Sac"])
def test_the_warm_up_ignores_what_the_policy_prefers(kind):
    ctor = with_adam(getattr(algorithms, f"{kind}Algorithm"))
    algorithm = build(ctor, counter(count=200), initial_collect_steps=10**6)
    (algorithm.q.values if kind == "Dqn" else algorithm.actor.projections[0].logits).bias.data[0] = 20
    assert collected(algorithm, 2, False).experience.action.float().mean() == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize("kind", ["Td3", "Sac"])
def test_play_reports_the_smaller_critic_and_explores_by_chance(kind):
    algorithm = build(with_adam(getattr(algorithms, f"{kind}Algorithm")), counter(BOX, 3))
    for member, value in zip(algorithm.critics.members, (4.0, 2.0), strict=True):
        member.value.weight.data.zero_(), member.value.bias.data.fill_(value)
    assert predicted(algorithm, 0).info["value"].tolist() == [2, 2, 2]
    # Equal rows of one product may differ by rounding.
    assert [bool(predicted(algorithm, chance).output.std() > 1e-5) for chance in (0, 1)] == [False, True]


def test_a_single_action_reaches_sacs_critic_as_a_tensor_and_a_target_entropy_is_used():
    class Critic(nn.Linear):
        def forward(self, observation, action):
            return super().forward(observation + action)

    ctor = with_adam(algorithms.SacAlgorithm, critic_network_ctor=lambda: Critic(1, 1), target_entropy=0.25)
    sac = build(ctor, counter(BOX))
    rows = sac.unroll(4)
    info = sac.train_sequence(rows, sac.get_initial_train_state(1))
    assert info.target_entropy[0, 0].tolist() == [0.25, 0]
    assert_close(sac.calc_loss(rows, info).extra["entropy"], (info.entropy[..., 0], info.entropy[..., 1]))


def test_two_atoms_are_a_distribution_and_dqn_reads_either_kind_of_keys():
    dqn = build(with_adam(algorithms.DqnAlgorithm, num_atoms=2), counter())
    assert dqn.q(torch.zeros(1, 1))[0].shape == (1, 2, 2)
    for keys in ("actor_observation_keys", "critic_observation_keys"):
        assert build(with_adam(algorithms.DqnAlgorithm, **{keys: "cue"}), world("Recall")).actor_keys() == ["cue"]


def remembering(kind, action_space=None, **options):
    gin.parse_config("EncodingNetwork.lstm_hidden_size = 4\nCriticNetwork.lstm_hidden_size = 4")
    algorithm = build(with_adam(kind, **options), world("Track", 1, {"action_space": action_space}))
    return algorithm, collected(algorithm, 9, False, bootstrap=True).experience


@pytest.mark.parametrize("kind", [algorithms.Td3Algorithm, algorithms.SacAlgorithm])
def test_critics_with_recurrent_state_run_along_while_collecting(kind):
    _, rows = remembering(kind, BOX)
    assert all(leaf[1].any() and not leaf[3].any() for leaf in nest.flatten(rows.state.critics))


@pytest.mark.parametrize("n_step", [1, 2])
def test_a_recurrent_target_comes_from_the_state_that_its_step_had(n_step):
    dqn, rows = remembering(algorithms.DqnAlgorithm, n_step=n_step, gamma=1.0)
    best = torch.stack(
        [dqn.q(rows.observation[t], nest.map_structure(lambda x, t=t: x[t], rows.state))[0].max() for t in range(10)]
    )
    target = dqn.train_sequence(rows, dqn.get_initial_train_state(1)).target[:, 0]
    # Rows 3 to 6 are an episode that is cut off.
    for t, after in ((3, 3 + n_step), (5, 6)):
        assert_close(target[t] - rows.reward[t + 1 : after + 1].sum(), best[after], atol=1e-6, rtol=1e-3)


def test_recurrent_training_sees_what_acting_saw():
    pg, rows = remembering(algorithms.PolicyGradientAlgorithm)
    again = pg.train_sequence(rows, pg.get_initial_train_state(1)).action_distribution
    assert_close(again.logits, rows.rollout_info.action_distribution.logits, atol=1e-6, rtol=0)
    ppo, rows = remembering(algorithms.PPOAlgorithm)
    assert_close(rows.rollout_info.value, ppo.evaluate_unroll(rows).value)


def test_curiosity_forgets_between_steps_and_reads_a_choice_as_one_hot():
    agent, rows = remembering(algorithms.Agent, intrinsic_reward_module=algorithms.ICMAlgorithm)
    icm = agent.intrinsic_reward_module
    seen = icm.features(torch.ones(3, 1, 3), torch.zeros(3, 1, dtype=torch.bool))
    assert_close(seen[2], seen[0])
    inputs = []
    icm.forward_model.encoder.layers[0].register_forward_hook(lambda _, given, __: inputs.append(given[0][:, -3:]))
    icm.preprocess_experience(rows)
    assert torch.equal(inputs[0].long(), nn.functional.one_hot(rows.action.flatten(), 3))


def test_an_agent_hands_its_inner_algorithm_its_own_info_and_named_losses():
    class Reading(Spy):
        def train_sequence(self, experience, state):
            return experience.rollout_info

        def preprocess_experience(self, experience):
            return experience._replace(rollout_info=experience.reward + 5)

    agent = build(with_adam(algorithms.Agent, rl_algorithm_cls=Reading), counter())
    assert agent.train_sequence(agent.preprocess_experience(rows_of([0])), ()).item() == 5
    agent = trained(
        with_adam(algorithms.Agent, rl_algorithm_cls=with_adam(algorithms.SacAlgorithm)), counter(), 1, **REPLAY
    )
    assert {"loss/actor", "loss/critic", "loss/alpha"} <= loop_of(agent).learner.losses().keys()


def test_a_wrapper_has_its_inner_algorithms_sources_unless_it_is_of_another_kind():
    wrapping = functools.partial(algorithms.AlgorithmWrapper, inner_ctor=algorithms.PPOAlgorithm)
    assert build(wrapping, counter()).batch_sources() == ["epochs", "buffer"]
    on_policy = type("OnPolicy", (algorithms.AlgorithmWrapper,), {"is_on_policy": lambda self: True})
    assert build(functools.partial(on_policy, **wrapping.keywords), counter()).batch_sources() == ("unroll",)


def test_trac_refuses_train_info_that_is_only_partly_a_policy():
    class Mixed(algorithms.PolicyGradientAlgorithm):
        def train_sequence(self, experience, state):
            return super().train_sequence(experience, state).action_distribution, experience.reward

        def calc_loss(self, experience, train_info):
            return super().calc_loss(experience, algorithms.on_policy.actor_critic.ActorCriticInfo(train_info[0]))

    with pytest.raises(UserError, match="needs an action_distribution"):
        trained(with_adam(algorithms.TracAlgorithm, ac_algorithm_cls=Mixed), counter(), 1, complete_episodes=True)
