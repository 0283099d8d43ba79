"""The public names of ``alf_lite.data.specs``."""

from alf_lite.data.specs import BoundedTensorSpec, TensorSpec, zeros

__all__ = ["BoundedTensorSpec", "TensorSpec", "zeros"]
