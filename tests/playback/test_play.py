import functools
import gc
import tracemalloc
import types
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import pytest
import torch
from gymnasium import spaces

import alf_lite
from alf_lite import AlgStep, Checkpointer, UserError, VideoRecorder, algorithms, networks, play, transformers
from alf_lite.environments import create_environment
from alf_lite.playback import overlays as panels
from alf_lite.playback.overlays import Moment, Overlay
from alf_lite.schedules import StepScheduler
from tests.building import Spy, build, quickly, trained, with_adam, world
from tests.worlds import Counter, colour


def saved(algorithm):
    Checkpointer("run/train/algorithm", algorithm=algorithm).save(0)
    return algorithm


def frames_of(path):
    reader = imageio_ffmpeg.read_frames(str(path))
    width, height = next(reader)["size"]
    return np.array([np.frombuffer(frame, np.uint8).reshape(height, width, 3) for frame in reader]).astype(int)


def filmed(**kwargs):
    return world("Counter", 1, kwargs, render_mode="rgb_array")


class Painter(Spy):
    """Its info holds a image in the colour that the environment shows on the same step."""

    steps = 0

    def predict_step(self, time_step, state, epsilon_greedy):
        self.steps += 1
        image = torch.tensor(colour(self.steps - 1), dtype=torch.uint8).expand(1, 8, 8, 3)
        return self.rollout_step(time_step, state)._replace(info={"image": image, "scalar": time_step.reward})


@pytest.mark.parametrize("future_steps", [0, 2])
def test_each_frame_has_its_colour_and_its_own_overlay(future_steps):
    env = filmed()
    options = {"render_prediction": True, "future_steps": future_steps, "append_blank_frames": 2}
    play("run", env, saved(build(Painter, env)), num_episodes=3, record_file="-a video's name.mp4", **options)
    frames = frames_of(Path("-a video's name.mp4").absolute())
    expected = [
        each
        for episode in range(3)
        for each in [*(colour(4 * episode + step) for step in range(4)), (0, 0, 0), (0, 0, 0)]
    ]
    assert len(frames) == 18
    np.testing.assert_allclose(frames[:, 24, 32], expected, atol=12)
    np.testing.assert_allclose(frames[:, panels.HEIGHT + 70, 64 + 50], expected, atol=12)


def test_future_plots_show_the_rewards_that_follow_the_frame(monkeypatch):
    plotted, draw = [], panels.curves
    monkeypatch.setattr(
        panels,
        "curves",
        lambda title, values, length: (plotted.append((title, values.flatten().tolist())), draw(title, values, length))[
            1
        ],
    )
    env = filmed(rewards=(1.0, 2.0, 3.0))
    play("run", env, saved(build(Spy, env)), num_episodes=2, record_file="out.mp4", future_steps=2)
    assert [values for title, values in plotted if title == "coming rewards"] == [[1, 2], [2, 3], [3], []] * 2


@pytest.mark.parametrize("name", ["Bandit", "Aim", "Mixed"])
def test_the_distribution_and_the_value_get_a_panel_each(name):
    env = world(name)
    ppo, step = build(with_adam(algorithms.PPOAlgorithm), env), env.reset()
    moment = Moment.of(
        np.zeros((120, 10, 3), np.uint8), step, ppo.predict_step(step, ppo.get_initial_predict_state(1), 1.0)
    )
    frame = Overlay(True, 0).draw(moment, [])
    assert frame.shape == (240, 10 + panels.WIDTH * (2 if name == "Mixed" else 1), 3)
    assert (frame[: panels.HEIGHT] == panels._CHOSEN).all(-1).any()


def test_recording_holds_memory_flat_over_many_episodes_and_a_long_one():
    env = filmed()
    recorder, step, answer = VideoRecorder(env, "out.mp4"), env.reset(), AlgStep(torch.zeros(1))
    recorder.capture_frame(step, answer, False)
    gc.collect()
    tracemalloc.start()
    for index in range(200 * 3 + 600):
        recorder.capture_frame(step, answer, index < 600 and index % 3 == 2)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    recorder.close()
    assert peak < 100 * env.render().nbytes
    assert imageio_ffmpeg.count_frames_and_secs("out.mp4")[0] == 1201


