"""Between what an environment gives and takes, and the batched tensors of an algorithm."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from alf_lite import nest
from alf_lite.algorithm import Algorithm
from alf_lite.data_structures import ACTION_MASK
from alf_lite.environments.spaces import Leaf, assembler, leaves_of
from alf_lite.errors import UserError, did_you_mean
from alf_lite.nest import Nest
from alf_lite.specs import BoundedTensorSpec, TensorSpec


def keys_not_needed(algorithm: Algorithm, observation_spec: Nest) -> list[str]:
    """The keys of a dict observation that the actor does not read."""
    keys = algorithm.actor_keys()
    if keys is None or not isinstance(observation_spec, dict):
        return []
    # A transformer may have made a key that the actor reads out of any of the environment's own.
    if not set(keys) <= {*observation_spec, "prev_action", "prev_reward"}:
        return []
    return [key for key in observation_spec if key not in (*keys, ACTION_MASK)]


class Conversion:
    """Reads one observation or a batch, of NumPy or torch, and gives actions back in the same form."""

    def __init__(self, env: Any, optional_keys: list[str]) -> None:
        self._specs, self._action_spec = env.observation_spec(), env.action_spec()
        self._has_spaces = bool(getattr(env, "gym_spaces", None))
        own = env.gym_spaces if self._has_spaces else (_space_of(self._specs), _space_of(self._action_spec))
        self._observations = nest.flatten(leaves_of(own[0], "observation"))
        self._actions, self._assemble = leaves_of(own[1], "action"), assembler(own[1])
        self._optional = optional_keys
        #: The ``Leaf`` of each of the action's tensors.
        self.action_leaves: list[Leaf] = nest.flatten(self._actions)

    def read(self, observation: Any, device: torch.device) -> tuple[Nest, tuple[int, ...], Tensor | None]:
        """The batched observation; its batch's shape, ``()`` for one; and one of its tensors, if it came as torch."""
        absent = [key for key in self._optional if not (isinstance(observation, Mapping) and key in observation)]
        present = [leaf for leaf in self._observations if not (leaf.keys and leaf.keys[0] in absent)]
        given = {leaf.name: _array(leaf, observation) for leaf in present}
        outer: tuple[int, ...] | None = None
        for leaf in present:
            shape = tuple(given[leaf.name].shape)
            outer = shape[: max(0, len(shape) - len(leaf.shape))][:1] if outer is None else outer
            if shape != (*outer, *leaf.shape):
                batch = "".join(f", {size}" for size in leaf.shape) or ","
                wanted = f"{leaf.shape}, or (N{batch}) for a batch" + ", like the rest" * (len(given) > 1)
                raise UserError(f"{leaf.name} has shape {shape}. It must be {wanted}.")
        size = outer[0] if outer else 1
        pairs = zip(self._observations, nest.flatten(self._specs), strict=True)
        leaves = [self._tensor(leaf, spec, given.get(leaf.name), size, device) for leaf, spec in pairs]
        sample = next((each for each in given.values() if isinstance(each, Tensor)), None)
        return nest.pack_sequence_as(self._specs, leaves), outer or (), sample

    def members(self, action: Nest, outer: tuple[int, ...], like: Tensor | None) -> Any:
        """Members of the action space: clipped, in its dtype, and as tensors on the device of ``like`` if given."""
        pairs = zip(self.action_leaves, nest.flatten(action), strict=True)
        batch = nest.pack_sequence_as(self._actions, [leaf.members(each.numpy(force=True)) for leaf, each in pairs])
        result = batch if outer else self._assemble(batch, 0)
        if not self._has_spaces:  # A spec may be a list or a namedtuple, which no space is.
            result = nest.pack_sequence_as(self._action_spec, nest.flatten(result))
        if like is None:
            return result
        return nest.map_structure(lambda each: torch.as_tensor(each, device=like.device), result)

    def _tensor(self, leaf: Leaf, spec: TensorSpec, value: Any, size: int, device: torch.device) -> Tensor:
        if value is None:  # A transformer that does read it then spreads NaN, which is noticed.
            blank = torch.nan if spec.is_continuous else 0
            return torch.full((size, *spec.shape), blank, dtype=spec.dtype, device=device)
        given = value.detach() if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
        tensor = given.to(device, spec.dtype, copy=True)
        if not (tensor.isfinite().all() if spec.is_continuous else (tensor == given.to(device)).all()):
            wanted = "finite numbers" if spec.is_continuous else spec.dtype
            raise UserError(f"{leaf.name} must hold {wanted}, not {value}.")
        tensor = tensor.reshape(size, *spec.shape)
        if isinstance(spec, BoundedTensorSpec) and not spec.is_continuous:
            low, high = (bound.to(device) for bound in spec.bounds())
            if ((tensor < low) | (tensor > high)).any():
                raise UserError(f"{leaf.name} must be from {low.tolist()} to {high.tolist()}, not {value}.")
        return tensor


def _array(leaf: Leaf, observation: Any) -> Any:
    try:
        value = leaf.read(observation)
        value = value if isinstance(value, Tensor) else np.asarray(value)
    except KeyError as error:
        given = (key for path, _ in nest.flatten_with_paths(observation) for key in re.split(r"[.\[]", path))
        hint = did_you_mean(str(error.args[0]), given).replace("Did you mean", "Is it misspelt as")
        raise UserError(f"{leaf.name} is missing.{hint}") from None
    except UserError:
        raise
    except (IndexError, TypeError, ValueError):
        value = np.array(None)
    if not isinstance(value, Tensor) and value.dtype.kind not in "biuf":
        hint = " Pass the observation without the info that reset returns." * isinstance(observation, tuple)
        raise UserError(f"{leaf.name} must be numbers of shape {leaf.shape}; got a {type(observation).__name__}.{hint}")
    return value


def _space_of(spec: Nest) -> spaces.Space[Any]:
    if isinstance(spec, dict):
        return spaces.Dict({key: _space_of(part) for key, part in spec.items()})
    if not isinstance(spec, TensorSpec):
        return spaces.Tuple(map(_space_of, spec or ()))
    dtype = spec.zeros().numpy().dtype
    if isinstance(spec, BoundedTensorSpec):
        bottom, top = spec.bounds()
        return spaces.Box(bottom.numpy(), top.numpy(), spec.shape, dtype)
    low, high = {"b": (0, 1), "u": (0, 255)}.get(dtype.kind, (-np.inf, np.inf))
    return spaces.Box(low, high, spec.shape, dtype)
