import functools
import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

import alf_lite
from alf_lite import Algorithm, AlgStep, Callback, LossInfo, UserError, nest, optimizers
from alf_lite.bin import play, train
from alf_lite.environments import create_environment
from alf_lite.padding import PADDED_LENGTHS
from alf_lite.replay import TrajectoryWriter, load_trajectories
from alf_lite.storage.migrations import conf_in
from tests.building import REPLAY, metrics_of, quickly
from tests.listing import Errands, errands

KWARGS = "create_environment.env_kwargs"
FLAT = {"create_environment.num_parallel_environments": 1, "EncodingNetwork.fc_layer_params": (4,)}


class Pooling(Algorithm):
    """Learns each action's reward from sums over the lists, so no weight depends on a length."""

    def __init__(self, observation_spec, action_spec, **kwargs):
        super().__init__(observation_spec, action_spec, optimizer=optimizers.SGD(lr=0.1), **kwargs)
        self.layer = torch.nn.Linear(3, 2)

    def is_on_policy(self):
        return False

    def rollout_step(self, time_step, state):
        jobs, edges, mission = (nest.get_field(time_step.observation, key) for key in ("jobs", "map.edges", "mission"))
        sums = jobs["items"]["size"][..., 0] * jobs["present"], edges["present"], mission > 0
        values = self.layer(torch.stack([each.float().sum(-1) for each in sums], -1) / 100)
        return AlgStep(values.argmax(-1), state, values)

    def calc_loss(self, experience, values):
        chosen = values.gather(-1, experience.action[..., None])[..., 0]
        return LossInfo((chosen[:-1] - experience.reward[1:]) ** 2)


def pooled(params=(), env=Errands, **config):
    config = {**REPLAY, "num_iterations": 4, "unroll_length": 5, "summary_interval": 1, **config}
    return quickly(Pooling, env, params=dict(params), **config)


def lengths_of_the_run():
    return conf_in(Path("run")).get(PADDED_LENGTHS)


@pytest.mark.parametrize(
    ("grows", "lengths"),
    [("jobs", {"jobs": 32}), ("map", {"map.nodes": 32, "map.edges": 128}), ("mission", {"mission": 128})],
)
def test_a_run_grows_records_its_lengths_and_resumes_with_them(grows, lengths):
    params, lengths = {KWARGS: {"long_from": 6, "grows": grows}}, {f"observation.{k}": n for k, n in lengths.items()}
    pooled(params)
    assert lengths_of_the_run() == lengths and [line["iteration"] for line in metrics_of()] == [1, 2, 3, 4]
    pooled(params, num_iterations=5)
    assert lengths_of_the_run() == lengths and not Path("run/set-aside").exists()


def test_the_steps_from_before_stay_in_replay_and_in_the_trajectories_with_more_padding():
    policy = pooled({KWARGS: {"long_from": 6}}, save_trajectories=True)
    env = policy.algorithm.env
    replayed = policy.algorithm._loop.source.shards.buffer.everything()
    recorded = load_trajectories("run/trajectories", env.observation_spec(), env.action_spec())
    assert len(replayed.reward) == 20
    for steps in (replayed, recorded):
        jobs = nest.map_structure(lambda leaf: leaf[:, 0], steps.observation["jobs"])
        assert jobs["present"][0].tolist() == [1] * 3 + [0] * 29 and jobs["present"][-1].sum() == 20
        assert jobs["items"]["kind"].equal(1 + jobs["present"])
        assert jobs["items"]["size"][..., 0].equal(jobs["present"] / 2)


def test_a_dataset_alone_grows_to_its_longest_episode():
    pooled({KWARGS: {"long_from": 6}}, save_trajectories=True)
    policy = quickly(Pooling, None, root_dir="offline", dataset="run/trajectories", mini_batch_length=1)
    assert policy.algorithm.observation_spec["jobs"]["present"].shape == (32,)


def test_the_parts_of_a_recorded_list_must_be_equally_long():
    env = create_environment(Errands)
    arrays = {path: np.stack([leaf[0]] * 2) for path, leaf in nest.flatten_with_paths(env.reset().observation)}
    arrays = {f"observation.{path}": each[:, :8] if path == "jobs.present" else each for path, each in arrays.items()}
    TrajectoryWriter("mine").write({**arrays, "action": [0], "reward": [0.0], "terminated": True})
    with pytest.raises(UserError, match=r"observation.jobs.present is \(2, 8\)"):
        load_trajectories("mine", env.observation_spec(), env.action_spec())


