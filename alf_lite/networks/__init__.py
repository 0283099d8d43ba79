"""Networks, each called as ``net(inputs, state=())`` and returning ``(output, state)``."""

from alf_lite.networks.action_range import ActionRange
from alf_lite.networks.actors import ActorDistributionNetwork, ActorNetwork
from alf_lite.networks.building import build_network
from alf_lite.networks.combiners import NestConcat, NestSum
from alf_lite.networks.critics import CriticNetwork, QNetwork
from alf_lite.networks.encoding import EmbeddingPreprocessor, EncodingNetwork
from alf_lite.networks.network import Ensemble, TargetNetwork, run_sequence, state_spec_of
from alf_lite.networks.projections import CategoricalProjectionNetwork, NormalProjectionNetwork
from alf_lite.networks.symmetry import MirrorSymmetric
from alf_lite.networks.value import ValueNetwork

__all__ = [
    "ActionRange",
    "ActorDistributionNetwork",
    "ActorNetwork",
    "CategoricalProjectionNetwork",
    "CriticNetwork",
    "EmbeddingPreprocessor",
    "EncodingNetwork",
    "Ensemble",
    "MirrorSymmetric",
    "NestConcat",
    "NestSum",
    "NormalProjectionNetwork",
    "QNetwork",
    "TargetNetwork",
    "ValueNetwork",
    "build_network",
    "run_sequence",
    "state_spec_of",
]
