"""``Hindsight``: replay a step as if a goal that was reached later had been the aim (HER)."""

import math
from typing import Annotated, Protocol

import torch
from torch import Tensor

from alf_lite.config.arguments import Share, configurable, one_of
from alf_lite.data_structures import Experience, StepType
from alf_lite.errors import UserError
from alf_lite.ops.sequences import episode_starts
from alf_lite.ops.tensors import where
from alf_lite.replay.buffer import ReplayBuffer

_SEARCH_WIDTH = 64
_COMPARED_BATCHES = 100
_TOLERANCE = 1e-3


class GoalJudge(Protocol):
    def judge_goals(self, achieved: Tensor, desired: Tensor) -> tuple[Tensor, Tensor]:
        """The reward of each ``[N, ...]`` pair, and whether it ends the episode."""


@configurable
class Hindsight:
    """Relabels a share of the sampled sequences: their goal, rewards and terminations.

    Args:
        strategy: ``future`` takes the goal achieved on a random step of the episode after the trained ones, and
            ``final`` on its last stored step.
        proportion: the share that is relabelled. Each episode in a sequence has its own chance and its own goal.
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
        self._comparisons_left = _COMPARED_BATCHES
        self._least_judged, self._most_judged = math.inf, -math.inf

    def check(self, observation_spec: object, env: object) -> None:
        achieved, desired = self.achieved_goal_field, self.desired_goal_field
        if not (isinstance(observation_spec, dict) and {achieved, desired} <= observation_spec.keys()):
            raise UserError(f"hindsight needs a dict observation with {achieved!r} and {desired!r}.")
        if not hasattr(env, "judge_goals"):
            raise UserError("hindsight needs an environment with judge_goals(achieved, desired).")

    def relabel(self, batch: Experience, buffer: ReplayBuffer, judge: GoalJudge, anchor: int) -> Experience:
        """Relabel the episodes that pass through each sequence's trained steps, the first of which is ``anchor``."""
        chosen, goal = self._new_goals(batch, buffer, anchor)
        achieved, desired = batch.observation[self.achieved_goal_field], batch.observation[self.desired_goal_field]
        relabelled = where(chosen, goal, desired)
        pairs = torch.cat([achieved, achieved]).flatten(0, 1), torch.cat([relabelled, desired]).flatten(0, 1)
        verdicts = judge.judge_goals(*pairs)
        rewards, (ends_now, ended_by_goal) = (each.unflatten(0, (2, *chosen.shape)) for each in verdicts)
        self._compare_with_stored(batch, rewards, ended_by_goal)
        # An episode that ended by reaching its old goal is now only truncated there.
        discount = torch.where(ends_now, 0.0, torch.where(ended_by_goal & batch.is_last(), 1.0, batch.discount))
        earned = chosen & ~batch.is_first()
        # Nothing follows the step that reaches the new goal, until the next episode starts.
        times = torch.arange(len(chosen), device=chosen.device)[:, None]
        reached_at = torch.where(earned & ends_now & (times >= anchor), times, -1).cummax(0).values
        is_over = reached_at >= episode_starts(batch.is_first())
        return batch._replace(
            step_type=batch.step_type.masked_fill(is_over, StepType.LAST),
            observation={**batch.observation, self.desired_goal_field: relabelled},
            reward=where(earned, rewards[0], batch.reward),
            discount=torch.where(earned, discount, batch.discount),
        )

    def _new_goals(self, batch: Experience, buffer: ReplayBuffer, anchor: int) -> tuple[Tensor, Tensor]:
        """For each step, whether it is relabelled, and with which goal."""
        length, (env_ids, starts, _) = buffer.trained.stop - buffer.trained.start, batch.batch_info
        offsets = torch.arange(len(batch.step_type), device=starts.device)
        episode = batch.is_first().cumsum(0)
        own = episode[anchor : anchor + length] - episode[anchor]

        def draw_for_each_episode() -> Tensor:
            return torch.rand(own.shape, device=starts.device).gather(0, own)

        first = starts + anchor - buffer.history
        positions = first + offsets[:length, None]
        ends = _episode_ends(buffer, positions.flatten(), env_ids.repeat(length)).view_as(positions)
        if self.strategy == "future":
            ends = ends - (draw_for_each_episode() * (ends - (first + length) + 1).clamp(min=0)).long()
        goal = buffer.stored.observation[self.achieved_goal_field][buffer.slots(ends, env_ids)]
        chosen = draw_for_each_episode() < self.proportion
        # A step before or after the trained ones follows the nearest of those, if it is of the same episode.
        nearest = (offsets - anchor).clamp(0, length - 1)
        return chosen[nearest] & (episode == episode[anchor + nearest]), goal[nearest]

    def _compare_with_stored(self, batch: Experience, rewards: Tensor, ended: Tensor) -> None:
        """For the goals that were really set, the judge must say what the environment said.

        ``rewards`` are the judge's, for the new goals and for those. Rounding at the edge of a goal can turn one of
        its rewards into another, so a few may differ. It cannot give one that lies beyond them all.
        """
        self._least_judged = min(self._least_judged, float(rewards.min()))
        self._most_judged = max(self._most_judged, float(rewards.max()))
        judged, paid = (each.reshape(*ended.shape, -1) for each in (rewards[1], batch.reward))
        differs = ~batch.is_first() & ~torch.isclose(judged, paid, rtol=_TOLERANCE, atol=_TOLERANCE).all(-1)
        # What follows a LAST is no transition, even where cutting its episode off has made it a LAST too.
        is_beyond = ((paid < self._least_judged) | (paid > self._most_judged)).any(-1)[1:] & ~batch.is_last()[:-1]
        wrong = differs | (ended & batch.is_mid())
        is_common = self._comparisons_left > 0 and wrong.sum() > max(2, 0.02 * wrong.numel())
        self._comparisons_left -= 1
        if differs.any() and (is_common or (differs[1:] & is_beyond).any()):
            raise UserError(
                f"hindsight would train on rewards that the task does not pay: compute_reward gives "
                f"{judged[differs][0].squeeze().tolist()} for a step that paid {paid[differs][0].squeeze().tolist()}. "
                "Give the wrapper that changes goals or rewards its own compute_reward, or leave hindsight out."
            )
        if is_common:
            raise UserError(
                "hindsight would end episodes that the task lets go on: compute_terminated is true on steps that did "
                "not end theirs. Give the wrapper that changes goals or endings its own compute_terminated."
            )


def _episode_ends(buffer: ReplayBuffer, positions: Tensor, env_ids: Tensor) -> Tensor:
    """The first LAST at or after each position, or the newest step. Each pass looks twice as far."""
    ends, newest, width = positions.clone(), buffer.position - 1, _SEARCH_WIDTH
    searching = torch.arange(len(ends), device=ends.device)
    while len(searching):
        ahead = (ends[searching, None] + torch.arange(width, device=ends.device)).clamp(max=newest)
        is_last = buffer.stored.step_type[buffer.slots(ahead, env_ids[searching, None])] == StepType.LAST
        found, offset = (is_last | (ahead == newest)).max(1)
        ends[searching] += torch.where(found, offset, width)
        searching, width = searching[~found], 2 * width
    return ends
