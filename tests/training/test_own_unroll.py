"""An ``unroll`` that is written from public parts, and the other parts that ALF's users call."""

import csv
import functools
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from alf_lite import Collectors, UserError, algorithms, common, nest, optimizers, transformers
from alf_lite.bin import train
from alf_lite.data_structures import make_experience
from alf_lite.ops.tensors import tensor_extend_zero
from examples.greedy import Greedy
from tests.building import REPLAY, ROOT, Spy, build, mean_return, metrics_of, trained, trainer_for, with_adam, world

DOUBLED = functools.partial(transformers.RewardScaling, scale=2)


class AsInAlf:
    time_step, stores = None, "raw"

    def unroll(self, unroll_length):
        rows, self.time_step = [], self.time_step or common.get_initial_time_step(self.env)
        for _ in range(unroll_length):
            seen, _ = self.transform_timestep(self.time_step, self.get_initial_transform_state(self.env.batch_size))
            alg_step = self.rollout_step(seen, self.get_initial_rollout_state(self.env.batch_size))
            self.observe_for_metrics(seen)
            rows.append(make_experience(seen, alg_step, ()))
            if self.stores:
                self.observe_for_replay(make_experience(self.time_step if self.stores == "raw" else seen, alg_step, ()))
            self.time_step = self.env.step(common.detach(alg_step.output))
        return nest.stack_nests(rows)


class OwnSpy(AsInAlf, Spy):
    pass


class OwnGreedy(AsInAlf, Greedy):
    pass


class OwnDqn(AsInAlf, algorithms.DqnAlgorithm):
    pass


class OwnPPO(AsInAlf, algorithms.PPOAlgorithm):
    pass


@pytest.mark.parametrize(
    ("ctor", "config"), [(OwnGreedy, {}), (with_adam(OwnPPO), {}), (with_adam(OwnDqn, gamma=0.1), REPLAY)]
)
def test_each_kind_of_training_learns_from_it(ctor, config):
    assert mean_return(trained(ctor, world("Bandit", 16), 40, data_transformer_ctor=DOUBLED, **config)) == 1


@pytest.mark.parametrize("collectors", [None, Collectors(1)])
def test_metrics_replay_normalisers_and_trajectories_get_the_raw_steps(collectors):
    trainer = trainer_for(
        lambda: world("Counter", 1, {"terminates": True}, info_keys=["is_success"]),
        functools.partial(OwnSpy, on_policy=False),
        data_transformer_ctor=[DOUBLED, transformers.ObservationNormalizer],
        collectors=collectors,
        save_trajectories=True,
        save_trajectory_infos=True,
        num_iterations=4,
        unroll_length=3,
        **REPLAY,
    )
    trainer.train()
    last, spy = metrics_of()[-1], trainer.algorithm
    assert (last["env_steps"], last["return"], last["episode_length"], last["is_success"]) == (9, 3, 3, 1)
    assert set(spy.batches[-1].reward.flatten().tolist()) == {0, 2}
    assert spy.data_transformer.stages[1].moments[0].mean.item() == 1.5
    assert len([*csv.DictReader(Path("run/episodes.csv").read_text().splitlines())]) == 3
    with np.load("run/trajectories/episode-000002.npz") as file:
        assert (file["observation"].flatten().tolist(), file["env_info.is_success"][-1]) == ([0, 1, 2, 3], 1)


@pytest.mark.parametrize("stores", [None, "transformed"])
@pytest.mark.parametrize("transformer", [DOUBLED, transformers.FrameStacker])
def test_replay_is_never_given_transformed_steps(stores, transformer):
    spy = build(OwnSpy, world("Counter"), data_transformer_ctor=transformer)
    spy.stores = stores
    with pytest.raises(UserError, match="pass the untransformed ones to observe_for_replay"):
        spy.train_iter()


def test_a_setting_that_it_would_ignore_is_refused():
    with pytest.raises(UserError, match="complete_episodes"):
        trained(OwnSpy, world("Counter"), 1, complete_episodes=True)


def test_steps_cannot_be_observed_twice():
    class Twice(Spy):
        def unroll(self, unroll_length):
            self.observe_for_metrics(self.env.current_time_step())
            return super().unroll(unroll_length)

    with pytest.raises(UserError, match="already observes"):
        trained(Twice, world("Counter"), 1)
    with pytest.raises(UserError, match="is for an override of unroll"):
        build(Spy, world("Counter")).observe_for_replay(None)


def test_the_example_keeps_each_action_for_two_steps():
    params = "num_iterations=30", "initial_collect_steps=100", "save_trajectories=True", "unroll_length=16"
    flags = [f"--conf_param=TrainerConfig.{param}" for param in params]
    assert train.main([f"--conf={ROOT}/examples/own_unroll.gin", "--root_dir=run", "--seed=0", *flags]) == 0
    actions = np.load("run/trajectories/episode-000000.npz")["action"]
    assert len(actions) >= 8 and (actions[:-1:2] == actions[1::2]).all() and "loss/loss" in metrics_of()[-1]


def test_a_record_context_gets_times_gradients_and_variables_at_its_interval():
    ppo = build(with_adam(algorithms.PPOAlgorithm), world("Counter"), summarize_grads_and_vars=True)
    assert common.run_under_record_context(lambda: [ppo.train_iter() for _ in range(5)], "events", 2, 1) == [6] * 5
    ppo.train_iter()
    events = EventAccumulator("events", {"histograms": 0}).Reload()
    times = {
        name: events.Scalars(f"time/{name}") for name in ("unroll", "unroll_env_step", "unroll_store_exp", "train")
    }
    assert all([each.step for each in values] == [6, 18, 30] for values in times.values())
    assert 0 < times["unroll_env_step"][0].value < times["unroll"][0].value
    assert 0 < times["unroll_store_exp"][0].value < times["train"][0].value
    assert {"gradients/value.value.weight", "variables/value.value.weight"} <= set(events.Tags()["histograms"])
    assert not Path("run").exists()


def test_optimizers_lists_those_of_the_algorithms_inside():
    actor, rest = optimizers.Adam(), optimizers.SGD(lr=0.1)
    inner = functools.partial(algorithms.PPOAlgorithm, actor_optimizer=actor, optimizer=rest)
    assert build(functools.partial(algorithms.AlgorithmWrapper, inner_ctor=inner), world("Counter")).optimizers() == [
        actor,
        rest,
    ]


def test_a_tensor_is_extended_by_a_step_of_zeros():
    assert tensor_extend_zero(torch.ones(2, 2, dtype=torch.int32)).tolist() == [[1, 1], [1, 1], [0, 0]]


def test_a_batch_renders_in_the_mode_that_it_is_given(monkeypatch):
    env = world("Counter", 2, render_mode="rgb_array")
    env.reset()
    assert env.render(mode="rgb_array").shape == (48, 64, 3)
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    assert env.render(mode="human") is None
    assert env._window._window.get_surface().get_at((0, 0))[:3] == (80, 40, 120)
    env.close()
    for batch, mode, cause in ((env, "ansi", "'rgb_array' or 'human'"), (world("Counter"), "rgb_array", "render_mode")):
        with pytest.raises(UserError, match=cause):
            batch.render(mode=mode)
