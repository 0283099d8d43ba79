import functools
import shutil

import gymnasium as gym
import numpy as np
import pytest
import torch
import torch.distributions as td
from gymnasium import spaces
from torch.testing import assert_close

import alf_lite
from alf_lite import DistillationAlgorithm, UserError
from alf_lite.bin import play
from alf_lite.environments import create_environment, wrappers
from alf_lite.transformers import FrameStacker, ObservationNormalizer
from tests.algorithms.by_hand import BOX, check, mean, policy_at, prepared, ready, steps
from tests.building import build, collected, metrics_of, quickly, with_adam, world

STUDENT = {"teacher": "teacher", "teacher_observation_key": "privileged", "actor_observation_keys": "own"}
PRIVILEGED = [functools.partial(wrappers.Privileged, indices=[0, 2])]


@pytest.fixture
def teacher():
    """It has recurrent state, and transformers of its own."""
    params = {"EncodingNetwork.lstm_hidden_size": 4, "create_environment.env_kwargs": {"action_space": BOX}}
    params |= {"NormalProjectionNetwork.output_gain": 30, "TrainerConfig.mini_batch_length": 2}
    transformers = [ObservationNormalizer, FrameStacker]
    return quickly(env="tests.worlds:Track", root_dir="teacher", params=params, data_transformer_ctor=transformers)


def test_the_loss_is_the_students_surprise_at_what_the_teacher_does_in_its_episodes(teacher):
    student, experience = prepared(DistillationAlgorithm, BOX, teacher="teacher")
    policy, terms = student.actor(experience.observation)[0], []
    for b in range(2):
        for t in range(9):
            if experience.is_first()[t, b]:
                teacher.reset()
            advice = teacher(experience.observation[t, b])
            terms += [-policy_at(policy, (t, b)).log_prob(advice)] * ((t, b) in steps(experience))
    assert not isinstance(policy, td.Categorical) and not torch.allclose(experience.action, experience.rollout_info)
    check(student, ready(student, experience), {"loss": (mean(terms), student)})


@pytest.mark.parametrize("share", [0.0, 0.3, 1.0])
def test_the_teacher_acts_for_its_share_of_the_steps(teacher, share):
    env = world("Track", 300, {"action_space": BOX}, gym_env_wrappers=PRIVILEGED)
    experience = collected(
        build(with_adam(DistillationAlgorithm, teacher_share=share, **STUDENT), env), 1, False
    ).experience
    assert (experience.action == experience.rollout_info).all(-1).float().mean() == pytest.approx(share, abs=0.07)


def test_a_student_resumes_and_then_plays_with_neither_its_teacher_nor_the_privileged_entries(teacher):
    params = {f"DistillationAlgorithm.{name}": value for name, value in STUDENT.items()}
    params |= {"Privileged.indices": [0, 2], "create_environment.env_kwargs": {"action_space": BOX}}
    for iterations in (2, 3):
        options = {"initial_collect_steps": 0, "params": params, "num_iterations": iterations}
        student = quickly("distill_hopper", "tests.worlds:Track", **options)
    assert metrics_of()[-1]["iteration"] == 3
    shutil.rmtree("teacher")
    assert_close(alf_lite.load("run")({"own": np.ones(2)}), student({"own": np.ones(2)}))
    assert play.main(["--root_dir=run", "--norender"]) == 0


@pytest.mark.parametrize(
    ("options", "env", "message"),
    [
        ({"teacher": "teachr"}, {"action_space": BOX}, "teachr holds no run.*teacher"),
        ({"teacher_observation_key": "priviledged"}, {"action_space": BOX}, "lacks. Did you mean 'privileged'"),
        ({"teacher_observation_key": "own"}, {"action_space": BOX}, "teacher was trained on the observation"),
        ({}, {"action_space": spaces.Box(-1, 1, (2,))}, "teacher was trained on the action"),
        ({}, {}, "teacher was trained on the action"),
    ],
)
def test_a_teacher_that_does_not_fit_is_refused(teacher, options, env, message):
    env = create_environment("tests.worlds:Track", env_kwargs=env, gym_env_wrappers=PRIVILEGED)
    with pytest.raises(UserError, match=message):
        build(with_adam(DistillationAlgorithm, **STUDENT | options), env).train_iter()


def test_a_discrete_teacher_serves_on_observations_with_other_bounds_but_under_no_key_of_a_vector():
    quickly(env="tests.worlds:Track", root_dir="teacher")
    wider = functools.partial(gym.wrappers.TransformObservation, func=abs, observation_space=spaces.Box(0, 9, (3,)))
    student = build(with_adam(DistillationAlgorithm, teacher="teacher"), world("Track", gym_env_wrappers=[wider]))
    assert collected(student, 1, False).experience.rollout_info.dtype == torch.int64
    with pytest.raises(UserError, match="which the observation lacks"):
        build(
            with_adam(DistillationAlgorithm, teacher="teacher", teacher_observation_key="all"), world("Track")
        ).train_iter()
