"""Whatever waits for an episode to end truncates it at ``episode_step_limit``."""

import json
from pathlib import Path

from alf_lite import TrainerConfig
from alf_lite.bin import play
from alf_lite.training.evaluation import run_episodes
from alf_lite.training.loop import loop_of
from tests.building import Spy, quickly, trained, world


def test_each_episode_of_play_ends_at_the_runs_limit_unless_it_is_given_another():
    quickly(env="tests.worlds:Counter", params={"create_environment.env_kwargs": {"length": -1}}, episode_step_limit=20)
    for flags, length in (([], 20), (["--max_episode_length=30"], 30)):
        assert play.main(["--root_dir=run", "--norender", "--num_episodes=2", "--result_file=r.json", *flags]) == 0
        assert json.loads(Path("r.json").read_text())["lengths"] == [length] * 2


def test_an_algorithm_with_no_config_plays_with_the_default_limit(monkeypatch):
    assert TrainerConfig(None).episode_step_limit
    monkeypatch.setattr(TrainerConfig.__dataclass_fields__["episode_step_limit"], "default", 9)
    env = world("Counter", 1, {"length": -1})
    spy = Spy(env.observation_spec(), env.action_spec())
    assert [each.length for each in run_episodes(env, spy, 0.0, 2)] == [9, 9]


def test_complete_episodes_trains_on_a_truncated_episode_and_leaves_the_open_ones_out():
    env = world("Counter", 2, [{"length": -1}, {"length": 4, "terminates": True}])
    spy = trained(Spy, env, 2, complete_episodes=True, unroll_length=1, episode_step_limit=7)
    for batch in spy.batches:
        assert batch.valid.sum(0).tolist() == [7, 4]
        assert batch.is_last()[-1].tolist() == [True, False] and batch.discount[-1, 0] == 1
    assert loop_of(spy).metrics.results()["episode_length"] == 5.5
