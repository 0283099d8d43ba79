"""Corners of the algorithms that their whole losses do not reach."""

import functools

import pytest
import torch
from gymnasium import spaces
from torch.testing import assert_close

from alf_lite import BoundedTensorSpec, TensorSpec, TrainerConfig, UserError, algorithms, networks, optimizers
from alf_lite.algorithms.on_policy.trpo import conjugate_gradient
from alf_lite.context import Run
from alf_lite.ops import losses
from alf_lite.ops.sequences import select_rows
from alf_lite.schedules import value_of
from alf_lite.training.loop import loop_of
from tests.algorithms.by_hand import BOX, CENTER, RADIUS, flat, prepared, ready
from tests.algorithms.test_model_losses import PLANNER, SMALL
from tests.building import REPLAY, build, collected, first_prediction, with_adam, world

TWO_BOXES = spaces.Dict(arm=spaces.Box(0, 4, (2, 2)), grip=spaces.Box(-1, 1, ()))
CHOICE, LEVER = BoundedTensorSpec((), torch.int64, 0, 2), BoundedTensorSpec((), torch.float32, -1, 1)


@pytest.mark.parametrize(
    ("kind", "space"),
    [
        ("Iql", spaces.Tuple([BOX, spaces.Discrete(2)])),
        ("TdMpc2", spaces.Tuple([BOX, spaces.Discrete(2)])),
        ("MuZero", spaces.MultiDiscrete([2, 2])),
    ],
)
def test_an_action_that_is_only_partly_of_the_right_kind_is_refused(kind, space):
    with pytest.raises(UserError, match=r"needs (continuous actions|one discrete action)"):
        build(with_adam(getattr(algorithms, f"{kind}Algorithm")), world("Track", 1, {"action_space": space}))


def test_one_discrete_part_is_enough_for_advantages_to_be_standardised():
    assert build(
        with_adam(algorithms.PPOAlgorithm, normalize_advantages="discrete"), world("Mixed")
    ).normalize_advantages


@pytest.mark.parametrize(("own", "moved"), [("actor", [False, True, True]), ("critic", [True, False, False])])
def test_iqls_networks_follow_their_own_optimizers(own, moved):
    iql, rows = prepared(algorithms.IqlAlgorithm, BOX, **{f"{own}_optimizer": optimizers.SGD(0.0)})
    before = [flat(each.parameters()) for each in (iql.actor, iql.critics, iql.value)]
    batch = ready(iql, rows)
    loop_of(iql).learner.learn(batch)
    after = [flat(each.parameters()) for each in (iql.actor, iql.critics, iql.value)]
    assert [not one.equal(other) for one, other in zip(before, after, strict=True)] == moved


def test_td3_bc_averages_its_distance_over_all_tensors_of_the_action_even_with_no_value():
    td3, rows = prepared(algorithms.Td3BcAlgorithm, TWO_BOXES)
    own = {"arm": rows.action["arm"] + 1, "grip": rows.action["grip"] + 2}
    assert_close(td3.actor_objective(rows, own, torch.zeros(9, 2)), torch.full((9, 2), -(4 * 0.25 + 4) / 5))


def test_tdmpc2_plans_over_all_tensors_of_the_action_as_one_vector():
    tdmpc, rows = prepared(algorithms.TdMpc2Algorithm, TWO_BOXES, **SMALL, **PLANNER | {"num_elites": 8})
    unit = tdmpc._as_unit(rows.action)
    assert_close(unit, torch.cat([rows.action["arm"].flatten(2) / 2 - 1, rows.action["grip"][..., None]], -1))
    assert_close(tdmpc._as_action(unit), rows.action)
    assert tdmpc._as_action(unit + 9)["arm"].unique().tolist() == [4]


