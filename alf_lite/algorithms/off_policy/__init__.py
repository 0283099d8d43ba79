"""Algorithms that learn action values, most of them from replay."""
