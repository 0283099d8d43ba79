"""Environments that are written as tensor functions: the shipped ones against their originals, and a user's own."""

import collections
import functools

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch.testing import assert_close

import alf_lite
from alf_lite import StepType, UserError
from alf_lite.compile import backends
from alf_lite.environments import RandomStreams, TensorTask, create_environment
from alf_lite.environments.suites.tensor_tasks import CartPole, FrozenLake, Pendulum
from alf_lite.training.loop import loop_of
from tests.building import metrics_of, quickly


def streams(count):
    return RandomStreams(torch.randint(2**62, (count,)))


@pytest.mark.parametrize(("task", "name"), [(CartPole(), "CartPole-v1"), (Pendulum(), "Pendulum-v1")])
def test_each_step_is_the_originals(task, name):
    original, random, endings = gym.make(name), streams(1), 0
    assert (task.observation_space, task.action_space) == (original.observation_space, original.action_space)
    assert task.max_episode_steps == original.spec.max_episode_steps
    original.reset(seed=0), original.action_space.seed(0)
    for _ in range(600):
        state, action = torch.tensor(original.unwrapped.state).float()[None], original.action_space.sample()
        if isinstance(task, Pendulum):
            state = (state[:, 0] + np.pi) % (2 * np.pi) - np.pi, state[:, 1]
        state, reward, terminated = task.step(state, torch.tensor(action)[None], random)
        wanted = original.step(action)
        assert_close(task.observe(state)[0], torch.tensor(wanted[0]), atol=1e-5, rtol=0)
        assert (reward.item(), terminated.item()) == (pytest.approx(wanted[1], abs=1e-4), wanted[2])
        if any(wanted[2:4]):
            endings += bool(original.reset())
    ours = task.observe(task.reset(streams(2000)))
    theirs = torch.tensor(np.array([original.reset()[0] for _ in range(2000)]))
    assert endings > 2 and ((ours.mean(0) - theirs.mean(0)).abs() < 0.15 * theirs.std(0)).all()
    assert_close(ours.std(0), theirs.std(0), atol=0, rtol=0.06)


def test_the_lake_has_the_originals_outcomes_and_chances():
    task, original, tries = FrozenLake(), gym.make("FrozenLake8x8-v1"), 900
    assert task.max_episode_steps == original.spec.max_episode_steps and not task.reset(streams(5)).any()
    for cell, actions in original.unwrapped.P.items():
        for action, outcomes in actions.items() if len(actions[0]) > 1 else ():
            found = task.step(torch.full((tries,), cell), torch.full((tries,), action), streams(tries))
            counts, wanted = collections.Counter(zip(*(each.tolist() for each in found), strict=True)), {}
            for chance, *outcome in outcomes:
                wanted[tuple(outcome)] = wanted.get(tuple(outcome), 0) + chance * tries
            assert dict(counts) == pytest.approx(wanted, abs=70)


def test_a_stream_is_splitmix_and_depends_only_on_its_seed():
    random = RandomStreams(torch.tensor([1234567, 5]))
    found = torch.cat([random.uniform()[:, None], random.uniform(2)], 1)[0]
    published = 6457827717110365317, 3203168211198807973, 9817491932198370423
    assert found.tolist() == [(each >> 40) / 2**24 for each in published]
    normal, counts = streams(100).normal(200), streams(100).integers(3, 300).flatten().bincount()
    assert abs(normal.mean()) < 0.03 and abs(normal.std() - 1) < 0.03 and counts.sub(10_000).abs().max() < 300


class Walk(TensorTask):
    """It moves by its action, and ends beyond 2."""

    observation_space = gym.spaces.Dict({"place": gym.spaces.Box(-9, 9, ()), "mark": gym.spaces.Discrete(1000)})
    action_space, max_episode_steps = gym.spaces.Box(-1, 1, ()), 4

    def __init__(self, pay=1.0):
        super().__init__()
        self.pay = pay

    def reset(self, random):
        return {"place": 0 * random.uniform(), "mark": random.integers(1000)}

    def step(self, state, action, random):
        place = state["place"] + action
        return {**state, "place": place}, self.pay * place, place > 2, {"far": place > 2}

    def render(self, state):
        return np.full((4, 4, 3), int(state["place"]), np.uint8)


