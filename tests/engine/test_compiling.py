import functools

import pytest
import torch
from torch._dynamo.utils import counters
from torch.testing import assert_close

from alf_lite import UserError, algorithms, networks, optimizers, schedules
from alf_lite.algorithms.algorithm import engine_of
from alf_lite.engine.compiling import Compiled
from tests.building import REPLAY, build, collected, mean_return, trained, trainer_for, world

TINY = {"fc_layer_params": (8,)}
CRITIC = {"critic_network_ctor": functools.partial(networks.CriticNetwork, joint_fc_layer_params=(8,))}
POLICY = {"actor_network_ctor": functools.partial(networks.ActorDistributionNetwork, **TINY)}
CASES = {
    "ppo": (algorithms.PPOAlgorithm, "Bandit", {}, POLICY),
    "dqn": (
        algorithms.DqnAlgorithm,
        "Bandit",
        REPLAY,
        {"q_network_ctor": functools.partial(networks.QNetwork, **TINY)},
    ),
    "td3": (algorithms.Td3Algorithm, "Aim", REPLAY, CRITIC),
    "sac": (algorithms.SacAlgorithm, "Aim", REPLAY, {**CRITIC, **POLICY}),
}


def made(name, lr=0.01):
    kind, task, config, arguments = CASES[name]
    falling = schedules.LinearScheduler("percent", [(0, lr), (1, 0)])
    optimizer = optimizers.Adam(falling, eps=1e-4, gradient_clipping=0.5)
    return functools.partial(kind, optimizer=optimizer, **arguments), world(task, 8), config


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    counters.clear()


# Only one case pays for generating C++. The others are traced alike, and draw the same random numbers as eager code.
@pytest.mark.parametrize(
    ("name", "backend", "graphs"),
    [("dqn", "inductor", 1), ("ppo", "eager", 1), ("td3", "eager", 2), ("sac", "eager", 1)],
)
@pytest.mark.slow
def test_compiled_updates_match_eager_ones_in_one_graph_while_the_rate_falls(name, backend, graphs):
    def built(compile):
        torch.manual_seed(0)
        ctor, env, config = made(name)
        return build(ctor, env, num_iterations=4, compile=compile, **config)

    eager, compiled = built(False), built(True)
    for iteration in range(3):
        unroll = collected(eager, 8, with_graph=False, bootstrap=not eager.uses_replay())
        for algorithm in (eager, compiled):
            torch.manual_seed(iteration)
            algorithm._run.iteration = iteration
            with algorithm._run.active(), torch.compiler.set_stance(force_backend=backend):
                algorithm.train_on(unroll)
    assert_close(compiled.state_dict(), eager.state_dict(), atol=1e-4, rtol=0)
    assert counters["stats"]["unique_graphs"] == graphs and not counters["graph_break"]


def test_a_compiled_rollout_follows_its_schedule():
    epsilon = schedules.StepScheduler("iterations", [(1, 1.0), (2, 0.0)])
    ctor, env, config = made("dqn")
    dqn = build(functools.partial(ctor, epsilon=epsilon), env, **config)
    engine_of(dqn).local.collector._act_without_graph = Compiled(dqn.rollout_step, dqn.device)  # As it is on CUDA.
    dqn.q.values.bias.data[2] = 99
    with torch.compiler.set_stance(force_backend="eager"):
        assert dqn.unroll(8).action[2:].unique().tolist() == [0, 1, 2]
        dqn._run.iteration = 1
        assert dqn.unroll(8).action.unique().tolist() == [2]
    assert counters["stats"]["unique_graphs"] == 1


def test_a_compiled_function_follows_a_changed_global_and_another_network(monkeypatch):
    compiled = Compiled(lambda network, values: network(values) * TINY["fc_layer_params"][0], torch.device("cpu"))
    values = torch.tensor(-1.0)
    with torch.compiler.set_stance(force_backend="eager"):
        assert [compiled(torch.abs, values).item() for _ in range(3)] == [8, 8, 8]
        monkeypatch.setitem(TINY, "fc_layer_params", (2,))
        assert [compiled(each, values).item() for each in (torch.abs, torch.relu)] == [2, 0]
    assert counters["stats"]["unique_graphs"] == 3


def test_compiling_without_a_compiler_is_refused_at_the_start(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    ctor, env, config = made("dqn")
    with pytest.raises(UserError, match="needs a C\\+\\+ compiler"):
        trainer_for(lambda: env, ctor, compile=True, **config)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("name", CASES)
def test_captured_graphs_learn_on_cuda_and_an_update_never_waits_for_the_host(name):
    ctor, env, config = made(name, lr=0.005)
    algorithm = trained(ctor, env, 200, device="cuda", compile=True, **config)
    assert mean_return(algorithm) > (0.9 if CASES[name][1] == "Bandit" else -0.3)
    assert not counters["inductor"]["cudagraph_skips"]
    if algorithm.uses_replay():
        torch.cuda.set_sync_debug_mode("error")
        try:
            with algorithm._run.active():
                engine_of(algorithm).learner.update(engine_of(algorithm).source.sample())
        finally:
            torch.cuda.set_sync_debug_mode("default")