def test_tdmpc2_warms_up_with_uniform_actions():
    env = world("Track", 200, {"action_space": BOX})
    tdmpc = build(with_adam(algorithms.TdMpc2Algorithm), env, initial_collect_steps=9999, **REPLAY)
    unit = (collected(tdmpc, 5, False).experience.action - CENTER) / RADIUS
    assert unit.quantile(torch.tensor([0.1, 0.5, 0.9])).tolist() == pytest.approx([-0.8, 0, 0.8], abs=0.06)


def test_a_new_model_predicts_no_reward_and_no_value():
    muzero = build(with_adam(algorithms.MuZeroAlgorithm), world("Track", 2))
    assert first_prediction(muzero).info["value"].abs().max() < 1e-5


@pytest.mark.parametrize("warm_up", [0, 9999])
def test_muzero_takes_what_its_search_chose_once_it_has_warmed_up(warm_up):
    muzero = build(
        with_adam(algorithms.MuZeroAlgorithm, num_simulations=1), world("Track", 30), initial_collect_steps=warm_up
    )
    muzero.tree_search.register_forward_hook(lambda _, given, found: found._replace(action=torch.full((30,), 2)))
    assert collected(muzero, 1, False).experience.action.unique().tolist() == ([0, 1, 2] if warm_up else [2])


def test_muzero_tries_no_more_root_actions_than_it_may_and_reanalyses_without_noise():
    options = {"num_considered_actions": 2, "num_simulations": 4, **SMALL, "config": {"dataset": "data"}}
    muzero, rows = prepared(algorithms.MuZeroAlgorithm, **options)
    assert muzero.tree_search.schedule[:, -1].tolist() == [0, 0, 1, 1]
    noises = []
    muzero.tree_search.register_forward_pre_hook(lambda _, given: noises.append(given[2]))
    muzero.preprocess_experience(rows)
    assert not noises[0].any()


def test_muzeros_search_gets_finite_numbers_from_a_certain_prior_and_the_lowest_draw(monkeypatch):
    muzero, given = build(with_adam(algorithms.MuZeroAlgorithm, uniform_share=0.0), world("Track")), []
    muzero.prediction.output.bias.data[0] = 500
    muzero.tree_search.register_forward_pre_hook(lambda _, own: given.extend([own[0].logits, own[2]]))
    monkeypatch.setattr(torch, "rand_like", torch.zeros_like)
    muzero.search(torch.zeros(1, 3), 1, 1.0)
    assert torch.stack(given).isfinite().all()


def test_pqn_trains_on_steps_alone_and_its_recurrent_state_starts_afresh_in_each_episode():
    recurrent = functools.partial(networks.QNetwork, lstm_hidden_size=4)
    pqn, rows = prepared(algorithms.PqnAlgorithm, q_network_ctor=recurrent, config={"mini_batch_length": 2})
    batch, first = ready(pqn, rows), rows.is_first()
    fresh = pqn.q(rows.observation[first], pqn.get_initial_train_state(int(first.sum())))[0]
    found = pqn.train_sequence(batch, pqn.get_initial_train_state(2)).prediction
    assert_close(found[first], fresh.gather(1, rows.action[first][:, None])[:, 0])
    pqn.train_iter()
    assert len(next(iter(loop_of(pqn).source.batches())).valid) == 2


def test_crossq_takes_a_critic_that_knows_nothing_of_sequences():
    class Plain(torch.nn.Linear):
        def __init__(self):
            super().__init__(5, 1)

        def forward(self, inputs, state=()):
            return super().forward(torch.cat(inputs, -1))[..., 0], state

    crossq, rows = prepared(algorithms.CrossQAlgorithm, BOX)
    crossq.critics = networks.Ensemble(Plain, 2)
    expected = crossq.critics((rows.observation[:-1], rows.action[:-1]))[0]
    assert_close(crossq.train_sequence(rows, crossq.train_state_spec).q, expected)


def test_tqc_logs_the_mean_of_its_targets_atoms():
    tqc, rows = prepared(algorithms.TqcAlgorithm, BOX)
    info = tqc.train_sequence(rows, tqc.train_state_spec)
    assert_close(tqc.calc_loss(rows, info).extra["target"], info.target.sum(-1) / 46)


