"""Algorithms that train other algorithms as the players of a game."""
