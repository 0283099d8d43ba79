import pytest
import torch
from torch.testing import assert_close

from alf_lite.networks.actors import recovering_tanh


@pytest.mark.parametrize(("push", "slopes"), [(2.0, [0, 0.7864, 0.7864, 0.1]), (-2.0, [0.1, 0.7864, 0.7864, 0])])
def test_a_saturated_value_gets_a_gradient_only_towards_zero(push, slopes):
    values = torch.tensor([-20.0, -0.5, 0.5, 20.0], requires_grad=True)
    squashed = recovering_tanh(values)
    (push * squashed).sum().backward()
    assert squashed.equal(values.tanh()) and recovering_tanh(values.detach()).equal(squashed)
    assert_close(values.grad, push * torch.tensor(slopes), atol=1e-3, rtol=0)
