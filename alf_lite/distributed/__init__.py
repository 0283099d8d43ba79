"""Collecting in other processes and on other machines."""

from alf_lite.distributed.pool import Collectors

__all__ = ["Collectors"]
