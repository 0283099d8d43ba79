"""``alf_lite.train(env=...)``, with no conf."""

import functools
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import alf_lite
from alf_lite import Conf, UserError
from alf_lite.bin import command
from alf_lite.training.loop import loop_of
from tests.building import metrics_of
from tests.games import InTurns, SideBySide
from tests.worlds import Bandit, Echo, Recall, Walk

SMALL = {"DefaultAgent.fc_layer_params": (32, 32), "TrainerConfig.mini_batch_size": 32}


def train(env, steps=200, params=(), **options):
    options = {"root_dir": "run", "seed": 0, "device": "cpu", "show_progress": False, "num_checkpoints": 1, **options}
    return alf_lite.train(env=env, num_env_steps=steps, params=SMALL | dict(params), **options)


def mean_return(policy, env, episodes=30):
    total = 0.0
    for seed in range(episodes):
        (observation, _), is_over = env.reset(seed=seed), False
        policy.reset()
        while not is_over:
            observation, reward, terminated, truncated, _ = env.step(policy(observation))
            total, is_over = total + reward, terminated or truncated
    return total / episodes


class Shows(gym.Env):
    """Observes random members of a space."""

    action_space = spaces.Discrete(3)

    def __init__(self, space):
        self.observation_space = space

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.count += 1
        return self.observation_space.sample(), float(action), self.count == 3, False, {}


EVERYTHING = spaces.Dict(
    grid=spaces.Box(0, 255, (5, 5, 2), np.uint8),
    frame=spaces.Box(0, 255, (72, 100, 3), np.uint8),
    jobs=spaces.Sequence(spaces.Dict(size=spaces.Box(0, 1, (2,)), kind=spaces.Discrete(3))),
    map=spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(2)),
    words=spaces.Text(12),
    table=spaces.Box(0, 1, (3, 2)),
    counts=spaces.Box(0, 4000, (2,), np.int64),
)


def test_a_run_records_its_choices_as_plain_bindings_with_reasons_and_resumes_with_them():
    train(Bandit, params={"TrainerConfig.initial_collect_steps": 7})
    text, stored = Path("run/choices.gin").read_text(), Conf("run/config.gin")
    assert "# There is an update for every 8 steps.\nTrainerConfig.num_updates_per_train_iter = 8\n" in text
    assert "initial_collect_steps" not in text and "\nDefaultAgent.gamma = 0.95\n" in text
    assert (stored.get("TrainerConfig.chooser"), stored.get("TrainerConfig.num_updates_per_train_iter")) == (None, 8)
    for conf in (None, "auto"):
        steps = 100 + metrics_of()[-1]["env_steps"]
        train(Bandit, steps, {"TrainerConfig.initial_collect_steps": 7}, conf=conf)
        assert metrics_of()[-1]["env_steps"] >= steps and Path("run/choices.gin").read_text() == text
    tuned = train(Bandit, conf=["auto", "run/choices.gin"], root_dir="tuned")
    assert tuned.algorithm.gamma == 0.95


def test_the_command_needs_only_an_environment_and_shows_its_choices(capsys):
    assert command.main(["train", "--env=CartPole-v1", "--conf_param=TrainerConfig.num_env_steps=60"]) == 0
    assert command.main(["play", "--norender", "--num_episodes=1"]) == 0
    assert len(list(Path("runs").glob("auto-*/choices.gin"))) == 1
    assert command.main(["train", "--env=Pendulum-v1", "--show"]) == 0
    assert "# Continuous actions need many updates.\nTrainerConfig.mini_batch_size = 256" in capsys.readouterr().out


def test_a_seeded_run_repeats_itself():
    first, second = (train("Pendulum-v1", 100, root_dir=name).algorithm.state_dict() for name in "ab")
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_it_takes_every_kind_of_action_at_once():
    space = spaces.Dict(
        bits=spaces.MultiBinary((2, 2)),
        gears=spaces.MultiDiscrete([2, 30], start=[-1, 5]),
        level=spaces.Box(-3, 3, (2,), np.int32),
        either=spaces.OneOf([spaces.Discrete(2), spaces.Box(0, 1, (1,))]),
        push=spaces.Box(np.float32([0, -np.inf, 2]), np.float32([1, np.inf, np.inf])),
    )
    policy = train(functools.partial(Echo, space), 100)
    assert space.contains(policy(space.sample())) and space.contains(policy(space.sample(), sample=True))


