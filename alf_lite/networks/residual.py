"""``ResidualActor``: an actor that learns what to add to another controller's action."""

from collections.abc import Callable

from torch import Tensor, nn

from alf_lite.config.arguments import configurable
from alf_lite.data_structures import BASE_ACTION
from alf_lite.errors import UserError
from alf_lite.nest import Nest
from alf_lite.networks.actors import ActorDistributionNetwork
from alf_lite.networks.network import call, state_spec_of
from alf_lite.ops.distributions import DiagonalNormal
from alf_lite.specs import TensorSpec


@configurable
class ResidualActor(nn.Module):
    """Its Gaussian is that of an actor on the entry ``observation``, shifted by the entry ``base_action``.

    Args:
        input_tensor_spec, action_spec: the specs of a dict with those two entries, and of one continuous action.
        network_ctor: makes that actor, whose Gaussian must not be squashed.
    """

    def __init__(
        self,
        input_tensor_spec: Nest,
        action_spec: TensorSpec,
        network_ctor: Callable[..., nn.Module] = ActorDistributionNetwork,
    ) -> None:
        super().__init__()
        has_both = isinstance(input_tensor_spec, dict) and input_tensor_spec.keys() == {"observation", BASE_ACTION}
        if not (
            has_both
            and isinstance(action_spec, TensorSpec)
            and input_tensor_spec[BASE_ACTION].shape == action_spec.shape
        ):
            raise UserError(
                f"ResidualActor needs an 'observation' and a {BASE_ACTION!r} that is shaped like the action, as "
                f"JointSprings gives them. It got {input_tensor_spec}."
            )
        self.network = network_ctor(input_tensor_spec["observation"], action_spec)
        self.state_spec = state_spec_of(self.network)

    def forward(self, inputs: Nest, state: Nest = (), is_first: Tensor | None = None) -> tuple[Nest, Nest]:
        own, state = call(self.network, inputs["observation"], state, is_first)
        if not isinstance(own, DiagonalNormal):
            raise UserError(f"ResidualActor shifts a plain Gaussian, such as PPO's, and not a {type(own).__name__}.")
        return DiagonalNormal(own.loc + inputs[BASE_ACTION], own.scale, own.event_ndim), state
