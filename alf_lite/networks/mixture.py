"""``ActionMixture``: how likely each action is among recorded ones, which may do a task in several ways."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn import functional

from alf_lite.config.arguments import Size
from alf_lite.networks.actions import ActionLayout
from alf_lite.networks.stacked import StackedLinear, StackedMlp

#: No component is narrower than this, for actions within ±1. A controller's actions have no noise at all.
LEAST_SCALE = 0.1
_OUTPUT_GAIN = 0.3


class Mixture(NamedTuple):
    """For ``B`` states. A kind of action that there is none of has ``None``.

    The numbers have ``[B, K]`` log weights, and ``[B, K, size]`` means and scales of Gaussians. The choices have
    ``[B, entries, choices]`` log chances.
    """

    log_weights: Any
    means: Any
    scales: Any
    log_chances: Any

    def log_density(self, numbers: Tensor) -> Tensor:
        """Of ``[B, size]`` numbers, up to a constant."""
        exponents = 0.5 * ((numbers[:, None] - self.means) / self.scales).square() + self.scales.log()
        return (self.log_weights - exponents.sum(2)).logsumexp(1)

    def log_chance(self, indices: Tensor) -> Tensor:
        """Of ``[B, entries]`` choices."""
        return self.log_chances.gather(2, indices[..., None]).sum((1, 2))

    def likeliest(self) -> Tensor:
        """The mean of the heaviest component. The mean of them all could lie between two ways round an obstacle."""
        index = self.log_weights.argmax(1)[:, None, None].expand(-1, 1, self.means.shape[2])
        return self.means.gather(1, index)[:, 0]


class ActionMixture(nn.Module):
    """A mixture density network (Bishop, 1994) for an action's numbers, and a softmax for each of its choices.

    Args:
        actions: the layout of the action.
        feature_size, widths: the size of the input, and those of the hidden layers.
        components: the number of Gaussians.
    """

    def __init__(self, actions: ActionLayout, feature_size: int, widths: Sequence[Size], components: Size = 4) -> None:
        super().__init__()
        self._components, self._choices = components, (actions.entries, actions.choices)
        numbers = components * actions.size
        self._sizes = [components * bool(numbers), numbers, numbers, actions.entries * actions.choices]
        self.body = StackedMlp(1, feature_size, widths)
        self.output = StackedLinear(1, widths[-1], sum(self._sizes), _OUTPUT_GAIN)

    def forward(self, features: Tensor) -> Mixture:
        output = self.output.forward(self.body.forward(self.body.project(features)))[0]
        weights, means, spreads, logits = output.split(self._sizes, 1)
        log_chances = logits.unflatten(1, self._choices).log_softmax(2) if self._sizes[3] else None
        if not self._sizes[0]:
            return Mixture(None, None, None, log_chances)
        means, spreads = (each.unflatten(1, (self._components, -1)) for each in (means, spreads))
        # A mean beyond a bound fits actions at that bound exactly, and can still be pulled back.
        means = means + (means.clamp(-1, 1) - means).detach()
        return Mixture(weights.log_softmax(1), means, LEAST_SCALE + functional.softplus(spreads - 1), log_chances)
