"""The built-in algorithms. Each uses only the hooks that a user's own has."""

from alf_lite.algorithms.actor_critic import ActorCriticAlgorithm
from alf_lite.algorithms.agent import Agent
from alf_lite.algorithms.algorithm import Algorithm
from alf_lite.algorithms.ars import ArsAlgorithm
from alf_lite.algorithms.checking import check_algorithm
from alf_lite.algorithms.cql import CqlAlgorithm
from alf_lite.algorithms.crossq import CrossQAlgorithm
from alf_lite.algorithms.curiosity import ICMAlgorithm, RNDAlgorithm
from alf_lite.algorithms.ddpg import DdpgAlgorithm, Td3Algorithm
from alf_lite.algorithms.dqn import DqnAlgorithm
from alf_lite.algorithms.impala import AsyncPPOAlgorithm, ImpalaAlgorithm
from alf_lite.algorithms.iql import IqlAlgorithm
from alf_lite.algorithms.multi_agent import MultiAgentAlgorithm
from alf_lite.algorithms.muzero import MuZeroAlgorithm
from alf_lite.algorithms.policy_only import BehaviorCloningAlgorithm, PolicyGradientAlgorithm
from alf_lite.algorithms.ppo import PPOAlgorithm
from alf_lite.algorithms.pqn import PqnAlgorithm
from alf_lite.algorithms.random_policy import RandomAlgorithm
from alf_lite.algorithms.sac import SacAlgorithm
from alf_lite.algorithms.search import SearchController
from alf_lite.algorithms.self_play import SelfPlayAlgorithm
from alf_lite.algorithms.td3_bc import Td3BcAlgorithm
from alf_lite.algorithms.tdmpc2 import TdMpc2Algorithm
from alf_lite.algorithms.temporal_difference import Rows, TemporalDifferenceAlgorithm
from alf_lite.algorithms.tqc import TqcAlgorithm
from alf_lite.algorithms.trac import TracAlgorithm
from alf_lite.algorithms.trpo import TrpoAlgorithm
from alf_lite.algorithms.wrapper import AlgorithmWrapper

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
    "DqnAlgorithm",
    "ICMAlgorithm",
    "ImpalaAlgorithm",
    "IqlAlgorithm",
    "MuZeroAlgorithm",
    "MultiAgentAlgorithm",
    "PPOAlgorithm",
    "PolicyGradientAlgorithm",
    "PqnAlgorithm",
    "RNDAlgorithm",
    "RandomAlgorithm",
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
]
