"""The guarded path, for an algorithm that does not declare itself traceable."""

import functools

import pytest
import torch
from torch._dynamo.utils import counters
from torch.testing import assert_close

from alf_lite import algorithms, networks, optimizers, schedules
from alf_lite.engine.compiling import Compiled
from tests.building import REPLAY, build, collected, mean_return, trained, world

pytestmark = pytest.mark.compiles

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


def halved(values):
    return values / 2


def undeclared(kind):
    return type(kind.__name__, (kind,), {"describe_episode": lambda self, episode: {}})


def made(name, lr=0.01):
    kind, task, config, arguments = CASES[name]
    falling = schedules.LinearScheduler("percent", [(0, lr), (1, 0)])
    optimizer = optimizers.Adam(falling, eps=1e-4, gradient_clipping=0.5)
    return functools.partial(undeclared(kind), optimizer=optimizer, **arguments), world(task, 8), config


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


def test_a_compiled_function_follows_a_changed_global_and_another_network(monkeypatch):
    compiled = Compiled(lambda network, values: network(values) * TINY["fc_layer_params"][0], torch.device("cpu"))
    values = torch.tensor(-1.0)
    with torch.compiler.set_stance(force_backend="eager"):
        assert [compiled(torch.abs, values).item() for _ in range(3)] == [8, 8, 8]
        monkeypatch.setitem(TINY, "fc_layer_params", (2,))
        assert [compiled(each, values).item() for each in (torch.abs, torch.relu)] == [2, 0]
    assert counters["stats"]["unique_graphs"] == 3


def test_a_function_that_the_compiler_fails_on_runs_eagerly():
    def fail(graph, inputs):
        raise RuntimeError("no Triton")

    compiled = Compiled(halved, torch.device("cpu"))
    with torch.compiler.set_stance(force_backend=fail):
        assert [compiled(torch.tensor(8.0)).item() for _ in range(4)] == [4] * 4


def test_a_compiled_function_follows_a_global_function_that_is_replaced(monkeypatch):
    compiled, values = Compiled(lambda values: halved(values), torch.device("cpu")), torch.tensor(8.0)
    with torch.compiler.set_stance(force_backend="eager"):
        assert [compiled(values).item() for _ in range(3)] == [4, 4, 4]
        monkeypatch.setitem(globals(), "halved", lambda values: values / 4)
        assert compiled(values).item() == 2


@pytest.mark.slow
def test_a_recurrent_update_keeps_one_graph_wherever_its_episodes_end():
    actor = functools.partial(networks.ActorDistributionNetwork, lstm_hidden_size=4, **TINY)
    ctor = functools.partial(undeclared(algorithms.PPOAlgorithm), actor_network_ctor=actor, optimizer=optimizers.Adam())
    with torch.compiler.set_stance(force_backend="eager"):
        trained(ctor, world("Counter", 2, {"length": 4}), 8, compile=True, unroll_length=3)
    assert counters["stats"]["unique_graphs"] == 1 and not counters["graph_break"]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("name", CASES)
def test_it_learns_on_cuda(name):
    ctor, env, config = made(name, lr=0.005)
    algorithm = trained(ctor, env, 200, device="cuda", compile=True, **config)
    assert mean_return(algorithm) > (0.9 if CASES[name][1] == "Bandit" else -0.3)
