"""What differs from one device to another."""

import functools

import torch

from alf_lite.data.nest import Nest
from alf_lite.ops import tensors

HOST = torch.device("cpu")


def moved(values: Nest, device: torch.device) -> Nest:
    """Detached copies on ``device``. Tensors that lie on another one cross together, in one transfer."""
    leaves, build = tensors.take_apart(values)
    crossing = [index for index, leaf in enumerate(leaves) if leaf.device != device and leaf.numel()]
    packed = {}
    if len(crossing) > 1 and len({leaves[index].device for index in crossing}) == 1:
        crossing.sort(key=lambda index: -leaves[index].itemsize)  # With the widest first, every part is aligned.
        parts = [leaves[index].detach().contiguous() for index in crossing]
        together = torch.cat([part.as_strided((part.numel(),), (1,)).view(torch.uint8) for part in parts]).to(device)
        pieces = together.split([part.nbytes for part in parts])
        for index, part, piece in zip(crossing, parts, pieces, strict=True):
            packed[index] = piece.view(part.dtype).view(part.shape)
    return build([packed[i] if i in packed else leaf.detach().to(device, copy=True) for i, leaf in enumerate(leaves)])


@functools.cache
def widest_float(device: torch.device) -> torch.dtype:
    """float64, except on a device that lacks it, as Apple's does."""
    try:
        return torch.empty(0, dtype=torch.float64, device=device).dtype
    except TypeError:
        return torch.float32


@functools.cache
def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware multiplies in bfloat16 itself. Emulating that is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    capabilities = torch.cpu.get_capabilities()
    return device.type == "cpu" and any(map(capabilities.get, ("avx512_bf16", "amx_bf16", "bf16")))
