"""Compiled training against eager training. Most tests run their graphs uncompiled, which is quicker."""

import functools
import logging

import pytest
import torch
from torch import fx
from torch.testing import assert_close

import alf_lite
from alf_lite import (
    Callback,
    Collectors,
    TrainerConfig,
    UserError,
    algorithms,
    networks,
    optimizers,
    schedules,
)
from alf_lite.compile import backends
from alf_lite.compile.function import Compilation, CompiledFunction, _Variant
from alf_lite.context import Run
from alf_lite.training.compiled import _is_traceable
from alf_lite.training.loop import loop_of
from alf_lite.transformers import FrameStacker, ObservationNormalizer, RewardNormalizer
from tests.algorithms.test_conformance import ALGORITHMS, OFF_POLICY, briefly, case
from tests.building import build, metrics_of, quickly, trained, trainer_for, world

pytestmark = pytest.mark.compiles

TRANSFORMERS = {"data_transformer_ctor": [ObservationNormalizer, RewardNormalizer]}
CASES = {
    **{name: each for name, each in ALGORITHMS.items() if not each.config.get("complete_episodes")},
    "stacked": case(ALGORITHMS["dqn"].ctor, "discrete", {**OFF_POLICY, "data_transformer_ctor": FrameStacker}),
    "one_step": case(
        algorithms.DqnAlgorithm,
        "discrete",
        {**OFF_POLICY, "unroll_length": 1, "initial_collect_steps": 8, "replay_buffer_length": 7},
        target_update_period=3,
        epsilon=schedules.LinearScheduler("percent", [(0, 1), (1, 0)]),
    ),
    "adaptive": case(algorithms.PPOAlgorithm, "continuous", {"mini_batch_size": 3}, kl_target=0.01, adaptive_lr=True),
    "lstm": case(
        algorithms.PPOAlgorithm,
        "discrete",
        {"unroll_length": 4},
        actor_network_ctor=functools.partial(networks.ActorDistributionNetwork, lstm_hidden_size=8),
    ),
}


@pytest.fixture
def uncompiled():
    with backends.without_compiler():
        yield


def task_for(each, seed=0):
    return world("Steering", 4, {"continuous": "discrete" not in each.actions}, seed=seed)


def smoothly(each):
    """A large eps keeps Adam from blowing rounding errors up."""
    lr = schedules.LinearScheduler("iterations", [(0, 0.01), (30, 0.001)])
    own = {"actor_optimizer": None} if "actor_optimizer" in each.ctor.keywords else {}
    return functools.partial(each.ctor, optimizer=optimizers.Adam(lr, eps=1e-2, gradient_clipping=1.0), **own)


def after(each, iterations, **config):
    env = task_for(each)
    torch.manual_seed(0)
    algorithm = build(smoothly(each), env, num_iterations=iterations, **{**TRANSFORMERS, **briefly(each), **config})
    for _ in range(iterations):
        algorithm.train_iter()
    return algorithm


def functions_of(algorithm):
    return loop_of(algorithm).rollout.compiled, loop_of(algorithm).learner.compiled


def assert_alike(compiled, eager):
    assert all(function.runs for function in functions_of(compiled)), [each.refusal for each in functions_of(compiled)]
    for part in (lambda each: each, lambda each: each._ownership):
        assert_close(part(compiled).state_dict(), part(eager).state_dict(), atol=2e-4, rtol=1e-3)
    assert_close(loop_of(compiled).statistics(), loop_of(eager).statistics(), atol=2e-4, rtol=1e-3)
    assert_close(
        [each.grad for each in compiled.parameters()], [each.grad for each in eager.parameters()], atol=2e-4, rtol=1e-2
    )


@pytest.mark.parametrize("name", CASES)
def test_traced_training_is_eager_training(name, uncompiled):
    assert_alike(after(CASES[name], 12, compile=True), after(CASES[name], 12))


@pytest.fixture
def waiting(monkeypatch):
    """The run waits for the compiler, where it would go on eagerly for a while."""
    monkeypatch.setattr(backends, "_AN_OPERATION", 1e6)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_compiled_training_is_eager_training(name, waiting):
    assert_alike(after(CASES[name], 20, compile=True), after(CASES[name], 20))


