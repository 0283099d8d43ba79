import dataclasses
import os

import gin
import gymnasium as gym
import numpy as np
import psutil
import pytest
import torch
from gymnasium import spaces
from torch.testing import assert_close

from alf_lite import UserError, nest
from alf_lite.algorithms import PPOAlgorithm
from alf_lite.environments import create_environment, wrappers
from alf_lite.errors import WorkerError
from alf_lite.training.evaluation import run_episodes
from tests.building import Spy, build, episodes_of, trained, with_adam, world
from tests.worlds import Counter


def steps_of(env, count):
    action = nest.map_structure(
        lambda spec: torch.ones((env.batch_size, *spec.shape), dtype=spec.dtype), env.action_spec()
    )
    steps = [env.reset(), *(env.step(action) for _ in range(count))]
    env.close()
    return nest.map_structure(lambda *leaves: torch.stack(leaves), *steps)


@pytest.mark.parametrize("workers", [0, 2, None])
def test_episodes_end_and_restart_by_the_contract(workers):
    steps = steps_of(world("Counter", 2, [{"length": 2, "terminates": True}, {"length": 3}], num_workers=workers), 4)
    assert steps.step_type.T.tolist() == [[0, 1, 2, 0, 1], [0, 1, 1, 2, 0]]
    assert steps.observation[..., 0].T.tolist() == [[0, 1, 2, 0, 1], [0, 1, 2, 3, 0]]
    assert steps.discount.T.tolist() == [[1, 1, 0, 1, 1], [1, 1, 1, 1, 1]]
    assert steps.reward.T.tolist() == steps.prev_action.T.tolist() == [[0, 1, 1, 0, 1], [0, 1, 1, 1, 0]]


@pytest.mark.parametrize("native", [True, False])
def test_a_time_limit_cuts_off_and_a_fall_terminates(native):
    options = {"seed": 0, "gym_env_wrappers": [] if native else [wrappers.FlattenObservation]}
    cut = steps_of(create_environment("CartPole-v1", 8, max_episode_steps=2, **options), 5)
    assert (cut.step_type[:, 0].tolist(), cut.discount.min(), cut.reward[3].max()) == ([0, 1, 2] * 2, 1, 0)
    fallen = steps_of(create_environment("CartPole-v1", 8, **options), 15)
    assert fallen.is_last().any() and fallen.is_last().equal(fallen.discount == 0)


@pytest.mark.parametrize(
    "space",
    [
        spaces.MultiDiscrete([[2, 3], [4, 5]]),
        spaces.MultiBinary([2, 3]),
        spaces.MultiDiscrete([2, 3], np.int8, start=[-4, 7]),
        spaces.Discrete(3, start=-1),
        spaces.Box(0.1, 0.3, (), np.float64),
        spaces.Box(-np.inf, np.array([np.inf, 1], np.float32)),
        spaces.Box(-2, 2, (2, 2), np.int16),
        spaces.Box(0, 1, (2,), np.bool_),
        spaces.Box(0.1, 0.2, (2,), np.float16),
        spaces.Dict([("z", spaces.Discrete(2)), ("a", spaces.Tuple([spaces.Box(0, 1, (2,)), spaces.MultiBinary(2)]))]),
        spaces.OneOf([spaces.Discrete(3, start=2), spaces.Box(1, 2, (2,))]),
    ],
    ids=str,
)
def test_every_fixed_size_space_trains_and_gets_only_its_members(space):
    algorithm = trained(with_adam(PPOAlgorithm), world("Echo", 2, {"space": space}), 2)
    assert algorithm.get_step_metrics()[0].result() == 3
    assert all(parameter.isfinite().all() for parameter in algorithm.parameters())


@pytest.mark.parametrize("space", [spaces.Sequence(spaces.Discrete(2)), spaces.Graph(spaces.Discrete(2), None)])
def test_an_action_of_no_fixed_size_is_refused_by_name(space):
    with pytest.raises(UserError, match=f"action.part is a {type(space).__name__}"):
        world("Echo", 1, {"space": spaces.Dict({"part": space})})


@pytest.mark.parametrize("workers", [0, 1])
def test_one_seed_fixes_every_generator_and_reused_buffers_do_no_harm(workers):
    first, again, other = (steps_of(world("Untidy", 2, seed=seed, num_workers=workers), 3) for seed in (0, 0, 1))
    assert_close(first, again)
    assert len(torch.cat([first.observation, other.observation]).unique()) == 64
    assert (first.prev_action[1:] == 1).all()


def test_workers_get_gin_bindings_and_late_registrations_but_not_torch():
    gym.register("LateCounter-v0", Counter)
    gin.parse_config("Counter.step = 5.0\nwrappers.TimeLimit.max_episode_steps = 2")
    env = create_environment(
        "LateCounter-v0", 4, 2, gym_env_wrappers=[wrappers.TimeLimit], info_keys=["pid", "has_torch"]
    )
    steps = steps_of(env, 2)
    assert (steps.observation[2] == 10).all() and steps.is_last()[2].all()
    pids = {int(pid) for pid in steps.env_info["pid"][1]}
    assert len(pids - {os.getpid()}) == 2 and not steps.env_info["has_torch"][1].any()
    assert not any(map(psutil.pid_exists, pids))


