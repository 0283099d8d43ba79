"""``SelfPlayAlgorithm``: one policy, which is any ``Algorithm``, learns a game of turns against itself and its past."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from alf_lite import nest, specs
from alf_lite.algorithm import Algorithm, run_of
from alf_lite.algorithms.multi_agent.agent_groups import PolicyContainer
from alf_lite.algorithms.on_policy.search import RandomAlgorithm
from alf_lite.config.arguments import Count, Share, Size, configurable
from alf_lite.config.trainer_config import TrainerConfig, changed
from alf_lite.data_structures import STORED_FIELDS, AlgStep, StepType, TimeStep
from alf_lite.environments.base import Environment, SpecsOnly
from alf_lite.environments.suites.pettingzoo_games import is_game_of_turns
from alf_lite.errors import UserError
from alf_lite.nest import Nest
from alf_lite.ops import tensors
from alf_lite.ops.sequences import episode_ends_within
from alf_lite.sources import Unroll
from alf_lite.specs import TensorSpec
from alf_lite.training.building import build_algorithm
from alf_lite.training.loop import loop_of
from alf_lite.training.rollout import PolicyRunner, RolloutStep

_ELO_STEP, _ELO_SCALE = 4.0, 400.0
# The entries of ``counts``: the iterations done, the matches begun, and the present opponent's place in ``ratings``.
_ITERATION, _MATCH, _OPPONENT = range(3)


class PlayerState(NamedTuple):
    """``[B, views]``: whether a player has moved, its last action, and its reward since. ``[B]``: who moved last."""

    started: Tensor
    action: Nest
    earned: Tensor
    mover: Tensor


class PlayerViews(SpecsOnly):
    """The specs of one player, and the steps of each view. Column ``b * count + i`` is view ``i`` of game ``b``.

    Each player has a view, whose step goes from one of its moves to its next and holds all that it earned in between.
    With ``is_shared``, two players share one view, whose discount is -1 where the turn passes.
    """

    def __init__(self, env: Environment) -> None:
        if not is_game_of_turns(spec := env.observation_spec()):
            example = "pettingzoo.classic.tictactoe_v3:env"
            raise UserError(f"self-play needs a PettingZoo game of turns, such as {example!r}.")
        spaces = getattr(env, "gym_spaces", None)
        spaces = spaces and (spaces[0]["views"][0], spaces[1])
        # Finished games are trained on end to end, in one column.
        super().__init__(1, spec["views"][0], env.action_spec(), TensorSpec(()), None, spaces)
        self.players, self.is_shared = len(spec["views"]), False

    @property
    def count(self) -> int:
        return 1 if self.is_shared else self.players

    def initial_state(self, games: int, device: torch.device) -> PlayerState:
        started, earned = TensorSpec((self.count,), torch.bool), TensorSpec((self.count,))
        state = specs.zeros(PlayerState(started, (), earned, TensorSpec((), torch.int64)), (games,), device)  # type: ignore[arg-type]
        return state._replace(action=specs.zeros(self.action_spec(), (games, self.count), device))

    def steps(self, game: TimeStep, state: PlayerState) -> TimeStep:
        """The ``[B * count]`` steps that the views would see if each were to move now."""
        player, discount = game.observation["player"], game.observation["discount"]
        seen = nest.map_structure(lambda *leaves: torch.stack(leaves, 1), *game.observation["views"])
        reward, is_last = game.reward, game.is_last()[:, None]
        if self.is_shared:
            seen, reward = at_view(seen, player[:, None]), at_view(reward, state.mover[:, None])
            discount = (game.discount * torch.where(player == state.mover, 1, -1))[:, None]
        step_type = torch.where(is_last, StepType.LAST, torch.where(state.started, StepType.MID, StepType.FIRST))
        earned, discount = torch.where(state.started, state.earned + reward, 0.0), discount.where(state.started, 1.0)
        fields = step_type.int(), earned, discount, seen, state.action, torch.zeros_like(step_type, dtype=torch.int32)
        return TimeStep(*nest.map_structure(lambda leaf: leaf.flatten(0, 1), fields))

    def to_move(self, game: TimeStep) -> Tensor:
        """The ``[B]`` views."""
        return game.observation["player"] % self.count

    def after(self, game: TimeStep, state: PlayerState, steps: TimeStep, moves: Tensor, action: Nest) -> PlayerState:
        """The state once the ``[B, count]`` views that ``moves`` marks have taken the ``[B]`` action."""
        action = tensors.where(moves, nest.map_structure(lambda leaf: leaf[:, None], action), state.action)
        earned = steps.reward.view_as(moves).masked_fill(moves, 0)
        return PlayerState(state.started | moves, action, earned, game.observation["player"])


def at_view(values: Nest, views: Tensor) -> Nest:
    """From ``[B, count, ...]`` leaves, each game's entries at its ``[B]`` or ``[B, 1]`` views."""
    games = torch.arange(len(views), device=views.device).view_as(views)
    return nest.map_structure(lambda leaf: leaf[games, views], values)


