import functools

import numpy as np
import pytest

from alf_lite.training.task_signs import Steps, task_signs
from benchmarks.faults import Hidden
from tests.building import metrics_of, quickly


def simulated(observe, pays, force=1.0, length=40, terminates=False, gamma=0.99, delay=0, episodes=6):
    """Random pushes on 16 masses, which each have a place, a velocity, a goal and an age."""
    generator, rows = np.random.default_rng(1), []
    for _ in range(episodes):
        place, velocity, goal = generator.uniform(-1, 1, (3, 16))
        actions = generator.uniform(-1, 1, (length + 1, 16))
        for age, action in enumerate(actions):
            state = {
                "place": place,
                "velocity": velocity,
                "goal": goal,
                "age": np.full(16, age),
                "dice": generator.normal(size=16),
            }
            state["pushed"] = actions[age - 1]
            flags = (np.full(16, each) for each in (age == 0, age == length, age == length and terminates))
            observation = np.stack([state[name] for name in observe.split()], 1)
            rows.append((observation, action[:, None], pays(**state) * (age > 0), *flags))
            velocity = 0.9 * velocity + 0.2 * (
                force * actions[age - delay] + (1 - force) * generator.uniform(-1, 1, 16)
            )
            place = place + 0.05 * velocity
    parts = [np.stack(each) for each in zip(*rows, strict=True)]
    return dict(task_signs(Steps(*(each.astype(np.float32) for each in parts[:3]), *parts[3:]), gamma, False))


def near(place, goal, **_):
    return -np.abs(place - goal)


ALL = "place velocity goal"


def test_a_sound_task_shows_nothing_amiss():
    signs = simulated(ALL, near)
    assert signs["action_effect"] > 20 and signs["terminates_at"] == 0 and "horizon_coverage" not in signs
    assert max(signs["history_gain"], signs["reward_hidden"], signs["reward_unexplained"]) < 0.15


def test_an_ignored_action_has_no_effect_and_a_late_one_has():
    assert simulated(ALL, near, force=0)["action_effect"] < 5
    late = simulated(ALL, near, delay=2)
    assert late["action_effect"] > 20 and late["history_gain"] > 0.5


def test_a_hidden_velocity_needs_history_and_a_hidden_goal_stays_through_an_episode():
    assert simulated("place goal", near)["history_gain"] > 0.7
    blind, noisy = simulated("place velocity", near), simulated(ALL, lambda dice, **_: dice)
    assert blind["reward_hidden"] > 0.5 and blind["history_gain"] < 0.2
    assert noisy["reward_unexplained"] > 0.95 and abs(noisy["reward_hidden"]) < 0.05


def test_a_hidden_goal_shows_beneath_a_larger_cost_of_the_action():
    signs = simulated("place velocity", lambda pushed, **state: near(**state) - 9 * pushed**2)
    assert signs["reward_hidden"] > 0.5
    assert simulated(ALL, near)["observes_constants"] and not simulated("velocity", near)["observes_constants"]


def test_a_limit_that_terminates_is_seen_unless_the_time_is_observed():
    assert simulated(ALL, near, terminates=True)["terminates_at"] == 40
    assert simulated(ALL + " age", near, terminates=True)["terminates_at"] == 0


def test_a_short_horizon_covers_little_of_an_effect_on_the_place_and_much_of_one_on_the_velocity():
    # At a discount of g, a push is worth 1 / (1 - 0.9 g) in velocity, and 1 / (1 - g) times that in place.
    fast, far = (
        simulated(ALL, lambda name=name, **state: state[name], gamma=0.5, length=200, episodes=5)
        for name in ("velocity", "place")
    )
    assert fast["horizon_coverage"] == pytest.approx(0.136 / 0.55, abs=0.07) and 0 < far["horizon_coverage"] < 0.06


def test_rewards_that_come_early_in_long_episodes_are_compared_with_the_mean():
    signs = simulated(ALL, lambda age, **_: 1.0 * (age <= 10), gamma=0.9, length=100)
    assert signs["early_reward_ratio"] == pytest.approx(10)


@pytest.mark.parametrize("conf", ["a2c", "auto"])
def test_a_task_with_nothing_to_see_is_looked_at_without_complaint(conf, caplog):
    params = {"create_environment.env_kwargs": {"length": 1, "step": 0.0, "rewards": (0.0,)}}
    options = {"initial_collect_steps": 3900} if conf == "auto" else {}
    quickly(conf, "tests.worlds:Counter", num_iterations=0, num_env_steps=4000, params=params, **options)
    assert metrics_of()[-1]["task/action_effect"] == 0 and "failed" not in caplog.text


def test_too_few_steps_show_nothing():
    assert simulated(ALL, near, episodes=2) == {}


@pytest.mark.parametrize(("wrappers", "unexplained"), [([], 0), ([functools.partial(Hidden, entries=[0])], 1)])
def test_a_rare_reward_is_explained_if_equal_transitions_are_paid_alike(wrappers, unexplained):
    params = {"create_environment.gym_env_wrappers": wrappers}
    quickly("a2c", "alf_lite/Catch-v0", num_iterations=0, num_env_steps=8000, unroll_length=64, params=params)
    assert metrics_of()[-1]["task/reward_unexplained"] == pytest.approx(unexplained, abs=0.1)


@pytest.mark.parametrize(("conf", "options"), [("a2c", {}), ("dqn", {"initial_collect_steps": 4000})])
def test_a_run_looks_at_its_steps_with_replay_or_across_short_unrolls(conf, options):
    quickly(conf, "alf_lite/Recall-v0", num_iterations=0, num_env_steps=4100, **options)
    assert metrics_of()[-1]["task/history_gain"] > 0.9
