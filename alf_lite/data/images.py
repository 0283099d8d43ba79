"""Which dimensions of a tensor are an image's height and width."""

import torch

from alf_lite.data.specs import TensorSpec

#: An image at least this wide and high gets convolutions by default.
LARGE_SIDE = 36


def side_axes(shape: tuple[int, ...], version: int) -> tuple[int, int] | None:
    """The axes of the height and the width, under that model version. All the others hold channels or frames."""
    if len(shape) not in ((3,) if version == 1 else (2, 3, 4)):
        return None
    last = len(shape) - 1
    return (last - 2, last - 1) if last > 1 and _has_channels_last(shape, version) else (last - 1, last)


def is_grey_picture(spec: TensorSpec) -> bool:
    """Whether a matrix is a picture, and not a table of features."""
    return spec.ndim == 2 and (spec.dtype == torch.uint8 or min(spec.shape) >= LARGE_SIDE)


def _has_channels_last(shape: tuple[int, ...], version: int) -> bool:
    first, second, third = shape[-3:]
    has_colours = third <= 4 and third < first
    is_square, is_large = 4 < first == second != third, min(first, second) >= max(LARGE_SIDE, third + 1)
    return has_colours or (version > 1 and (is_square or is_large))
