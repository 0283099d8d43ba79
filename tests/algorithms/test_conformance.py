"""What holds for every built-in algorithm. A new one is covered by an entry in ``ALGORITHMS``."""

import functools
from typing import NamedTuple

import pytest
import torch
from gymnasium import spaces
from torch.testing import assert_close

from alf_lite import (
    Checkpointer,
    TrainerConfig,
    UserError,
    algorithms,
    check_algorithm,
    networks,
    optimizers,
    play,
    schedules,
)
from alf_lite.transformers import ObservationNormalizer
from tests.building import REPLAY, build, first_prediction, mean_return, metrics_of, trained, trainer_for, world

OFF_POLICY = {**REPLAY, "initial_collect_steps": 50, "unroll_length": 2, "num_updates_per_train_iter": 2}
SMALL_CRITIC = functools.partial(networks.CriticNetwork, joint_fc_layer_params=(32, 32))
SMALL_MODEL = {"horizon": 2, "latent_size": 16, "hidden_layers": (32,), "num_bins": 31}


class Case(NamedTuple):
    ctor: object
    actions: str
    config: dict
    learns_values: bool = True

    def made(self, lr=1e-2, **kwargs):
        falling = schedules.LinearScheduler("percent", [(0.5, lr), (1, lr / 20)])
        return functools.partial(self.ctor, optimizer=optimizers.Adam(lr=falling), **kwargs)


def case(algorithm_class, actions, config=None, learns_values=True, **kwargs):
    return Case(functools.partial(algorithm_class, **kwargs), actions, config or {}, learns_values)


ANY, TD = "discrete continuous mixed", {"gamma": 0.9, "target_update_tau": 0.5}
A2C = functools.partial(algorithms.ActorCriticAlgorithm, gamma=0.9, entropy_regularization=0.01)
PPO = functools.partial(algorithms.PPOAlgorithm, gamma=0.9)
DQN = functools.partial(algorithms.DqnAlgorithm, target_update_period=1, epsilon=0.3, **TD)
ALGORITHMS = {
    "a2c": case(A2C, ANY),
    "ppo": case(PPO, ANY, {"num_updates_per_train_iter": 2}),
    "impala": case(algorithms.ImpalaAlgorithm, ANY, gamma=0.9, entropy_regularization=0.01),
    "appo": case(algorithms.AsyncPPOAlgorithm, ANY, {"num_updates_per_train_iter": 2}, gamma=0.9),
    "pg": case(algorithms.PolicyGradientAlgorithm, ANY, {"complete_episodes": True}, False),
    "trpo": case(algorithms.TrpoAlgorithm, ANY, gamma=0.9, value_steps=2, cg_iterations=2),
    "trac": case(algorithms.TracAlgorithm, ANY, ac_algorithm_cls=A2C),
    "ars": case(
        algorithms.ArsAlgorithm,
        "discrete continuous",
        {"complete_episodes": True, "unroll_length": 1},
        False,
        noise=0.1,
    ),
    "icm": case(
        algorithms.Agent,
        ANY,
        rl_algorithm_cls=A2C,
        intrinsic_reward_module=algorithms.ICMAlgorithm,
        intrinsic_reward_coef=0.001,
    ),
    "rnd": case(
        algorithms.Agent,
        "discrete",
        OFF_POLICY,
        rl_algorithm_cls=DQN,
        intrinsic_reward_module=algorithms.RNDAlgorithm,
        intrinsic_reward_coef=0.001,
    ),
    "dqn": case(DQN, "discrete", OFF_POLICY),
    "rainbow": case(
        DQN,
        "discrete",
        {**OFF_POLICY, "priority_replay": True},
        dueling=True,
        noisy=True,
        num_atoms=31,
        value_range=(0, 15),
        n_step=3,
    ),
    "ddpg": case(
        algorithms.DdpgAlgorithm,
        "continuous",
        OFF_POLICY,
        critic_network_ctor=SMALL_CRITIC,
        exploration_noise=0.3,
        **TD,
    ),
    "td3": case(
        algorithms.Td3Algorithm,
        "continuous",
        OFF_POLICY,
        critic_network_ctor=SMALL_CRITIC,
        exploration_noise=0.3,
        n_step=2,
        actor_optimizer=optimizers.Adam(1e-3),
        **TD,
    ),
    "sac": case(
        algorithms.SacAlgorithm,
        ANY,
        OFF_POLICY,
        critic_network_ctor=SMALL_CRITIC,
        use_entropy_reward=False,
        initial_log_alpha=-1.0,
        **TD,
    ),
    "tqc": case(
        algorithms.TqcAlgorithm,
        "continuous",
        OFF_POLICY,
        critic_network_ctor=functools.partial(networks.CriticNetwork, joint_fc_layer_params=(16,), block="residual"),
        num_quantiles=5,
        dropped_quantiles=1,
        use_entropy_reward=False,
        initial_log_alpha=-1.0,
        **TD,
    ),
    "crossq": case(
        algorithms.CrossQAlgorithm,
        "continuous",
        OFF_POLICY,
        critic_network_ctor=functools.partial(SMALL_CRITIC, block="batch_norm"),
        policy_delay=2,
        use_entropy_reward=False,
        initial_log_alpha=-1.0,
        gamma=0.9,
    ),
    "pqn": case(algorithms.PqnAlgorithm, "discrete", {"num_updates_per_train_iter": 2}, gamma=0.9, epsilon=0.3),
    "iql": case(
        algorithms.IqlAlgorithm,
        "continuous",
        OFF_POLICY,
        critic_network_ctor=SMALL_CRITIC,
        inverse_temperature=20,
        expectile=0.6,
        **TD,
    ),
    "td3_bc": case(
        algorithms.Td3BcAlgorithm,
        "continuous",
        OFF_POLICY,
        critic_network_ctor=SMALL_CRITIC,
        exploration_noise=0.3,
        q_weight=20,
        actor_optimizer=optimizers.Adam(1e-3),
        **TD,
    ),
    "cql": case(
        algorithms.CqlAlgorithm, "discrete", OFF_POLICY, conservatism=0.1, target_update_period=1, epsilon=0.3, **TD
    ),
    "tdmpc2": case(
        algorithms.TdMpc2Algorithm,
        "continuous",
        OFF_POLICY,
        num_samples=12,
        num_policy_samples=2,
        num_elites=3,
        num_planning_iterations=2,
        **SMALL_MODEL,
        **TD,
    ),
    "default": case(algorithms.DefaultAgent, ANY, OFF_POLICY, fc_layer_params=(32,), epsilon=0.3, novelty=0.0, **TD),
    "muzero": case(
        algorithms.MuZeroAlgorithm, "discrete", OFF_POLICY, num_simulations=3, n_step=4, gamma=0.9, **SMALL_MODEL
    ),
}
# An environment for each kind of action, and a return that only a good policy gets.
TASKS = {"discrete": ("Bandit", 0.99), "continuous": ("Aim", -0.15), "mixed": ("Mixed", 1.8)}
# These move their actors half as often, or hold them back, or learn a model first.
LONGER = {"sac": 70, "td3": 150, "crossq": 150, "iql": 150, "td3_bc": 250, "tdmpc2": 250, "muzero": 250}


