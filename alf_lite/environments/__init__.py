"""Batched environments: the protocol, and ``create_environment`` for anything that Gymnasium knows."""

from typing import TYPE_CHECKING

from alf_lite.system.lazy_imports import lazy_exports

if TYPE_CHECKING:
    from alf_lite.environments import wrappers
    from alf_lite.environments.base import Environment, MirrorMap
    from alf_lite.environments.create import create_environment
    from alf_lite.environments.remote.wire import RemoteOptions
else:
    __getattr__ = lazy_exports(__name__, __file__)

__all__ = ["Environment", "MirrorMap", "RemoteOptions", "create_environment", "wrappers"]
