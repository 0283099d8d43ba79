"""Algorithms that learn from the steps that their present policy has just taken."""
