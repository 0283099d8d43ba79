"""alf_lite: reinforcement learning in PyTorch. Subclass ``Algorithm``; the rest is given."""

import lazy_loader

# __init__.pyi lists the names. Each is imported on first use, which keeps torch out of --help and environment workers.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