def test_episodes_end_and_start_as_in_any_batch_and_a_step_is_not_written_over():
    def steps_of(**options):
        env = create_environment(Walk, 2, seed=0, info_keys=["far"], render_mode="rgb_array", **options)
        steps = [env.reset(), *(env.step(torch.tensor([5.0, 0.25])) for _ in range(6))]
        assert env.render()[0, 0, 0] == 2
        return [(*each[:3], each.observation["place"], each.prev_action, each.env_info) for each in steps]

    found = steps_of()
    assert [each[0].tolist() for each in found] == [[0, 0], [1, 1], [1, 1], [2, 1], [0, 2], [1, 0], [1, 1]]
    assert (found[3][2].tolist(), found[4][2].tolist()) == ([0, 1], [1, 1])
    assert_close(found, steps_of(gym_env_wrappers=[gym.Wrapper]), equal_nan=True)


def test_a_seed_fixes_each_environment_and_no_two_are_alike():
    first, again, other = (create_environment(Walk(), 8, seed=seed).reset().observation["mark"] for seed in (0, 0, 1))
    assert first.equal(again) and len({*first.tolist(), *other.tolist()}) == 16


def test_its_limit_and_arguments_can_be_set_and_a_function_can_be_evaluated_on_it():
    env = create_environment(Walk, max_episode_steps=1, env_kwargs={"pay": 3.0})
    env.reset()
    assert (step := env.step(torch.ones(1))).step_type.item() == StepType.LAST and step.reward.item() == 3
    assert alf_lite.evaluate(lambda observation: 0.25, Walk, 2).mean == 2.5


class Raises(alf_lite.Callback):
    def on_iteration(self, trainer):
        if trainer.algorithm._run.iteration == 8:
            trainer.env.set_attr("pay", 2.0)


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("conf", "env"), [("ppo", Walk), ("sac", "alf_lite/TensorPendulum-v0"), ("a2c", "alf_lite/TensorFrozenLake-v0")]
)
def test_compiled_into_the_rollout_it_gives_the_same_run(conf, env, monkeypatch):
    monkeypatch.setattr(backends, "_AN_OPERATION", 1e6)
    options = {"callbacks": Raises()} if env is Walk else {}
    options |= {"initial_collect_steps": 8, "mini_batch_size": 8} if conf == "sac" else {}
    params = {"Adam.eps": 1e-2, "create_environment.max_episode_steps": 20}
    train = functools.partial(quickly, conf, env, num_iterations=14, params=params, **options)
    compiled, eager = train(compile=True, root_dir="compiled"), train(compile=False)
    rollout = loop_of(compiled.algorithm).rollout
    assert rollout.holds_env and 3 <= rollout.compiled.runs < 14  # Each call is a whole unroll.
    assert_close(compiled.algorithm.state_dict(), eager.algorithm.state_dict(), atol=1e-3, rtol=1e-3)
    for name in ("env_steps", "return"):
        assert metrics_of("compiled")[-1][name] == pytest.approx(metrics_of()[-1][name], rel=1e-3)


def test_one_that_draws_from_numpy_is_stepped_outside_the_compiled_rollout(caplog):
    class Drawing(Walk):
        def reset(self, random):
            return {"place": 0 * random.uniform(), "mark": random.integers(np.random.randint(1, 1000))}

    with backends.without_compiler():
        rollout = loop_of(quickly("ppo", Drawing, num_iterations=4, compile="auto").algorithm).rollout
    assert rollout.compiled.runs and not rollout.holds_env and "Drawing uses np" in caplog.text


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ({"action_space": None}, "needs a Gymnasium space as its action_space"),
        ({"reset": lambda self, random: torch.zeros(())}, "first size is the batch's"),
        ({"step": lambda self, state, action, random: (state, action)}, "must return the next state"),
        ({"step": lambda self, state, action, random: (state, 1.0, action > 0)}, "reward as a tensor"),
        ({"step": lambda self, state, action, random: (state, action, action)}, "terminated as booleans"),
        ({"step": lambda self, state, action, random: ({**state, "mark": action}, action, action > 0)}, "reset gave"),
        ({"observe": lambda self, state: {"place": state["place"]}}, "no observation.mark"),
    ],
)
def test_a_mistake_is_named(members, cause):
    with pytest.raises(UserError, match=cause):
        create_environment(type("Wrong", (Walk,), members), 3).step(torch.zeros(3))


@pytest.mark.parametrize("name", ["CartPole", "Pendulum", "FrozenLake"])
def test_a_shipped_one_draws_its_state(name):
    env = create_environment(f"alf_lite/Tensor{name}-v0", seed=0, render_mode="rgb_array")
    env.reset()
    before = env.render().copy()
    for _ in range(6):
        env.step(env.action_spec().bounds()[1].expand(1, *env.action_spec().shape) // (1 + (name == "FrozenLake")))
    assert (env.render() != before).any()
