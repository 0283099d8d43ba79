"""``Agent``, and the intrinsic rewards that it adds: ICM (Pathak et al., 2017) and RND (Burda et al., 2019).

Each pays the error of a prediction, divided by the running mean of that error.
"""

from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor, nn

from alf_lite import nest, specs, summary
from alf_lite.algorithm import Algorithm
from alf_lite.algorithms.on_policy.actor_critic import ActorCriticAlgorithm
from alf_lite.algorithms.wrapper import AlgorithmWrapper
from alf_lite.config.arguments import Kind, Schedule, Share, Size, configurable
from alf_lite.data_structures import Experience, LossInfo, Probe
from alf_lite.nest import Nest
from alf_lite.networks import ActionRange, ActorDistributionNetwork, EncodingNetwork, run_sequence, state_spec_of
from alf_lite.networks.building import NetworkCtor, build_network, refuse_copies
from alf_lite.ops import distributions, tensors
from alf_lite.ops.returns import total_reward
from alf_lite.schedules import value_of
from alf_lite.specs import TensorSpec
from alf_lite.system.learners import batch_mean

_LOSS = "intrinsic_reward_module"
_MODULE = Kind("an algorithm or its constructor, such as @RNDAlgorithm", callable)


@configurable
class _Curiosity(Algorithm):
    """``train_sequence`` gives a ``surprise`` about the observation that follows each step.

    Args:
        observation_spec, action_spec: the nests of specs of one observation and of one action.
        averaging_rate: how far the mean surprise, which scales the reward, moves towards each batch's.
    """

    mean_surprise: Tensor

    def __init__(self, observation_spec: Nest, action_spec: Nest, averaging_rate: Share = 0.05, **kwargs: Any) -> None:
        super().__init__(observation_spec, action_spec, **kwargs)
        self.averaging_rate = averaging_rate
        self.register_buffer("mean_surprise", torch.zeros(()))

    @torch.no_grad()
    def preprocess_experience(self, experience: Experience) -> Experience:
        # Kept with each step, because a minibatch need not hold the step after it.
        following = tensors.map_tensors(lambda leaf: torch.cat([leaf[1:], leaf[-1:]]), experience.observation)
        experience = experience._replace(rollout_info=following)
        surprise = self.train_sequence(experience, ()).surprise[:-1]
        mean = batch_mean(surprise, experience.valid)
        self.mean_surprise.lerp_(mean, torch.where(self.mean_surprise > 0, self.averaging_rate, 1.0))
        earned = surprise * ~experience.is_last()[:-1] / (self.mean_surprise + 1e-12)
        return experience._replace(reward=torch.cat([torch.zeros_like(earned[:1]), earned]))


class CuriosityInfo(NamedTuple):
    surprise: Tensor
    inverse_loss: Any = ()


class _Features(nn.Module):
    """An encoder with a linear output. Recurrent state starts afresh at each step, so features see no history."""

    def __init__(self, encoder: Any, size: int) -> None:
        super().__init__()
        self.encoder, self.output = encoder, nn.Linear(encoder.output_spec.numel, size)

    def forward(self, inputs: Nest, is_first: Tensor) -> Tensor:
        state = specs.zeros(state_spec_of(self.encoder), is_first.shape[1:], is_first.device)
        features = run_sequence(self.encoder, inputs, state, torch.ones_like(is_first))
        return self.output(features.reshape(*is_first.shape, -1))


@configurable
class RNDAlgorithm(_Curiosity):
    """Random network distillation: a predictor learns a fixed random network's features.

    Args:
        observation_spec, action_spec: the nests of specs of one observation and of one action.
        encoder_ctor, feature_size: make both networks, and give the number of their features.
    """

    def __init__(
        self,
        observation_spec: Nest,
        action_spec: Nest,
        encoder_ctor: NetworkCtor = EncodingNetwork,
        feature_size: Size = 32,
        **kwargs: Any,
    ) -> None:
        super().__init__(observation_spec, action_spec, **kwargs)
        refuse_copies(encoder_ctor, "RNDAlgorithm.encoder_ctor", "the predictor must not start as its target")
        self.predictor = _Features(build_network(encoder_ctor, "encoder", observation_spec), feature_size)
        self.target = _Features(build_network(encoder_ctor, "encoder", observation_spec), feature_size)
        self.target.requires_grad_(False)

    def train_sequence(self, experience: Experience, state: Nest) -> CuriosityInfo:
        inputs = experience.rollout_info, experience.is_first()
        return CuriosityInfo((self.predictor(*inputs) - self.target(*inputs)).square().mean(-1))

    def calc_loss(self, experience: Experience, train_info: CuriosityInfo) -> LossInfo:
        return LossInfo(train_info.surprise)


