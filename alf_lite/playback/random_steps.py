"""``RandomSteps``: stands in for a run's environment, from its stored specs."""

import torch

from alf_lite.data import nest, specs
from alf_lite.data.nest import Nest
from alf_lite.data.steps import StepType, TimeStep
from alf_lite.storage.stored_specs import StoredSpecs


class RandomSteps(StoredSpecs):
    """Random observations to check an export on, for a run whose environment cannot be made again."""

    _EPISODE_LENGTH = 20

    def reset(self) -> TimeStep:
        self._count = -1
        return self.step(specs.zeros(self.action, (1,)))

    def step(self, action: Nest) -> TimeStep:
        self._count = (self._count + 1) % self._EPISODE_LENGTH
        kind = (
            StepType.LAST
            if self._count == self._EPISODE_LENGTH - 1
            else StepType.MID
            if self._count
            else StepType.FIRST
        )
        observation, reward = nest.map_structure(lambda spec: spec.sample((1,)), (self.observation, self.reward))
        step_type, env_id = torch.tensor([[kind], [0]], dtype=torch.int32)
        return TimeStep(step_type, reward, torch.ones(1), observation, action, env_id)