def test_an_lstm_policy_repeats_its_actions_in_a_second_episode():
    env = world("Counter", 1, {"length": 5, "action_space": spaces.Box(-1, 1, (1,))})
    actor = functools.partial(networks.ActorDistributionNetwork, lstm_hidden_size=8)
    ppo = trained(
        with_adam(algorithms.PPOAlgorithm, actor_network_ctor=actor),
        env,
        1,
        data_transformer_ctor=transformers.FrameStacker,
    )
    play("run", env, saved(ppo), num_episodes=2, render=False, out="out")
    first, second = (np.load(file)["action"] for file in sorted(Path("out").iterdir()))
    assert np.array_equal(first, second) and len(np.unique(first)) == 5


def test_play_without_a_checkpoint_is_an_error():
    with pytest.raises(UserError, match="no checkpoint"):
        play("run", filmed(), build(Spy, filmed()))


def test_a_failed_recording_keeps_the_old_file():
    Path("out.mp4").write_text("precious")
    env = world("Counter")
    with pytest.raises(UserError, match="nothing to record"):
        play("run", env, saved(build(Spy, env)), record_file="out.mp4")
    assert Path("out.mp4").read_text() == "precious" and not list(Path().glob(".*"))


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"render": True}, "no display"), ({"future_steps": 2}, "need a window"), ({"save_infos": True}, "needs out")],
)
def test_an_option_that_would_do_nothing_is_refused(options, cause, monkeypatch):
    monkeypatch.setattr("alf_lite.playback.play.can_open_window", lambda: False)
    env = filmed()
    with pytest.raises(UserError, match=cause):
        play("run", env, saved(build(Spy, env)), **options)
    assert play("run", env, build(Spy, env), num_episodes=1)["lengths"] == [3]


def test_an_info_key_with_the_name_of_a_result_is_kept_beside_it():
    class Describing(Spy):
        def describe_episode(self, episode):
            return {"returns": 7.0}

    env = world("Counter")
    result = play("run", env, saved(build(Describing, env)), num_episodes=1, render=False)
    assert (result["returns"], result["info_returns"]) == ([3], [7])


def test_a_frame_that_grows_is_shrunk_and_not_cropped():
    given = [np.zeros((side, side, 3), np.uint8) for side in (16, 32)]
    given[1][16:] = 255
    with VideoRecorder(types.SimpleNamespace(render=lambda: given.pop(0)), "out.mp4") as recorder:
        recorder.capture_frame()
        recorder.capture_frame()
    assert frames_of("out.mp4")[1, 12:].min() > 200


def test_a_window_shows_every_frame(monkeypatch):
    import pygame

    shown = []

    class Window(pygame.Window):
        def flip(self):
            shown.append(tuple(self.get_surface().get_at((5, 5)))[:3])

    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setattr(pygame, "Window", Window)
    env = filmed()
    play("run", env, saved(build(Spy, env)), num_episodes=1, sleep_time_per_step=0)
    assert shown == [colour(step) for step in range(4)]


def test_a_plan_is_drawn_beside_the_coming_steps_and_not_among_the_predictions():
    def drawn(height, **options):
        plan = {"rewards": torch.tensor([[0.0, height, 1.0]]), "actions": torch.zeros(1, 3, 2)}
        moment = Moment.of(np.zeros((240, 10, 3), np.uint8), None, AlgStep(torch.zeros(1, 2), (), {"plan": plan}))
        return Overlay(**options).draw(moment, [])

    assert (
        drawn(0, render_prediction=False, future_steps=3) != drawn(1, render_prediction=False, future_steps=3)
    ).any()
    assert (drawn(0, render_prediction=True, future_steps=0) == drawn(1, render_prediction=True, future_steps=0)).all()


class Scheduled(Spy):
    def rollout_step(self, time_step, state):
        return AlgStep(
            torch.full((len(time_step.reward), 1), StepScheduler("iterations", [(1, 0.0), (2, 0.5)])()), state
        )


def test_play_and_load_read_schedules_where_the_checkpoint_left_them():
    env = functools.partial(Counter, action_space=spaces.Box(-1, 1, (1,)))
    quickly(Scheduled, env)
    assert alf_lite.load("run", "2.0", params={"TrainerConfig.algorithm_ctor": Scheduled})([0.0]) == [0.5]
    batch = create_environment(env)
    alf_lite.play("run", batch, build(Scheduled, batch), num_episodes=1, render=False, out="played")
    assert np.load("played/episode-000000.npz")["action"].tolist() == [[0.5]] * 3
