"""``DigitsEvaluator``: an evaluator for architecture search, on real data and in a fraction of a second."""

from typing import Any

import torch
from torch import nn

from alf_lite.checks.errors import import_extra
from alf_lite.checks.ranges import Size
from alf_lite.settings.declaring import configurable

_ACTIVATIONS = {"sigmoid": nn.Sigmoid, "tanh": nn.Tanh, "relu": nn.ReLU, "gelu": nn.GELU}
_LAYERS, _TRAINING_IMAGES, _BATCH = 3, 1000, 100


@configurable
class DigitsEvaluator:
    """Validation accuracy of a small dense network after a short training, less a price for its size.

    The data are the UCI handwritten digits (Alpaydin and Kaynak, 1998) that ship with scikit-learn: 1,000
    images to train on and 797 to validate on. A score depends on the architecture alone.

    Args:
        epochs: passes over the training images.
        price_per_parameter: taken off the accuracy.
    """

    def __init__(self, epochs: Size = 4, price_per_parameter: float = 1e-5) -> None:
        images, labels = import_extra("sklearn.datasets", "digits").load_digits(return_X_y=True)
        order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
        self._images, self._labels = torch.tensor(images / 8 - 1).float()[order], torch.tensor(labels)[order]
        self._epochs, self._price = epochs, price_per_parameter
        choices: dict[str, list[Any]] = {
            "width": [0, 8, 16, 32, 64],
            "norm": ["none", "batch", "layer"],
            "activation": list(_ACTIVATIONS),
        }
        #: A width of 0 leaves its layer out.
        self.search_space = {f"{part}_{layer}": each for layer in range(_LAYERS) for part, each in choices.items()}

    def __call__(self, architecture: dict[str, Any]) -> float:
        torch.manual_seed(0)
        network, inputs = nn.Sequential(), self._images.shape[1]
        for layer in range(_LAYERS):
            if width := architecture[f"width_{layer}"]:
                norm = {"none": nn.Identity, "batch": nn.BatchNorm1d, "layer": nn.LayerNorm}[
                    architecture[f"norm_{layer}"]
                ]
                network.extend(
                    [nn.Linear(inputs, width), norm(width), _ACTIVATIONS[architecture[f"activation_{layer}"]]()]
                )
                inputs = width
        network.append(nn.Linear(inputs, 10))
        optimizer = torch.optim.Adam(network.parameters(), 1e-2, fused=True)
        for _ in range(self._epochs):
            for batch in torch.randperm(_TRAINING_IMAGES).split(_BATCH):
                optimizer.zero_grad()
                nn.functional.cross_entropy(network(self._images[batch]), self._labels[batch]).backward()
                optimizer.step()
        with torch.no_grad():
            right = network.eval()(self._images[_TRAINING_IMAGES:]).argmax(1) == self._labels[_TRAINING_IMAGES:]
        return float(right.float().mean()) - self._price * sum(each.numel() for each in network.parameters())
