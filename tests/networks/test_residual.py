import functools

import pytest
import torch
from torch.testing import assert_close

from alf_lite import BoundedTensorSpec, TensorSpec, TimeStep, UserError
from alf_lite.networks import ActorDistributionNetwork, ActorNetwork, ResidualActor
from alf_lite.transformers import JointSprings

ACTION = BoundedTensorSpec((2,), minimum=-1, maximum=1)
SPRINGS = functools.partial(JointSprings, TensorSpec((5,)), [1, 3], [2, 4], [0.5, 0], stiffness=2, damping=0.1)


def test_the_actor_adds_the_springs_torques_to_its_own():
    springs, seen = SPRINGS(), torch.tensor([[9, 0.25, 1, -1, -3]])
    observation = springs.transform(TimeStep(observation=seen)).observation
    actor = ResidualActor(springs.transformed_observation_spec, ACTION, ActorDistributionNetwork)
    own, whole = actor.network(seen)[0], actor(observation)[0]
    assert_close(whole.mean - own.mean, torch.tensor([[2 * 0.25 - 0.1, 2 * 1 + 0.3]]))
    assert whole.stddev.equal(own.stddev) and observation["observation"] is seen


def test_what_does_not_fit_is_refused():
    with pytest.raises(UserError, match="as many positions, speeds and rest"):
        JointSprings(TensorSpec((4,)), [1, 3], [2, 4], [0, 0])
    with pytest.raises(UserError, match="'base_action' that is shaped like the action"):
        ResidualActor(TensorSpec((5,)), ACTION)
    actor = ResidualActor(SPRINGS().transformed_observation_spec, ACTION, ActorNetwork)
    with pytest.raises(UserError, match="a plain Gaussian"):
        actor({"observation": torch.zeros(1, 5), "base_action": torch.zeros(1, 2)})
