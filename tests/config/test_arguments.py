"""A setting that cannot be meant is refused at start-up, from a conf and from Python alike."""

import functools
import re
from pathlib import Path
from typing import Annotated

import numpy as np
import pytest
import torch

import alf_lite
from alf_lite import Conf, Range, TrainerConfig, UserError, algorithms, optimizers, schedules
from alf_lite.bin import play, train
from alf_lite.config import gin_state
from alf_lite.config.parameters import parameters_of
from tests.building import SHORT, build, quickly, trained, with_adam, world

PPO = ["--conf=ppo", "--env=CartPole-v1", "--root_dir=run"]
WRONG = [
    ("ppo", "Adam.gradient_clipping", 0, "a number above 0"),
    ("ppo", "Adam.gradient_clipping", -1, "a number above 0"),
    ("ppo", "Adam.betas", 0.9, "a list of 2 in which each entry is a number of at least 0 and below 1"),
    ("ppo", "Adam.betas", (0.9, 1), "below 1"),
    ("ppo", "PPOAlgorithm.gamma", 99, "a number from 0 to 1"),
    ("ppo", "PPOAlgorithm.gamma", "0.9", "a number from 0 to 1"),
    ("ppo", "PPOAlgorithm.td_lambda", 95, "a number from 0 to 1"),
    ("ppo", "EncodingNetwork.fc_layer_params", (64, 0), "a whole number of at least 1"),
    ("ppo", "EncodingNetwork.conv_layer_params", [(8, 3)], "(filters, kernel, stride)"),
    ("ppo", "EncodingNetwork.activation", "rleu", "one of 'relu', 'tanh'"),
    ("ppo", "PPOAlgorithm.actor_network_ctor", "ActorNetwork", None),
    ("sac", "SacAlgorithm.target_update_tau", 5, "a number from 0 to 1"),
    ("sac", "SacAlgorithm.n_step", 1.5, "a whole number of at least 1"),
    ("sac", "TrainerConfig.hindsight", True, "made by @Hindsight()"),
    ("sac", "TrainerConfig.priority_replay_beta", 4, "a number from 0 to 1"),
    ("dqn", "DqnAlgorithm.epsilon", 5, "a number from 0 to 1"),
    ("dqn", "DqnAlgorithm.target_update_period", 0, "a whole number of at least 1"),
    ("dqn", "DqnAlgorithm.value_range", (10, -10), "two numbers, the lower one first"),
    ("dqn", "DqnAlgorithm.double", "no", "True or False"),
]


