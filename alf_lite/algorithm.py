"""``Algorithm``: the one class that users subclass."""

import functools
import pkgutil
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import nn

from alf_lite import context, nest, specs
from alf_lite.compile.scanning import scan
from alf_lite.config.choices import Choice
from alf_lite.config.trainer_config import TrainerConfig
from alf_lite.data_structures import AlgStep, Experience, LossInfo, Probe, TimeStep
from alf_lite.environments.base import Environment, SpecsOnly
from alf_lite.errors import UserError
from alf_lite.metrics import Episode, EpisodeMetric, MetricSet
from alf_lite.nest import Nest
from alf_lite.ops import distributions
from alf_lite.ops.losses import reduce_losses
from alf_lite.optimizers.base import Optimizer, minimize
from alf_lite.optimizers.from_torch import OptimizerLike
from alf_lite.optimizers.ownership import Assignment, Default, Ownership, nearest_children
from alf_lite.pickling import CopiedForActing
from alf_lite.sources.base import BatchSource, Unroll
from alf_lite.specs import TensorSpec
from alf_lite.transformers.base import create_data_transformer
from alf_lite.transformers.costs import CostPenalty


class Loop(Protocol):
    """What trains an algorithm. ``training/loop.py`` has the one that there is."""

    metrics: MetricSet
    source: BatchSource

    def iterate(self) -> int: ...
    def train_on(self, unroll: Unroll) -> None: ...
    def unroll(self, length: int) -> Experience: ...
    def observe(self, step: TimeStep | Experience) -> None: ...
    def checkpoint_parts(self, part: str) -> dict[str, Any]: ...


