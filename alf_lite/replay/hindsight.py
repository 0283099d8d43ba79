"""``Hindsight``: replay a step as if a goal that was reached later had been the aim (HER)."""

from typing import Annotated, Protocol

import torch
from torch import Tensor

from alf_lite.checks.errors import UserError
from alf_lite.checks.ranges import Share, one_of
from alf_lite.data.steps import Experience, StepType
from alf_lite.ops.choosing import where
from alf_lite.replay.buffer import ReplayBuffer
from alf_lite.settings.declaring import configurable

_SEARCH_WIDTH = 64


class GoalJudge(Protocol):
    def judge_goals(self, achieved: Tensor, desired: Tensor) -> tuple[Tensor, Tensor]:
        """The reward of each ``[N, ...]`` pair, and whether it ends the episode."""


@configurable
class Hindsight:
    """Relabels a share of the sampled windows: their goal, rewards and terminations.

    Args:
        strategy: ``future`` takes the goal achieved on a random later step of the episode, ``final``
            on its last stored step.
        proportion: the share of windows that is relabelled.
        achieved_goal_field, desired_goal_field: keys of the dict observation.
    """

    def __init__(
        self,
        strategy: Annotated[str, one_of("future", "final")] = "future",
        proportion: Share = 0.8,
        achieved_goal_field: str = "achieved_goal",
        desired_goal_field: str = "desired_goal",
    ) -> None:
        self.strategy, self.proportion = strategy, proportion
        self.achieved_goal_field, self.desired_goal_field = achieved_goal_field, desired_goal_field
        self._achieved, self._desired = achieved_goal_field, desired_goal_field

    def check(self, observation_spec: object, env: object) -> None:
        if not (isinstance(observation_spec, dict) and {self._achieved, self._desired} <= observation_spec.keys()):
            raise UserError(f"hindsight needs a dict observation with {self._achieved!r} and {self._desired!r}.")
        if not hasattr(env, "judge_goals"):
            raise UserError("hindsight needs an environment with judge_goals(achieved, desired).")

    def relabel(self, batch: Experience, buffer: ReplayBuffer, judge: GoalJudge, anchor: int) -> Experience:
        """Relabel the episode that passes through row ``anchor`` of each window of ``batch``."""
        env_ids = batch.batch_info.env_ids
        start = batch.batch_info.positions + anchor - buffer.history
        goal_position = _episode_ends(buffer, start, env_ids)
        if self.strategy == "future":
            goal_position = (
                goal_position - (torch.rand(len(start), device=start.device) * (goal_position - start)).long()
            )
        goal = buffer.stored.observation[self._achieved][buffer.slots(goal_position, env_ids)]

        episode = batch.is_first().cumsum(0)
        chosen = (episode == episode[anchor]) & (torch.rand(len(start), device=start.device) < self.proportion)
        achieved, desired = batch.observation[self._achieved], batch.observation[self._desired]
        relabelled = where(chosen, goal[None].expand_as(desired), desired)
        verdicts = judge.judge_goals(
            torch.cat([achieved, achieved]).flatten(0, 1), torch.cat([relabelled, desired]).flatten(0, 1)
        )
        (reward, _), (ends_now, ended_by_goal) = (verdict.unflatten(0, (2, *chosen.shape)) for verdict in verdicts)
        # An episode that ended by reaching its old goal is now only cut off there.
        discount = torch.where(ends_now, 0.0, torch.where(ended_by_goal & batch.is_last(), 1.0, batch.discount))
        earned = chosen & ~batch.is_first()
        return batch._replace(
            observation={**batch.observation, self._desired: relabelled},
            reward=where(earned, reward, batch.reward),
            discount=torch.where(earned, discount, batch.discount),
        )


def _episode_ends(buffer: ReplayBuffer, positions: Tensor, env_ids: Tensor) -> Tensor:
    """The first LAST at or after each position, or the newest row. Each pass looks twice as far."""
    ends, newest, width = positions.clone(), buffer.position - 1, _SEARCH_WIDTH
    searching = torch.arange(len(ends), device=ends.device)
    while len(searching):
        ahead = (ends[searching, None] + torch.arange(width, device=ends.device)).clamp(max=newest)
        stops = (buffer.stored.step_type[buffer.slots(ahead, env_ids[searching, None])] == StepType.LAST) | (
            ahead == newest
        )
        found, offset = stops.max(1)
        ends[searching] += torch.where(found, offset, width)
        searching, width = searching[~found], 2 * width
    return ends
