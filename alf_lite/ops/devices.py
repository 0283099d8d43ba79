"""What differs from one device to another, and torch's kernels over many tensors at once."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from alf_lite.nest import Nest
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


@functools.cache
def has_quick_bfloat16() -> bool:
    """Whether the processor is of the kind on which ``mixed_precision = 'auto'`` uses it."""
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def is_free_to_read(tensor: Tensor) -> bool:
    """Whether Python may look at its values: that waits for no device, and no tracer or exporter is watching."""
    return tensor.is_cpu and not (torch.overrides.has_torch_function((tensor,)) or torch.compiler.is_compiling())


def _for_each(name: str) -> Callable[..., Any]:
    """``Tensor.name`` over lists, in one call where torch has that. ``torch.optim`` uses the same private kernels, but
    its Python takes twice as long as they do on a small network."""

    def one_by_one(*arguments: Any) -> list[Tensor]:
        columns = (each if isinstance(each, list) else [each] * len(arguments[0]) for each in arguments)
        return [getattr(Tensor, name)(*own) for own in zip(*columns, strict=True)]

    return getattr(torch, f"_foreach_{name}", one_by_one)


add_to_each, copy_each, lerp_each = _for_each("add_"), _for_each("copy_"), _for_each("lerp_")
multiply_each, norm_of_each = _for_each("mul_"), _for_each("norm")


def adam_step(decoupled: bool, *tensors: list[Tensor], fused: bool = True, **settings: Any) -> None:
    """Move parameters, given with their gradients, means, squares and step counts. ``decoupled`` is AdamW.

    Torch's fused kernel takes no tensor as a setting but ``lr``. Written out, a compiler can join it with the rest.
    """
    lr, beta1, beta2, decay, eps = (settings[name] for name in ("lr", "beta1", "beta2", "weight_decay", "eps"))
    kernel = getattr(torch, "_fused_adamw_" if decoupled else "_fused_adam_", None)
    if fused and kernel and Tensor not in map(type, (beta1, beta2, decay, eps)):
        return kernel(*tensors[:4], [], tensors[4], amsgrad=False, maximize=False, **settings)
    # Powers as exp are computed once, not for every weight.
    log_betas = [(beta + tensors[4][0].new_zeros(())).log() for beta in (beta1, beta2)]
    for parameter, gradient, mean, square, step in zip(*tensors, strict=True):
        if decoupled:
            parameter.mul_(1 - lr * decay)
        else:
            gradient = gradient + decay * parameter
        mean.add_((1 - beta1) * (gradient - mean))
        square.add_((1 - beta2) * (gradient.square() - square))
        first, second = (1 / (1 - (step * log_beta).exp()) for log_beta in log_betas)
        parameter.sub_(lr * first * mean / ((second * square).sqrt() + eps))
