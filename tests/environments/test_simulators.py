"""Vector environments of tensors or arrays, however they reset."""

import collections
import functools

import gymnasium as gym
import pytest
import torch
from gymnasium import spaces

import alf_lite
from alf_lite import UserError
from alf_lite.compile.backends import without_compiler
from alf_lite.environments import create_environment
from alf_lite.training.loop import loop_of
from tests.building import OffPolicySpy, Spy, build, collected, episodes_of, metrics_of, quickly, trained
from tests.simulators import IsaacRamp, Ramp
from tests.worlds import Counter

MODES = ["NextStep", "SameStep", "Disabled"]


def ramp(kind=Ramp, **kwargs):
    return create_environment(kind, 4, env_kwargs=kwargs, seed=0, info_keys=["height"])


def transitions_of(env, key=None):
    """For each environment, how often each ``(observation, reward, next observation, discount)`` is valid."""
    algorithm, counts = build(Spy, env), [collections.Counter() for _ in range(4)]
    for _ in range(12):
        unrolled = collected(algorithm, 5, False, bootstrap=True).experience
        seen = (unrolled.observation[key] if key else unrolled.observation)[..., 0].tolist()
        for t, b in unrolled.valid.nonzero().tolist():
            counts[b][
                seen[t][b], unrolled.reward[t + 1, b].item(), seen[t + 1][b], unrolled.discount[t + 1, b].item()
            ] += 1
    return counts


def whole_episodes(index, env, last=None):
    """What the simulator has stepped through. With next-step reset, each episode takes one call more."""
    length, calls = 2 + index % 3, 60
    if env.pauses:
        calls = env.get_attr("ramp")[0].steps if isinstance(env.observation_spec(), dict) else env.get_attr("steps")[0]
    times = collections.Counter(call % (length + (not env.pauses)) for call in range(calls))
    return {(t, t + 1, t + 1, float(index % 2 or t + 1 < length)): times[t] for t in range(last or length)}


@pytest.mark.parametrize("arrays", [False, True], ids=["tensors", "arrays"])
@pytest.mark.parametrize("mode", MODES)
def test_each_transition_is_trained_on_once_with_its_true_last_observation(mode, arrays):
    env = ramp(mode=mode, arrays=arrays, heeds_mask=mode == "Disabled")
    assert transitions_of(env) == [whole_episodes(index, env) for index in range(4)]


@pytest.mark.parametrize("mode", MODES)
def test_gymnasiums_own_vector_environment_gives_the_same_steps_in_each_mode(mode):
    makers = [functools.partial(Counter, 2 + i % 3, i % 2 == 0, (1.0, 2.0, 3.0, 4.0)) for i in range(4)]
    env = create_environment(gym.vector.SyncVectorEnv(makers, autoreset_mode=mode), info_keys=["is_success"])
    assert transitions_of(env) == [whole_episodes(index, env) for index in range(4)] and not env.pauses
    env.reset()
    last = [env.step(torch.zeros(4, dtype=torch.int64)) for _ in range(2)][-1]
    assert last.env_info["is_success"].tolist() == [1, 0, 0, 0]


@pytest.mark.parametrize("arrays", [False, True], ids=["tensors", "arrays"])
def test_a_truncated_last_transition_is_not_valid_where_its_observation_is_lost(arrays):
    counts = transitions_of(env := ramp(mode="SameStep", final_key=None, arrays=arrays))
    assert [counts[1], counts[3]] == [whole_episodes(1, env, last=2), whole_episodes(3, env, last=1)]
    # A termination needs no last observation, and repeats the one before.
    assert counts[0] == dict(zip([(0, 1, 1, 1), (1, 2, 1, 0)], whole_episodes(0, env).values(), strict=True))


@pytest.mark.parametrize("compile", [False, True])
def test_replay_never_trains_a_transition_into_a_lost_observation(compile):
    config = {"batch_source": "replay", "unroll_length": 1, "mini_batch_length": 1, "mini_batch_size": 32}
    with without_compiler():
        algorithm = trained(small_dqn(), ramp(mode="SameStep", final_key=None), 30, compile=compile, **config)
    batch = [loop_of(algorithm).source.sample() for _ in range(20)]
    pairs = {
        tuple(each.observation[:, b, 0].tolist())
        for each in batch
        for b in range(32)
        if each.valid[0, b] and each.discount[1, b]
    }
    assert pairs == {(0, 1), (1, 2), (2, 3)}
    assert not compile or loop_of(algorithm).rollout.compiled.runs


def small_dqn():
    return functools.partial(alf_lite.algorithms.DqnAlgorithm, optimizer=alf_lite.optimizers.Adam())


@pytest.mark.parametrize("mode", MODES)
def test_episodes_have_their_returns_and_the_info_of_their_last_step(mode):
    algorithm = build(Spy, ramp(mode=mode), unroll_length=7)
    episodes = episodes_of(algorithm)
    for _ in range(3):
        algorithm.train_iter()
    found = {(each.env_id, each.length, float(each.total_reward), *each.info.items()) for each in episodes}
    assert found == {(i, n, n * (n + 1) / 2, ("height", 10.0 * n)) for i, n in enumerate((2, 3, 4, 2))}