def test_another_rate_discount_weight_seed_or_budget_compiles_nothing(waiting, tmp_path):
    def libraries(conf, name, number, **settings):
        params = {"Adam.lr": number / 100, f"{name}.gamma": number, **settings}
        policy = quickly(
            conf,
            params=params,
            compile=True,
            seed=int(10 * number),
            num_iterations=int(60 * number),
            root_dir=f"{conf}-{number}",
        )
        assert all(each.runs for each in functions_of(policy.algorithm))
        return sorted(tmp_path.glob(".cache/alf_lite/*"))

    weight = "PPOAlgorithm.entropy_regularization"
    assert libraries("ppo_base", "PPOAlgorithm", 0.5, **{weight: 0.1}) == libraries(
        "ppo_base", "PPOAlgorithm", 0.9, **{weight: 0.3}
    )


def test_training_goes_on_while_the_compiler_works_and_switches_at_a_fixed_call(monkeypatch):
    def eager_calls():
        current, calls = Run(TrainerConfig(None)), []
        model = Compilation(torch.nn.Identity(), torch.device("cpu"), True)
        function = CompiledFunction("doubling", lambda values: calls.append(1) or 2 * values, model)
        with current.active():
            for current.iteration in range(100):
                assert function(torch.ones(2)).sum() == 4
        assert function.runs == 100 - len(calls)
        return len(calls)

    monkeypatch.setattr(backends, "_AN_OPERATION", 1e-3)
    cold = eager_calls()
    monkeypatch.setattr("subprocess.Popen", None)
    assert 10 < cold == eager_calls() < 90


@pytest.mark.parametrize("name", ["ppo", "td3", "rainbow"])
def test_each_resumes_the_others_checkpoint_to_the_same_end(name, uncompiled):
    each = CASES[name]

    def train(folder, iterations, compile):
        config = {
            "num_iterations": iterations,
            "compile": compile,
            "num_checkpoints": 1,
            **TRANSFORMERS,
            **briefly(each),
        }
        trainer = trainer_for(lambda: task_for(each, iterations), smoothly(each), folder, **config)
        trainer.train(show_progress=False)
        return trainer.algorithm

    train("eager", 7, False), train("compiled", 7, True)
    assert_alike(train("eager", 15, True), train("compiled", 15, False))


def test_loading_a_checkpoint_into_a_compiled_algorithm_reaches_its_functions(uncompiled):
    def rewound(compile):
        algorithm = after(CASES["rainbow"], 12, compile=compile)
        checkpointer = alf_lite.Checkpointer(f"saved_{compile}", algorithm=algorithm)
        checkpointer.save(12)
        for _ in range(2):
            for _ in range(4):
                algorithm.train_iter()
            checkpointer.load()
        algorithm.train_iter()
        return algorithm

    assert_alike(rewound(True), rewound(False))


