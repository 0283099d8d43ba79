"""Algorithms that learn a model of the environment, and plan with it."""
