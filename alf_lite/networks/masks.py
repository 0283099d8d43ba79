"""``ActionMasks``: which part of an observation's ``action_mask`` belongs to which action."""

import torch
from torch import Tensor

from alf_lite.checks.errors import UserError
from alf_lite.data import nest
from alf_lite.data.nest import Nest
from alf_lite.data.steps import ACTION_MASK
from alf_lite.networks.projections import choices_of
from alf_lite.ops.distributions import MASKED_LOGIT


class ActionMasks:
    """Where there is one discrete action, the mask is all its own. Otherwise each mask lies at its action's path.

    A ``MultiDiscrete`` action's mask is one vector with each entry's choices in turn, a tuple of such parts, or a
    matrix with a row for each entry. Any other shape is refused here.
    """

    def __init__(self, observation_spec: Nest, action_spec: Nest) -> None:
        actions = nest.flatten_with_paths(action_spec)
        discrete = {path: index for index, (path, spec) in enumerate(actions) if spec.is_discrete}
        masks = nest.flatten_with_paths(whole := nest.get_field(observation_spec, ACTION_MASK))
        self._count, self._owners = len(actions), list[int]()
        for path, _ in masks:
            owners = [index for own, index in discrete.items() if own in (path, path.rpartition("[")[0])]
            if not (owners or (len(discrete) == 1 and not isinstance(whole, dict))):
                paths = [path for path, _ in masks]
                raise UserError(f"{ACTION_MASK} has masks at {paths}, but the discrete actions are at {[*discrete]}.")
            self._owners.append((owners or [*discrete.values()])[0])
        for index in set(self._owners):
            shapes = [spec.shape for (_, spec), owner in zip(masks, self._owners, strict=True) if owner == index]
            spec = actions[index][1]
            matrix, (low, high) = (*spec.shape, choices_of(spec)[1]), spec.bounds(torch.int64)
            counts = (high - low + 1).flatten().tolist()
            if shapes not in ([matrix], [(sum(counts),)], [(count,) for count in counts]):
                raise UserError(
                    f"{ACTION_MASK} has the shape {', '.join(map(str, shapes))}, but it needs one entry for each "
                    f"choice of the action: {(sum(counts),)}."
                )

    def has_mask(self, index: int) -> bool:
        return index in self._owners

    def as_options(self, observation: Nest) -> list[dict[str, Tensor]]:
        """For each tensor of the action, the keyword arguments of its projection network."""
        options: list[dict[str, Tensor]] = [{} for _ in range(self._count)]
        if not self._owners:
            return options
        for index, mask in zip(self._owners, nest.flatten(nest.get_field(observation, ACTION_MASK)), strict=True):
            options[index]["mask"] = torch.cat([options[index]["mask"], mask], -1) if options[index] else mask
        return options

    def masked(self, values: Tensor, observation: Nest) -> Tensor:
        """For one discrete action: the values, with a very low one for each choice that is not allowed."""
        return (
            values.masked_fill(self.as_options(observation)[0]["mask"] == 0, MASKED_LOGIT) if self._owners else values
        )

    def best(self, values: Tensor, observation: Nest) -> Tensor:
        """For one discrete action: the index of the highest value among those that are allowed."""
        if self._owners:
            values = values.masked_fill(self.as_options(observation)[0]["mask"] == 0, -torch.inf)
        return values.argmax(-1)
