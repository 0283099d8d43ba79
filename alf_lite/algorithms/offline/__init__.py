"""Algorithms that learn from recorded episodes."""
