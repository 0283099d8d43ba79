"""What an environment returns is read as its spaces and Gymnasium's conventions say, or refused in one message."""

import functools
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from alf_lite import Conf, UserError, algorithms, schedules
from alf_lite.bin import play, train
from alf_lite.environments import create_environment
from alf_lite.environments.wrappers import ActionMaskFromInfo
from alf_lite.metrics import EpisodeAccumulator
from tests import worlds
from tests.building import SHORT, build, mean_return, metrics_of, trained, with_adam, world

BYTES, FLOATS = spaces.Box(0, 255, (1,), np.uint8), spaces.Box(-1, 1, (3,))


class Returns(gym.Env):
    """Starts well, and then returns what it was told to."""

    action_space, metadata = spaces.Discrete(2), {"render_modes": ["rgb_array"]}

    def __init__(self, space=FLOATS, changes=None, first=None, frame=None, render_mode=None):
        self.observation_space, self.changes, self.first = space, changes or {}, first
        self.frame, self.render_mode = frame, render_mode

    def reset(self, *, seed=None, options=None):
        return (self.observation_space.sample(), {}) if self.first is None else self.first

    def step(self, action):
        usual = {"observation": self.observation_space.sample(), "reward": 1, "terminated": 0, "truncated": 0}
        return tuple(value for value in (usual | {"info": {}} | self.changes).values() if value is not ...)

    def render(self):
        return self.frame


class Pair(gym.vector.VectorEnv):
    """Two environments that pay [1, 10] a step, for 5 and for 3 steps."""

    single_observation_space, single_action_space = FLOATS, spaces.Discrete(2)
    reward_space = spaces.Box(0, 10, (2,))

    def __init__(self, num_envs=2, shape=(2, 3), info=None, render_mode=None):
        self.num_envs, self.shape, self.info, self.render_mode = num_envs, shape, info or {}, render_mode

    def reset(self, *, seed=None, options=None):
        self.count, self.lengths = np.zeros(self.num_envs, int), np.array([5, 3])[: self.num_envs]
        return np.zeros(self.shape), {}

    def step(self, actions):
        self.count = (self.count + 1) % (self.lengths + 1)
        ended, rewards = (self.count == self.lengths).astype(int), [[1, 10]] * self.num_envs
        return np.zeros(self.shape), rewards, ended, [False] * self.num_envs, self.info

    def render(self):
        return [np.full((4, 6, 3), 0.5)] * self.num_envs


def first_step(env_class, count=1, **options):
    creation = {key: options.pop(key) for key in ("info_keys", "max_episode_steps") if key in options}
    env = create_environment(env_class, count, env_kwargs=options, **creation)
    return env.step(torch.zeros(count, dtype=torch.int64))


def test_a_vector_environments_reward_components_stay_with_their_environment():
    env, tracker = create_environment(Pair, 2), EpisodeAccumulator()
    steps = [env.reset(), *(env.step(torch.zeros(2, dtype=torch.int64)) for _ in range(7))]
    episodes = [each for step in steps for each in tracker.add(step.step_type.numpy(), step.reward.numpy(), ())]
    assert [each.total_reward.tolist() for each in episodes] == [[3, 30], [5, 50], [3, 30]]
    assert steps[3].discount.tolist() == [1, 0] and steps[4].reward.tolist() == [[1, 10], [0, 0]]


@pytest.mark.parametrize("shape", [(3,), (2, 1), (3, 2), ()])
def test_a_vector_environments_observation_is_not_broadcast(shape):
    with pytest.raises(UserError, match=r"observation of shape .* it declares \(2, 3\)"):
        first_step(Pair, 2, shape=shape)


def test_a_vector_environments_info_counts_only_where_its_mask_says():
    info = {"score": np.array([0.0, 4.0]), "_score": np.array([False, True])}
    assert first_step(Pair, 2, info=info, info_keys=["score"]).env_info["score"].nan_to_num(-1).tolist() == [-1, 4]


@pytest.mark.parametrize(
    ("space", "value"),
    [*((BYTES, each) for each in (0.7, 300, -1, np.nan)), (spaces.Discrete(4), 7), (spaces.Discrete(2, start=1), 0)],
)
def test_a_value_outside_an_integer_space_is_named(space, value):
    with pytest.raises(UserError, match=rf"observation\.part with the value {value}, but its space holds"):
        first_step(Returns, space=spaces.Dict(part=space), changes={"observation": {"part": value}})


