import collections

import numpy as np
import pytest
import torch

from alf_lite import BoundedTensorSpec, TensorSpec, UserError, nest

Pair = collections.namedtuple("Pair", "left right")


@pytest.mark.parametrize("part", [{"x": 1}, [1], (), None, Pair(1, 2)])
def test_a_leaf_does_not_match_a_nest_in_either_order(part):
    for nests in ([[1, 2], [1, part]], [[1, part], [1, 2]], [[1, 2], [1, 2], [1, part]]):
        with pytest.raises(ValueError):
            nest.map_structure(lambda *leaves: leaves, *nests)


def test_like_nests_match_whatever_the_order_of_their_keys():
    second = collections.OrderedDict(b=(), a=2)
    assert nest.map_structure(lambda x, y: x + y, {"a": 1, "b": ()}, second) == {"a": 3, "b": ()}


def test_get_field_follows_a_path():
    whole = {"a": {"b": 1, "c.d": 2, "empty": ()}, "pair": Pair([3, 4], 5), "e.f": 6}
    for path, leaf in nest.flatten_with_paths(whole):
        assert nest.get_field(whole, path) == leaf
    assert [nest.get_field(whole, path) for path in ("pair.left", "pair.left.1", "a.empty")] == [[3, 4], 4, ()]
    assert [nest.get_field(whole, path, "absent") for path in ("a.x", "a.b.c", "x", 7)] == ["absent"] * 4


@pytest.mark.parametrize("low", [-(2**63), -2, 2**53, 2**63 - 6, 2**63 - 5])
def test_an_integer_spec_samples_each_of_its_values_evenly(low):
    counts = collections.Counter(BoundedTensorSpec((), "int64", low, low + 4).sample((2000,)).tolist())
    assert sorted(counts) == list(range(low, low + 5)) and min(counts.values()) > 330


@pytest.mark.parametrize(("low", "high"), [(0, 2**63 - 2), (-(2**63), 2**63 - 1)])
def test_a_wide_integer_spec_samples_all_of_its_range(low, high):
    shares = np.array(
        [(each - low) / (high - low) for each in BoundedTensorSpec((), "int64", low, high).sample((2000,)).tolist()]
    )
    assert 0 <= shares.min() < 0.01 and 0.99 < shares.max() <= 1 and abs(shares.mean() - 0.5) < 0.03


def test_small_dtypes_sample_within_their_bounds():
    assert BoundedTensorSpec((), torch.bool).sample((50,)).unique().tolist() == [False, True]
    sample = BoundedTensorSpec((2,), "int8", [-128, 5], [127, 5]).sample((3000,))
    assert len(sample[:, 0].unique()) == 256 and sample[:, 1].unique().tolist() == [5]


@pytest.mark.parametrize(
    ("dtype", "bound"), [("int64", 2**63), ("int64", np.array([np.inf])), ("uint8", np.int64(300)), ("float32", np.nan)]
)
def test_a_bound_that_the_dtype_cannot_hold_is_refused(dtype, bound):
    with pytest.raises(UserError, match="cannot have the bound"):
        BoundedTensorSpec((1,), dtype, 0, bound)


def test_the_size_of_a_huge_spec_does_not_wrap():
    assert TensorSpec((2**32, 2**32)).numel == 2**64
