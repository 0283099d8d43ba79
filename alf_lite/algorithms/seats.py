"""A game of turns, seen as single-agent episodes: while it is played, and when it is over."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from alf_lite.checks.errors import UserError
from alf_lite.data import nest, specs
from alf_lite.data.nest import Nest
from alf_lite.data.specs import TensorSpec
from alf_lite.data.steps import StepType, TimeStep
from alf_lite.environments.turns import is_game_of_turns
from alf_lite.ops import tensors
from alf_lite.ops.choosing import where
from alf_lite.ops.sequences import episode_ends_within


class SeatState(NamedTuple):
    """``[B, seats]``: whether a seat has moved, its last action, and its reward since. ``[B]``: who moved last."""

    started: Tensor
    action: Nest
    earned: Tensor
    mover: Tensor


class Seats:
    """The specs of one player, and the steps of each seat. Column ``b * count + i`` is seat ``i`` of game ``b``.

    Each player has a seat, whose step goes from one of its moves to its next and holds all that it earned in between.
    With ``is_shared``, two players share one seat, whose discount is -1 where the turn passes.
    """

    # Finished games are trained on end to end, in one column.
    batch_size = 1

    def __init__(self, env: Any) -> None:
        spec = env.observation_spec()
        if not is_game_of_turns(spec):
            raise UserError(
                "self-play needs a PettingZoo game of turns, such as 'pettingzoo.classic.tictactoe_v3:env'."
            )
        self._view_spec, self._action_spec, self.players = spec["views"][0], env.action_spec(), len(spec["views"])
        self.gym_spaces = getattr(env, "gym_spaces", None) and (env.gym_spaces[0]["views"][0], env.gym_spaces[1])
        self.is_shared = False

    @property
    def count(self) -> int:
        return 1 if self.is_shared else self.players

    def observation_spec(self) -> Nest:
        return self._view_spec

    def action_spec(self) -> Nest:
        return self._action_spec

    def reward_spec(self) -> TensorSpec:
        return TensorSpec(())

    def initial_state(self, games: int, device: torch.device) -> SeatState:
        started, earned = TensorSpec((self.count,), torch.bool), TensorSpec((self.count,))
        state = specs.zeros(SeatState(started, (), earned, TensorSpec((), torch.int64)), (games,), device)  # type: ignore[arg-type]
        return state._replace(action=specs.zeros(self._action_spec, (games, self.count), device))

    def steps(self, game: TimeStep, state: SeatState) -> TimeStep:
        """The ``[B * count]`` steps that the seats would see if each were to move now."""
        player, discount = game.observation["player"], game.observation["discount"]
        views = nest.map_structure(lambda *leaves: torch.stack(leaves, 1), *game.observation["views"])
        reward, is_last = game.reward, game.is_last()[:, None]
        if self.is_shared:
            views, reward = at_seat(views, player[:, None]), at_seat(reward, state.mover[:, None])
            discount = (game.discount * torch.where(player == state.mover, 1, -1))[:, None]
        step_type = torch.where(is_last, StepType.LAST, torch.where(state.started, StepType.MID, StepType.FIRST))
        earned, discount = torch.where(state.started, state.earned + reward, 0.0), discount.where(state.started, 1.0)
        fields = step_type.int(), earned, discount, views, state.action, torch.zeros_like(step_type, dtype=torch.int32)
        return TimeStep(*nest.map_structure(lambda leaf: leaf.flatten(0, 1), fields))

    def to_move(self, game: TimeStep) -> Tensor:
        """The ``[B]`` seats."""
        return game.observation["player"] % self.count

    def after(self, game: TimeStep, state: SeatState, steps: TimeStep, moves: Tensor, action: Nest) -> SeatState:
        """The state once the ``[B, count]`` seats that ``moves`` marks have taken the ``[B]`` action."""
        action = where(moves, nest.map_structure(lambda leaf: leaf[:, None], action), state.action)
        earned = steps.reward.view_as(moves).masked_fill(moves, 0)
        return SeatState(state.started | moves, action, earned, game.observation["player"])


def at_seat(values: Nest, seats: Tensor) -> Nest:
    """From ``[B, count, ...]`` leaves, each game's entries at its ``[B]`` or ``[B, 1]`` seats."""
    games = torch.arange(len(seats), device=seats.device).view_as(seats)
    return nest.map_structure(lambda leaf: leaf[games, seats], values)


class OpenGames:
    """Holds the seats' rows until their episodes end."""

    def __init__(self) -> None:
        self._rows: list[tuple[Nest, Tensor, Tensor]] = []

    def finished(self, rows: Nest, is_kept: Tensor, is_last: Tensor) -> Nest | None:
        """Take ``[T, B]`` rows. Returns the kept ones of the episodes that have now ended, end to end as ``[N, 1]``."""
        rows, is_kept, is_last = tensors.concat([*self._rows, (rows, is_kept, is_last)], 0)
        is_over = episode_ends_within(is_last)
        columns, times = (is_kept & is_over).T.nonzero().unbind(1)
        is_open = is_kept & ~is_over
        start = int((is_open.any(1).cumsum(0) == 0).sum())
        self._rows = [tensors.map_tensors(lambda leaf: leaf[start:].clone(), (rows, is_open, is_last))]
        return tensors.map_tensors(lambda leaf: leaf[times, columns][:, None], rows) if len(times) else None
