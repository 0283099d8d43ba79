"""A user's own batch gets its actions within their bounds."""

import torch

from alf_lite import AlgStep, BoundedTensorSpec, TimeStep
from tests.building import Spy, trained
from tests.training.test_loop import Foreign


class Echo(Foreign):
    def __init__(self):
        super().__init__()
        self.actions = []

    def action_spec(self):
        return BoundedTensorSpec((2,), "float32", [-0.5, 0], [0.5, 4])

    def reset(self):
        return self._step(0, torch.zeros(3, 2))

    def step(self, action):
        self.actions.append(action)
        return self._step(1, action)

    def _step(self, kind, action):
        step_type = torch.full((3,), kind, dtype=torch.int32)
        return TimeStep(step_type, torch.zeros(3), torch.ones(3), self.observation, action, torch.arange(3))


class Pushing(Spy):
    def rollout_step(self, time_step, state):
        return AlgStep(torch.full((3, 2), 2.0), state)


def test_the_environment_gets_the_clipped_action_and_the_policy_sees_its_own():
    pushing = trained(Pushing, env := Echo(), 1, unroll_length=2)
    assert [each.tolist() for each in env.actions] == [[[0.5, 2]] * 3] * 2
    assert pushing.batches[0].prev_action[:, 0].tolist() == [[0, 0], [2, 2], [2, 2]]
