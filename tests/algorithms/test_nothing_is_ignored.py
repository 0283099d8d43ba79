"""A loss, setting or hook that would have no effect is refused."""

import functools

import pytest
import torch
from torch.testing import assert_close

from alf_lite import UserError, algorithms
from alf_lite.environments import create_environment
from alf_lite.sources.choosing import SOURCES
from tests import worlds
from tests.algorithms.test_conformance import ALGORITHMS, OFF_POLICY
from tests.algorithms.test_self_play import Counting, game
from tests.building import OffPolicySpy, Spy, build, quickly, trained, with_adam, world


def test_a_further_loss_where_every_parameter_has_its_own():
    class Penalised(algorithms.SacAlgorithm):
        def calc_loss(self, experience, train_info):
            return super().calc_loss(experience, train_info)._replace(scalar_loss=train_info.q.mean())

    with pytest.raises(UserError, match=r"'scalar_loss', which would train nothing.*'actor', 'alpha', 'critic'"):
        trained(with_adam(Penalised), world("Aim", 16), 9, **OFF_POLICY)


@pytest.mark.parametrize(
    ("inner", "message"),
    [
        (algorithms.ArsAlgorithm, "complete_episodes"),
        (algorithms.BehaviorCloningAlgorithm, "needs TrainerConfig.demonstrations"),
    ],
)
def test_what_an_algorithm_lacks_alone_or_inside_another(inner, message):
    with pytest.raises(UserError, match=message):
        trained(with_adam(inner), world("Aim", 2), 1)
    with pytest.raises(UserError, match=message):
        trained(with_adam(algorithms.Agent, rl_algorithm_cls=inner), world("Aim", 2), 1)


@pytest.mark.parametrize("name", ["sac", "td3", "tdmpc2"])
def test_a_wrappers_optimizer_trains_each_part_of_its_child_as_the_childs_own_would(name):
    def weights(ctor):
        torch.manual_seed(0)
        return trained(ctor, world("Aim", 16), 9, **case.config).inner.state_dict()

    case = ALGORITHMS[name]
    outside = weights(with_adam(algorithms.Agent, rl_algorithm_cls=case.ctor))
    assert_close(outside, weights(functools.partial(algorithms.Agent, rl_algorithm_cls=with_adam(case.ctor))))
    with pytest.raises(UserError, match=r"no optimizer for its (actor|critic). Pass \1_optimizer= or optimizer="):
        weights(functools.partial(algorithms.Agent, rl_algorithm_cls=case.ctor))


def test_demonstrations_that_would_fill_no_sequence():
    quickly(env="tests.worlds:Aim", root_dir="data", save_trajectories=True, num_iterations=1)
    with pytest.raises(UserError, match="leaves no sequence of a batch of 2"):
        trained(OffPolicySpy, world("Aim", 2), 1, batch_source="replay", demonstrations="data/trajectories")


def test_a_built_in_source_is_checked_though_it_is_named_by_its_class():
    with pytest.raises(UserError, match="priority_replay needs batches from 'replay', not 'epochs'"):
        trained(OffPolicySpy, world("Aim", 2), 1, batch_source=SOURCES["epochs"], priority_replay=True)


def test_self_play_calls_after_train_iter_and_refuses_a_loss_of_its_own():
    class Watching(algorithms.SelfPlayAlgorithm):
        calls = 0

        def after_train_iter(self, experience, train_info):
            self.calls += 1

    class WithLoss(Watching):
        def calc_loss(self, experience, train_info): ...

    assert trained(functools.partial(Watching, policy_ctor=Counting), game(), 2).calls == 2
    with pytest.raises(UserError, match=r"WithLoss.calc_loss would never be called"):
        build(functools.partial(WithLoss, policy_ctor=Counting), game())


def test_an_info_key_that_no_episode_ends_with_gets_one_warning(caplog):
    class Rare(worlds.Bandit):
        def step(self, action):
            return *super().step(action)[:4], {"rare": 0} if self.arm == 0 else {}

    trained(Spy, create_environment(Rare, 4, num_workers=0, seed=0, info_keys=["rare", "rrae"]), 5)
    assert caplog.text.count("episodes had 'rrae' in the info") == 1 and "'rare'" not in caplog.text
