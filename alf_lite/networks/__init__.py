"""Networks, each called as ``net(inputs, state=())`` and returning ``(output, state)``."""

from alf_lite.networks.actions import ActionLayout
from alf_lite.networks.actors import ActorDistributionNetwork, ActorNetwork
from alf_lite.networks.beta_head import BetaProjectionNetwork
from alf_lite.networks.building import build_network
from alf_lite.networks.categorical import CategoricalCritics
from alf_lite.networks.critics import CriticNetwork, QNetwork, ValueNetwork
from alf_lite.networks.encoding import EmbeddingPreprocessor, EncodingNetwork
from alf_lite.networks.heads import ActionRange, CategoricalProjectionNetwork, NormalProjectionNetwork
from alf_lite.networks.layers import NestConcat, NestSum
from alf_lite.networks.network import Ensemble, TargetNetwork, run_sequence, state_spec_of
from alf_lite.networks.observations import ObservationEncoder
from alf_lite.networks.residual import ResidualActor
from alf_lite.networks.stacked import GaussianActor
from alf_lite.networks.symmetry import MirrorSymmetric

__all__ = [
    "ActionLayout",
    "ActionRange",
    "ActorDistributionNetwork",
    "ActorNetwork",
    "BetaProjectionNetwork",
    "CategoricalCritics",
    "CategoricalProjectionNetwork",
    "CriticNetwork",
    "EmbeddingPreprocessor",
    "EncodingNetwork",
    "Ensemble",
    "GaussianActor",
    "MirrorSymmetric",
    "NestConcat",
    "NestSum",
    "NormalProjectionNetwork",
    "ObservationEncoder",
    "QNetwork",
    "ResidualActor",
    "TargetNetwork",
    "ValueNetwork",
    "build_network",
    "run_sequence",
    "state_spec_of",
]