class Stopper(Callback):
    def on_iteration(self, trainer):
        trainer.stop()


@pytest.mark.parametrize(("config", "last"), [({"num_iterations": 2}, 2), ({"callbacks": [Stopper()]}, 1)])
def test_the_last_evaluation_is_made_although_it_outgrows_the_lengths(config, last):
    pooled({KWARGS: {"long_from": 12}}, evaluate=True, eval_interval=10, num_eval_episodes=5, num_eval_envs=1, **config)
    assert metrics_of()[-1]["iteration"] == last and metrics_of()[-1]["eval_episode_length"] == 4
    assert lengths_of_the_run() == {"observation.jobs": 32}


def test_flat_weights_start_afresh_while_no_update_has_been_made():
    options = {"initial_collect_steps": 12, "unroll_length": 2, "num_iterations": 10, "replay_buffer_length": 50}
    quickly("dqn", Errands, params={**FLAT, KWARGS: {"long_from": 6}}, summary_interval=1, **options)
    assert lengths_of_the_run() == {"observation.jobs": 32}
    assert [line["iteration"] for line in metrics_of()] == [*range(1, 11)]


def test_flat_weights_that_have_been_trained_are_saved_and_each_use_says_what_to_set(capsys):
    flags = [f"--conf_param={key}={value}" for key, value in {**FLAT, KWARGS: {"long_from": 12}}.items()]
    flags += ["--conf_param=TrainerConfig.unroll_length=8", "--env=tests.listing:Errands", "--root_dir=run"]
    assert train.main(["--conf=ppo", *flags]) == 2
    assert play.main(["--root_dir=run", "--norender"]) == 2
    setting = "create_environment.padded_lengths = {'observation.jobs': 32}"
    errors = [line for line in capsys.readouterr().err.splitlines() if line.startswith("error")]
    assert len(errors) == 2 and all("the weights depend on" in line and setting in line for line in errors)
    policy = alf_lite.load("run")
    with pytest.raises(UserError, match=r"has a length of 17.*padded_lengths': \{'observation.jobs': 32\}"):
        policy(errands(3) | {"jobs": errands(17)["jobs"]})
    assert policy(errands(3)) in (0, 1)


def test_a_length_that_the_conf_cannot_reach_is_reported():
    with pytest.raises(UserError, match="padded to 4"):
        pooled(
            {KWARGS: {"long_from": 0}},
            functools.partial(create_environment, Errands, padded_lengths={"observation.jobs": 4}),
        )


def test_play_a_policy_and_an_export_take_longer_inputs_than_training_saw():
    policy = pooled(num_iterations=1)
    with torch.no_grad():  # It takes the second action for more than 33 jobs.
        policy.algorithm.layer.weight[:], policy.algorithm.layer.bias[:] = 0, torch.tensor([0.1675, 0])
        policy.algorithm.layer.weight[1, 0] = 1
    assert [policy(errands(count)) for count in (3, 33, 34, 3)] == [0, 0, 1, 0]

    longer = f"--conf_param={KWARGS}={{'long_from': 6}}"
    assert play.main(["--root_dir=run", "--norender", "--num_episodes=3", "--out=o", "--result_file=r", longer]) == 0
    assert json.loads(Path("r").read_text())["lengths"] == [4] * 3 and len([*Path("o").iterdir()]) == 3

    assert alf_lite.load("run", params={PADDED_LENGTHS: {"observation.jobs": 50}}).algorithm.observation_spec["jobs"][
        "present"
    ].shape == (50,)


@pytest.mark.slow
def test_an_export_takes_the_padded_arrays():
    pooled(num_iterations=1).export("policy.onnx")
    inputs = {each.name: each.shape[1:] for each in onnxruntime.InferenceSession("policy.onnx").get_inputs()}
    assert (
        inputs["observation.jobs.present"] == [16] and "observation.map.edges.items.links" not in inputs
    )  # It is not read.


@pytest.mark.slow
def test_a_run_grows_for_what_a_collector_has_seen():
    pooled({KWARGS: {"long_from": 6}}, collectors=alf_lite.Collectors(count=1))
    assert lengths_of_the_run() == {"observation.jobs": 32}
