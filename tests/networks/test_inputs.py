"""A network reads each input as its space says, under either model version."""

import functools
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from alf_lite import BoundedTensorSpec, Checkpointer, Conf, TensorSpec, TimeStep, TrainerConfig, UserError, algorithms
from alf_lite.bin import export, train
from alf_lite.context import Run
from alf_lite.environments import create_environment
from alf_lite.networks import EncodingNetwork
from alf_lite.training.building import build_algorithm
from alf_lite.transformers import FrameStacker
from tests.building import ROOT, mean_return, rows_of, trained, with_adam

V1 = ROOT / "tests/fixtures/v1"


def image(*shape):
    return BoundedTensorSpec(shape, "uint8", 0, 255)


def channels_of(spec, **options):
    network = EncodingNetwork(spec, **options)
    assert network(spec.sample((2, 3)))[0].shape == (2, 3, 64)
    return next((each.in_channels for each in network.modules() if isinstance(each, nn.Conv2d)), None)


@pytest.mark.parametrize(
    ("frame", "stacked", "channels"),
    [
        ((48, 48, 3), (48, 48, 12), 12),
        ((48, 60, 3), (48, 60, 12), 12),
        ((3, 48, 48), (12, 48, 48), 12),
        ((48, 48), (4, 48, 48), 4),
        ((7, 7, 3), (7, 7, 12), 12),
        ((6, 7, 2), (8, 6, 7), 8),
        ((3, 10, 8), (12, 10, 8), 12),
    ],
)
def test_stacked_frames_become_channels_live_and_in_replay(frame, stacked, channels):
    stacker = FrameStacker(image(*frame))
    assert stacker.transformed_observation_spec == image(*stacked)
    assert channels_of(image(*stacked), conv_layer_params=[(4, 3, 1)]) == channels
    frames = image(*frame).sample((4, 1))
    axis = 2 if stacked[:2] == frame[:2] else 0
    planes = [each.movedim(-1, 0) if frame == (6, 7, 2) else each for each in frames[:, 0]]
    expected = torch.cat(planes, axis) if len(frame) == 3 else torch.stack(planes)
    replayed = stacker.transform_experience(rows_of([0, 1, 1, 1])._replace(observation=frames))
    live, _ = stacker.transform_timestep(
        TimeStep(torch.tensor([1]), observation=frames[3]), (frames[:3].transpose(0, 1),)
    )
    assert torch.equal(replayed.observation[3, 0], expected) and torch.equal(live.observation[0], expected)


def test_a_table_of_features_is_stacked_along_its_steps_with_its_bounds():
    spec = BoundedTensorSpec((2, 3), "float32", 0, [[1], [2]])
    stacked = FrameStacker(spec, 2).transformed_observation_spec
    assert stacked.shape == (4, 3) and stacked.maximum[:, 0].tolist() == [1, 2, 1, 2]


@pytest.mark.parametrize(
    ("spec", "asked", "channels"),
    [
        (image(48, 48), None, 1),
        (TensorSpec((10, 10)), [(4, 3, 1, 1)], 1),
        (TensorSpec((10, 10)), None, None),
        (TensorSpec((5, 2)), [(4, 3, 1)], None),
        (image(4, 48, 48, 3), None, 12),
        (image(4, 3, 48, 48), None, 12),
    ],
)
def test_images_of_two_and_four_dimensions_get_convolutions(spec, asked, channels):
    assert channels_of(spec, conv_layer_params=asked) == channels


@pytest.mark.parametrize(
    ("spec", "values", "inputs"),
    [
        (BoundedTensorSpec((2,), "uint8", 0, 4), [1, 4], [0.25, 1]),
        (image(2), [51, 255], [0.2, 1]),
        (BoundedTensorSpec((), "int64", 1, 3), 2, [0, 1, 0]),
        (BoundedTensorSpec((2,), "int64", 0, 2**63 - 1), [3, 70], [3, 70]),
        (BoundedTensorSpec((6000,), "int64", -2, 2), [1] * 6000, [0.75] * 6000),
    ],
)
def test_integers_are_scaled_by_their_bounds_or_one_hot(spec, values, inputs):
    seen, _ = EncodingNetwork(spec, fc_layer_params=())(torch.tensor([values], dtype=spec.dtype))
    assert seen[0].tolist() == pytest.approx(inputs)


