"""The built-in algorithms. Each uses only the hooks that a user's own has."""

from alf_lite.algorithm import Algorithm
from alf_lite.algorithms.curiosity import Agent, ICMAlgorithm, RNDAlgorithm
from alf_lite.algorithms.default.agent import DefaultAgent
from alf_lite.algorithms.default.choices import default_choices
from alf_lite.algorithms.default.exploration import HeldNoise, Novelty
from alf_lite.algorithms.default.guided import GuidedAgent
from alf_lite.algorithms.default.memory import MemoryTraces, history_gain, repeat_gain
from alf_lite.algorithms.default.returns import ReturnTracker
from alf_lite.algorithms.model_based.muzero import MuZeroAlgorithm
from alf_lite.algorithms.model_based.tdmpc2 import TdMpc2Algorithm
from alf_lite.algorithms.multi_agent.parallel import MultiAgentAlgorithm
from alf_lite.algorithms.multi_agent.self_play import SelfPlayAlgorithm
from alf_lite.algorithms.off_policy.crossq import CrossQAlgorithm
from alf_lite.algorithms.off_policy.ddpg import DdpgAlgorithm, Td3Algorithm
from alf_lite.algorithms.off_policy.dqn import DqnAlgorithm
from alf_lite.algorithms.off_policy.pqn import PqnAlgorithm
from alf_lite.algorithms.off_policy.sac import SacAlgorithm
from alf_lite.algorithms.off_policy.temporal_difference import Rows, TemporalDifferenceAlgorithm
from alf_lite.algorithms.off_policy.tqc import TqcAlgorithm
from alf_lite.algorithms.offline.behavior_cloning import BehaviorCloningAlgorithm, Td3BcAlgorithm
from alf_lite.algorithms.offline.cql import CqlAlgorithm
from alf_lite.algorithms.offline.iql import IqlAlgorithm
from alf_lite.algorithms.on_policy.actor_critic import ActorCriticAlgorithm
from alf_lite.algorithms.on_policy.ars import ArsAlgorithm
from alf_lite.algorithms.on_policy.entropy_target import EntropyTarget
from alf_lite.algorithms.on_policy.impala import AsyncPPOAlgorithm, ImpalaAlgorithm
from alf_lite.algorithms.on_policy.policy_gradient import PolicyGradientAlgorithm
from alf_lite.algorithms.on_policy.ppo import PPOAlgorithm
from alf_lite.algorithms.on_policy.search import RandomAlgorithm, SearchController
from alf_lite.algorithms.on_policy.trac import TracAlgorithm
from alf_lite.algorithms.on_policy.trpo import TrpoAlgorithm
from alf_lite.algorithms.wrapper import AlgorithmWrapper
from alf_lite.training.debug import check_algorithm

__all__ = [
    "ActorCriticAlgorithm",
    "Agent",
    "Algorithm",
    "AlgorithmWrapper",
    "ArsAlgorithm",
    "AsyncPPOAlgorithm",
    "BehaviorCloningAlgorithm",
    "CqlAlgorithm",
    "CrossQAlgorithm",
    "DdpgAlgorithm",
    "DefaultAgent",
    "DqnAlgorithm",
    "EntropyTarget",
    "GuidedAgent",
    "HeldNoise",
    "ICMAlgorithm",
    "ImpalaAlgorithm",
    "IqlAlgorithm",
    "MemoryTraces",
    "MuZeroAlgorithm",
    "MultiAgentAlgorithm",
    "Novelty",
    "PPOAlgorithm",
    "PolicyGradientAlgorithm",
    "PqnAlgorithm",
    "RNDAlgorithm",
    "RandomAlgorithm",
    "ReturnTracker",
    "Rows",
    "SacAlgorithm",
    "SearchController",
    "SelfPlayAlgorithm",
    "Td3Algorithm",
    "Td3BcAlgorithm",
    "TdMpc2Algorithm",
    "TemporalDifferenceAlgorithm",
    "TqcAlgorithm",
    "TracAlgorithm",
    "TrpoAlgorithm",
    "check_algorithm",
    "default_choices",
    "history_gain",
    "repeat_gain",
]
