"""``ObservationEncoder``, ``ActionLayout`` and the pointer head, on what Gymnasium's spaces become."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from alf_lite import BoundedTensorSpec, Experience, TensorSpec, TimeStep, UserError, nest
from alf_lite.environments.spaces import code_points
from alf_lite.networks import ActionLayout, CategoricalCritics, ObservationEncoder
from alf_lite.networks.fields import Image, Text
from alf_lite.transformers import FrameShrinker
from tests.building import quickly


def list_of(items, length):
    return {"items": items, "present": BoundedTensorSpec((length,), "int64")}


def padded(values, length, filler=0.0):
    """A batch of one list."""
    items = torch.cat([values, torch.full((length - len(values), *values.shape[1:]), filler, dtype=values.dtype)])
    return {"items": items[None], "present": (torch.arange(length) < len(values)).long()[None]}


def test_a_lists_features_do_not_depend_on_its_padding_and_an_empty_one_has_some():
    encoder, jobs = ObservationEncoder(list_of(TensorSpec((4, 2)), 4)), torch.randn(3, 2)
    short, long = encoder.encode(padded(jobs, 4)), encoder.encode(padded(jobs, 9, filler=7.0))
    assert_close(long.features, short.features)
    assert not long.tokens[0][0, 3:].any() and not encoder(padded(jobs[:2], 4))[0].allclose(short.features)
    assert encoder(padded(jobs[:0], 4))[0].isfinite().all()


def test_a_lists_members_share_their_statistics_and_padding_stays_out_of_them():
    encoder = ObservationEncoder(list_of(TensorSpec((4, 1)), 4))
    lists = nest.map_structure(lambda leaf: leaf[None], padded(torch.tensor([[10.0], [14.0]]), 4))
    encoder.observe(Experience(torch.ones(1, 1), observation=lists))
    (moments,) = encoder.fields[0].members.vectors.normalizer.moments
    assert (moments.mean.tolist(), moments.variance.tolist()) == ([12], [4])


def test_a_graphs_features_follow_its_links_and_not_its_padding():
    def graph(links, nodes, edges):
        linked = padded(torch.tensor(links), edges, filler=1)
        return {"nodes": padded(values, nodes), "edges": {**linked, "items": {"links": linked["items"]}}}

    links, values = {"links": BoundedTensorSpec((4, 2), "int64", 0, 2)}, torch.randn(3, 2)
    encoder = ObservationEncoder({"nodes": list_of(TensorSpec((3, 2)), 3), "edges": list_of(links, 4)})
    features, _ = encoder(graph([[0, 1], [1, 2]], 3, 4))
    assert_close(encoder(graph([[1, 2], [0, 1]], 6, 9))[0], features)
    assert not encoder(graph([[1, 0], [1, 2]], 3, 4))[0].allclose(features, atol=1e-3)


def test_text_is_told_apart_by_its_words_and_their_order_and_not_by_its_padding():
    def features(text, length=32):
        return encoder(torch.tensor(code_points(np.array([text]), length, "text")))

    encoder = Text()
    assert_close(features("red ball, blue key", 80), features("red ball, blue key"))
    for other in ("blue key, red ball", "red ball, grey key", "réd ball, blue key"):
        assert not features(other).allclose(features("red ball, blue key"), atol=1e-3)


@pytest.mark.parametrize(
    ("spec", "size"),
    [
        (BoundedTensorSpec((), "int64", 3, 7), 5),
        (BoundedTensorSpec((4,), "int64", 0, 1), 4),
        (BoundedTensorSpec((2,), "int64", 0, 9), 2 + 20),
        (BoundedTensorSpec((2,), "int64", 0, 4000), 2),
        (BoundedTensorSpec((128,), "uint8", 0, 255), 128),
        (TensorSpec((6, 8)), 48),
    ],
)
def test_categories_are_one_hot_counts_keep_their_order_and_a_small_matrix_is_flat(spec, size):
    encoder = ObservationEncoder(spec)
    assert encoder(spec.sample((3,)))[0].shape == (3, size) and not len(encoder.fields)


@pytest.mark.parametrize(
    ("spec", "is_embedded"),
    [
        (BoundedTensorSpec((7, 7, 3), "uint8", 0, 255), True),
        (BoundedTensorSpec((21, 30), "int64", -1, 200), True),
        (BoundedTensorSpec((10, 10, 4), "int64", 0, 1), False),
        (BoundedTensorSpec((5, 9), "int64", 0, 5000), False),
        (BoundedTensorSpec((6, 60, 80), "uint8", 0, 255), False),
        (TensorSpec((2, 40, 40, 3)), False),
    ],
)
def test_grids_and_frames_get_convolutions_that_see_a_change_in_the_middle(spec, is_embedded):
    encoder, images = ObservationEncoder(spec), spec.sample((1,)).repeat(2, *[1] * spec.ndim)
    middle = tuple(size // 2 for size in spec.shape)
    images[(0, *middle)], images[(1, *middle)] = 0, 1
    (field,) = encoder.fields
    assert isinstance(field, Image) and (field.embedding is not None) == is_embedded
    assert not torch.equal(*encoder(images)[0])


def test_an_encoder_of_ones_own_must_name_a_key_that_is_there():
    with pytest.raises(UserError, match=r"names 'imgae'.*Did you mean 'image'"):
        ObservationEncoder({"image": TensorSpec((2,))}, encoder_ctor={"imgae": torch.nn.Flatten()})


def test_another_algorithm_can_use_the_encoder_on_a_list():
    policy = quickly("ppo", "examples.scheduling:Scheduling", params={"PPOAlgorithm.encoder_ctor": ObservationEncoder})
    assert policy.algorithm.encoder.fields[0].attention.weight.grad.any()


def test_any_action_splits_into_numbers_and_indices_and_joins_again():
    spec = {
        "gears": BoundedTensorSpec((2,), "int64", [1, 0], [2, 3]),
        "push": BoundedTensorSpec((2,), "float32", [10, -np.inf], [20, np.inf]),
        "stop": BoundedTensorSpec((), "int64", 0, 1),
    }
    action = {"gears": torch.tensor([[2, 3]]), "push": torch.tensor([[12.5, 2.0]]), "stop": torch.tensor([1])}
    layout = ActionLayout(TensorSpec(()), spec)
    numbers, indices = layout.split(action)
    assert numbers[0].tolist() == pytest.approx([-0.5, np.tanh(2)]) and indices.tolist() == [[2, 3, 1]]
    assert_close(layout.join(numbers, indices), action)
    assert layout.allowed((), numbers)[0].int().tolist() == [[0, 1, 1, 0], [1, 1, 1, 1], [1, 1, 0, 0]]


def test_a_choice_reads_its_own_member_and_the_one_before():
    critics = CategoricalCritics(
        1, ActionLayout(TensorSpec(()), BoundedTensorSpec((), "int64", 0, 4)), 2, (8,), lists=1
    )
    projected, tokens = critics.body.project(torch.ones(1, 2)), torch.randn(1, 3, 32)
    before = critics(projected, None, [tokens]).added
    tokens[0, 1] += 1
    assert (critics(projected, None, [tokens]).added != before).any(-1).flatten().tolist() == [0, 1, 1, 0, 0]


def test_a_shrunk_frame_holds_the_means_of_squares_and_is_not_shrunk_again():
    shrinker = FrameShrinker(BoundedTensorSpec((75, 100, 3), "uint8", 0, 255))
    frames = torch.randint(256, (2, 75, 100, 3), dtype=torch.uint8)
    step = shrinker.transform(TimeStep(torch.ones(2), observation=frames))
    assert step.observation.shape[1:] == shrinker.transformed_observation_spec.shape == (3, 38, 50)
    assert step.observation[1, 2, 3, 4] == frames[1, 6:8, 8:10, 2].sum() // 4
    assert step.observation[0, 1, 37, 0] == frames[0, 74, :2, 1].sum() // 2
    assert shrinker.transform(step).observation is step.observation