def test_whole_floats_lists_and_floats_beyond_their_bounds_are_converted():
    space = spaces.Dict(bytes=BYTES, floats=FLOATS, choice=spaces.Discrete(4))
    observation = {"bytes": [255.0], "floats": torch.tensor([[2.0, 0, 0]]), "choice": np.array([3.0]), "other": "x"}
    step = first_step(Returns, space=space, changes={"observation": observation, "terminated": np.array([1])})
    assert [part.tolist() for _, part in sorted(step.observation.items())] == [[[255]], [3], [[2, 0, 0]]]
    assert (step.is_last().item(), step.discount.item()) == (True, 0)


@pytest.mark.parametrize("limit", [None, 10], ids=["bare", "inside a time limit"])
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"changes": {"truncated": ...}}, r"step must return \(observation, reward, terminated, truncated, info\)"),
        ({"first": np.zeros(3)}, r"return \(observation, info\).* one ndarray"),
        ({"first": (0, 1), "space": spaces.Tuple([spaces.Discrete(2)] * 2)}, r"return \(observation, info\)"),
        ({"space": spaces.Dict(a=BYTES), "changes": {"observation": {"b": 1}}}, r"no observation\.a: .*\['b'\]"),
        ({"changes": {"info": {"why": "fell"}}, "info_keys": ["why"]}, r"info\['why'\] as 'fell'; it must be numbers"),
        ({"changes": {"reward": "1"}}, "reward as '1'"),
        ({"changes": {"observation": None}}, "None as observation"),
        ({"changes": {"observation": [1, [2, 3]]}}, "it must be numbers"),
    ],
)
def test_a_result_in_another_form_gets_one_message(options, words, limit):
    with pytest.raises(UserError, match=words):
        first_step(Returns, max_episode_steps=limit, **options)


def test_an_old_reset_gets_one_message_and_the_users_own_error_keeps_its_traceback():
    with pytest.raises(UserError, match="reset must take seed and options"):
        first_step(type("Old", (Returns,), {"reset": lambda self: np.zeros(3)}))
    with pytest.raises(ValueError, match=r"^too many values"):
        first_step(type("Buggy", (Returns,), {"step": lambda self, action: [a for a, _ in ["abc"]]}))


@pytest.mark.parametrize(
    ("frame", "value"),
    [
        (np.full((4, 6, 3), 0.5), 128),
        (np.full((4, 6, 4), 200.0), 200),
        (np.full((4, 6), 7), 7),
        (np.ones((4, 6, 1), np.uint8), 1),
    ],
)
def test_a_frame_becomes_rgb_bytes(frame, value):
    given = create_environment(Returns, env_kwargs={"frame": frame}, render_mode="rgb_array").render()
    assert (given.shape, given.dtype, np.unique(given).tolist()) == ((4, 6, 3), np.uint8, [value])


@pytest.mark.parametrize("frame", [np.zeros((3, 8, 8)), np.full((4, 6, 3), np.nan), np.full((4, 6), 300), "text"])
def test_anything_else_is_no_frame(frame):
    with pytest.raises(UserError, match="must"):
        create_environment(Returns, env_kwargs={"frame": frame}, render_mode="rgb_array").render()


def test_a_vector_environment_class_gets_the_render_mode():
    assert (create_environment(Pair, 2, render_mode="rgb_array").render() == 128).all()


@pytest.mark.parametrize(("name", "value"), [("difficulty", 1), ("autoreset_mode", "SameStep")])
def test_an_atari_argument_that_cannot_be_used_is_refused(name, value):
    with pytest.raises(UserError, match=name):
        create_environment("ALE/Pong-v5", env_kwargs={name: value})


