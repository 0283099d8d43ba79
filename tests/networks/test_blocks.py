import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from alf_lite import TensorSpec, UserError, networks
from alf_lite.networks.layers import BatchRenorm
from alf_lite.networks.modes import regularizers


def normalised(values):
    return functional.layer_norm(values, values.shape[-1:])


def test_a_residual_network_projects_adds_its_blocks_and_normalises():
    network = networks.EncodingNetwork(TensorSpec((3,)), fc_layer_params=(4, 4), block="residual")
    projection, *blocks, _ = network.blocks
    inputs = torch.randn(2, 5, 3)
    expected = projection(inputs)
    for block in blocks:
        expected = expected + block.narrow(block.widen(normalised(expected)).relu())
    assert len(blocks) == 2 and blocks[0].widen.out_features == 16
    assert_close(network(inputs)[0], normalised(expected))


def test_layer_norm_comes_between_a_layer_and_its_activation():
    network, inputs = (
        networks.EncodingNetwork(TensorSpec((3,)), fc_layer_params=4, block="layer_norm"),
        torch.randn(5, 3),
    )
    assert_close(network(inputs)[0], normalised(network.blocks[0](inputs)).relu())


def test_renormalisation_is_batch_norm_at_first_and_the_running_statistics_later():
    layer, batch = BatchRenorm(1, momentum=0.5, warm_up=1, eps=1e-12), torch.tensor([[1.0], [5.0]])
    assert layer(batch).tolist() == [[-1], [1]] and (layer.mean.item(), layer.variance.item()) == (1.5, 2.5)
    assert_close(layer.eval()(batch), (batch - 1.5) / 2.5**0.5)
    assert_close(layer.train()(batch), (batch - 1.5) / 2.5**0.5)
    # The corrections are at most a factor of 3, and a shift of 5.
    assert_close(layer(1000 * batch), torch.tensor([[2.0], [8.0]]))
    assert regularizers(layer) == [layer]


def test_an_unknown_block_is_refused():
    with pytest.raises(UserError, match="'residual'"):
        networks.EncodingNetwork(TensorSpec((3,)), block="simba")
