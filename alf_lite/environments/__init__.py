"""Batched environments: the protocol, and ``create_environment`` for anything that Gymnasium knows."""

from alf_lite.processes.lazy_imports import lazy_exports

_SOURCES = {
    "Environment": "protocol",
    "MirrorMap": "protocol",
    "RemoteOptions": "remote.wire",
    "create_environment": "create",
    "wrappers": "wrappers",
}
__all__ = sorted(_SOURCES)
__getattr__ = lazy_exports(__name__, _SOURCES)