def test_tensors_reach_the_simulator_clipped_and_never_pass_through_numpy(monkeypatch):
    env, given = ramp(action_space=spaces.Box(-1, 1, (2,))), []
    monkeypatch.setattr(
        Ramp, "step", lambda self, actions, step=Ramp.step: (given.append(actions), step(self, actions))[1]
    )
    monkeypatch.setattr(torch.Tensor, "numpy", None)
    monkeypatch.setattr(torch.Tensor, "__array__", None)
    step = env.step(torch.tensor([[3.0, 0.5]] * 4))
    assert given[0].tolist() == [[1, 0.5]] * 4 and step.prev_action.tolist() == [[3, 0.5]] * 4


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        (0, torch.zeros(4, 2), r"observation of shape \(4, 2\); it declares \(4, 1\)"),
        (1, torch.zeros(3), r"reward of shape \(3,\)"),
        (2, None, "terminated as None"),
        (2, torch.full((4,), torch.nan), "NaN as terminated"),
        (3, torch.full((4,), torch.nan), "NaN as truncated"),
        (0, torch.full((4, 1), torch.nan), "environment 0 returned NaN in observation at step 1"),
    ],
)
def test_a_wrong_step_is_refused_by_name(place, value, message):
    class Wrong(Ramp):
        def step(self, actions):
            result = list(super().step(actions))
            result[place] = value
            return tuple(result)

    with pytest.raises(UserError, match=message):
        trained(OffPolicySpy, ramp(Wrong), 1)


def test_an_unknown_reset_convention_is_refused():
    env = Ramp()
    env.metadata = {"autoreset_mode": "sometimes"}
    with pytest.raises(UserError, match="must be an AutoresetMode, not 'sometimes'"):
        create_environment(env)


ISAAC_LAB, MJLAB = {"compute_final_obs": False}, {"auto_reset": True}
either_simulator = pytest.mark.parametrize("settings", [ISAAC_LAB, MJLAB], ids=["Isaac Lab", "mjlab"])


@either_simulator
def test_isaacs_api_gives_true_last_observations(settings):
    env = ramp(IsaacRamp, **settings)
    assert transitions_of(env, key="actor") == [whole_episodes(index, env) for index in range(4)]
    env.set_attr("friction", 0.9)
    assert env.get_attr("friction") == [0.9] * 4 and getattr(env.get_attr("cfg")[0], "auto_reset", True)


def test_an_isaac_lab_without_last_observations_loses_only_truncated_last_transitions():
    counts = transitions_of(env := ramp(IsaacRamp), key="actor")
    assert counts[1] == whole_episodes(1, env, last=2) and counts[2][3, 4, 3, 0] == whole_episodes(2, env)[3, 4, 4, 0]


def test_a_finite_horizon_terminates():
    counts = transitions_of(ramp(IsaacRamp, auto_reset=True, is_finite_horizon=True), key="actor")
    assert counts[1].keys() == {(0, 1, 1, 1), (1, 2, 2, 1), (2, 3, 3, 0)}


@either_simulator
def test_one_environments_reset_leaves_the_others_histories_alone(settings):
    unrolled = collected(build(Spy, ramp(IsaacRamp, **settings)), 40, False, bootstrap=True).experience
    seen = {tuple(each) for each in unrolled.observation["history"][unrolled.valid].tolist()}
    assert seen == {(0, 0, 0, 0), (0, 0, 0, 1), (0, 0, 1, 2), (0, 1, 2, 3)}


@either_simulator
def test_each_episode_is_reset_once_and_gets_the_logs_of_that_reset(settings):
    simulator, key = IsaacRamp(**settings), "Episode_Reward/count"
    algorithm = build(Spy, create_environment(simulator, info_keys=[key]), unroll_length=40)
    episodes = episodes_of(algorithm)
    algorithm.train_iter()
    ended = collections.Counter(each.env_id for each in episodes)
    assert simulator.ramp.resets.tolist() == [ended[index] + 1 for index in range(4)]
    # A log is the mean over the episodes that ended together.
    assert sum(each.info[key] for each in episodes) == pytest.approx(sum(each.total_reward for each in episodes))


@either_simulator
def test_an_episode_that_the_simulator_terminates_for_nan_does_not_end_the_run(settings):
    counts = transitions_of(ramp(IsaacRamp, blows_up=True, **settings), key="actor")
    assert counts[0].keys() == {(0, 1, 1, 1), (1, 2, 0, 0)}


def test_sac_trains_on_unbounded_actions_once_they_get_the_bounds_that_it_asks_for():
    with pytest.raises(UserError, match=r"create_environment\.action_bounds"):
        quickly("sac", IsaacRamp(**MJLAB), root_dir="refused")
    params = {"create_environment.action_bounds": (-3, 3)}
    policy = quickly("sac", IsaacRamp(**MJLAB), params=params, initial_collect_steps=0, compile=False)
    assert policy.algorithm.action_spec.maximum == 3
    with pytest.raises(UserError, match="lacks bounds"):
        create_environment("Pendulum-v1", action_bounds=(-3, 3))


def test_a_simulator_trains_evaluates_and_plays_from_its_name_with_a_privileged_critic():
    keys = {"PPOAlgorithm.actor_observation_keys": "actor", "PPOAlgorithm.critic_observation_keys": "critic"}
    params = {
        **keys,
        "create_environment.info_keys": ["Metrics/pace"],
        "create_environment.env_kwargs": {"auto_reset": True},
    }
    policy = alf_lite.train(
        "ppo",
        "tests.simulators:IsaacRamp",
        root_dir="run",
        params=params,
        num_iterations=2,
        unroll_length=8,
        evaluate=True,
    )
    assert policy({"actor": torch.ones(1)}).shape == (1,)
    assert (metrics_of()[-1]["Metrics/pace"], metrics_of()[-1]["eval_return"]) == (2, 3)
