"""Specs: the shape, dtype and bounds of one environment's tensor, without batch dimensions."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from alf_lite import nest
from alf_lite.errors import UserError
from alf_lite.nest import Nest

OuterDims = Sequence[int] | None

# Gymnasium environments write "no bound" as infinity or as the largest float32.
_NO_BOUND = 1e30
#: An image at least this wide and high gets convolutions by default.
LARGE_SIDE = 36
_SMALLEST_GRID = 5


class TensorSpec:
    """A shape and a dtype, given as a torch object or by name.

    Args:
        shape: without batch dimensions.
        dtype: such as ``torch.float32`` or ``"int64"``.
    """

    def __init__(self, shape: Sequence[int], dtype: torch.dtype | str = torch.float32) -> None:
        self.shape = tuple(int(size) for size in shape)
        resolved = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
        if not isinstance(resolved, torch.dtype):
            raise UserError(f"{dtype!r} is not a torch dtype.")
        self.dtype = resolved

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_discrete(self) -> bool:
        return not self.dtype.is_floating_point

    @property
    def is_continuous(self) -> bool:
        return self.dtype.is_floating_point

    def zeros(self, outer_dims: OuterDims = None) -> Tensor:
        return torch.zeros(self._full_shape(outer_dims), dtype=self.dtype)

    def randn(self, outer_dims: OuterDims = None) -> Tensor:
        return torch.randn(self._full_shape(outer_dims)).to(self.dtype)

    def sample(self, outer_dims: OuterDims = None) -> Tensor:
        """A random member: standard normal, since there are no bounds."""
        return self.randn(outer_dims)

    def with_shape(self, shape: Sequence[int]) -> "TensorSpec":
        """This spec for a tensor that repeats or stacks its values."""
        return TensorSpec(shape, self.dtype)

    def _full_shape(self, outer_dims: OuterDims) -> tuple[int, ...]:
        return (*(outer_dims or ()), *self.shape)

    def __eq__(self, other: Any) -> bool:
        return type(other) is type(self) and (self.shape, self.dtype) == (other.shape, other.dtype)

    def __hash__(self) -> int:
        return hash((self.shape, self.dtype))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value}' for name, value in vars(self).items())})"


class BoundedTensorSpec(TensorSpec):
    """A spec with inclusive bounds, each a number or an array that broadcasts to the shape.

    Args:
        shape, dtype: as in ``TensorSpec``.
        minimum, maximum: the lowest and the highest value.
    """

    def __init__(
        self,
        shape: Sequence[int],
        dtype: torch.dtype | str = torch.float32,
        minimum: ArrayLike = 0,
        maximum: ArrayLike = 1,
    ) -> None:
        super().__init__(shape, dtype)
        numpy_dtype = torch.empty(0, dtype=self.dtype).numpy().dtype
        self.minimum, self.maximum = _bound(minimum, numpy_dtype), _bound(maximum, numpy_dtype)
        if (np.broadcast_to(self.minimum, self.shape) > np.broadcast_to(self.maximum, self.shape)).any():
            raise UserError(f"a spec's minimum {self.minimum} is above its maximum {self.maximum}.")

    def bounds(self, dtype: torch.dtype | None = None) -> tuple[Tensor, Tensor]:
        """Both bounds as tensors of the spec's shape."""
        low, high = (torch.tensor(np.broadcast_to(bound, self.shape)) for bound in (self.minimum, self.maximum))
        return low.to(dtype or self.dtype), high.to(dtype or self.dtype)

    def sample(self, outer_dims: OuterDims = None) -> Tensor:
        """Uniform between the bounds; normal, clamped, in a dimension that lacks one."""
        share = torch.rand(self._full_shape(outer_dims), dtype=torch.float64)
        if self.is_discrete:
            # Only the distance from the middle passes through floats, which cannot hold every int64.
            span = np.subtract(self.maximum.astype(np.uint64), self.minimum.astype(np.uint64))
            half = torch.tensor(np.asarray(span // np.uint64(2), np.int64))
            offset = (share * torch.tensor(np.asarray(span + 1.0))).floor() - half
            low, high = self.bounds(torch.int64)
            return (low + half + offset.long()).clamp(low, high).to(self.dtype)
        low, high = self.bounds(torch.float64)
        values = torch.where(has_bounds(low, high), low + share * (high - low), torch.randn_like(share))
        return values.clamp(low, high).to(self.dtype)

    def __eq__(self, other: Any) -> bool:
        return bool(super().__eq__(other) and np.all((self.minimum == other.minimum) & (self.maximum == other.maximum)))

    __hash__ = TensorSpec.__hash__

    def with_shape(self, shape: Sequence[int]) -> "BoundedTensorSpec":
        low, high = (np.resize(np.broadcast_to(bound, self.shape), shape) for bound in (self.minimum, self.maximum))
        return BoundedTensorSpec(shape, self.dtype, low, high)


def _bound(given: ArrayLike, dtype: np.dtype[Any]) -> np.ndarray:
    """A cast would wrap a bound that its dtype cannot hold."""
    with contextlib.suppress(OverflowError, ValueError), np.errstate(all="ignore"):
        bound = np.array(given, dtype)
        if (~np.isnan(bound) if dtype.kind == "f" else abs(bound - np.asarray(given, np.float64)) < 1).all():
            return bound
    raise UserError(f"a spec of {dtype} cannot have the bound {given!s}.")


def zeros(spec: Nest, outer_dims: OuterDims = None, device: torch.device | None = None) -> Nest:
    """Zeros for a nest of specs."""
    outer = tuple(outer_dims or ())
    return nest.map_structure(lambda leaf: torch.zeros(outer + leaf.shape, dtype=leaf.dtype, device=device), spec)


def padding_of(spec: TensorSpec) -> Tensor:
    """What stands where a list has no item: zeros, or for integers whose bounds leave out 0, the nearest."""
    return (
        spec.zeros().clamp(*spec.bounds()) if isinstance(spec, BoundedTensorSpec) and spec.is_discrete else spec.zeros()
    )


def has_bounds(low: Tensor, high: Tensor) -> Tensor:
    """Where both bounds are real ones."""
    return (low > -_NO_BOUND) & (high < _NO_BOUND)


def finite_bounds(spec: TensorSpec, user: str) -> tuple[Tensor, Tensor]:
    """The float32 bounds of an action that ``user`` can only handle if they are finite."""
    if not isinstance(spec, BoundedTensorSpec):
        raise UserError(f"{user} needs a bounded action, but its spec is {spec}.")
    low, high = spec.bounds(torch.float32)
    for dimension, (bottom, top) in enumerate(zip(low.flatten(), high.flatten(), strict=True)):
        if not has_bounds(bottom, top):
            raise UserError(
                f"{user} needs finite action bounds, but dimension {dimension} runs from {bottom:g} to {top:g}. "
                "Give the action space real bounds, as create_environment.action_bounds = (-1, 1) does, or use PPO."
            )
    return low, high


def require_continuous(action_spec: Nest, user: str, others: str) -> None:
    if any(spec.is_discrete for spec in nest.flatten(action_spec)):
        raise UserError(f"{user} needs continuous actions, not {action_spec}. Use {others}.")


def require_one_choice(action_spec: Nest, user: str, others: str) -> None:
    if not (isinstance(action_spec, TensorSpec) and action_spec.is_discrete and action_spec.shape == ()):
        raise UserError(f"{user} needs one discrete action, not {action_spec}. Use {others}.")


def mismatches(values: Nest, spec: Nest, outer_dims: Sequence[int], root: str, dtypes: bool = True) -> list[str]:
    """A phrase for each way in which ``values`` departs from ``spec``, naming the nest path."""
    found: dict[str, Any] = dict(nest.flatten_with_paths(values, root))
    wanted: dict[str, TensorSpec] = dict(nest.flatten_with_paths(spec, root))
    problems = [f"{path}, which its spec lacks" for path in found if path not in wanted]
    for path, leaf in wanted.items():
        value, shape = found.get(path), (*outer_dims, *leaf.shape)
        if not isinstance(value, Tensor):
            problems.append(f"no tensor for {path}; its spec says shape {shape}")
        elif value.shape != shape:
            problems.append(f"{path} of shape {tuple(value.shape)}; its spec says {shape}")
        elif dtypes and value.is_floating_point() != leaf.is_continuous:
            problems.append(f"{path} of dtype {value.dtype}; its spec says {leaf.dtype}")
    return problems


def side_axes(shape: tuple[int, ...], version: int) -> tuple[int, int] | None:
    """The axes of the height and the width, under that model version. All the others hold channels or frames."""
    if len(shape) not in ((3,) if version == 1 else (2, 3, 4)):
        return None
    last = len(shape) - 1
    return (last - 2, last - 1) if last > 1 and _has_channels_last(shape, version) else (last - 1, last)


def image_axes(spec: TensorSpec) -> tuple[int, int] | None:
    """The axes of the height and the width of a frame or a grid. A small matrix of floats is a table of features."""
    axes = side_axes(spec.shape, 2)
    if not axes or min(spec.shape[axis] for axis in axes) < _SMALLEST_GRID:
        return None
    return axes if spec.ndim > 2 or spec.is_discrete or is_grey_image(spec) else None


def is_grey_image(spec: TensorSpec) -> bool:
    """Whether a matrix is an image, and not a table of features."""
    return spec.ndim == 2 and (spec.dtype == torch.uint8 or min(spec.shape) >= LARGE_SIDE)


def _has_channels_last(shape: tuple[int, ...], version: int) -> bool:
    first, second, third = shape[-3:]
    has_colours = third <= 4 and third < first
    is_square, is_large = 4 < first == second != third, min(first, second) >= max(LARGE_SIDE, third + 1)
    return has_colours or (version > 1 and (is_square or is_large))


__all__ = ["BoundedTensorSpec", "TensorSpec", "zeros"]
