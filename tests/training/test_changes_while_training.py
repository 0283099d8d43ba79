"""Whatever is changed between two iterations takes effect, compiled or not."""

import copy
import functools
import types

import pytest
import torch
from torch import nn
from torch.nn.modules import module as every_module

from alf_lite import Callback, Collectors, UserError, algorithms, networks, optimizers
from alf_lite.compile import backends
from alf_lite.training.loop import loop_of
from alf_lite.training.model_changes import set_attributes
from tests.building import REPLAY, build, quickly, trained, trainer_for, with_adam, world
from tests.training.test_compiled import functions_of
from tests.training.test_compiled_user_code import Greedy

pytestmark = pytest.mark.compiles
both_ways = pytest.mark.parametrize("compile", [False, "auto"])

SMALL = {
    "actor_network_ctor": functools.partial(networks.ActorDistributionNetwork, fc_layer_params=(4,)),
    "value_network_ctor": functools.partial(networks.ValueNetwork, fc_layer_params=(4,)),
}


@pytest.fixture(autouse=True)
def _uncompiled():
    with backends.without_compiler():
        yield


def warmed(compile, ctor=None, task="Bandit", **config):
    ctor = ctor or with_adam(algorithms.PPOAlgorithm, **SMALL)
    config = {"unroll_length": 2, "num_updates_per_train_iter": 1, "compile": compile, **config}
    algorithm = trained(ctor, world(task, 4), 8, **config)
    assert not compile or functions_of(algorithm)[1].runs
    return algorithm


def moved(algorithm, module):
    """Whether each of its parameters moves in the next iteration."""
    before = [each.clone() for each in module.parameters()]
    algorithm.train_iter()
    return {not now.equal(then) for now, then in zip(module.parameters(), before, strict=True)}


HOOKS = {
    "forward": lambda layer, note: layer.register_forward_hook(note),
    "pre-forward": lambda layer, note: layer.register_forward_pre_hook(note),
    "backward": lambda layer, note: layer.register_full_backward_hook(note),
    "gradient": lambda layer, note: layer.weight.register_hook(note),
    "accumulated": lambda layer, note: layer.weight.register_post_accumulate_grad_hook(note),
    "global": lambda layer, note: every_module.register_module_forward_hook(
        lambda called, *_: note() if called is layer else None
    ),
}


@pytest.mark.parametrize("register", HOOKS.values(), ids=HOOKS)
def test_a_hook_is_called_as_often_as_without_compiling_and_compiling_resumes_without_it(register):
    def calls_under(compile):
        algorithm, calls = warmed(compile), []
        with register(algorithm.value.value, lambda *_: calls.append(1)):
            for _ in range(3):
                algorithm.train_iter()
        if compile:
            runs = functions_of(algorithm)[1].runs
            algorithm.train_iter()
            assert functions_of(algorithm)[1].runs > runs
        return len(calls)

    assert calls_under("auto") == calls_under(False) >= 3


@pytest.mark.parametrize("ctor", [Greedy, with_adam(algorithms.ActorCriticAlgorithm, **SMALL)])
def test_a_hook_reaches_a_declared_or_on_policy_algorithm_under_compile_true(ctor):
    algorithm = warmed(True, ctor)
    for each in algorithm.actor.parameters():
        each.register_hook(lambda gradient: gradient * 0)
    for _ in range(3):
        algorithm.train_iter()
        assert not any(each.grad.any() for each in algorithm.actor.parameters())


def test_a_callbacks_hook_is_called_in_each_iteration_of_a_run():
    class Hooking(Callback):
        def on_iteration(self, trainer):
            if (own := trainer.algorithm._run).iteration == 5:
                assert functions_of(trainer.algorithm)[0].runs
                trainer.algorithm.actor.register_forward_hook(lambda *_: seen.add(own.iteration))

    seen = set()
    quickly(compile="auto", num_iterations=8, unroll_length=2, callbacks=[Hooking()], root_dir=None)
    assert seen == {5, 6, 7}


REPLACEMENTS = {
    "a parameter": lambda value: setattr(value.value, "weight", nn.Parameter(torch.ones(1, 4))),
    "a layer": lambda value: setattr(value, "value", nn.Linear(4, 1)),
    "a parametrization": lambda value: nn.utils.parametrizations.weight_norm(value.value),
}