class Algorithm(CopiedForActing):
    """Override ``rollout_step`` and ``calc_loss``; docs/custom-algorithms.md covers the other hooks.

    Args:
        observation_spec, action_spec: of one observation, after ``config``'s data transformers, and of one action.
        reward_spec: by default the environment's.
        train_state_spec, rollout_state_spec, predict_state_spec: the state of each step hook. Each
            defaults to the one before it.
        env, config: what it trains on, and how. An algorithm inside another gets neither.
        optimizer: for the parameters that ``add_optimizer`` leaves. It is one of ``alf_lite.optimizers``, or a
            class of ``torch.optim``.
        debug_summaries: whether it should record further summaries.
        name: for messages; by default the class's.
    """

    #: The packaged conf that ``alf_lite.train`` starts from when it is given this class or a subclass.
    general_conf: str | None = None
    #: How many time steps at the end of a replayed batch only bootstrap: ``n`` for n-step returns, and 0 if
    #: ``preprocess_experience`` has already computed the targets.
    bootstrap_rows = 1
    #: The keys of ``time_step.env_info`` that ``experience.env_info`` holds. They must be among the ``info_keys``.
    env_info_keys: Sequence[str] = ()
    #: Set this to ``True`` in a subclass whose hooks keep all that changes in tensors, and write into those in place.
    #: ``TrainerConfig.compile`` may then run them without their Python. ``check_algorithm`` tests that.
    traceable: bool | None = None
    #: Whether ``SelfPlayAlgorithm`` hands it both players' moves, with a discount of -1 where the turn passes.
    models_opponent = False
    #: Whether it tells the players of a PettingZoo game apart, each with its own rewards and action mask.
    is_multi_agent = False
    #: Set where its weights depend on the model version, so that checkpoints record that.
    model_version: int
    env: Any
    _device_marker: torch.Tensor

    def __init__(
        self,
        observation_spec: Nest,
        action_spec: Nest,
        reward_spec: TensorSpec | None = None,
        train_state_spec: Nest = (),
        rollout_state_spec: Nest = None,
        predict_state_spec: Nest = None,
        env: Environment | SpecsOnly | None = None,
        config: TrainerConfig | None = None,
        optimizer: OptimizerLike | None = None,
        debug_summaries: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__()
        self.observation_spec, self.action_spec = observation_spec, action_spec
        self.reward_spec = reward_spec or (TensorSpec(()) if env is None else env.reward_spec())
        self.train_state_spec = train_state_spec
        self._rollout_state_spec, self._predict_state_spec = rollout_state_spec, predict_state_spec
        self.env, self.config, self.default_optimizer = env, config, optimizer
        self.debug_summaries, self.name = debug_summaries, name or type(self).__name__
        #: What it has worked out for the parameters that were left to it, such as those set to ``"auto"``, by name.
        self.chosen_settings: dict[str, Any] = {}
        self._run = None if env is None else context.for_algorithm(config, env)
        self._assignments: list[Assignment] = []
        raw_spec = observation_spec if env is None else env.observation_spec()
        penalty = [functools.partial(CostPenalty, limits=config.cost_limits)] if config and config.cost_limits else []
        self.data_transformer = create_data_transformer(config and config.data_transformer_ctor, raw_spec, *penalty)
        self.register_buffer("_device_marker", torch.zeros(0), persistent=False)

    # Hooks.

    def is_on_policy(self) -> bool:
        """True: one update through the rollout's own graph. False: ``train_step`` on stored steps."""
        return True

    def batch_sources(self) -> Sequence[str | type[BatchSource]]:
        """The values of ``TrainerConfig.batch_source`` that it can learn from, or one class that it always uses."""
        return ("unroll",) if self.is_on_policy() else ("epochs", "buffer", "replay", "dataset")

    def rollout_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        """Choose actions while collecting."""
        raise UserError(f"{self.name} must define rollout_step.")

    def predict_step(self, time_step: TimeStep, state: Nest, epsilon_greedy: float) -> AlgStep:
        """Choose actions in play and evaluation: a sample with chance ``epsilon_greedy``, else the mode.

        This default runs ``rollout_step``. It knows the mode if that step's ``info`` is the action's
        distribution, or has it as ``action_distribution``; otherwise the action stands as it was chosen.
        """
        step = self.rollout_step(time_step, state)
        if (policy := distributions.policy_in(step)) is None:
            return step
        action = distributions.mode(policy)
        if epsilon_greedy:
            action = distributions.with_chance(epsilon_greedy, step.output, action)
        return step._replace(output=action)

    def train_step(self, experience: Experience, state: Nest) -> AlgStep:
        """Compute ``train_info`` for one ``[B]`` slice of stored experience."""
        return self.rollout_step(experience.time_step(), state)

    def train_sequence(self, experience: Experience, state: Nest) -> Nest:
        """Compute ``train_info`` for all of ``[T, B]``; override it for speed."""

        def step(one: Experience, state: Nest) -> tuple[Nest, Nest]:
            result = self.train_step(one, state)
            return result.info, result.state

        initial = self.get_initial_train_state(experience.step_type.shape[1])
        return scan(step, experience._replace(batch_info=()), state, experience.is_first(), initial)

    def preprocess_experience(self, experience: Experience) -> Experience:
        """Change a ``[T, B]`` batch once, before any minibatch is cut from it."""
        return experience

    def calc_loss(self, experience: Experience, train_info: Nest) -> LossInfo:
        """The unreduced loss. ``train_info`` is the stacked ``AlgStep.info``."""
        raise UserError(f"{self.name} must define calc_loss.")

    def update(self, experience: Experience, train_info: Nest, loss_info: LossInfo) -> None:
        """Step the optimizers, this algorithm's and those of the algorithms inside it."""
        minimize(self._ownership.groups, reduce_losses(experience, loss_info, self.bootstrap_rows))

    def after_update(self, experience: Experience, train_info: Nest) -> None:
        """Called after each ``update``."""

    def after_train_iter(self, experience: Experience, train_info: Nest = None) -> None:
        """Called after each iteration, with its unroll; ``train_info`` is given on-policy only."""

    def observe_recorded(self, episodes: Iterable[Experience]) -> None:
        """Before a run that starts on recorded episodes alone: fit statistics to them. Each is ``[T, 1]``."""

    def probe_step(self, experience: Experience) -> Probe:
        """What the vital signs are measured on, for a ``[B]`` batch of stored steps. It must change nothing.

        This default takes the ``action_distribution`` and the ``value`` from ``predict_step``'s info, and the
        attribute ``gamma``.
        """
        state = _filled_from(experience.state, self.get_initial_predict_state(len(experience.step_type)))
        step = self.predict_step(experience.time_step(), state, 0.0)
        return Probe(distributions.policy_in(step), nest.get_field(step.info, "value"), getattr(self, "gamma", None))

    def describe_episode(self, episode: Episode) -> dict[str, float]:
        """Further numbers about a finished episode, to log beside its ``env_info`` values."""
        return {}

    def describe_training(self) -> dict[str, Any]:
        """Further numbers for each line of ``metrics.jsonl``."""
        return {}

    def describe_choices(self) -> list[Choice]:
        """The settings that it has changed by itself while training, for ``choices.gin``."""
        return [each for child in self.child_algorithms().values() for each in child.describe_choices()]

    def check_config(self, config: TrainerConfig) -> None:
        """Before training: refuse settings that it cannot train with. A wrapper hands its child the run's config."""

    def inner_algorithm(self) -> "Algorithm | None":
        """The algorithm to which it hands ``train_sequence`` on, as a wrapper does."""
        return None

    def actor_keys(self) -> Sequence[str] | None:
        """The keys of a dict observation that acting needs, or ``None`` for all. A ``Policy`` asks for no others."""
        return None

    # What every algorithm is given.

    @property
    def device(self) -> torch.device:
        return self._device_marker.device

    @property
    def rollout_state_spec(self) -> Nest:
        return self.train_state_spec if self._rollout_state_spec is None else self._rollout_state_spec

    @rollout_state_spec.setter
    def rollout_state_spec(self, spec: Nest) -> None:
        self._rollout_state_spec = spec

    @property
    def predict_state_spec(self) -> Nest:
        return self.rollout_state_spec if self._predict_state_spec is None else self._predict_state_spec

    @predict_state_spec.setter
    def predict_state_spec(self, spec: Nest) -> None:
        self._predict_state_spec = spec

    def get_initial_train_state(self, batch_size: int) -> Nest:
        return specs.zeros(self.train_state_spec, (batch_size,), self.device)

    def get_initial_rollout_state(self, batch_size: int) -> Nest:
        return specs.zeros(self.rollout_state_spec, (batch_size,), self.device)

    def get_initial_predict_state(self, batch_size: int) -> Nest:
        return specs.zeros(self.predict_state_spec, (batch_size,), self.device)

    def get_initial_transform_state(self, batch_size: int) -> Nest:
        return specs.zeros(self.data_transformer.state_spec, (batch_size,), self.device)

    def get_stored_train_state(self, experience: Experience) -> Nest:
        """The train state at step 0: the parts that ``experience.state`` has too, and the initial one for the rest."""
        initial = self.get_initial_train_state(experience.valid.shape[1])
        if nest.is_empty(initial):
            return initial
        return _filled_from(experience.state, initial, 0)

    def transform_timestep(self, time_step: TimeStep, state: Nest) -> tuple[TimeStep, Nest]:
        """Apply the data transformers; the result's ``untransformed`` is the raw step."""
        transformed, state = self.data_transformer.transform_timestep(time_step, state)
        return transformed._replace(untransformed=time_step), state

    def add_optimizer(
        self,
        optimizer: OptimizerLike | Default | None,
        modules: Sequence[nn.Module | nn.Parameter],
        loss: str | None = None,
    ) -> None:
        """Give modules or parameters an optimizer of their own; ``None`` means that ``update`` moves them by hand.

        With ``loss``, only that entry of ``LossInfo.loss`` moves them, and it moves nothing else.
        """
        if "_ownership" in vars(self):
            raise UserError(f"{self.name}.add_optimizer came after the optimizers were set up. Call it in __init__.")
        self._assignments.append(Assignment(optimizer, list(modules), loss))

    def relink(self, replaced: Mapping[Any, Any]) -> None:
        """Called after a module, parameter or optimizer has been replaced; ``replaced`` maps each to its successor."""
        self.default_optimizer = replaced.get(self.default_optimizer, self.default_optimizer)
        vars(self).pop("_children", None)
        self._ownership.refresh(replaced, self.default_optimizer, [each._ownership for each in self._children.values()])

    def child_algorithms(self) -> dict[str, "Algorithm"]:
        """The algorithms directly inside this one, by attribute name without leading underscores."""
        return self._children

    def optimizers(self) -> list[Optimizer]:
        """The optimizers that move its parameters, and those of the algorithms inside it."""
        return list(dict.fromkeys(group.optimizer for group in self._ownership.groups if group.optimizer))

    def unroll(self, unroll_length: int) -> Experience:
        """Collect that many time steps, transformed; on-policy, ``rollout_info`` keeps its graph.

        Training uses an override of this, and adds the step that bootstraps.
        """
        return self._loop.unroll(unroll_length)

    def observe_for_metrics(self, time_step: TimeStep) -> None:
        """Within an ``unroll`` of your own: count one step of the environment, once."""
        self._loop.observe(time_step)

    def observe_for_replay(self, experience: Experience) -> None:
        """Within an ``unroll`` of your own: hand one untransformed ``[B]`` step to replay and to the normalisers."""
        self._loop.observe(experience)

    def train_iter(self) -> int:
        """Collect one unroll and train; returns the environment steps that it took."""
        return self._loop.iterate()

    def train_on(self, unroll: Unroll) -> None:
        """The training half of ``train_iter``."""
        self._loop.train_on(unroll)

    def uses_replay(self) -> bool:
        """Whether steps are kept beyond the iteration that collects them."""
        return self._loop.source.keeps_steps

    def get_step_metrics(self) -> list[EpisodeMetric]:
        """The average return, episode length and ``env_info`` values of recent training episodes."""
        return list(self._loop.metrics.metrics.values())

    def checkpoint_parts(self, part: str) -> dict[str, Any]:
        """What ``Checkpointer`` keeps beside the weights, in its ``"optimizer"`` or ``"replay"`` part."""
        parts = self._loop.checkpoint_parts(part) if self._run else {}
        return {"moments": self._ownership, **parts} if part == "optimizer" else parts

    @functools.cached_property
    def _loop(self) -> Loop:
        """A trainer hands its loop in. An algorithm that is driven by hand gets the usual one, by name."""
        return pkgutil.resolve_name("alf_lite.training.loop:TrainingLoop")(self)

    @functools.cached_property
    def _children(self) -> dict[str, "Algorithm"]:
        return nearest_children(self, Algorithm)

    @functools.cached_property
    def _ownership(self) -> Ownership:
        children = [child._ownership for child in self._children.values()]
        return Ownership(self, self._assignments, self.default_optimizer, children)


def _filled_from(stored: Nest, initial: Nest, rows: Any = ...) -> Nest:
    """The ``initial`` state, with those rows of the parts that ``stored`` has too."""
    parts = dict(nest.flatten_with_paths(stored))
    return nest.map_structure_with_paths(lambda path, leaf: parts[path][rows] if path in parts else leaf, initial)


def run_of(algorithm: Algorithm) -> context.Run:
    """The run that the algorithm was built in."""
    if algorithm._run is None:
        raise UserError(f"{algorithm.name} has no environment; pass env= on to Algorithm.__init__.")
    return algorithm._run
