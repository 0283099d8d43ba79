"""``RandomSteps``: stands in for a run's environment, from its specs."""

import torch

from alf_lite.data import nest, specs
from alf_lite.data.nest import Nest
from alf_lite.data.steps import StepType, TimeStep
from alf_lite.storage.stored_specs import StoredSpecs


class RandomSteps(StoredSpecs):
    """Random observations to check an export on, where the run's environment is not at hand."""

    _EPISODE_LENGTH = 20

    def reset(self) -> TimeStep:
        self._count = -1
        return self.step(specs.zeros(self.action, (self.batch_size,)))

    def step(self, action: Nest) -> TimeStep:
        self._count, size = (self._count + 1) % self._EPISODE_LENGTH, (self.batch_size,)
        kind = {0: StepType.FIRST, self._EPISODE_LENGTH - 1: StepType.LAST}.get(self._count, StepType.MID)
        observation, reward = nest.map_structure(lambda spec: spec.sample(size), (self.observation, self.reward))
        step_type, env_id = torch.full(size, kind, dtype=torch.int32), torch.arange(*size, dtype=torch.int32)
        return TimeStep(step_type, reward * bool(self._count), torch.ones(size), observation, action, env_id)
