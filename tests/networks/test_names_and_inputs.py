"""What a user's module is called, and which conf it trains under, change neither its mode nor its input."""

import functools

import pytest
import torch
from gymnasium import spaces
from torch import nn
from torch.nn import functional
from torch.nn.functional import dropout as thin_out

import alf_lite
from alf_lite import BoundedTensorSpec, TensorSpec, UserError
from alf_lite.networks import NestConcat, NestSum, TargetNetwork, build_network
from alf_lite.networks.modes import regularizers
from tests.building import quickly
from tests.worlds import Echo


def layer(forward, **attributes):
    """A module of a class of its own, with no ``__init__``."""
    module = type("Layer", (nn.Module,), {"forward": forward})()
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def add_dropout(values, is_on):
    return values + is_on * torch.randn_like(values)


def skip_paths(values, is_on):
    return values * torch.empty_like(values).bernoulli_(0.5) if is_on else values


def imports_it(self, values):
    import torch.nn.functional as local

    return local.dropout(values, 0.5, self.training)


@pytest.mark.parametrize(
    "module",
    [
        layer(lambda self, x: x + self.training * self.backdrop * torch.randn_like(x), backdrop=0.1),
        layer(lambda self, x: x + self.training * self.dropout * torch.randn_like(x), dropout=0.1),
        layer(lambda self, x: add_dropout(x, self.training)),
        layer(lambda self, x: self.batch_norm(x, self.training), batch_norm=add_dropout),
        nn.Dropout(0.0),
        nn.MultiheadAttention(2, 1),
        nn.InstanceNorm1d(2),
    ],
)
def test_a_layer_that_applies_no_dropout_stays_on_whatever_its_names(module):
    assert regularizers(module) == []


@pytest.mark.parametrize(
    "module",
    [
        layer(lambda self, x: thin_out(x, 0.5, self.training)),
        layer(
            lambda self, x: self.noise(x, training=self.training), noise=functools.partial(functional.dropout, p=0.1)
        ),
        layer(lambda self, x: [skip_paths(each, self.training) for each in x]),
        layer(imports_it),
        nn.Dropout2d(),
        nn.BatchNorm2d(2),
        nn.MultiheadAttention(2, 1, 0.1),
        nn.InstanceNorm1d(2, track_running_stats=True),
    ],
)
def test_a_layer_that_applies_dropout_is_found_whatever_its_names(module):
    assert regularizers(module) == [module]


class NoInit(nn.Module):
    def forward(self, values):
        return values * 2


class PassesOn(NoInit):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)


@pytest.mark.parametrize("kind", [NoInit, PassesOn, functools.partial(NoInit)])
def test_a_class_that_names_no_parameter_is_given_none(kind):
    assert build_network(kind, "encoder", TensorSpec((2,)))(torch.ones(1, 2))[0].tolist() == [[2, 2]]


def test_an_observation_may_have_a_key_named_features_beside_its_mask():
    spec = {"features": TensorSpec((2,)), "action_mask": BoundedTensorSpec((2,), "int64", 0, 1)}
    actor = build_network(layer(lambda self, x: x.get("features")), "actor", spec, BoundedTensorSpec((), "int64", 0, 1))
    policy, _ = actor({"features": torch.tensor([[9.0, 0]]), "action_mask": torch.tensor([[0, 1]])})
    assert policy.sample().item() == 1


@pytest.mark.parametrize("keys", [7, [7]])
def test_keys_may_be_integers(keys):
    value = build_network(
        alf_lite.networks.ValueNetwork, "value", {7: TensorSpec((2,)), "a": TensorSpec(())}, keys=keys
    )
    assert value({7: torch.ones(3, 2)})[0].shape == (3,)


def test_combiners_take_a_scalar_and_leave_their_input_alone():
    parts = {"a": torch.tensor(-3.0), "b": torch.tensor([1.0, 5.0])}
    assert NestSum()(parts).tolist() == [-2, 2] and NestConcat()(parts).tolist() == [-3, 1, 5]
    assert NestSum(activation="relu")([parts["a"]]) == 0 and parts["a"] == -3


def test_a_target_follows_the_module_that_has_replaced_its_source():
    target = TargetNetwork(old := nn.Linear(1, 1), tau=1.0)
    for new in (nn.Linear(1, 1), nn.Linear(1, 2)):
        target.requires_grad_(True).relink({old: new})
        target.soft_update()
        assert target.network.weight.equal(new.weight) and not target.network.weight.requires_grad
        old = new


class Shows(Echo):
    """Always shows the same member of its space."""

    def __init__(self, space):
        self.observation_space, self.action_space = space, spaces.Discrete(2)
        self.shown = torch.arange(200, 216).view(space.shape).numpy().astype(space.dtype)

    def reset(self, *, seed=None, options=None):
        return self.shown, {}

    def step(self, action):
        return self.shown, 1.0, False, False, {}


class Watching(nn.Module):
    def forward(self, values):
        self.seen = values[0]
        return values.flatten(1) / 255


IMAGE = spaces.Box(0, 255, (1, 4, 4), "uint8")


def with_encoder(conf, algorithm, space, encoder, **config):
    params = {f"{algorithm}.encoder_ctor": encoder, "create_environment.num_workers": 0}
    small = {"num_iterations": 1, "num_updates_per_train_iter": 1, "compile": False, "show_progress": False}
    return quickly(conf, functools.partial(Shows, space), params=params, **small, **config)


@pytest.mark.parametrize(
    ("conf", "algorithm", "space", "config"),
    [
        ("ppo", "PPOAlgorithm", IMAGE, {}),
        ("ppo", "PPOAlgorithm", IMAGE, {"data_transformer_ctor": None}),
        ("ppo", "PPOAlgorithm", spaces.Box(0, 50_000, (16,), "int64"), {}),
        ("sac", "SacAlgorithm", IMAGE, {}),
        ("dqn", "DqnAlgorithm", IMAGE, {}),
    ],
)
def test_a_module_gets_images_and_tokens_as_they_were_given_under_every_conf(conf, algorithm, space, config):
    policy, shown = with_encoder(conf, algorithm, space, Watching, **config), Shows(space).shown
    policy(shown)
    seen = next(each for each in policy.algorithm.modules() if isinstance(each, Watching)).seen.numpy()
    assert seen.dtype == shown.dtype and (seen == shown).all()


@pytest.mark.parametrize("encoder", [nn.Conv2d(1, 2, 3), alf_lite.networks.EncodingNetwork])
def test_our_networks_and_a_module_that_fails_on_bytes_get_standardised_images(encoder):
    algorithm = with_encoder("ppo", "PPOAlgorithm", IMAGE, encoder).algorithm
    assert algorithm.observation_spec == TensorSpec(IMAGE.shape)


def test_a_module_that_fails_on_both_is_told_how_it_failed_on_bytes():
    with pytest.raises(UserError, match=r"failed on the input torch\.uint8"):
        with_encoder("ppo", "PPOAlgorithm", IMAGE, nn.Conv2d(3, 2, 3))