def those(condition=lambda each: True, slow=()):
    marks = {name: [pytest.mark.slow] * (name in slow) for name in ALGORITHMS}
    chosen = [pytest.param(each, id=name, marks=marks[name]) for name, each in ALGORITHMS.items() if condition(each)]
    return pytest.mark.parametrize("each", chosen)


def briefly(each):
    """Its config, with a warm-up of two iterations if it has one."""
    return {**each.config, "initial_collect_steps": min(each.config.get("initial_collect_steps", 0), 12)}


def test_every_built_in_algorithm_has_a_case():
    def classes_in(ctor):
        parts = [ctor.func, *ctor.keywords.values()] if isinstance(ctor, functools.partial) else []
        return {getattr(ctor, "__name__", None)}.union(*map(classes_in, parts))

    bases = {"Algorithm", "AlgorithmWrapper", "Rows", "TemporalDifferenceAlgorithm", "check_algorithm"}
    # These need demonstrations, several agents or a search: see test_trajectories, test_multi_agent and test_search.
    apart = {"BehaviorCloningAlgorithm", "MultiAgentAlgorithm", "RandomAlgorithm", "SearchController"}
    apart |= {"SelfPlayAlgorithm"}  # See test_self_play.
    apart |= {"GuidedAgent"}  # It needs recorded episodes: see test_guided_agent and test_guided_loss.
    apart |= {"EntropyTarget"}  # It is no algorithm: see test_entropy_target.
    apart |= {"HeldNoise", "MemoryTraces", "Novelty", "ReturnTracker", "default_choices", "history_gain", "repeat_gain"}
    covered = set().union(*(classes_in(each.ctor) for each in ALGORITHMS.values()))
    assert set(algorithms.__all__) - covered == bases | apart


def counter_for(each, count=4, **kwargs):
    return world(
        "Counter", count, {"action_space": None if "discrete" in each.actions else spaces.Box(-1, 1, (1,)), **kwargs}
    )


