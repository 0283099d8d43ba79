import pytest
import torch

from alf_lite.algorithms.on_policy import trpo
from alf_lite.ops import losses


def test_the_clipped_objective_caps_gains_but_not_losses():
    ratio, advantage = torch.tensor([1.5, 0.5, 1.5, 0.5]), torch.tensor([2.0, 2.0, -2.0, -2.0])
    assert losses.clipped_surrogate_loss(ratio, advantage, 0.2).tolist() == pytest.approx([-2.4, -1.0, 3.0, 1.6])


def test_projection_splits_atoms_between_neighbours_and_clamps_the_rest():
    projected = losses.project_onto_support(
        torch.tensor([0.25, 1.0, 9.0]), torch.tensor([0.4, 0.5, 0.1]), torch.tensor([0.0, 1.0, 2.0])
    )
    assert projected.tolist() == pytest.approx([0.3, 0.6, 0.1])


def test_masked_statistics_ignore_invalid_entries_even_nan():
    values, valid = torch.tensor([1.0, 3.0, torch.nan]), torch.tensor([True, True, False])
    assert losses.standardize(values, valid)[:2].tolist() == pytest.approx([-1, 1])
    assert losses.masked_mean(values, valid) == 2 and losses.masked_mean(values, valid & False) == 0


def test_conjugate_gradient_solves_a_small_system():
    matrix = torch.tensor([[4.0, 1.0], [1.0, 3.0]])
    assert trpo.conjugate_gradient(matrix.mv, torch.tensor([1.0, 2.0]), 5).tolist() == pytest.approx([1 / 11, 7 / 11])
