"""Batched environments: the protocol, and ``create_environment`` for anything that Gymnasium knows."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