@those()
def test_it_logs_its_vital_signs(each, caplog):
    config = {"unroll_length": 8, **briefly(each), "num_iterations": 5}
    trainer_for(lambda: counter_for(each, rewards=(1.0, 2.0)), each.made(), **config).train(show_progress=False)
    signs = {name.removeprefix("vitals/") for name, value in metrics_of()[-1].items() if value is not None}
    is_linear, has_bonus = each.ctor.func is algorithms.ArsAlgorithm, each.ctor.func is algorithms.Agent
    assert {"learning_rate", "gradient_norm"} <= signs and not caplog.text
    assert is_linear or {"dormant_units", "weight_change", "gamma"} <= signs
    assert ({"predicted_return", "realized_return", "explained_variance"} <= signs) == (
        each.learns_values and not has_bonus
    )


@those(lambda each: each.learns_values)
@pytest.mark.parametrize(("terminates", "length", "value"), [(False, 2, 2), (True, 1, 1)])
def test_values_bootstrap_at_a_cut_off_and_not_at_a_termination(each, terminates, length, value):
    """At a discount of a half, the other treatment would give 1.25 and 2."""
    env, iterations = counter_for(each, length=length, terminates=terminates, step=0.0), 25 if terminates else 40
    algorithm = build(each.made(0.02), env, num_iterations=iterations, **{"unroll_length": 4, **briefly(each)})
    for part in algorithm.modules():
        if hasattr(part, "gamma"):
            part.gamma = 0.5
    for _ in range(iterations):
        algorithm.train_iter()
    info = first_prediction(algorithm).info
    assert (info["value"] if isinstance(info, dict) else info.value)[0].item() == pytest.approx(value, abs=0.2)


@those(slow=("tdmpc2", "muzero"))
@pytest.mark.parametrize("kind", TASKS)
def test_it_learns_each_kind_of_action_that_it_takes_and_refuses_the_rest(each, kind):
    name, good_return = TASKS[kind]
    if kind not in each.actions:
        with pytest.raises(UserError, match="needs"):
            build(each.made(), world(name, 2), **each.config)
        return
    lr = 0.03 if each is ALGORITHMS["ars"] else 0.005
    iterations = next(
        (count for name, count in LONGER.items() if each is ALGORITHMS[name]), 70 if kind == "mixed" else 45
    )
    algorithm = trained(each.made(lr), world(name, 32), iterations, **{"unroll_length": 4, **each.config})
    assert mean_return(algorithm) >= good_return


@those(lambda each: "discrete" in each.actions)
def test_a_masked_action_is_never_taken_in_training_or_play(each):
    algorithm = trained(
        each.made(), world("Masked", 4), 7, data_transformer_ctor=ObservationNormalizer, **briefly(each)
    )
    assert mean_return(algorithm, epsilon=0.0) > 0 and mean_return(algorithm, epsilon=1.0) > 0
    assert all(parameter.isfinite().all() for parameter in algorithm.parameters())


@those()
def test_a_checkpoint_restores_and_plays_its_weights(each):
    def run(iterations):
        env = counter_for(each, rewards=(1.0, -2.0))
        return trained(each.made(), env, iterations, data_transformer_ctor=ObservationNormalizer, **briefly(each))

    first, restored = run(5), run(0)
    Checkpointer("run/train/algorithm", algorithm=first).save(5)
    Checkpointer("run/train/algorithm", algorithm=restored).load()
    assert_close(restored.state_dict(), first.state_dict(), atol=0, rtol=0)
    assert_close(restored._ownership.state_dict(), first._ownership.state_dict(), atol=0, rtol=0)
    assert_close(first_prediction(restored.eval()).output, first_prediction(first.eval()).output)
    played = run(0)
    assert play("run", counter_for(each, 1), played, num_episodes=2, render=False)["returns"] == [3, 3]
    assert_close(played.state_dict(), first.state_dict(), atol=0, rtol=0)


@those()
def test_it_passes_its_own_check(each, monkeypatch):
    # Anomaly detection formats the whole stack at each operation, only to show it with an error.
    monkeypatch.setattr("torch.fx.traceback.format_stack", list)
    env = world("Aim" if "continuous" in each.actions else "Bandit", 4)
    assert check_algorithm(each.made(), env, TrainerConfig("run", **{"unroll_length": 2, **each.config})) == []


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@those()
def test_it_trains_and_plays_on_cuda(each):
    algorithm = trained(
        each.made(), counter_for(each), 12, device="cuda", data_transformer_ctor=ObservationNormalizer, **each.config
    )
    assert mean_return(algorithm) == 3
    assert all(parameter.is_cuda and parameter.isfinite().all() for parameter in algorithm.parameters())