class TwoChoices(gym.Env):
    """Allows only the action [1, 0] or [0, 2], and says so in the given form."""

    action_space = spaces.MultiDiscrete([2, 3])

    def __init__(self, form):
        self.form = form
        masks = {
            "tuple": spaces.Tuple([spaces.MultiBinary(2), spaces.MultiBinary(3)]),
            "matrix": spaces.MultiBinary((2, 3)),
            "short": spaces.MultiBinary(3),
        }
        mask = masks.get(form, spaces.MultiBinary(5))
        self.observation_space = spaces.Discrete(1) if form == "info" else spaces.Dict(action_mask=mask)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.allowed = [[1, 0], [0, 2]][self.np_random.integers(2)]
        rows = np.eye(3, dtype=np.int8)[self.allowed]
        parts = rows[0, :2], rows[1]
        mask = {"action_mask": {"flat": np.hstack(parts), "matrix": rows}.get(self.form, parts)}
        return (0, mask) if self.form == "info" else (mask, {})

    def step(self, action):
        assert action.tolist() == self.allowed
        observation, info = self.reset()
        return observation, 1.0, True, False, info


@pytest.mark.parametrize("form", ["flat", "tuple", "matrix", "info"])
@pytest.mark.parametrize("own_actor", [False, True])
def test_a_mask_of_several_choices_is_obeyed(form, own_actor):
    class Actor(torch.nn.Linear):
        def forward(self, observation):
            return super().forward(torch.ones(len(torch.utils._pytree.tree_leaves(observation)[0]), 1))

    wrappers = [ActionMaskFromInfo] * (form == "info")
    env = create_environment(TwoChoices, 4, env_kwargs={"form": form}, gym_env_wrappers=wrappers)
    ctor = with_adam(algorithms.PPOAlgorithm, **{"actor_network_ctor": Actor(1, 6)} if own_actor else {})
    assert mean_return(trained(ctor, env, 2), epsilon=1.0) == 1


def test_a_mask_of_another_size_is_refused_at_start_up():
    with pytest.raises(UserError, match=r"action_mask has the shape \(3,\).*\(5,\)"):
        build(with_adam(algorithms.PPOAlgorithm), create_environment(TwoChoices, env_kwargs={"form": "short"}))


def test_an_absent_agent_shows_a_member_of_its_space():
    class FromOne(worlds.Party):
        def observation_space(self, agent):
            return spaces.Discrete(2, start=1)

        def reset(self, seed=None, options=None):
            return dict.fromkeys(super().reset()[0], 2), {}

    step = create_environment(functools.partial(FromOne, {"a": (0, 2), "b": (1, 2)})).reset()
    assert [step.observation[name]["observation"].item() for name in "ab"] == [2, 1]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("statement", "name"),
    [
        ("import gymnasium", "gymnasium.wrappers.ClipReward"),
        ("import gymnasium.wrappers", "ClipReward"),
        ("from gymnasium import wrappers", "wrappers.ClipReward"),
    ],
)
def test_a_conf_names_a_wrapper_of_a_package_that_it_imports(statement, name, workers, capsys):
    lines = [statement, f"create_environment.gym_env_wrappers = [@{name}]", f"{name}.max_reward = 0.5"]
    lines += [f"create_environment.num_workers = {workers}", "create_environment.num_parallel_environments = 1"]
    Path("mine.gin").write_text("\n".join(["include 'ppo.gin'", *lines]))
    assert train.main(["--conf=mine.gin", "--env=tests.worlds:Counter", "--root_dir=run", *SHORT]) == 0
    assert metrics_of()[-1]["return"] == 1.5
    assert play.main(["--root_dir=run", "--norender"]) == 0
    captured = capsys.readouterr()
    assert "return 1.5" in captured.out and not captured.err


def test_an_imported_name_does_not_hide_ours_from_a_later_conf():
    for lines in (["import gymnasium", "x.TimeLimit.max_episode_steps = 1"], ["TimeLimit.max_episode_steps = 2"]):
        lines = [line.replace("x.", "gymnasium.wrappers.") for line in lines]
        name = lines[-1].partition(".max")[0]
        with Conf(params=[*lines, f"create_environment.gym_env_wrappers = [@{name}]"]).applied():
            assert world("Counter").step(torch.zeros(1)).is_last().item() == ("gymnasium" in name)


def test_a_schedule_that_would_stand_still_in_a_worker_is_refused():
    rising = schedules.LinearScheduler("percent", [(0, 0), (1, 1)])
    with pytest.raises(UserError, match="cannot follow a schedule"):
        world("Counter", 1, {"step": rising}, num_workers=1)
    with Conf(params=["Counter.step = @CollectorScheduler()"]).applied(), pytest.raises(UserError, match="schedule"):
        world("Counter", num_workers=1)