def test_every_member_of_a_large_space_has_its_own_small_inputs():
    seen, _ = EncodingNetwork(BoundedTensorSpec((), "int64", -5, 10_000), fc_layer_params=())(torch.arange(-5, 10_001))
    assert len(seen[:, :-1].unique(dim=0)) == 10_006 and seen[[0, -1], -1].tolist() == [0, 1] and seen.max() == 1


class Lookup(gym.Env):
    """Shows one of four large neighbours, and pays for telling the outer two from the inner two."""

    action_space = spaces.Discrete(2)

    def __init__(self, space):
        self.observation_space = space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.index = self.np_random.integers(4)
        return np.full(self.observation_space.shape, 9_990 + self.index), {}

    def step(self, action):
        return np.zeros(self.observation_space.shape), float(action == (self.index in (0, 3))), True, False, {}


@pytest.mark.parametrize("space", [*map(spaces.Discrete, (10_000, 10_001)), spaces.Box(0, 100_000, (1,), np.int64)])
def test_a_large_integer_space_is_learned_like_a_small_one(space):
    env = create_environment(Lookup, 16, env_kwargs={"space": space}, seed=0)
    assert mean_return(trained(with_adam(algorithms.PPOAlgorithm), env, 12), 40) == 1


def test_version_1_builds_what_it_did():
    with Run(TrainerConfig(None, model_version=1)).active(stays=False):
        assert FrameStacker(image(48, 48, 3)).transformed_observation_spec.shape == (192, 48, 3)
        assert channels_of(image(48, 48)) is None


def test_a_run_keeps_its_model_version():
    def versions(root):
        paths = sorted(Path(root).glob("train/algorithm/ckpt-*/model.pt"))
        saved = [torch.load(path, weights_only=True) for path in paths]
        return [(each["format_version"], each.get("model_version")) for each in saved]

    more = "--conf_param=TrainerConfig.num_iterations=5"
    for name, version in (("senses", 1), ("recurrent_ppo", 1)):
        assert train.main([f"--root_dir={shutil.copytree(V1 / name, name)}", more, "--trust"]) == 0
        assert versions(name) == [(1, None), (2, version)]
    lines = Path("senses/config.gin").read_text().splitlines()
    Path("own.gin").write_text("\n".join(each for each in lines if not ("Critic" in each or "replay" in each)))
    for root, start, version in (("new", None, 3), ("continued", "senses", 1)):
        flags = "--conf=own.gin", f"--conf_param=TrainerConfig.init_from={start!r}", "--trust"
        assert train.main([f"--root_dir={root}", *flags]) == 0
        assert versions(root) == [(2, version)]
    assert export.main(["--root_dir=new"]) == 0


def test_weights_of_another_model_version_say_how_to_build_for_them():
    with Conf(V1 / "senses/config.gin").applied():
        env = create_environment("tests.worlds:Senses")
        new, old = (build_algorithm(TrainerConfig(None, model_version=v), env) for v in (None, 1))
    load = functools.partial(Checkpointer, V1 / "senses/train/algorithm")
    assert load(algorithm=old).load() == 4
    with pytest.raises(UserError, match=r"set TrainerConfig\.model_version = 1"):
        load(algorithm=new).load()


def test_a_run_takes_the_model_version_of_a_pretrained_run_that_it_starts_from(monkeypatch):
    monkeypatch.setattr("alf_lite.config.trainer_config.PRETRAINED", V1)
    assert Run(TrainerConfig(None, init_from="pretrained:senses")).model_version == 1


def test_bytes_that_a_wrapper_has_made_floats_are_not_scaled_in_place():
    network, given = EncodingNetwork(image(4)), torch.full((2, 4), 255.0)
    assert torch.equal(network(given)[0], network(torch.full((2, 4), 255, dtype=torch.uint8))[0])
    assert (given == 255).all()