def test_the_quantile_loss_keeps_its_leading_dimensions():
    assert losses.quantile_huber_loss(torch.zeros(5, 3), torch.ones(5, 4)).tolist() == pytest.approx([0.25] * 5)


def test_conjugate_gradients_take_no_step_once_the_system_is_solved():
    assert not conjugate_gradient(lambda vector: 3 * vector, torch.full((2,), 1e-8), 3).any()


@pytest.mark.parametrize("length", [7, 9])
def test_a_search_pays_each_episode_its_own_score(length):
    controller, rows = prepared(algorithms.SearchController, gamma=1.0, td_lambda=1.0)
    rows = select_rows(rows._replace(discount=rows.discount * ~rows.is_last()), slice(length))
    paid = controller.preprocess_experience(rows).reward
    for b in range(2):
        total = 0
        for t in range(length):
            total = 0 if rows.is_first()[t, b] else total + rows.reward[t, b]
            assert paid[t, b] == pytest.approx(float(total * rows.is_last()[t, b]), abs=1e-5)


@pytest.mark.parametrize(
    ("name", "limit", "version", "gamma", "entropy"),
    [
        ("Aim", 20, 3, 0.99, 0),
        ("Mixed", 20, 3, 0.99, 0.01),
        ("Aim", 20, 2, 0.95, 0),
        ("Aim", 200, 2, 0.975, 0),
        ("Aim", 1000, 2, 0.99, 0),
        ("Aim", 0, 2, 0.99, 0),
        ("Mixed", 20, 2, 0.99, 0.01),
    ],
)
@pytest.mark.parametrize("is_inside", [False, True])
def test_only_an_old_runs_discount_follows_the_time_limit(name, limit, version, gamma, entropy, is_inside):
    ctor = with_adam(algorithms.PPOAlgorithm, gamma="auto", entropy_regularization="auto")
    ctor = with_adam(algorithms.Agent, rl_algorithm_cls=ctor) if is_inside else ctor
    ppo = build(ctor, world(name, max_episode_steps=limit), model_version=version)
    ppo = ppo.inner if is_inside else ppo
    assert (ppo.gamma, ppo.entropy_regularization) == pytest.approx((gamma, entropy))


@pytest.mark.parametrize(
    ("observation", "action", "expected"),
    [
        (CHOICE, CHOICE, (0.997, 0.9, 0.25, 0)),
        ((CHOICE, CHOICE), CHOICE, (0.997, 0.9, 0.25, 0)),
        ({"cell": CHOICE, "action_mask": BoundedTensorSpec((3,), torch.int8, 0, 1)}, CHOICE, (0.997, 0.9, 0.25, 0)),
        ({"cell": CHOICE, "speed": LEVER}, CHOICE, (0.99, 0.95, 0.01, 0.01)),
        (BoundedTensorSpec((8, 8, 3), torch.uint8, 0, 255), CHOICE, (0.99, 0.95, 0.01, 0.01)),
        (CHOICE, (CHOICE, LEVER), (0.99, 0.95, 0.01, 0.01)),
        (CHOICE, LEVER, (0.99, 0.95, 0, 0)),
    ],
)
def test_only_a_tabular_task_gets_the_settings_of_one(observation, action, expected):
    auto = dict.fromkeys(["gamma", "td_lambda", "entropy_regularization"], "auto")
    ppo = algorithms.PPOAlgorithm(observation, action, env=world("Aim"), **auto)
    with Run(TrainerConfig("run", num_iterations=10)).active() as run:
        first, run.iteration = value_of(ppo.entropy_regularization), 10
        assert (ppo.gamma, ppo.td_lambda, first, value_of(ppo.entropy_regularization)) == pytest.approx(expected)


def test_values_can_all_start_at_zero():
    made = [networks.ValueNetwork(TensorSpec((3,)), output_gain=gain) for gain in (0, 1)]
    assert [each(torch.randn(5, 3))[0].count_nonzero() for each in made] == [0, 5]