@pytest.mark.parametrize("compile", [False, pytest.param("auto", marks=pytest.mark.slow)])
@pytest.mark.parametrize("replace", REPLACEMENTS.values(), ids=REPLACEMENTS)
def test_a_new_parameter_is_trained_and_the_others_keep_their_moments(replace, compile):
    algorithm = warmed(compile)
    replace(algorithm.value)
    assert algorithm.checkpoint_parts("optimizer")["moments"].state_dict()
    assert moved(algorithm, algorithm.value.value) == {True}
    steps = {name: int(each["step"]) for name, each in algorithm._ownership.state_dict().items()}
    assert steps["value.layers.0.weight"] == 9 and min(steps.values()) == 1


@both_ways
def test_a_new_network_takes_over_its_predecessors_optimizer(compile):
    algorithm = warmed(compile, with_adam(algorithms.PPOAlgorithm, actor_optimizer=optimizers.SGD(0.0), **SMALL))
    algorithm.actor = copy.deepcopy(algorithm.actor)
    assert moved(algorithm, algorithm.actor) == {False}
    algorithm.optimizers()[0].lr = 0.1
    assert True in moved(algorithm, algorithm.actor)


@both_ways
def test_a_layer_that_began_frozen_is_trained_once_it_is_unfrozen(compile):
    def frozen(**kwargs):
        algorithm = with_adam(algorithms.PPOAlgorithm, **SMALL)(**kwargs)
        algorithm.value.value.requires_grad_(False)
        return algorithm

    algorithm = warmed(compile, frozen)
    assert moved(algorithm, algorithm.value.value) == {False}
    algorithm.requires_grad_(True)
    assert moved(algorithm, algorithm.value.value) == {True}


@both_ways
def test_a_target_network_follows_a_new_layer_and_is_never_trained(compile):
    q = functools.partial(networks.QNetwork, fc_layer_params=(4,))
    ctor = with_adam(algorithms.DqnAlgorithm, q_network_ctor=q, target_update_tau=1.0, target_update_period=1)
    algorithm = warmed(compile, ctor, **REPLAY)
    algorithm.q.values = nn.Linear(4, algorithm.q.values.out_features)
    algorithm.requires_grad_(True)
    algorithm.train_iter()
    assert algorithm.target_q.network.values.weight.allclose(algorithm.q.values.weight, atol=1e-6)
    assert not any(each.requires_grad for each in algorithm.target_q.parameters())


def test_a_copy_that_is_kept_on_the_algorithm_is_left_alone():
    algorithm = warmed(False, with_adam(algorithms.SacAlgorithm), "Aim", **REPLAY)
    algorithm.best_actor = copy.deepcopy(algorithm.actor)
    assert moved(algorithm, algorithm.best_actor) == {False} and moved(algorithm, algorithm.actor) == {True}


@pytest.mark.slow
def test_a_dropout_that_is_switched_off_and_on_again_is_followed():
    def losses_under(compile):
        torch.manual_seed(0)
        value = nn.Sequential(nn.Linear(1, 8), nn.Dropout(), nn.Linear(8, 1))
        algorithm = warmed(compile, with_adam(algorithms.PPOAlgorithm, 0.0, value_network_ctor=value), "Counter")
        for training in (False, False, False, False, True):
            next(each for each in algorithm.modules() if isinstance(each, nn.Dropout)).train(training)
            algorithm.train_iter()
            yield algorithm._loop.statistics()["extra/value_loss"]

    assert [*losses_under("auto")] == pytest.approx([*losses_under(False)], rel=1e-4)


def test_a_layer_that_is_appended_to_an_empty_list_is_trained():
    value = functools.partial(networks.ValueNetwork, fc_layer_params=())
    algorithm = warmed("auto", with_adam(algorithms.PPOAlgorithm, value_network_ctor=value))
    algorithm.value.layers.append(layer := nn.Linear(3, 3))
    assert moved(algorithm, layer) == {True}


def test_changed_numbers_can_be_handed_to_a_copy():
    first, second = (build(with_adam(algorithms.DqnAlgorithm), world("Bandit"), **REPLAY) for _ in range(2))
    changes, before = loop_of(first).build().learner.changes, first.gamma
    assert changes.changed_attributes() == {}
    for gamma in (0.5, before):
        first.gamma, first.epsilon, first.target_q.tau = gamma, 0.25, 0.75
        set_attributes(second, changes.changed_attributes())
        assert (second.gamma, second.epsilon, second.target_q.tau) == (gamma, 0.25, 0.75)


