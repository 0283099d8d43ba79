"""The public names of ``alf_lite.runtime.summary``."""

from alf_lite.runtime.summary import (
    enable_summary,
    get_global_counter,
    histogram,
    scalar,
    scope,
    should_record_summaries,
)

__all__ = ["enable_summary", "get_global_counter", "histogram", "scalar", "scope", "should_record_summaries"]
