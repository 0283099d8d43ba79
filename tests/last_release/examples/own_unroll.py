"""An ``unroll`` written from public parts, as in ALF. This one keeps each action for two steps."""

import gin
import torch

from alf_lite import common, nest
from alf_lite.algorithms import DqnAlgorithm
from alf_lite.data_structures import Experience, make_experience


@gin.configurable
class StickyDqn(DqnAlgorithm):
    current = None

    def unroll(self, unroll_length: int) -> Experience:
        size = self.env.batch_size
        initial = self.get_initial_transform_state(size), self.get_initial_rollout_state(size)
        time_step, states = self.current or (common.get_initial_time_step(self.env), initial)
        rows = []
        for index in range(unroll_length):
            transform_state, state = common.reset_state_if_necessary(states, initial, time_step.is_first())
            seen, transform_state = self.transform_timestep(time_step, transform_state)
            alg_step = self.rollout_step(seen, state)
            if index % 2:
                action = torch.where(time_step.is_first(), alg_step.output, time_step.prev_action)
                alg_step = alg_step._replace(output=action)
            self.observe_for_metrics(time_step)
            self.observe_for_replay(make_experience(time_step, alg_step, state))
            rows.append(make_experience(seen, alg_step, state))
            time_step, states = self.env.step(common.detach(alg_step.output)), (transform_state, alg_step.state)
        self.current = time_step, common.detach(states)
        return nest.stack_nests(rows)