CHANGES = {
    "a number": lambda algorithm: setattr(algorithm, "td_loss_weight", 5.0),
    "a rate": lambda algorithm: setattr(algorithm.default_optimizer, "lr", 0.0),
    "a frozen layer": lambda algorithm: algorithm.value.requires_grad_(False),
    "a new buffer": lambda algorithm: setattr(algorithm.data_transformer.stages[0].moments[0], "center", torch.ones(1)),
    "a batch size": lambda algorithm: setattr(algorithm.config, "mini_batch_size", 2),
    "a length": lambda algorithm: setattr(algorithm.config, "unroll_length", 5),
    "an unroll by hand": lambda algorithm: algorithm.unroll(3),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_between_iterations_is_followed(change, uncompiled):
    def changed(compile):
        algorithm = after(CASES["ppo"], 6, compile=compile)
        change(algorithm)
        runs = [function.runs for function in functions_of(algorithm)] if compile else []
        for _ in range(5):
            algorithm.train_iter()
        assert not compile or all(
            each.runs > before for each, before in zip(functions_of(algorithm), runs, strict=True)
        )
        return algorithm

    assert_alike(changed(True), changed(False))


def test_an_unroll_that_was_handed_out_is_not_written_over(uncompiled):
    algorithm = after(CASES["one_step"], 12, compile=True)
    kept = algorithm.unroll(1)
    copy = kept.observation["time"].clone()
    for _ in range(2):
        algorithm.train_iter()
    assert kept.observation["time"].equal(copy)


def test_targets_that_are_the_unroll_itself_are_not_compiled(uncompiled):
    targets = loop_of(after(CASES["trac"], 3, compile=True)).learner.preprocess
    assert (targets.refusal, targets.runs) == ("it only returns its argument", 0)


def test_a_built_in_class_that_was_patched_is_not_compiled(uncompiled, monkeypatch):
    monkeypatch.setattr(algorithms.PPOAlgorithm, "after_update", lambda self, experience, train_info: None)
    assert (
        "PPOAlgorithm has a method that was replaced" in functions_of(after(CASES["ppo"], 1, compile="auto"))[1].refusal
    )


def test_summaries_inside_a_hook_are_still_written(uncompiled, monkeypatch):
    written = []
    monkeypatch.setattr(
        "torch.utils.tensorboard.SummaryWriter.add_scalar", lambda self, *given: written.append(given[0])
    )
    policy = quickly("trac", num_iterations=12, summary_interval=4, compile=True)
    assert written.count("trac/kept_share") == 4 and functions_of(policy.algorithm)[1].runs > 3


def test_an_optimizer_of_torch_leaves_only_the_rollout_compiled(uncompiled):
    ctor = functools.partial(algorithms.PPOAlgorithm, optimizer=torch.optim.SGD)
    rollout, update = functions_of(trained(ctor, world("Bandit", 4), 4, compile="auto"))
    assert rollout.runs and "torch.optim" in update.refusal


class StopsEarly(Callback):
    def on_iteration(self, trainer):
        if trainer.algorithm._run.iteration == 6:
            trainer.stop()


@pytest.fixture
def asked_for(monkeypatch):
    """What the compiler was asked for. It fails, so the run goes on without."""
    asked = []

    def fail(source):
        asked.append(source)
        raise OSError("no space left")

    monkeypatch.setattr(backends, "Library", fail)
    return asked


@pytest.mark.parametrize(("iterations", "functions"), [(20, 0), (10_000, 3)])
def test_auto_compiles_what_the_budget_repays(iterations, functions, asked_for, caplog):
    with caplog.at_level(logging.WARNING):
        quickly(compile="auto", num_env_steps=0, num_iterations=iterations, callbacks=StopsEarly())
    assert (
        len(asked_for) == functions == caplog.text.count("could not be compiled") and metrics_of()[-1]["iteration"] == 6
    )


def test_without_a_compiler_auto_runs_eagerly_and_true_is_refused(monkeypatch, asked_for, caplog):
    monkeypatch.setenv("CXX", "no-such-compiler")
    quickly(compile="auto", num_iterations=10**6, callbacks=StopsEarly())
    assert not asked_for and not caplog.text
    with pytest.raises(UserError, match=r"needs a C\+\+ compiler"):
        quickly(compile=True, root_dir="other")


def test_compile_takes_no_other_word():
    with pytest.raises(UserError, match=r"TrainerConfig\.compile .*'auto'"):
        TrainerConfig("run", compile="always")


@pytest.mark.slow
def test_collectors_compile_their_rollouts_and_follow_the_weights(tmp_path):
    params = {"create_environment.num_parallel_environments": 8}
    quickly(params=params, compile=True, collectors=Collectors(1, synchronous=True), num_iterations=400)
    assert metrics_of()[-1]["return"] > 0.9 and len([*tmp_path.glob(".cache/alf_lite/*.so")]) == 3


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("name", CASES)
def test_on_cuda_compiled_training_is_eager_training_and_an_update_never_waits(name):
    compiled = after(CASES[name], 16, compile=True, device="cuda")
    assert_alike(compiled, after(CASES[name], 16, device="cuda"))
    loop = loop_of(compiled)
    plans = list(loop.source.plans()) if _is_traceable(loop.source) else []
    torch.cuda.set_sync_debug_mode("error")
    try:
        with compiled._run.active():
            for plan in plans:
                loop.learner.update(plan)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_auto_keeps_a_function_when_a_rare_shape_is_not_worth_its_own(monkeypatch):
    def interpreted(trace, *_):
        return backends.Preparation(lambda: lambda inputs: fx.GraphModule({}, trace.graph)(*inputs))

    monkeypatch.setattr(backends, "prepare", interpreted)
    monkeypatch.setattr(_Variant, "repays_compiling", lambda self, _: self.trace.layouts[0][0] == (2,))
    current = Run(TrainerConfig(None, num_iterations=10))
    function = CompiledFunction(
        "doubling", lambda values: 2 * values, Compilation(torch.nn.Identity(), torch.device("cpu"), "auto")
    )
    with current.active():
        for current.iteration in range(8):
            assert [function(torch.ones(size)).sum() for size in (2, 3)] == [4, 6]
    assert function.runs == 6 and not function.refusal
