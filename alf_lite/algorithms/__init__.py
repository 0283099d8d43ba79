"""The built-in algorithms. Each uses only the hooks that a user's own has."""

from alf_lite.algorithms.actor_critic import ActorCriticAlgorithm
from alf_lite.algorithms.algorithm import Algorithm
from alf_lite.algorithms.ppo import PPOAlgorithm

__all__ = ["ActorCriticAlgorithm", "Algorithm", "PPOAlgorithm"]
