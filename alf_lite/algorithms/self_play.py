"""``SelfPlayAlgorithm``: one policy, which is any ``Algorithm``, learns a game of turns against itself and its past."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from alf_lite.algorithms.algorithm import Algorithm, engine_of, training_engine_of
from alf_lite.algorithms.building import build_algorithm
from alf_lite.algorithms.idle_hooks import refuse_hooks_of_a_policy
from alf_lite.algorithms.random_policy import RandomAlgorithm
from alf_lite.algorithms.seats import OpenGames, Seats, SeatState, at_seat
from alf_lite.checks.errors import UserError
from alf_lite.checks.ranges import Count, Share, Size
from alf_lite.data import nest
from alf_lite.data.nest import Nest
from alf_lite.data.steps import STORED_FIELDS, AlgStep, TimeStep
from alf_lite.engine.collector import Acting, Row
from alf_lite.ops import tensors
from alf_lite.ops.choosing import where
from alf_lite.settings.declaring import configurable
from alf_lite.settings.trainer_config import TrainerConfig, changed
from alf_lite.sources import BatchSource, Unroll
from alf_lite.transformers.base import create_data_transformer

_ELO_STEP, _ELO_SCALE = 4.0, 400.0
# The entries of ``counts``: the iterations done, the matches begun, and the present opponent's place in ``ratings``.
_ITERATION, _MATCH, _OPPONENT = range(3)


class SelfPlayState(NamedTuple):
    seats: SeatState
    #: ``[B, seats]``: the state of the transformers and of the policy.
    acting: Nest
    #: ``[B]``: the player that the learner is, or -1 if it is all; the match that the game began in; and its rewards.
    side: Tensor
    match: Tensor
    totals: Tensor


class SelfPlayInfo(NamedTuple):
    """``[B, seats]`` rows and whether the learner trains on them, and the state with this step's rewards."""

    rows: Row
    is_kept: Tensor
    state: SelfPlayState


class _PolicysSource(BatchSource):
    """Stands for the policy's source: it builds that engine at start-up, and reports its losses and the ratings."""

    keeps_steps = True

    def __init__(self, algorithm: "SelfPlayAlgorithm", config: TrainerConfig, env: Any) -> None:
        super().__init__(algorithm, config, env)
        for name in ("dataset", "demonstrations", "collectors", "data_parallel"):
            if getattr(config, name):
                raise UserError(f"{algorithm.name} cannot train with TrainerConfig.{name}.")
        self._engine = training_engine_of(algorithm.policy)

    def statistics(self) -> dict[str, Any]:
        own = self.algorithm
        past = {f"rating/past_{place}": float(own.ratings[1 + place]) for place in range(own.snapshots_held)}
        return {**self._engine.learner.losses(), "rating": float(own.rating), **past}