class OpenGames:
    """Holds the players' steps until their episodes end."""

    def __init__(self) -> None:
        self._steps: list[tuple[Nest, Tensor, Tensor]] = []

    def finished(self, steps: Nest, is_kept: Tensor, is_last: Tensor) -> Nest | None:
        """Take ``[T, B]`` steps. Returns the kept ones of the episodes that have now ended, end to end: ``[N, 1]``."""
        steps, is_kept, is_last = tensors.concat([*self._steps, (steps, is_kept, is_last)], 0)
        is_over = episode_ends_within(is_last)
        columns, times = (is_kept & is_over).T.nonzero().unbind(1)
        is_open = is_kept & ~is_over
        start = int((is_open.any(1).cumsum(0) == 0).sum())
        self._steps = [tensors.map_tensors(lambda leaf: leaf[start:].clone(), (steps, is_open, is_last))]
        return tensors.map_tensors(lambda leaf: leaf[times, columns][:, None], steps) if len(times) else None


class SelfPlayState(NamedTuple):
    views: PlayerState
    #: ``[B, views]``: the state of the transformers and of the policy.
    acting: Nest
    #: ``[B]``: the player that the learner is, or -1 if it is all; the match that the game began in; and its rewards.
    side: Tensor
    match: Tensor
    totals: Tensor


class SelfPlayInfo(NamedTuple):
    """``[B, views]`` steps and whether the learner trains on them, and the state with this step's rewards."""

    steps: RolloutStep
    is_kept: Tensor
    state: SelfPlayState