@pytest.mark.slow
def test_a_number_that_a_callback_changes_reaches_the_collectors():
    class Greedier(Callback):
        def on_iteration(self, trainer):
            trainer.algorithm.epsilon = 0.0

    ctor = with_adam(algorithms.DqnAlgorithm, 0.0, epsilon=1.0)
    options = {"collectors": Collectors(1, synchronous=True), "callbacks": [Greedier()], "unroll_length": 20, **REPLAY}
    trainer = trainer_for(lambda: world("Counter", 1, {"step": 0.0}), ctor, None, num_iterations=2, **options)
    trainer.train(show_progress=False)
    actions = loop_of(trainer.algorithm).build().source.shards.buffers[0].everything().action
    assert [len(each.unique()) for each in (actions[:20], actions[-15:])] == [2, 1]


def test_a_new_dropout_is_off_while_collecting():
    algorithm, modes = warmed(False), set()
    algorithm.value.value = nn.Sequential(dropout := nn.Dropout(), algorithm.value.value)
    dropout.register_forward_hook(lambda *_: modes.add((torch.is_grad_enabled(), dropout.training)))
    algorithm.train_iter()
    assert modes == {(False, False), (True, True)}


ADAPTIVE = with_adam(algorithms.PPOAlgorithm, kl_target=0.01, adaptive_lr=True, **SMALL)
WRAPPED = with_adam(algorithms.Agent, rl_algorithm_cls=functools.partial(algorithms.PPOAlgorithm, **SMALL))


@pytest.mark.slow
@both_ways
@pytest.mark.parametrize("ctor", [ADAPTIVE, WRAPPED])
def test_another_default_optimizer_moves_all_that_the_first_did(ctor, compile):
    algorithm = warmed(compile, ctor)
    algorithm.default_optimizer = optimizers.SGD(0.0)
    assert moved(algorithm, algorithm) == {False}


@both_ways
def test_a_scaled_optimizer_follows_the_settings_of_its_source(compile):
    algorithm = warmed(compile, functools.partial(ADAPTIVE, optimizer=optimizers.SGD(0.1)))
    algorithm.default_optimizer.gradient_clipping = 1e-30
    algorithm.train_iter()
    assert max(each.grad.abs().max() for each in algorithm.actor.parameters()) < 1e-20


def test_weights_that_are_given_another_layout_are_traced_again():
    algorithm = warmed("auto", with_adam(algorithms.PPOAlgorithm))
    weight, function = algorithm.value.layers[1].weight, functions_of(algorithm)[1]
    for data, runs in ((weight.data.clone(), 1), (weight.data.T.contiguous().T, 0)):
        weight.data, before = data, function.runs
        algorithm.train_iter()
        assert function.runs - before == runs


def test_a_setting_that_only_the_constructor_reads_is_refused():
    algorithm = warmed(False)
    algorithm.my_own_note = 1
    algorithm.train_iter()
    algorithm.optimizer = optimizers.SGD()
    with pytest.raises(UserError, match=r"PPOAlgorithm\.optimizer is read only when.*'default_optimizer'"):
        algorithm.train_iter()


WEIGHT, SETTINGS = 1.0, {"weight": 1.0}


def weight_of_the_settings():
    return SETTINGS["weight"]


def test_a_declared_algorithm_follows_all_the_values_that_its_code_reads(monkeypatch):
    class Mine(Greedy):
        traceable, weight = True, 1.0

        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.settings = types.SimpleNamespace(weight=1.0)

        def weighted(self, loss):
            return 0 * loss + WEIGHT * weight_of_the_settings() * self.weight * self.settings.weight * enclosed

    def next_loss():
        for _ in range(3):
            algorithm.train_iter()
        return algorithm._loop.statistics()["loss/loss"]

    enclosed = 1.0
    algorithm = warmed("auto", Mine)
    monkeypatch.setitem(globals(), "WEIGHT", 2.0)
    assert next_loss() == 2
    monkeypatch.setitem(SETTINGS, "weight", 2.0)
    assert next_loss() == 4
    Mine.weight = 2.0
    assert next_loss() == 8
    algorithm.settings.weight = 2.0
    assert next_loss() == 16
    enclosed = 2.0
    assert next_loss() == 32 and not functions_of(algorithm)[1].refusal


def test_a_method_that_is_replaced_on_a_declared_algorithm_is_called_each_time():
    algorithm, calls = warmed("auto", Greedy), []
    algorithm.weighted = functools.partial(lambda note, loss: note(1) or loss, calls.append)
    for _ in range(5):
        algorithm.train_iter()
    assert len(calls) == 5


def test_an_algorithm_that_is_left_alone_keeps_its_optimizers_groups():
    algorithm = build(ADAPTIVE, world("Bandit", 4), unroll_length=2)
    groups = algorithm._ownership.groups
    for _ in range(2):
        algorithm.train_iter()
    assert algorithm._ownership.groups is groups
