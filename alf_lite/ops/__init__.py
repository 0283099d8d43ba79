"""Pure tensor maths: no configuration, no logging, and no reduction before a mask can apply."""

from alf_lite.ops import distributions, losses, returns, sequences, tensors

__all__ = ["distributions", "losses", "returns", "sequences", "tensors"]
