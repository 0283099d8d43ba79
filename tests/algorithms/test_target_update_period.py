"""Target networks move on every ``target_update_period``-th update, whatever the actor's own pace."""

import pytest
from torch.testing import assert_close

from alf_lite import UserError, algorithms, networks
from alf_lite.training.loop import loop_of
from tests.algorithms.by_hand import BOX, TD, flat, prepared, ready
from tests.building import build, with_adam, world


@pytest.mark.parametrize(
    ("name", "actor_moves"),
    [("Sac", "123456"), ("Tqc", "123456"), ("Iql", "123456"), ("Ddpg", "123456"), ("Td3", "246"), ("Td3Bc", "246")],
)
def test_targets_move_tau_of_the_way_on_every_third_update(name, actor_moves):
    algorithm, rows = prepared(getattr(algorithms, f"{name}Algorithm"), BOX, target_update_period=3, **TD)
    batch = ready(algorithm, rows)
    children = dict(algorithm.named_children())
    sources = {
        target: children[key.removeprefix("target_")]
        for key, target in children.items()
        if isinstance(target, networks.TargetNetwork)
    }
    assert sources
    for update in "123456":
        before = {each: flat(each.parameters()) for each in (*sources, algorithm.actor)}
        loop_of(algorithm).learner.learn(batch)
        share = 0.3 * (update in "36")
        for target, source in sources.items():
            assert_close(flat(target.parameters()), (1 - share) * before[target] + share * flat(source.parameters()))
        assert flat(algorithm.actor.parameters()).equal(before[algorithm.actor]) == (update not in actor_moves)


def test_crossq_refuses_it():
    with pytest.raises(UserError, match="target_update_period would have no effect"):
        build(with_adam(algorithms.CrossQAlgorithm, target_update_period=2), world("Aim"))
