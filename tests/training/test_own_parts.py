"""The parts of the loop that a user may replace: the unroll, the iteration and the source of batches."""

import functools

import pytest
import torch

import alf_lite
from alf_lite import Experience, UserError, transformers
from alf_lite.ops import tensors
from alf_lite.sources import BatchSource
from tests.building import REPLAY, OffPolicySpy, Spy, metrics_of, quickly, trained, world
from tests.worlds import Bandit, Counter


class PaysTen(Spy):
    def unroll(self, unroll_length):
        experience = super().unroll(unroll_length)
        return experience._replace(reward=torch.full_like(experience.reward, 10))


@pytest.mark.parametrize(("on_policy", "config"), [(True, {}), (False, {}), (False, REPLAY)])
def test_training_uses_what_an_override_of_unroll_returns(on_policy, config):
    spy = trained(functools.partial(PaysTen, on_policy=on_policy), world("Counter", 2), 2, **config)
    assert {value for batch in spy.batches for value in batch.reward.flatten().tolist()} == {10}
    assert spy.train_iter() == 12


def test_a_change_that_replay_would_lose_is_refused():
    scaling = functools.partial(transformers.RewardScaling, scale=2)
    with pytest.raises(UserError, match=r"PaysTen\.unroll changed the transformed reward"):
        trained(
            functools.partial(PaysTen, on_policy=False), world("Counter"), 1, data_transformer_ctor=scaling, **REPLAY
        )


def test_an_unroll_written_from_scratch_is_trained_on_and_counted():
    class ByHand(Spy):
        def unroll(self, unroll_length):
            rows = []
            for _ in range(unroll_length):
                step = self.env.current_time_step()
                rows.append(Experience(*step[:6], action=self.rollout_step(step, ()).output))
                self.env.step(rows[-1].action)
            return tensors.stack(rows)

    spy = quickly(ByHand, Counter, num_iterations=1).algorithm
    assert sorted(set(spy.transitions())) == [(0, 1, 1), (1, 2, 1), (2, 3, 1)]
    assert (metrics_of()[-1]["env_steps"], metrics_of()[-1]["episode_length"]) == (6, 3)


def test_the_trainer_calls_overrides_of_train_iter_and_train_on():
    class Twice(Spy):
        iterations = 0

        def train_iter(self):
            self.iterations += 1
            return super().train_iter()

        def train_on(self, unroll):
            if self.iterations > 1:
                super().train_on(unroll)

    spy = quickly(Twice, Counter, num_iterations=3).algorithm
    assert (spy.iterations, len(spy.batches)) == (3, 2)


class Newest(BatchSource):
    """Hands out each unroll twice, and counts the feedback."""

    keeps_steps = True
    updates = 0

    def batches(self):
        return [self.unroll.experience] * 2

    def feedback(self, batch, loss_info):
        self.updates += len(loss_info.priority)

    def statistics(self):
        return {"updates": self.updates}

    def state_dict(self):
        return {"updates": self.updates}

    def load_state_dict(self, state):
        self.updates = state["updates"]


def test_a_users_source_gives_batches_gets_feedback_reports_and_resumes():
    quickly(OffPolicySpy, Counter, batch_source=Newest)
    alf_lite.train(None, root_dir="run", num_iterations=3)
    assert [line["updates"] for line in metrics_of()] == [4, 6]


def test_an_algorithm_may_name_its_own_source():
    class Own(Spy):
        def batch_sources(self):
            return (Newest,)

    assert len(trained(functools.partial(Own, on_policy=False), world("Counter"), 1).batches) == 2


def test_a_dataset_is_learned_with_no_environment_step(monkeypatch):
    quickly(root_dir="data", save_trajectories=True, params={"Adam.lr": 0.0})
    monkeypatch.setattr(Bandit, "step", None)
    options = {"dataset": "data/trajectories", "num_iterations": 100, "num_env_steps": 0}
    policy = quickly("dqn", data_transformer_ctor=transformers.ObservationNormalizer, **options)
    assert policy([0, 1, 2]).tolist() == [0, 1, 2]
    assert (metrics_of()[-1]["env_steps"], metrics_of()[-1]["iteration"]) == (0, 100)


def test_a_dataset_fits_the_normaliser_once_before_the_first_update():
    quickly(env=Counter, root_dir="data", save_trajectories=True)
    options = {"dataset": "data/trajectories", "data_transformer_ctor": transformers.ObservationNormalizer, **REPLAY}
    spy = trained(OffPolicySpy, world("Counter"), 1, **options)
    fitted = {name: value.clone() for name, value in spy.state_dict().items()}
    seen = spy.batches[0].observation.unique()
    assert len(seen) == 4 and seen.min() < 0 < seen.max()
    spy.train_iter()
    torch.testing.assert_close(spy.state_dict(), fitted)


def test_an_on_policy_algorithm_refuses_a_dataset():
    with pytest.raises(UserError, match="Spy learns from 'unroll', but TrainerConfig asks for 'dataset'"):
        quickly(Spy, dataset="data")