@pytest.mark.parametrize(("fault", "cause"), [("raise", "the gearbox broke"), ("exit", "exited with status 3")])
def test_a_failing_worker_ends_the_run_by_name_and_cause(fault, cause):
    env = world("Counter", 2, [{}, {"fault": (fault, 3)}], num_workers=2)
    with pytest.raises(WorkerError, match=f"(?s)worker 1 .*{cause}"):
        steps_of(env, 5)
    env.close()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"env_name": None}, "as env= or with --env"),
        ({"env_name": "CartPol-v1"}, "CartPole"),
        ({"env_name": "Pendulum-v0"}, "Pendulum-v1"),
        ({"env_name": "nowhere:Thing-v0"}, "module 'nowhere'"),
        ({"env_kwargs": {"colour": 1}}, "no argument 'colour'"),
        ({"env_kwargs": [{}, {}]}, "2 dicts for 1"),
        ({"num_parallel_environments": 10**9}, "from 1 to 65,536"),
    ],
)
def test_a_mistake_is_named(options, message):
    with pytest.raises(UserError, match=message):
        create_environment(**{"env_name": "CartPole-v1", **options})


def test_wrappers_turn_a_task_into_pixels_and_choices():
    gin.parse_config("ResizeImage.height = 12\nResizeImage.width = 16\nwrappers.DiscretizeAction.bins = 7")
    chain = [wrappers.RenderObservation, wrappers.ResizeImage, wrappers.DiscretizeAction]
    env = world(
        "Counter", 1, {"action_space": spaces.Box(-1, 1, (1,))}, gym_env_wrappers=chain, render_mode="rgb_array"
    )
    assert env.action_spec().maximum == 6
    frames = steps_of(env, 2).observation
    assert (frames.shape, frames.dtype, len(frames.unique())) == ((3, 1, 1, 12, 16), torch.uint8, 3)


def test_taxis_mask_moves_into_its_observation():
    step = create_environment("Taxi", gym_env_wrappers=[wrappers.ActionMaskFromInfo]).reset()
    taxi = gym.make("Taxi-v4").unwrapped
    assert (
        step.observation["action_mask"][0].tolist() == taxi.action_mask(int(step.observation["observation"])).tolist()
    )


def test_atari_gives_single_frames_true_scores_and_a_rendering_of_the_same_game():
    env = create_environment("SpaceInvadersNoFrameskip-v4", seed=0, render_mode="rgb_array")
    assert env.observation_spec().shape == (1, 84, 84)
    rewards = [env.step(torch.tensor([1])).reward.item() for _ in range(120)]
    assert max(rewards) >= 5
    from PIL import Image

    rendered = np.asarray(Image.fromarray(env.render()).convert("L").resize((84, 84), Image.Resampling.BOX))
    assert np.corrcoef(rendered.flatten(), env.current_time_step().observation.flatten())[0, 1] > 0.97


@pytest.mark.parametrize("chain", [[], [wrappers.RepeatAction]], ids=["native", "plain"])
def test_a_time_limit_of_zero_removes_ataris_own(chain):
    import ale_py  # noqa: F401

    spec = gym.spec("PongNoFrameskip-v4")
    short = dataclasses.replace(spec, kwargs={**spec.kwargs, "max_num_frames_per_episode": 80})
    for limit in (None, 0):
        steps = steps_of(create_environment(short, max_episode_steps=limit, gym_env_wrappers=chain), 45)
        assert steps.is_last().any() == (limit is None)


def test_panda_judges_goals_for_hindsight():
    env = create_environment("PandaReach-v3", seed=0)
    reward, ended = env.judge_goals(torch.zeros(2, 3), torch.tensor([[0.0, 0, 0.01], [0, 0, 1]]))
    assert (reward.tolist(), ended.tolist()) == ([0, -1], [True, False])
    env.close()


@pytest.mark.parametrize(("name", "workers"), [("Pendulum-v1", 0), ("Pendulum-v1", 2), ("HalfCheetahBulletEnv-v0", 0)])
def test_short_episodes_are_trained_on_but_neither_reported_nor_evaluated(name, workers):
    options = {"max_episode_steps": 5, "short_episode_share": 0.5, "short_episode_steps": 2}
    algorithm = build(Spy, create_environment(name, 4, workers, **options), unroll_length=6)
    episodes = episodes_of(algorithm)
    assert algorithm.train_iter() == 2 * 5 + 2 * 4
    batch = algorithm.batches[0]
    assert (
        batch.is_last().T.nonzero().tolist() == [[0, 5], [1, 2], [1, 5], [2, 5], [3, 2], [3, 5]]
        and batch.discount.all()
    )
    assert [(each.env_id, each.length) for each in episodes] == [(0, 5), (2, 5)]
    played = run_episodes(create_environment(name, batch_size=2, **options), algorithm, 0.0, 2)
    assert [each.length for each in played] == [5, 5]


def test_short_episodes_are_refused_where_the_time_limit_is_not_ours():
    with pytest.raises(UserError, match="short_episode_share cannot be used with Ramp"):
        create_environment("tests.simulators:Ramp", 4, short_episode_share=0.5)


def test_a_repeated_action_sums_its_rewards_and_stops_with_the_episode():
    env = world("Counter", 1, {"length": 5}, gym_env_wrappers=[wrappers.RepeatAction])
    env.reset()
    steps = [env.step(torch.zeros(1, dtype=torch.int64)) for _ in range(3)]
    assert [(each.reward.item(), each.step_type.item()) for each in steps] == [(2, 1), (2, 1), (1, 2)]
