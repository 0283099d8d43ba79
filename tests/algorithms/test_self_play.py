import functools

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.testing import assert_close

import alf_lite
from alf_lite import AlgStep, Collectors, TensorSpec, UserError, algorithms
from alf_lite.bin import play
from alf_lite.environments import create_environment
from alf_lite.training.loop import loop_of
from alf_lite.transformers import FrameStacker
from benchmarks import games as benchmark
from tests.algorithms.test_conformance import ALGORITHMS
from tests.building import REPLAY, Spy, build, metrics_of, trained, with_adam, world
from tests.games import Higher, Scripted

TIC_TAC_TOE = "pettingzoo.classic.tictactoe.tictactoe:raw_env"


class Counting(Spy):
    """Its state counts its own moves, and its action is ``weight`` plus the moves that it sees."""

    def __init__(self, *arguments, models_opponent=False, **kwargs):
        super().__init__(*arguments, train_state_spec=TensorSpec(()), **kwargs)
        self.models_opponent = models_opponent

    def rollout_step(self, time_step, state):
        return AlgStep((self.weight + time_step.observation.flatten(1)[:, -2]).long(), state + 1, time_step.reward)


def self_play(policy=Counting, **options):
    return functools.partial(algorithms.SelfPlayAlgorithm, policy_ctor=policy, **{"pool_share": 0.0, **options})


def game(count=1, kind=Scripted, **kwargs):
    limit = kwargs.pop("max_episode_steps", None)
    return create_environment(kind, count, env_kwargs=kwargs, max_episode_steps=limit, seed=0)


def seen_by(algorithm, *fields):
    """The rows that the policy has trained on."""
    columns = [
        torch.cat([getattr(batch, name)[:, 0] for batch in algorithm.policy.batches]).tolist() for name in fields
    ]
    return list(zip(*columns, strict=True))