@configurable
class ICMAlgorithm(_Curiosity):
    """Intrinsic curiosity: a forward model predicts features, which an inverse model shapes to reveal the action.

    Args:
        observation_spec, action_spec: the nests of specs of one observation and of one action.
        encoder_ctor, feature_size: make the network whose features are predicted, and give the number of those.
        hidden_size: the width of both models.
        forward_weight: the forward model's share of the loss.
    """

    def __init__(
        self,
        observation_spec: Nest,
        action_spec: Nest,
        encoder_ctor: NetworkCtor = EncodingNetwork,
        feature_size: Size = 32,
        hidden_size: Size = 64,
        forward_weight: Share = 0.2,
        **kwargs: Any,
    ) -> None:
        super().__init__(observation_spec, action_spec, **kwargs)
        features, sizes = TensorSpec((feature_size,)), {"fc_layer_params": (hidden_size,), "lstm_hidden_size": None}
        self.features = _Features(build_network(encoder_ctor, "encoder", observation_spec), feature_size)
        joined: dict[str, Any] = {**sizes, "input_preprocessors": None, "preprocessing_combiner": None}
        self.forward_model = _Features(EncodingNetwork((features, action_spec), **joined), feature_size)
        self.inverse_model = ActorDistributionNetwork((features, features), action_spec, **sizes)  # type: ignore[arg-type]
        self.forward_weight = forward_weight
        self.ranges: Any = nn.ModuleList(map(ActionRange, nest.flatten(action_spec)))

    def train_sequence(self, experience: Experience, state: Nest) -> CuriosityInfo:
        first = experience.is_first()
        now, following = self.features(experience.observation, first), self.features(experience.rollout_info, first)
        pairs = zip(self.ranges, nest.flatten(experience.action), strict=True)
        unit_action = [bounds.to_unit(leaf) if leaf.is_floating_point() else leaf for bounds, leaf in pairs]
        change = self.forward_model((now.detach(), unit_action), first)
        guess = run_sequence(self.inverse_model, (now, following - now), (), first)
        surprise = (change - (following - now).detach()).square().mean(-1)
        return CuriosityInfo(surprise, -distributions.log_prob(guess, experience.action))

    def calc_loss(self, experience: Experience, train_info: CuriosityInfo) -> LossInfo:
        return LossInfo(self.forward_weight * train_info.surprise + (1 - self.forward_weight) * train_info.inverse_loss)


class AgentInfo(NamedTuple):
    """Each child's preprocessed ``rollout_info``, under the child's name."""

    inner: Nest
    intrinsic_reward_module: Nest


@configurable
class Agent(AlgorithmWrapper):
    """Trains ``rl_algorithm_cls`` on a weighted sum of the environment's reward and a module's.

    The module is an ``Algorithm``, or its constructor, whose ``preprocess_experience`` replaces the
    reward with its own. It trains on the same batches, through ``train_sequence`` and ``calc_loss``.

    Args:
        observation_spec, action_spec: the specs of one observation and of one action.
        rl_algorithm_cls: makes the algorithm that acts.
        intrinsic_reward_module: such as ``RNDAlgorithm``.
        intrinsic_reward_coef, extrinsic_reward_coef: the weights of the module's reward, and of the environment's.
    """

    general_conf = "curiosity"

    def __init__(
        self,
        observation_spec: Nest,
        action_spec: Nest,
        rl_algorithm_cls: Callable[..., Algorithm] = ActorCriticAlgorithm,
        intrinsic_reward_module: Annotated[Algorithm | Callable[..., Algorithm], _MODULE] | None = None,
        intrinsic_reward_coef: Schedule = 1.0,
        extrinsic_reward_coef: Schedule = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(observation_spec, action_spec, rl_algorithm_cls, **kwargs)
        self.intrinsic_reward_module = self.adopt(intrinsic_reward_module) if intrinsic_reward_module else None
        self.intrinsic_reward_coef, self.extrinsic_reward_coef = intrinsic_reward_coef, extrinsic_reward_coef

    def preprocess_experience(self, experience: Experience) -> Experience:
        reward, own_info = value_of(self.extrinsic_reward_coef) * total_reward(experience.reward), ()
        if self.intrinsic_reward_module:
            intrinsic = self.intrinsic_reward_module.preprocess_experience(experience._replace(rollout_info=()))
            reward, own_info = reward + value_of(self.intrinsic_reward_coef) * intrinsic.reward, intrinsic.rollout_info
            summary.histogram("agent/intrinsic_reward", intrinsic.reward)
        experience = super().preprocess_experience(experience._replace(reward=reward))
        return experience._replace(rollout_info=AgentInfo(experience.rollout_info, own_info))

    def probe_step(self, experience: Experience) -> Probe:
        """Its values are of other rewards than the stored ones, so the two are not compared."""
        return super().probe_step(experience)._replace(value=None)

    def train_sequence(self, experience: Experience, state: Nest) -> Nest:
        return super().train_sequence(_views(experience)[0], state)

    def calc_loss(self, experience: Experience, train_info: Nest) -> LossInfo:
        for_inner, for_module = _views(experience)
        result = super().calc_loss(for_inner, train_info)
        losses = dict(result.loss) if isinstance(result.loss, dict) else {"loss": result.loss}
        if module := self.intrinsic_reward_module:
            info = module.train_sequence(for_module, module.get_initial_train_state(experience.valid.shape[1]))
            losses[_LOSS] = module.calc_loss(for_module, info).loss
        return result._replace(loss=losses)

    def update(self, experience: Experience, train_info: Nest, loss_info: LossInfo) -> None:
        (for_inner, for_module), losses = _views(experience), dict(loss_info.loss)
        if self.intrinsic_reward_module:
            self.intrinsic_reward_module.update(for_module, (), LossInfo(losses.pop(_LOSS)))
        super().update(for_inner, train_info, loss_info._replace(loss=losses))


def _views(experience: Experience) -> list[Experience]:
    return [experience._replace(rollout_info=info) for info in experience.rollout_info]