@configurable
class SelfPlayAlgorithm(PolicyContainer):
    """Some games are the learner's against itself. In the others it is one player, and a past opponent is the rest.

    It trains on its own moves of finished games, each with the rewards that it earned until its next move. Games
    against an opponent also move their Elo ratings, on which random play stays at 0. In play, it takes every turn.

    Args:
        observation_spec, action_spec: the specs of one observation and of one action.
        policy_ctor: makes the learner, with the run's batch, replay and transformer settings.
        pool_size: how many past copies are kept. Random play is one more opponent.
        pool_share: the share of games that are against an opponent.
        snapshot_interval: every so many iterations, a copy of the learner replaces the oldest.
        match_length: every so many iterations, a new opponent is drawn.
    """

    general_conf = "self_play"
    traceable = False
    idle_hooks = (*PolicyContainer.idle_hooks, "after_update")
    pool: Any
    ratings: Tensor
    rating: Tensor
    counts: Tensor

    def __init__(
        self,
        observation_spec: Nest,
        action_spec: Nest,
        policy_ctor: Callable[..., Algorithm],
        pool_size: Count = 4,
        pool_share: Share = 0.5,
        snapshot_interval: Size = 50,
        match_length: Size = 5,
        **kwargs: Any,
    ) -> None:
        super().__init__(observation_spec, action_spec, **kwargs)
        # The number of steps in finished games differs each time, which would take a new trace.
        self._views, config = PlayerViews(self.env), changed(self.config, algorithm_ctor=policy_ctor, compile=False)
        # Games lie end to end in one column, so a minibatch would otherwise default to a single sequence.
        config = changed(config, mini_batch_size=config.mini_batch_size or self.env.batch_size)
        with run_of(self).active():
            self.policy, *past = (build_algorithm(config, self._views) for _ in range(1 + pool_size))
        self.policy.default_optimizer = self.policy.default_optimizer or self.default_optimizer
        self._views.is_shared = self.policy.models_opponent
        if self._views.is_shared and self._views.players > 2:
            raise UserError(f"{self.policy.name} plans for two players, but this game has {self._views.players}.")
        self.pool = nn.ModuleList(each.requires_grad_(False).eval() for each in past)
        self.random = RandomAlgorithm(self._views.observation_spec(), action_spec)
        # The first rating is that of random play.
        self.register_buffer("ratings", torch.zeros(1 + pool_size))
        self.register_buffer("rating", torch.zeros(()))
        self.register_buffer("counts", torch.zeros(3, dtype=torch.int64))
        self._pool_share, self._snapshot_interval, self._match_length = pool_share, snapshot_interval, match_length
        self._open_games = OpenGames()

    @property
    def snapshots_held(self) -> int:
        return min(int(self.counts[_ITERATION]) // self._snapshot_interval, len(self.pool))

    def child_algorithms(self) -> dict[str, Algorithm]:
        return {"policy": self.policy}

    def is_on_policy(self) -> bool:
        return False

    def uses_replay(self) -> bool:
        return True  # It keeps the steps of open games.

    def check_config(self, config: TrainerConfig) -> None:
        super().check_config(config)
        for name in ("dataset", "demonstrations", "collectors", "data_parallel"):
            if getattr(config, name):
                raise UserError(f"{self.name} cannot train with TrainerConfig.{name}.")
        loop_of(self.policy).build()

    def describe_training(self) -> dict[str, Any]:
        past = {f"rating/past_{place}": float(self.ratings[1 + place]) for place in range(self.snapshots_held)}
        return (
            loop_of(self.policy).losses_and_vitals()
            | self.policy.describe_training()
            | {"rating": float(self.rating)}
            | past
        )

    def checkpoint_parts(self, part: str) -> dict[str, Any]:
        return self.policy.checkpoint_parts(part) if part == "replay" else super().checkpoint_parts(part)

    def predict_step(self, time_step: TimeStep, state: Nest, epsilon_greedy: float) -> AlgStep:
        steps = self._views.steps(time_step, state.views)
        step, acting = self._act(self.policy, steps, state, epsilon_greedy)
        action, info = self._of_the_mover(time_step, (step.policy_step.output, step.policy_step.info))
        return AlgStep(action, self._moved(time_step, state, steps, action, acting), info)

    def rollout_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        views, first, player = self._views, time_step.is_first(), time_step.observation["player"]
        side = torch.randint_like(player, views.players)
        side = side.masked_fill(torch.rand_like(time_step.discount) >= self._pool_share, -1)
        side, match = torch.where(first, side, state.side), torch.where(first, self.counts[_MATCH], state.match)
        state = state._replace(side=side, match=match, totals=state.totals + time_step.reward)
        steps = views.steps(time_step, state.views)
        step, acting = self._act(self.policy, steps, state)
        learner_moves = (side < 0) | (side == player)
        own, theirs = self._of_the_mover(time_step, step.policy_step.output), self._opponents_move(steps, state)
        action = tensors.where(learner_moves, own, self._of_the_mover(time_step, theirs[0]))
        acting = tensors.where(learner_moves, acting, theirs[1])

        numbers = torch.arange(views.count, device=self.device)
        moves = numbers == views.to_move(time_step)[:, None]
        is_kept = torch.where(time_step.is_last()[:, None], state.views.started, moves)
        is_kept &= (side[:, None] < 0) | (side[:, None] == numbers) | views.is_shared
        taken = nest.map_structure(lambda leaf: leaf.repeat_interleave(views.count, 0), action)
        own_steps = step._replace(policy_step=step.policy_step._replace(output=taken, state=()))
        info = SelfPlayInfo(self._by_game(own_steps), is_kept, state._replace(views=(), acting=()))
        return AlgStep(action, self._moved(time_step, state, steps, action, acting), info)

    def train_on(self, unroll: Unroll) -> None:
        games, info = unroll.raw, unroll.raw.rollout_info
        if self._views.is_shared and not torch.allclose(games.reward[..., 0], -games.reward[..., 1]):
            raise UserError(f"{self.policy.name} takes one player's gain for the other's loss, but the rewards differ.")
        steps, is_kept = tensors.map_tensors(lambda leaf: leaf.flatten(1, 2), (info.steps, info.is_kept))
        if finished := self._open_games.finished(steps, is_kept, steps.raw.is_last()):
            self.policy.train_on(finished.as_unroll(~finished.raw.is_last(), len(finished.raw.reward), False))
        rated = games.is_last() & (info.state.side >= 0) & (info.state.match == self.counts[_MATCH])
        self._rate(info.state.totals[rated], info.state.side[rated])
        self._advance()
        self.after_train_iter(unroll.experience, unroll.train_info)

    def _rate(self, totals: Tensor, side: Tensor) -> None:
        """Elo's update. The learner wins a game in which it earns more than the others do on average."""
        place, margins = int(self.counts[_OPPONENT]), at_view(totals, side) - totals.mean(1)
        own, theirs = float(self.rating), float(self.ratings[place])
        for score in ((1 + margins.sign()) / 2).tolist():
            change = _ELO_STEP * (score - 1 / (1 + 10 ** ((theirs - own) / _ELO_SCALE)))
            own, theirs = own + change, theirs - change * (place > 0)
        self.rating.fill_(own)
        self.ratings[place].fill_(theirs)

    def _advance(self) -> None:
        iterations = int(self.counts[_ITERATION].add_(1))
        takes_snapshot = len(self.pool) and iterations % self._snapshot_interval == 0
        if takes_snapshot:
            place = (iterations // self._snapshot_interval - 1) % len(self.pool)
            self.pool[place].load_state_dict(self.policy.state_dict())
            self.ratings[1 + place].copy_(self.rating)
        if takes_snapshot or iterations % self._match_length == 0:
            self.counts[_MATCH].add_(1)
            self.counts[_OPPONENT].fill_(int(torch.randint(1 + self.snapshots_held, ())))

    def _opponents_move(self, steps: TimeStep, state: SelfPlayState) -> tuple[Nest, Nest]:
        if not (place := int(self.counts[_OPPONENT])):
            return self.random.rollout_step(steps, ()).output, state.acting
        step, acting = self._act(self.pool[place - 1], steps, state)
        return step.policy_step.output, acting

    def _act(
        self, policy: Algorithm, steps: TimeStep, state: SelfPlayState, epsilon_greedy: float | None = None
    ) -> tuple[RolloutStep, Nest]:
        """What a policy would do in every view, and the ``[B, views]`` state that it would then have."""
        acting = PolicyRunner(policy, len(steps.step_type), epsilon_greedy)
        states = nest.map_structure(lambda leaf: leaf.flatten(0, 1), state.acting)
        seen, transform_state, own = acting.see(steps, states)
        step = acting.act(seen, own)
        after = self._by_game((transform_state, step.state))
        return RolloutStep(steps, TimeStep(*seen[STORED_FIELDS]), own, step), after

    def _moved(self, game: TimeStep, state: Nest, steps: TimeStep, action: Nest, acting: Nest) -> SelfPlayState:
        moves = torch.arange(self._views.count, device=self.device) == self._views.to_move(game)[:, None]
        views = self._views.after(game, state.views, steps, moves, action)
        return state._replace(views=views, acting=tensors.where(moves, acting, state.acting))

    def _initial_state(self, batch_size: int, epsilon_greedy: float | None) -> SelfPlayState:
        views = self._views.initial_state(batch_size, self.device)
        acting = PolicyRunner(self.policy, batch_size * self._views.count, epsilon_greedy)
        totals = torch.zeros(batch_size, self._views.players, device=self.device)
        return SelfPlayState(views, self._by_game(acting.initial), views.mover.clone(), views.mover.clone(), totals)

    def _by_game(self, values: Nest) -> Nest:
        return tensors.map_tensors(lambda leaf: leaf.unflatten(0, (-1, self._views.count)), values)

    def _of_the_mover(self, game: TimeStep, values: Nest) -> Nest:
        views = self._views.to_move(game)
        columns = views + self._views.count * torch.arange(len(views), device=self.device)
        return tensors.map_tensors(lambda leaf: leaf[columns], values)
