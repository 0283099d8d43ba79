"""``GuidedAgent``: the default agent, which starts as a copy of recorded episodes and strays as far as they allow."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from alf_lite import context, nest
from alf_lite.algorithms.default.agent import AgentInfo, DefaultAgent, Inputs
from alf_lite.algorithms.default.leeway import Leeway
from alf_lite.config.arguments import NonNegativeSchedule, Positive, Size, configurable
from alf_lite.config.trainer_config import TrainerConfig
from alf_lite.data_structures import RECORDED, Experience, LossInfo, Probe
from alf_lite.errors import UserError
from alf_lite.nest import Nest
from alf_lite.networks.mixture import ActionMixture, Mixture
from alf_lite.networks.stacked import StackedLinear, StackedMlp
from alf_lite.ops.losses import masked_mean
from alf_lite.ops.returns import total_reward
from alf_lite.optimizers.ownership import Default
from alf_lite.schedules import value_of
from alf_lite.transformers.costs import exceeds_limits

# The tanh must not start so flat that the actor cannot leave a bound.
_EDGE = 0.99
# The deviation that each dimension is always allowed: before the agent has taken a step, and after.
_LEAST_DEVIATIONS = 0.0003, 0.01
# The weight of a batch in the recorded actions' mean deviation, and the least that their returns count as varying.
_AVERAGING, _LEAST_VARIETY = 0.01, 0.1
# With a mean deviation below this in each dimension, recorded actions count as having no noise.
_PRECISE = 0.02
# The share of its noise that it first acts with.
_FIRST_NOISE = 0.1
# In log chances below the likeliest choice's: how far the trusted ones lie, and how far any counts as lying.
_TRUSTED, _MOST_DOUBT = 1.2, 4.0
# What each of those takes off a choice's scaled return, to settle ties; and what an untrusted one loses.
_PRICE_OF_DOUBT, _UNTRUSTED = 0.01, 100.0


class GuidedInfo(NamedTuple):
    """For each trained step: the mixture's loss on its action, and that action's deviation."""

    agent: AgentInfo
    surprise: Tensor
    deviation: Any


class Correction(nn.Module):
    """What to add to the atanh of a proposed action. It starts near 0."""

    def __init__(self, feature_size: int, widths: Sequence[int], action_size: int) -> None:
        super().__init__()
        self.body = StackedMlp(1, feature_size, widths, action_size=action_size)
        self.output = StackedLinear(1, widths[-1], action_size, gain=0.01)

    def forward(self, features: Tensor, proposed: Tensor) -> Tensor:
        return self.output.forward(self.body.forward(self.body.project(features), proposed))[0]


@configurable
class GuidedAgent(DefaultAgent):
    """A mixture learns the recorded actions, and an actor corrects its likeliest one to raise the critics' value.

    An action's *deviation* is how much lower its log density is than that of the likeliest. The actor's mean deviation
    is held to a share of the recorded actions', by the weight that is the temperature in ``DefaultAgent``. So it copies
    a precise controller, and improves on noisy data. In an environment, ``Leeway`` widens that.

    Episodes that all went alike do not show the critics what goes wrong. So until the agent has acted, that share is
    multiplied by their *variety*: the standard deviation of their returns over the mean size, within 0.1 and 1.

    A discrete action is the best of those that are about as likely as the likeliest (Fujimoto et al., 2019). Other
    arguments are ``DefaultAgent``'s, apart from those of memory, novelty and entropy.

    Args:
        observation_spec, action_spec: the nests of specs of one observation and of one action.
        deviation_share: that share. A larger one trusts the critics more, and the data less.
        noise_scale: the standard deviation of the noise on a continuous action within ±1. Targets always have it. In
            acting it starts at a tenth of that, and grows with the leeway.
        components: the number of Gaussians in the mixture.
        initial_temperature: the weight of the deviation at the start.
    """

    recorded_deviation: Tensor
    variety: Tensor
    has_acted: Tensor

    def __init__(
        self,
        observation_spec: Nest,
        action_spec: Nest,
        deviation_share: NonNegativeSchedule = 0.4,
        noise_scale: Positive = 0.15,
        components: Size = 4,
        initial_temperature: Positive = 0.1,
        **kwargs: Any,
    ) -> None:
        for name in ("memory", "novelty"):
            if kwargs.pop(name, False):
                raise UserError(f"GuidedAgent cannot have {name}, since recorded steps lack what that is made of.")
        own: Any = {"memory": False, "novelty": 0.0, "initial_temperature": initial_temperature}
        super().__init__(observation_spec, action_spec, **own, **kwargs)
        self.deviation_share, self.noise_scale, self.leeway = deviation_share, noise_scale, Leeway()
        self.returns.starts_from_recorded = True
        self.register_buffer("recorded_deviation", torch.zeros(()))
        self.register_buffer("variety", torch.ones(()))
        self.register_buffer("has_acted", torch.tensor(False))
        self.mixture = ActionMixture(self.actions, self.encoder.size, self.widths, components)
        self.add_optimizer(Default.OPTIMIZER, [self.mixture], "critic")

    def batch_sources(self) -> Sequence[str]:
        return "replay", "dataset"

    def check_config(self, config: TrainerConfig) -> None:
        self._check_goal(config)
        if not (config.dataset or config.demonstrations):
            raise UserError(f"{self.name} needs TrainerConfig.demonstrations or dataset. Without, use DefaultAgent.")

    @torch.no_grad()
    def observe_recorded(self, episodes: Iterable[Experience]) -> None:
        totals = []
        for episode in episodes:
            totals.append(total_reward(episode.reward)[1:].sum())
            self.encoder.observe(episode)
            self.returns.observe_recorded(episode, self._gamma)
        self.leeway.restart(self.returns)
        found = torch.stack(totals)
        self.variety.copy_((found.std(correction=0) / found.abs().mean()).nan_to_num().clamp(_LEAST_VARIETY, 1))
        self.has_acted.fill_(False)

    def preprocess_experience(self, experience: Experience) -> Experience:
        """A recorded choice need not be the best one, so it ends a target's real rewards as a random one does."""
        info = experience.rollout_info
        deviates = torch.where(experience.batch_info.env_ids == RECORDED, bool(self.actions.entries), info.deviates)
        return experience._replace(rollout_info=info._replace(deviates=deviates))

    def probe_step(self, experience: Experience) -> Probe:
        return super().probe_step(experience)._replace(temperature=None)

    def train_sequence(self, experience: Experience, state: Nest) -> Any:
        info, inputs, projected = self._critics_info(experience, self.bootstrap_rows)
        actions = nest.map_structure(lambda leaf: leaf[: -self.bootstrap_rows].flatten(0, 1), experience.action)
        (numbers, indices), mixture = self.actions.split(actions), inputs.guide
        surprise: Any = 0 if indices is None else -mixture.log_chance(indices)
        if numbers is None:
            return GuidedInfo(info, surprise, ())
        density = mixture.log_density(numbers)
        deviation = (mixture.log_density(mixture.likeliest()) - density).detach()
        return GuidedInfo(self._with_actor(info, inputs, projected), surprise - density, deviation)

    def calc_loss(self, experience: Experience, train_info: Any) -> LossInfo:
        """The mixture's loss is a part of the critics', so that it trains the encoders too.

        It leaves out the run's own successes. Their noise would spoil a precise copy.
        """
        info, surprise, deviation = train_info
        counts = ((experience.batch_info.env_ids == RECORDED) & experience.valid)[: -self.bootstrap_rows]
        if self.actions.size:
            self.recorded_deviation.lerp_(masked_mean(deviation.view(counts.shape), counts).clamp(min=0), _AVERAGING)
        share = value_of(self.deviation_share) * self.variety.where(~self.has_acted, 1)
        least = torch.where(~self.has_acted, *_LEAST_DEVIATIONS) * self.actions.size
        allowed = (share * self.recorded_deviation + least) * self.leeway.log_factor.exp()
        loss_info = self._losses(experience, info, -allowed)
        losses, extra = dict(loss_info.loss), dict(loss_info.extra)
        losses["critic"] = losses["critic"] + surprise.view(counts.shape) * counts
        extra["cloning_loss"] = masked_mean(surprise.detach().view(counts.shape), counts)
        if self.actions.size:
            extra |= {"deviation": -extra.pop("entropy"), "allowed_deviation": allowed}
        return loss_info._replace(loss=losses, extra=extra)

    def after_train_iter(self, experience: Experience, train_info: Nest = None) -> None:
        if experience.valid.any():  # An iteration on recorded episodes alone has taken no step.
            super().after_train_iter(experience, train_info)
            self.has_acted.fill_(True)
            self.leeway.follow(self.returns, context.current().env_steps, exceeds_limits(self.data_transformer.stages))

    def _new_actor(self) -> nn.Module:
        return Correction(self.encoder.size, self.widths, self.actions.size)

    def _inputs(self, observation: Nest, memory: Any) -> Inputs:
        inputs = super()._inputs(observation, memory)
        mixture, preference = self.mixture.forward(inputs.features), None
        if self.actions.entries:
            chances = mixture.log_chances.detach()
            chances = chances if inputs.allowed is None else chances.masked_fill(~inputs.allowed, -torch.inf)
            doubt = (chances.amax(2, keepdim=True) - chances).clamp(max=_MOST_DOUBT)
            excess = doubt - self.leeway.log_factor
            preference = -_PRICE_OF_DOUBT * excess.clamp(min=0) - _UNTRUSTED * (excess > _TRUSTED)
        return inputs._replace(preference=preference, guide=mixture)

    def _gaussian(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """Noise can spoil a precise task, so it is a part of the leeway.

        Actions without noise do not show what another would do, so their copy goes uncorrected until it has acted.
        """
        noise = self.noise_scale * (_FIRST_NOISE * self.leeway.log_factor.exp()).clamp(max=1)
        return self._noisy(inputs, noise, self.has_acted | (self.recorded_deviation > _PRECISE * self.actions.size))

    def _noisy(self, inputs: Inputs, noise: Tensor | float, corrects: Tensor | bool = True) -> tuple[Tensor, Tensor]:
        """Before the tanh, so the scale grows towards a bound to give the same noise after it."""
        proposed = inputs.guide.likeliest().clamp(-_EDGE, _EDGE)
        loc = proposed.atanh() + corrects * self.actor(inputs.features, proposed)
        return loc, (noise / (1 - loc.detach().tanh().square() + 1e-6)).clamp(max=1)

    def _actor_step(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """The action without noise, and minus its deviation in the place of the entropy."""
        mixture: Mixture = inputs.guide
        action = self._noisy(inputs, 0.0)[0].tanh()
        return action, mixture.log_density(action) - mixture.log_density(mixture.likeliest().clamp(-_EDGE, _EDGE))

    def _next_step(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        loc, scale = self._noisy(inputs, self.noise_scale)
        return (loc + scale * torch.randn_like(loc)).tanh(), self.critics.support[None]