@pytest.mark.parametrize("exports", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_it_takes_every_kind_of_observation_at_once_and_replay_keeps_small_frames(exports):
    EVERYTHING.seed(0)
    policy = train(functools.partial(Shows, EVERYTHING), 60, {"DefaultAgent.memory": True}, mini_batch_size=4)
    kinds = sorted(type(each).__name__ for each in policy.algorithm.encoder.fields)
    assert kinds == ["Entities", "Graph", "Image", "Image", "Table", "Text"]
    assert loop_of(policy.algorithm).source.shards.buffer.stored.observation["frame"].shape[1:] == (3, 36, 50)
    observation = EVERYTHING.sample()
    assert alf_lite.load("run")(observation) == policy(observation)
    if exports:
        policy.export("policy.onnx")  # It compares the file's actions with the policy's.


def test_a_run_goes_on_when_a_list_outgrows_its_padding():
    class Growing(Largest):
        def reset(self, *, seed=None, options=None):
            self.episodes = getattr(self, "episodes", 0) + 1
            return super().reset(seed=seed)[0] * (1 if self.episodes < 12 else 5), {}

    policy = train(Growing, 160)
    assert Conf("run/config.gin").get("create_environment.padded_lengths") == {"observation": 32}
    assert "an update for every" in Path("run/choices.gin").read_text() and policy((np.float32(0.5),) * 50) in range(6)


def test_a_policy_has_no_state_unless_it_has_memory():
    policy = train(Bandit)
    assert policy(0) == policy([0, 1])[0]


def test_an_instance_that_cannot_be_copied_trains_alone():
    class Wired(Bandit):
        def __deepcopy__(self, memo):
            raise TypeError("it holds a connection")

        __reduce_ex__ = __deepcopy__

    assert train(Wired(), 20).algorithm.env.batch_size == 1


def test_a_pretrained_encoder_is_shared_gets_raw_input_and_stays_frozen():
    class Pretrained(torch.nn.Linear):
        def forward(self, frames):
            seen.append(frames)
            return super().forward(frames.flatten(1)[:, :5] / 255)

    seen, encoder = [], Pretrained(5, 4).requires_grad_(False)
    env = functools.partial(Shows, spaces.Dict(frame=EVERYTHING["frame"], speed=spaces.Box(0, 1, (1,))))
    agent = train(env, 60, {"DefaultAgent.encoder_ctor": {"frame": encoder}}, replay_buffer_length=50).algorithm
    (inside,) = (each for each in agent.modules() if isinstance(each, Pretrained))
    assert inside.weight.equal(encoder.weight) and {(each.dtype, each.shape[1:]) for each in seen} == {
        (torch.uint8, (72, 100, 3))
    }


def test_hindsight_is_used_where_the_task_can_judge_goals():
    class Unjudged(Walk):
        def compute_reward(self, achieved, desired, info):
            return info["distance"]

    assert train(Walk).algorithm.config.hindsight and alf_lite.load("run")(
        {"achieved_goal": [0], "desired_goal": [2]}
    ) in (0, 1)
    assert not train(Unjudged, root_dir="other").algorithm.config.hindsight


@pytest.mark.parametrize(("game", "container"), [(SideBySide, "MultiAgentAlgorithm"), (InTurns, "SelfPlayAlgorithm")])
def test_games_train_resume_and_load(game, container):
    for steps in (100, 200):
        train(functools.partial(game, Recall), steps)
    assert f"algorithm_ctor = @{container}" in Path("run/config.gin").read_text() and alf_lite.load("run")
    assert any(name.startswith("loss/") for name in metrics_of()[-1])


def test_what_it_cannot_learn_from_is_refused():
    with pytest.raises(UserError, match="give an env"):
        alf_lite.train()
    with pytest.raises(UserError, match="cannot learn from demonstrations"):
        train(Bandit, demonstrations="demos", chooser=None)


class Hidden(Recall):
    """Shows the time, and either the cue or the secret."""

    observation_space = spaces.Box(-1, 1, (2,))

    def __init__(self, shown):
        super().__init__(delay=8)
        self.shown = shown

    def _observe(self):
        return np.float32([super()._observe()[self.shown][0], self.count / 9])


class Corridor(gym.Env):
    """Pays only at its far end. A wrong step leads back to the start, so random steps never get there."""

    LENGTH = 14
    observation_space, action_space = spaces.Discrete(LENGTH + 1), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.place = 0
        return 0, {}

    def step(self, action):
        is_right = action == self.place % 2
        self.place += is_right
        return self.place, float(self.place == self.LENGTH), self.place == self.LENGTH or not is_right, False, {}


class Largest(gym.Env):
    """Pays for picking the largest of two to six numbers."""

    observation_space, action_space = spaces.Sequence(spaces.Box(0, 1, ())), spaces.Discrete(6)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.numbers = tuple(self.np_random.random(self.np_random.integers(2, 7), np.float32))
        return self.numbers, {}

    def step(self, action):
        return (), float(action == np.argmax(self.numbers)), True, False, {}


@pytest.mark.slow
@pytest.mark.parametrize(("shown", "has_memory"), [("cue", True), ("secret", False)])
def test_memory_is_added_only_where_it_is_needed_and_stays_with_the_policy(shown, has_memory):
    train(env := functools.partial(Hidden, shown), 11_000)
    assert f"DefaultAgent.memory = {has_memory}" in Path("run/choices.gin").read_text()
    assert mean_return(alf_lite.load("run"), env()) == 1


@pytest.mark.slow
def test_it_explores_its_way_to_a_distant_reward():
    assert mean_return(train(Corridor, 6000), Corridor(), 1) == 1


@pytest.mark.slow
def test_it_learns_to_point_at_a_member_of_a_list():
    assert mean_return(train(Largest, 2500), Largest(), 100) > 0.85
