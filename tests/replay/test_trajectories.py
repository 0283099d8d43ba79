from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.testing import assert_close

from alf_lite import AlgStep, TensorSpec, UserError, nest, play
from alf_lite.algorithms import BehaviorCloningAlgorithm, DqnAlgorithm, PPOAlgorithm
from alf_lite.ops.sequences import select_rows
from alf_lite.replay import TrajectoryWriter, load_trajectories
from tests.building import REPLAY, OffPolicySpy, Spy, mean_return, rows_of, trained, trainer_for, with_adam, world
from tests.worlds import Bandit


def recorded(make_env, ctor=Spy, **options):
    trainer = trainer_for(make_env, ctor, num_iterations=1)
    trainer.train()
    return play("run", make_env(), trainer.algorithm, render=False, out="episodes", **options)


def load(env, path="episodes"):
    return load_trajectories(path, env.observation_spec(), env.action_spec())


def test_a_step_budget_cuts_the_last_episode_off_and_all_load_back():
    def make():
        return world("Counter", 1, {"terminates": True}, info_keys=["is_success"])

    assert recorded(make, num_episodes=0, num_steps=5, save_infos=True)["lengths"] == [3, 2]
    rows = load(make())
    assert rows.observation.flatten().tolist() == [0, 1, 2, 3, 0, 1, 2]
    assert rows.step_type.flatten().tolist() == [0, 1, 1, 2, 0, 1, 2]
    assert rows.discount.flatten().tolist() == [1, 1, 1, 0, 1, 1, 1]
    with np.load("episodes/episode-000000.npz", allow_pickle=False) as file:
        assert (file["format_version"], len(file["action"]), file["env_info.is_success"][-1]) == (1, 3, 1)


def test_training_writes_nested_episodes_and_a_resume_adds_to_them():
    def make():
        return world(
            "Echo", 2, {"space": spaces.Dict({"a": spaces.Discrete(9), "b": spaces.Tuple([spaces.MultiBinary(2)])})}
        )

    for iterations in (1, 2):
        trainer_for(
            make, with_adam(PPOAlgorithm), num_iterations=iterations, save_trajectories=True, save_trajectory_infos=True
        ).train()
    rows = load(make(), "run/trajectories")
    assert rows.is_last().sum() == 8
    assert_close(rows.observation["b"][0][~rows.is_first()], rows.action["b"][0][~rows.is_last()])


def test_a_wrong_or_damaged_or_missing_file_is_named():
    recorded(lambda: world("Counter"), num_episodes=1)
    with pytest.raises(UserError, match=r"episode-000000.npz does not fit this environment: observation"):
        load(world("Bandit"))
    file = Path("episodes/episode-000000.npz")
    file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(UserError, match="not a whole trajectory file"):
        load(world("Counter"))
    with pytest.raises(UserError, match="holds no episodes"):
        load(world("Counter"), "elsewhere")


@pytest.mark.parametrize("priority_replay", [False, True])
def test_demonstrations_fill_their_share_of_each_batch(priority_replay):
    recorded(lambda: world("Counter", 1, {"rewards": (7.0,)}), num_episodes=2)
    spy = trained(
        OffPolicySpy, world("Counter"), 2, demonstrations="episodes", priority_replay=priority_replay, **REPLAY
    )
    for batch in spy.batches:
        shown = batch.batch_info.env_ids == -1
        assert shown.sum() == 16
        assert (batch.reward[1] == 7)[batch.valid[0]].equal(shown[batch.valid[0]])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("learner", [BehaviorCloningAlgorithm, DqnAlgorithm])
def test_a_minari_dataset_teaches_the_task(learner, monkeypatch, tmp_path):
    import minari
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    episodes = [
        EpisodeBuffer(
            observations=np.array([arm, arm]),
            actions=np.array([arm]),
            rewards=[1.0],
            terminations=[True],
            truncations=[False],
        )
        for arm in (0, 1, 2) * 2
    ]
    minari.create_dataset_from_buffers(
        "expert-v0", episodes, observation_space=Bandit.observation_space, action_space=Bandit.action_space
    )
    share = 1.0 if learner is BehaviorCloningAlgorithm else 0.5
    algorithm = trained(
        with_adam(learner), world("Bandit", 4), 15, demonstrations="expert-v0", demonstration_share=share, **REPLAY
    )
    assert mean_return(algorithm) == 1


def test_an_episode_reads_back_step_by_step():
    writer, steps = TrajectoryWriter(".", save_infos=True), rows_of([0, 1, 2], rewards=[0.0, 4.0, 5.0])
    for row in range(3):
        action = torch.tensor([row + 1.0])
        writer.add(select_rows(steps.time_step(), row), AlgStep(action, info={"value": action}))
    found = load_trajectories(".", TensorSpec((1,)), TensorSpec(()))
    assert {len(leaf) for leaf in nest.flatten(found)} == {3} and found.prev_action.flatten().tolist() == [0, 1, 2]
    assert (found.reward.flatten().tolist(), found.action.flatten().tolist()) == ([0, 4, 5], [1, 2, 0])
    arrays = dict(np.load("episode-000000.npz"))
    assert arrays["policy_info.value"].tolist() == [1, 2]
    with pytest.raises(UserError, match=r"observation\.other is missing"):
        load_trajectories(".", {"other": TensorSpec((1,))}, TensorSpec(()))
    np.savez("episode-000000.npz", **arrays | {"reward": np.eye(2)})
    assert load_trajectories(".", TensorSpec((1,)), TensorSpec(())).reward[:, 0].tolist() == [[0, 0], [1, 0], [0, 1]]
    np.savez("episode-000000.npz", **arrays | {"reward": np.array([1, np.nan])})
    with pytest.raises(UserError, match="reward holds NaN"):
        load_trajectories(".", TensorSpec((1,)), TensorSpec(()))


def two_folders():
    for name, step in (("ones", 1.0), ("tens", 10.0)):
        options = {"root_dir": name, "save_trajectories": True, "num_iterations": 1}
        trainer_for(lambda step=step: world("Counter", 1, {"step": step, "rewards": [step]}), Spy, **options).train()


@pytest.mark.parametrize(("field", "shown"), [("demonstrations", 16), ("dataset", 64)])
def test_several_paths_fill_a_batch_by_their_weights(field, shown):
    two_folders()
    paths = {"ones/trajectories": 0.9, Path("tens/trajectories"): 0.3, "nowhere": 0}
    spy = trained(OffPolicySpy, world("Counter", 1, {"rewards": [-1.0]}), 1, **{field: paths}, **REPLAY)
    for batch in spy.batches:
        sizes = batch.reward[:, batch.batch_info.env_ids == -1].amax(0)
        assert ((sizes == 1).sum(), (sizes == 10).sum()) == (shown * 3 / 4, shown / 4)


@pytest.mark.parametrize(("weight", "cause"), [(1e-3, "tens/trajectories would get none"), (-1, "and their weights")])
def test_a_weight_that_cannot_be_meant_is_refused(weight, cause):
    two_folders()
    paths = {"ones/trajectories": 1, "tens/trajectories": weight}
    with pytest.raises(UserError, match=cause):
        trained(OffPolicySpy, world("Counter"), 1, demonstrations=paths, **REPLAY)


def test_an_episode_carries_specs_only_if_its_writer_has_some():
    for specs in ("", "text"):
        TrajectoryWriter("set", specs=specs).write({})
    assert ["specs" in np.load(file) for file in sorted(Path("set").iterdir())] == [False, True]