@pytest.mark.parametrize(("conf", "key", "value", "allowed"), WRONG)
def test_the_message_names_the_setting_the_value_and_what_is_allowed(conf, key, value, allowed, capsys):
    env = "Pendulum-v1" if conf == "sac" else "CartPole-v1"
    assert train.main([f"--conf={conf}", f"--env={env}", "--root_dir=run", f"--conf_param={key}={value!r}"]) == 2
    with pytest.raises(UserError) as from_python:
        quickly(conf, env, params={key: value})
    for message in (capsys.readouterr().err, str(from_python.value)):
        assert repr(value) in message and len(message.strip().splitlines()) == 1
        assert not allowed or (f"{key.partition('.')[2]} must be" in message and allowed in message)
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("binding", "words"),
    [
        ("Adam.lr = @lr/LinearScheduler", "In a conf, @LinearScheduler() makes one"),
        ("lr/LinearScheduler.schedule = [(0, 1e-3), (1, -1e-3)]", "Adam.lr must be .* a schedule that reaches -0.001"),
        ("Adam.lr = @other/LinearScheduler()", "called without ..progress_type., .schedule.."),
        ("TrainerConfig.hindsight = @Hindsight", "made by @Hindsight(), with the parentheses"),
        ("TrainerConfig.collectors = @Collectors", "made by @Collectors(), with the parentheses"),
        ("TrainerConfig.algorithm_ctor = @PPOAlgorithm()", "write @PPOAlgorithm without parentheses"),
        ("PPOAlgorithm.value_network_ctor = @ValueNetwork()", "write @ValueNetwork without parentheses"),
        ("TrainerConfig.data_transformer_ctor = @ObservationNormalizer()", "@ObservationNormalizer without paren"),
        ("TrainerConfig.data_transformer_ctor = [@RewardClipping()]", "must be a constructor or a list of them"),
        ("TrainerConfig.algorithm_ctor = @Adam", "must be an algorithm's constructor"),
        (
            "PPOAlgorithm.actor_network_ctor = @ActorNetwork\ncreate_environment.env_name = 'Pendulum-v1'",
            "no distribution",
        ),
        ("PPOAlgorithm.value_network_ctor = @EncodingNetwork", "as the value network, returned output of shape"),
        ("create_environment.gym_env_wrappers = [@RescaleAction]", "needs a Box action, not Discrete"),
        ("create_environment.gym_env_wrappers = [@DiscretizeAction]", "needs a Box action with finite bounds"),
        ("create_environment.gym_env_wrappers = [@ResizeImage]", "needs an observation that is an image"),
        ("create_environment.gym_env_wrappers = [@SelectObservation]\nSelectObservation.indices = [4]", "the entries"),
        ("TrainerConfig.initial_collect_steps = 1e9", "no update would come within num_env_steps"),
    ],
)
def test_a_reference_or_schedule_that_cannot_be_meant_gets_one_line(binding, words, capsys):
    assert train.main([*PPO, *(f"--conf_param={each}" for each in binding.splitlines())]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert re.search(words.replace("()", r"\(\)"), line)


def test_constructors_called_from_python_check_too():
    with pytest.raises(UserError, match=r"Td3Algorithm\.gamma must be a number from 0 to 1, or a schedule, not 99"):
        build(with_adam(algorithms.Td3Algorithm, gamma=99), world("Aim"))
    with pytest.raises(UserError, match=r"SGD\.lr must be .*, not nan"):
        optimizers.SGD(float("nan"))
    with pytest.raises(UserError, match="a schedule that reaches 2"):
        TrainerConfig(None, priority_replay_beta=schedules.ExponentialScheduler("percent", 0.5, 2, 0.5))


def test_numbers_of_numpy_and_torch_count_and_a_schedule_may_reach_an_open_end():
    config = TrainerConfig(None, num_env_steps=1e6, unroll_length=np.int64(4), epsilon_greedy=torch.tensor(0.5))
    assert (config.num_env_steps, config.unroll_length) == (10**6, 4) and type(config.unroll_length) is int
    falling = schedules.LinearScheduler("percent", np.array([(0, 0.2), (1, 0)]))
    assert optimizers.Adam(gradient_clipping=falling).gradient_clipping is falling


def test_a_function_is_checked_as_it_is_read():
    rates = iter([0.1, 0.1, -0.1])
    ctor = functools.partial(algorithms.ActorCriticAlgorithm, optimizer=optimizers.SGD(lambda: next(rates)))
    with pytest.raises(UserError, match=r"SGD\.lr must be a number of at least 0, but its schedule gave -0\.1"):
        trained(ctor, world("Bandit"), 3)


def test_a_users_class_declares_a_range_in_the_same_way():
    @alf_lite.configurable
    class RangedPart:
        def __init__(self, share: Annotated[float, Range(0, 1, below=True)] = 0.5, other=None):
            self.share = share

    with Conf(params=["RangedPart.share = 1"]).applied(), pytest.raises(UserError, match="at least 0 and below 1"):
        RangedPart()
    assert RangedPart(0, other="anything").share == 0


def test_a_run_that_was_trained_with_such_a_value_still_plays(capsys):
    assert train.main([*PPO, *SHORT]) == 0
    with Path("run/config.gin").open("a") as file:
        file.write("PPOAlgorithm.gamma = 99\n")
    assert play.main(["--root_dir=run", "--norender", "--num_episodes=1"]) == 0
    assert capsys.readouterr().err.count("gamma must be") == 1


def test_every_number_that_has_a_range_declares_it():
    # These may have any sign.
    free = {"entropy_regularization", "initial_log_alpha", "target_entropy", "initial_value", "scale", "min", "max"}
    free |= {"intrinsic_reward_coef", "extrinsic_reward_coef", "min_action", "max_action", "rest"}
    free |= {"fields", "actor_observation_keys", "critic_observation_keys"}  # A key may be any integer.
    with Conf().applied():
        undeclared = {
            f"{entry.name}.{name}"
            for entry in gin_state.registered()
            if entry.selector.startswith("alf_lite.") and not entry.module.startswith("alf_lite.tuning")
            for name, parameter in parameters_of(entry.wrapped)[0].items()
            if re.search(r"\b(int|float)\b", kind := str(parameter.annotation)) and not re.search("Range|Kind", kind)
            if name not in free
        }
    # The trainer gives the first two; the last counts from either end.
    given = {"batch_size", "share"}
    assert undeclared == {
        *(f"create_environment.{name}" for name in given),
        "SelectObservation.indices",
        "Privileged.indices",
        "GlobalState.from_others",
        "NestConcat.dim",
    }
