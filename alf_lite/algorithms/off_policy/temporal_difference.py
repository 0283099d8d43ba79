"""What the Q-learning algorithms share: n-step returns from replay, building networks, and priorities."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from alf_lite import nest
from alf_lite.algorithm import Algorithm
from alf_lite.config.arguments import ShareSchedule, Size, configurable
from alf_lite.data_structures import Experience
from alf_lite.nest import Nest
from alf_lite.networks import Ensemble, run_sequence
from alf_lite.networks.adapter import Role
from alf_lite.networks.building import Keys, NetworkCtor, build_network, key_list, refuse_copies
from alf_lite.ops import returns
from alf_lite.ops.losses import sequence_priorities
from alf_lite.ops.sequences import select_rows
from alf_lite.optimizers.from_torch import OptimizerLike
from alf_lite.optimizers.ownership import Default
from alf_lite.schedules import value_of


class ActorAndCriticsState(NamedTuple):
    actor: Nest
    critics: Nest


class Rows:
    """Some time steps of a batch. Recurrent networks must run over all steps; the others run on these alone.

    Args:
        observation, is_first: of the whole ``[T, B]`` batch.
        rows: a slice of time, or ``[N, B]`` indices into it.
        has_memory: whether the networks are recurrent.
    """

    def __init__(self, observation: Nest, is_first: Tensor, rows: Tensor | slice, has_memory: bool) -> None:
        self._rows = rows if has_memory else None
        whole: Nest = observation, is_first
        self.observation, self._is_first = whole if has_memory else select_rows(whole, rows)

    def run(self, network: nn.Module, state: Nest, action: Nest = None) -> Nest:
        """A network's output on the observation or, for a critic, on it and ``action``."""
        inputs = self.observation if action is None else (self.observation, action)
        return run_sequence(network, inputs, state, self._is_first)

    def select(self, outputs: Nest) -> Nest:
        """The wanted time steps of what was computed from ``run``."""
        return outputs if self._rows is None else select_rows(outputs, self._rows)


@configurable
class TemporalDifferenceAlgorithm(Algorithm):
    """An off-policy algorithm whose targets are ``n_step`` rewards, discounted by ``gamma``, plus a later value.

    Args:
        observation_spec, action_spec: the specs of one observation and of one action.
        actor_observation_keys, critic_observation_keys: what the actor, and the critics, read of a dict observation:
            one key, or a list. By default each reads all of it.
        encoder_ctor: makes an encoder for each network; ``networks.build_network`` has the contract.
        gamma, n_step: the discount for each step, and the number of real rewards in a target.
    """

    def __init__(
        self,
        observation_spec: Nest,
        action_spec: Nest,
        gamma: ShareSchedule = 0.99,
        n_step: Size = 1,
        actor_observation_keys: Keys = None,
        critic_observation_keys: Keys = None,
        encoder_ctor: NetworkCtor | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(observation_spec, action_spec, **kwargs)
        self.gamma, self.bootstrap_rows = gamma, n_step
        self._actor_keys, self._critic_keys = actor_observation_keys, critic_observation_keys
        # In a partial, a module that is only there to be copied does not become a submodule.
        self._build = functools.partial(build_network, encoder_ctor=encoder_ctor)

    def actor_keys(self) -> Sequence[str] | None:
        return key_list(self._actor_keys)

    def build_actor(self, ctor: NetworkCtor, role: Role, **options: Any) -> Any:
        """The network that chooses actions, over the actor's keys."""
        options |= {"keys": self._actor_keys, "owner": self}
        return self._build(ctor, role, self.observation_spec, self.action_spec, **options)

    def build_critics(self, ctor: NetworkCtor, action_spec: Nest, count: int, **options: Any) -> Ensemble:
        """That many networks of ``(observation, action)``, over the critic's keys."""
        if count > 1:
            refuse_copies(ctor, "critic_network_ctor", "copies of one critic would never disagree")
        options |= {"keys": self._critic_keys, "owner": self}
        return Ensemble(lambda: self._build(ctor, "critic", self.observation_spec, action_spec, **options), count)

    def is_on_policy(self) -> bool:
        return False

    def split(self, experience: Experience, state: Nest) -> tuple[Rows, Nest, returns.NStepReturn, Rows]:
        """The steps to train, their actions, their n-step returns, and the steps that those bootstrap from."""
        steps = returns.total_reward(experience.reward), experience.discount, experience.is_last()
        n_step = returns.n_step_returns(*steps, value_of(self.gamma), self.bootstrap_rows)
        inputs, trained = (experience.observation, experience.is_first()), slice(-self.bootstrap_rows)
        later = Rows(*inputs, slice(1, None) if self.bootstrap_rows == 1 else n_step.row, not nest.is_empty(state))
        return Rows(*inputs, trained, False), select_rows(experience.action, trained), n_step, later

    def assign_loss(self, loss: str, optimizer: OptimizerLike | None, module: nn.Module | nn.Parameter) -> None:
        """Train ``module`` only on the named loss, with its own optimizer or else ``optimizer=``."""
        self.add_optimizer(optimizer or Default.OPTIMIZER, [module], loss)

    def priority(self, experience: Experience, errors: Tensor) -> Any:
        """Each sequence's mean absolute error over its valid steps, if replay is prioritised."""
        return sequence_priorities(experience, errors)