@pytest.mark.parametrize("unroll_length", [1, 6])
@pytest.mark.parametrize(
    ("ending", "discount"),
    [({}, 0), ({"cut_off": True}, 1), ({"order": (0, 1, 1, 0, 2, 0), "max_episode_steps": 5}, 1)],
)
def test_a_player_gets_what_it_earned_between_its_moves_and_its_own_last_view(unroll_length, ending, discount):
    algorithm = trained(self_play(), game(**ending), 6 // unroll_length, unroll_length=unroll_length)
    assert seen_by(algorithm, "step_type", "observation", "reward", "discount", "prev_action", "state") == [
        (0, [0, 0], 0, 1, 0, 0),
        (1, [3, 0], 1 + 2 + 3, 1, 0, 1),
        (2, [5, 0], 4 + 5, discount, 3, 2),
        (0, [1, 1], 0, 1, 0, 0),
        (1, [2, 1], 20, 1, 1, 1),
        (2, [5, 1], 30 + 40 + 50, discount, 2, 2),
        (0, [4, 2], 0, 1, 0, 0),
        (2, [5, 2], 500, discount, 4, 1),
    ]
    rows = seen_by(algorithm, "valid", "action", "observation", "rollout_info", "reward")
    assert [action for valid, action, *_ in rows if valid] == [0, 3, 1, 2, 4]
    assert all(seen_then == reward for *_, seen_then, reward in rows)
    assert loop_of(algorithm).metrics.results()["return"] == [15, 150, 1500]


def test_a_player_that_leaves_early_is_terminated_though_the_game_is_cut_off():
    algorithm = trained(self_play(), game(leaves={3: 1}, cut_off=True), 1, unroll_length=6)
    rows = seen_by(algorithm, "step_type", "observation", "reward", "discount")
    assert [row[1:] for row in rows if row[0] == 2] == [([5, 0], 9, 1), ([3, 1], 30, 0), ([5, 2], 500, 1)]


def test_games_and_players_do_not_mix_in_frames_or_across_unrolls():
    algorithm = trained(
        self_play(), game(3), 6, unroll_length=4, data_transformer_ctor=functools.partial(FrameStacker, stack_size=2)
    )
    frames = [np.ravel(each).tolist() for (each,) in seen_by(algorithm, "observation")]
    assert len(frames) == 3 * 4 * 8 and frames[:3] == [[0, 0, 0, 0], [0, 0, 3, 0], [3, 0, 5, 0]]
    assert all(before <= now and one == other for before, one, now, other in frames)


def test_a_policy_that_models_its_opponent_gets_all_moves_and_a_negative_discount_where_the_turn_passes():
    planner = functools.partial(Counting, models_opponent=True)
    algorithm = trained(self_play(planner), game(order=(0, 1, 1, 0), pays=(1, -1), cut_off=True), 1, unroll_length=5)
    assert seen_by(algorithm, "step_type", "observation", "reward", "discount") == [
        (0, [0, 0], 0, 1),
        (1, [1, 1], 1, -1),
        (1, [2, 1], -2, 1),
        (1, [3, 0], -3, -1),
        (2, [4, 1], 4, -1),
    ]
    with pytest.raises(UserError, match="one player's gain"):
        trained(self_play(planner), game(order=(0, 1), pays=(1, 1)), 1)
    with pytest.raises(UserError, match="plans for two players, but this game has 3"):
        build(self_play(planner), game())


def test_a_past_copy_plays_the_other_side_and_its_moves_are_not_trained_on():
    algorithm = build(self_play(pool_share=1.0), game(40, order=(0, 1, 0, 1), pays=(1, -1)), unroll_length=5)
    algorithm.pool[1].weight.data.fill_(20)
    algorithm.counts[2] = 2
    actions = algorithm.unroll(5).action[:4].T.tolist()
    assert {tuple(each) for each in actions} == {(0, 21, 2, 23), (20, 1, 22, 3)}
    algorithm.train_iter()
    rows = seen_by(algorithm, "valid", "action")
    assert len(rows) == 40 * 3 and {action for valid, action in rows if valid} == {0, 1, 2, 3}


@pytest.mark.parametrize("share", [0.0, 0.25])
def test_the_pools_share_of_games_is_against_an_opponent(share):
    sides = build(self_play(pool_share=share), game(400)).unroll(1).rollout_info.state.side
    assert (sides >= 0).float().mean() == pytest.approx(share, abs=0.06) and sides.max() == (2 if share else -1)


def test_copies_replace_the_oldest_and_only_those_held_are_drawn():
    algorithm, drawn = build(self_play(pool_size=2, snapshot_interval=9, match_length=2), game(), unroll_length=1), []
    for iteration in range(1, 28):
        algorithm.policy.weight.data.fill_(iteration)
        algorithm.rating.fill_(10 * iteration)
        algorithm.train_iter()
        drawn.append(int(algorithm.counts[2]))
        assert drawn[-1] <= iteration // 9
    assert [each.weight.item() for each in algorithm.pool] == [27, 18] and set(drawn) == {0, 1, 2}
    assert algorithm.counts[1] == 13 + 2
    assert (
        loop_of(algorithm).statistics().items() >= {"rating": 270, "rating/past_0": 270, "rating/past_1": 180}.items()
    )


@pytest.mark.parametrize("opponent", [0, 1])
@pytest.mark.parametrize("pays", [(1, -1), (1, 1)])
def test_ratings_follow_elos_formula_and_random_play_stays_at_zero(opponent, pays):
    algorithm = build(self_play(pool_share=1.0), game(6, order=(0, 1), pays=pays), unroll_length=3)
    algorithm.counts[2], algorithm.ratings[1] = opponent, 500
    own, theirs = algorithm.rating.fill_(100).item(), 500.0 * opponent
    algorithm.train_iter()
    for step_type, (_, side) in seen_by(algorithm, "step_type", "observation"):
        if step_type == 0:
            change = 4 * ((0.5 if pays[1] == 1 else 1 - side) - 1 / (1 + 10 ** ((theirs - own) / 400)))
            own, theirs = own + change, theirs - change * opponent
    assert (algorithm.rating.item(), algorithm.ratings[opponent].item()) == pytest.approx((own, theirs))


def test_a_game_in_which_the_opponent_changed_is_not_rated():
    algorithm = trained(
        self_play(pool_share=1.0, match_length=1), game(5, order=(0, 1), pays=(1, -1)), 6, unroll_length=2
    )
    assert algorithm.rating == 0 and algorithm.policy.batches


@pytest.mark.parametrize("name", ["a2c", "ppo", "dqn", "muzero"])
def test_each_kind_of_algorithm_learns_a_game_and_outrates_random_play(name):
    each = ALGORITHMS[name]
    ctor = self_play(each.made(), pool_share=0.5, snapshot_interval=100)
    algorithm = trained(ctor, game(16, Higher), 60, **{**each.config, "unroll_length": 3, "mini_batch_size": 64})
    assert alf_lite.Policy(algorithm.policy)(np.array([0, 0])) == 2 and algorithm.rating > 50


def test_a_run_resumes_with_its_pool_and_replay_and_plays_from_the_games_own_observations():
    small = {
        "MuZeroAlgorithm.num_simulations": 2,
        "SelfPlayAlgorithm.snapshot_interval": 3,
        "SelfPlayAlgorithm.match_length": 1,
    }
    options = {"root_dir": "run", "params": small | {"create_environment.num_parallel_environments": 4}, "seed": 0}
    options |= {
        "initial_collect_steps": 0,
        "unroll_length": 10,
        "num_updates_per_train_iter": 1,
        "evaluate": True,
        "num_eval_episodes": 1,
        "num_checkpoints": 1,
    }
    alf_lite.train("muzero_tictactoe", num_iterations=4, **options)
    before = metrics_of()[-1]
    policy = alf_lite.train("muzero_tictactoe", num_iterations=5, **options)
    assert loop_of(policy.algorithm).source.shards.buffer.position > 4 * 30
    assert (
        before.keys() >= {"rating", "rating/past_0", "loss/loss", "eval_return"} and "rating/past_0" in metrics_of()[-1]
    )
    loaded, board = alf_lite.load("run"), alf_lite.environments.resolve.find_spec(TIC_TAC_TOE)()
    assert_close(loaded.algorithm.state_dict(), policy.algorithm.state_dict())
    assert benchmark.results(board, loaded, benchmark.perfect_move, 4)["won"] == 0
    assert play.main(["--root_dir=run", "--num_episodes=1", "--render_prediction", "--record_file=game.mp4"]) == 0


def test_the_perfect_player_draws_with_itself_and_never_loses():
    board = alf_lite.environments.resolve.find_spec(TIC_TAC_TOE)()
    assert benchmark.results(board, benchmark.perfect_move, benchmark.perfect_move, 6)["drawn"] == 6
    against_random = benchmark.results(board, benchmark.perfect_move, benchmark.random_move, 40)
    assert against_random["lost"] == 0 and against_random["won"] > 25


def test_what_cannot_be_played_is_refused():
    with pytest.raises(UserError, match="needs a PettingZoo game of turns"):
        build(self_play(), world("Bandit"))
    with pytest.raises(UserError, match="p0 and p1 have different spaces"):
        game(pays=(1, 1), actions=[spaces.Discrete(2), spaces.Discrete(3)])
    with pytest.raises(UserError, match="use SelfPlayAlgorithm"):
        build(functools.partial(algorithms.MultiAgentAlgorithm, policies=Spy), game())
    for config in ({"collectors": Collectors(1)}, {"demonstrations": "data", **REPLAY}):
        with pytest.raises(UserError, match=f"cannot train with TrainerConfig.{next(iter(config))}"):
            trained(self_play(with_adam(algorithms.DqnAlgorithm)), game(), 1, **config)


def test_games_of_a_later_match_are_rated_and_a_checkpoint_holds_counters_replay_and_pool():
    options = {"pool_share": 1.0, "pool_size": 3, "snapshot_interval": 2, "match_length": 1}
    ctor, config = self_play(functools.partial(Counting, on_policy=False), **options), {**REPLAY, "unroll_length": 3}
    algorithm, restored = (build(ctor, game(order=(0, 1), pays=(1, -1)), **config) for _ in range(2))
    ratings = []
    for iteration in range(3):
        algorithm.policy.weight.data.fill_(iteration)
        algorithm.train_iter()
        ratings.append(algorithm.rating.item())
    assert len(set(ratings)) == 3 and [each.weight.item() for each in algorithm.pool] == [1, 0, 0]
    alf_lite.Checkpointer("saved", algorithm=algorithm).save(3)
    alf_lite.Checkpointer("saved", algorithm=restored).load()
    assert_close(restored.state_dict(), algorithm.state_dict())
    assert (loop_of(restored).run.iteration, loop_of(restored.policy).source.shards.buffer.position) == (3, 6)
    assert restored.ratings.shape == (4,)


def test_an_opponent_keeps_its_own_recurrent_state():
    class Summing(Counting):
        def rollout_step(self, time_step, state):
            return AlgStep((state + self.weight).long(), state + self.weight)

    algorithm = build(self_play(Summing, pool_share=1.0), game(20, order=(0, 1, 0, 1), pays=(1, -1)))
    algorithm.pool[0].weight.data.fill_(7)
    algorithm.counts[2] = 1
    assert {tuple(each) for each in algorithm.unroll(4).action.T.tolist()} == {(0, 7, 0, 14), (7, 0, 14, 0)}


def test_it_needs_a_config():
    env = game()
    with pytest.raises(UserError, match="needs env= and config="):
        algorithms.SelfPlayAlgorithm(env.observation_spec(), env.action_spec(), Spy, env=env)


def test_a_minibatch_has_by_default_a_sequence_for_each_game():
    learner = functools.partial(Counting, on_policy=False)
    algorithm = trained(self_play(learner), game(4), 1, unroll_length=6, mini_batch_length=1)
    assert {batch.valid.shape[1] for batch in algorithm.policy.batches} <= {3, 4}


def test_a_games_attributes_can_be_read_and_set():
    env = game(2, order=(0, 1))
    env.set_attr("pays", (2, 3, 4))
    env.reset()
    assert env.get_attr("order") == [(0, 1)] * 2 and env.step(torch.zeros(2).long()).reward.tolist() == [[2, 3, 4]] * 2