@configurable
class SelfPlayAlgorithm(Algorithm):
    """Some games are the learner's against itself. In the others it is one player, and a past opponent is the rest.

    It trains on its own moves of finished games, each with the rewards that it earned until its next move. Games
    against an opponent also move their Elo ratings, on which random play stays at 0. In play, it takes every turn.

    Args:
        policy_ctor: makes the learner, with the run's batch, replay and transformer settings.
        pool_size: how many past copies are kept. Random play is one more opponent.
        pool_share: the share of games that are against an opponent.
        snapshot_interval: every so many iterations, a copy of the learner replaces the oldest.
        match_length: every so many iterations, a new opponent is drawn.
    """

    general_conf = "self_play"
    traceable, takes_turns = False, True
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
        if self.env is None or self.config is None:
            raise UserError(f"{self.name} needs env= and config=.")
        refuse_hooks_of_a_policy(self, "after_update")
        self.data_transformer = create_data_transformer(
            None, self.env.observation_spec()
        )  # The policy has the config's.
        # The number of rows in finished games differs each time, which would take a new recording.
        self._seats, config = Seats(self.env), changed(self.config, algorithm_ctor=policy_ctor, compile=False)
        # Games lie end to end in one column, so a minibatch would otherwise default to a single window.
        config = changed(config, mini_batch_size=config.mini_batch_size or self.env.batch_size)
        with engine_of(self).run.active():
            self.policy, *past = (build_algorithm(config, self._seats) for _ in range(1 + pool_size))
        self.policy.default_optimizer = self.policy.default_optimizer or self.default_optimizer
        self._seats.is_shared = self.policy.models_opponent
        if self._seats.is_shared and self._seats.players > 2:
            raise UserError(f"{self.policy.name} plans for two players, but this game has {self._seats.players}.")
        self.pool = nn.ModuleList(each.requires_grad_(False).eval() for each in past)
        self.random = RandomAlgorithm(self._seats.observation_spec(), action_spec)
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

    def batch_sources(self) -> Sequence[str | type[BatchSource]]:
        return (_PolicysSource,)

    def checkpoint_parts(self, part: str) -> dict[str, Any]:
        return self.policy.checkpoint_parts(part) if part == "replay" else super().checkpoint_parts(part)

    def get_initial_rollout_state(self, batch_size: int) -> Nest:
        return self._initial_state(batch_size, None)

    def get_initial_predict_state(self, batch_size: int) -> Nest:
        return self._initial_state(batch_size, 0.0)

    def predict_step(self, time_step: TimeStep, state: Nest, epsilon_greedy: float) -> AlgStep:
        steps = self._seats.steps(time_step, state.seats)
        row, acting = self._act(self.policy, steps, state, epsilon_greedy)
        action, info = self._of_the_mover(time_step, (row.policy_step.output, row.policy_step.info))
        return AlgStep(action, self._moved(time_step, state, steps, action, acting), info)

    def rollout_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        seats, first, player = self._seats, time_step.is_first(), time_step.observation["player"]
        side = torch.randint_like(player, seats.players).masked_fill(
            torch.rand_like(time_step.discount) >= self._pool_share, -1
        )
        side, match = torch.where(first, side, state.side), torch.where(first, self.counts[_MATCH], state.match)
        state = state._replace(side=side, match=match, totals=state.totals + time_step.reward)
        steps = seats.steps(time_step, state.seats)
        row, acting = self._act(self.policy, steps, state)
        learner_moves = (side < 0) | (side == player)
        own, theirs = self._of_the_mover(time_step, row.policy_step.output), self._opponents_move(steps, state)
        action = where(learner_moves, own, self._of_the_mover(time_step, theirs[0]))
        acting = where(learner_moves, acting, theirs[1])

        numbers = torch.arange(seats.count, device=self.device)
        is_kept = torch.where(
            time_step.is_last()[:, None], state.seats.started, numbers == seats.to_move(time_step)[:, None]
        )
        is_kept &= (side[:, None] < 0) | (side[:, None] == numbers) | seats.is_shared
        taken = nest.map_structure(lambda leaf: leaf.repeat_interleave(seats.count, 0), action)
        rows = row._replace(policy_step=row.policy_step._replace(output=taken, state=()))
        info = SelfPlayInfo(self._by_game(rows), is_kept, state._replace(seats=(), acting=()))
        return AlgStep(action, self._moved(time_step, state, steps, action, acting), info)

    def train_on(self, unroll: Unroll) -> None:
        games, info = unroll.raw, unroll.raw.rollout_info
        if self._seats.is_shared and not torch.allclose(games.reward[..., 0], -games.reward[..., 1]):
            raise UserError(
                f"{self.policy.name} takes one player's gain to be the other's loss, but the rewards differ."
            )
        rows, is_kept = tensors.map_tensors(lambda leaf: leaf.flatten(1, 2), (info.rows, info.is_kept))
        if finished := self._open_games.finished(rows, is_kept, rows.raw.is_last()):
            self.policy.train_on(finished.as_unroll(~finished.raw.is_last(), len(finished.raw.reward), False))
        rated = games.is_last() & (info.state.side >= 0) & (info.state.match == self.counts[_MATCH])
        self._rate(info.state.totals[rated], info.state.side[rated])
        self._advance()
        self.after_train_iter(unroll.experience, unroll.train_info)

    def _rate(self, totals: Tensor, side: Tensor) -> None:
        """Elo's rule. The learner wins a game in which it earns more than the others do on average."""
        place, margins = int(self.counts[_OPPONENT]), at_seat(totals, side) - totals.mean(1)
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
        row, acting = self._act(self.pool[place - 1], steps, state)
        return row.policy_step.output, acting

    def _act(
        self, policy: Algorithm, steps: TimeStep, state: SelfPlayState, epsilon_greedy: float | None = None
    ) -> tuple[Row, Nest]:
        """What a policy would do in every seat, and the ``[B, seats]`` state that it would then have."""
        acting = Acting(policy, len(steps.step_type), epsilon_greedy)
        seen, transform_state, own = acting.see(
            steps, nest.map_structure(lambda leaf: leaf.flatten(0, 1), state.acting)
        )
        step = acting.act(seen, own)
        return Row(steps, TimeStep(*seen[STORED_FIELDS]), own, step), self._by_game((transform_state, step.state))

    def _moved(
        self, game: TimeStep, state: SelfPlayState, steps: TimeStep, action: Nest, acting: Nest
    ) -> SelfPlayState:
        moves = torch.arange(self._seats.count, device=self.device) == self._seats.to_move(game)[:, None]
        seats = self._seats.after(game, state.seats, steps, moves, action)
        return state._replace(seats=seats, acting=where(moves, acting, state.acting))

    def _initial_state(self, games: int, epsilon_greedy: float | None) -> SelfPlayState:
        seats, acting = (
            self._seats.initial_state(games, self.device),
            Acting(self.policy, games * self._seats.count, epsilon_greedy),
        )
        totals = torch.zeros(games, self._seats.players, device=self.device)
        return SelfPlayState(seats, self._by_game(acting.initial), seats.mover.clone(), seats.mover.clone(), totals)

    def _by_game(self, values: Nest) -> Nest:
        return tensors.map_tensors(lambda leaf: leaf.unflatten(0, (-1, self._seats.count)), values)

    def _of_the_mover(self, game: TimeStep, values: Nest) -> Nest:
        seats = self._seats.to_move(game)
        columns = seats + self._seats.count * torch.arange(len(seats), device=self.device)
        return tensors.map_tensors(lambda leaf: leaf[columns], values)
