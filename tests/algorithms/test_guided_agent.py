"""``train(dataset=...)`` and ``train(env=..., demonstrations=...)``, with no conf."""

from pathlib import Path

import numpy as np
import pytest
import torch

import alf_lite
from alf_lite import UserError
from alf_lite.bin import command
from alf_lite.training.loop import loop_of
from tests.building import metrics_of
from tests.worlds import Aim, Bandit, Mixed

SMALL = {"DefaultAgent.fc_layer_params": (32,), "TrainerConfig.mini_batch_size": 32, "AdamW.lr": 0.01}


def train(params=(), **options):
    options = {"root_dir": "run", "seed": 0, "device": "cpu", "show_progress": False, "num_checkpoints": 1, **options}
    return alf_lite.train(params=SMALL | dict(params), **options)


class Unpaid(Mixed):
    def step(self, action):
        return np.ones(1, np.float32), 0.0, True, False, {}


def test_of_two_ways_it_copies_the_commoner_and_not_their_mean_even_without_rewards():
    def controller(seen):
        return {"aim": [12.0], "gear": 1} if np.random.rand() < 0.7 else {"aim": [19.0], "gear": 0}

    alf_lite.record(controller, Unpaid, "demos", 60)
    action = train(dataset="demos", num_iterations=3)([1.0])
    assert action["aim"][0] == pytest.approx(12, abs=0.3) and action["gear"] == 1


def test_it_improves_on_noisy_data_but_stays_near_them():
    alf_lite.record(lambda seen: np.random.normal([14], 1), Aim, "demos", 100)
    aim = train({"GuidedAgent.initial_temperature": 1.0}, dataset="demos", num_iterations=5)([1.0])[0]
    assert 14.3 < aim < 15.5


def test_it_takes_the_best_choice_only_among_those_that_were_recorded():
    alf_lite.record(lambda arm: np.random.choice([0, 1]), Bandit, "demos", 90)
    policy = train(dataset="demos", num_iterations=2)
    assert (policy(0), policy(1)) == (0, 1) and policy(2) != 2


def test_statistics_come_from_the_data_and_not_from_the_stand_in_for_an_environment():
    alf_lite.record(lambda seen: [15.0], Aim, "demos", 5)
    policy = train(dataset="demos", num_iterations=2, num_updates_per_train_iter=1)
    moments = policy.algorithm.encoder.vectors.normalizer.moments[0]
    assert (moments.count.item(), moments.mean.item()) == pytest.approx((10, 1), abs=1e-3)


def test_it_acts_as_shown_from_its_first_step_resumes_and_keeps_its_successes():
    alf_lite.record(lambda arm: arm, Bandit, "demos", 30)
    options = {"env": Bandit, "demonstrations": "demos", "demonstration_updates": 64, "summary_interval": 1}
    train(num_env_steps=64, **options)
    lines = metrics_of()
    assert [line["env_steps"] for line in lines] == [0] * 8 + [32, 64] and lines[8]["return"] > 0.85
    source = loop_of(train(num_env_steps=128, **options).algorithm).source
    assert [line["env_steps"] for line in metrics_of()[10:]] == [96, 128] and metrics_of()[-1]["successes"] > 100
    assert torch.unique(source.sample().batch_info.env_ids.clamp(max=0), return_counts=True)[1].tolist() == [8, 8, 16]
    assert "@GuidedAgent" in Path("run/choices.gin").read_text() and alf_lite.load("run")(2) == 2


@pytest.mark.slow
@pytest.mark.compiles
def test_it_leaves_a_poor_teacher_behind_when_compiled():
    alf_lite.record(lambda seen: {"aim": [15.5], "gear": 0}, Mixed, "demos", 10)
    policy = train(env=Mixed, demonstrations="demos", demonstration_updates=200, num_env_steps=4000, compile=True)
    assert alf_lite.evaluate(policy, Mixed, 1).mean > 1.9 and loop_of(policy.algorithm).learner.compiled.runs > 500


def test_the_command_needs_only_the_dataset():
    alf_lite.record(lambda arm: arm, Bandit, "demos", 5)
    short = [f"--conf_param=TrainerConfig.{name}=1" for name in ("num_iterations", "num_updates_per_train_iter")]
    assert command.main(["train", "--dataset=demos", "--root_dir=run", *short]) == 0
    assert metrics_of()[-1]["extra/cloning_loss"] > 0


def test_what_would_be_ignored_is_refused():
    alf_lite.record(lambda arm: arm, Bandit, "demos", 5)
    with pytest.raises(UserError, match="takes no environment steps"):
        train(dataset="demos", num_env_steps=500)
    with pytest.raises(UserError, match="cannot have memory"):
        train({"GuidedAgent.memory": True}, dataset="demos")
    with pytest.raises(UserError, match=r"demonstration_updates needs TrainerConfig\.demonstrations"):
        train(env=Bandit, demonstration_updates=10)
