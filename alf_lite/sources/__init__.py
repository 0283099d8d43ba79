"""Batch sources: what turns collected steps, or stored ones, into the batches that an algorithm trains on."""

from alf_lite.sources.base import BatchSource, Unroll, Window

__all__ = ["BatchSource", "Unroll", "Window"]
