"""What a network is for, and how an action mask travels beside an actor's features."""

from typing import Literal

from alf_lite.data import nest
from alf_lite.data.nest import Nest
from alf_lite.data.steps import ACTION_MASK

Role = Literal["encoder", "actor", "squashed_actor", "deterministic_actor", "value", "critic", "q"]
#: The roles that return a distribution.
ACTORS = ("actor", "squashed_actor")


def with_mask(features: Nest, observation: Nest) -> Nest:
    """An actor's input, or its spec: the features, beside the observation's action mask if they lack it."""
    mask = None if features is observation else nest.get_field(observation, ACTION_MASK)
    if mask is None or nest.get_field(features, ACTION_MASK) is not None:
        return features
    return {"features": features, ACTION_MASK: mask}


def without_mask(inputs: Nest) -> Nest:
    """The inverse of ``with_mask``."""
    return inputs["features"] if isinstance(inputs, dict) and inputs.keys() == {"features", ACTION_MASK} else inputs
