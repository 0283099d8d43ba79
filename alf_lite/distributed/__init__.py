"""Collecting in other processes and on other machines."""

from alf_lite.distributed.collectors import Collectors

__all__ = ["Collectors"]
