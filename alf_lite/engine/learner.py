"""``Learner``: from a batch to optimizer steps."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from alf_lite.capture import host
from alf_lite.checks.errors import UserError
from alf_lite.data import nest
from alf_lite.data.nest import Nest
from alf_lite.data.steps import Experience, LossInfo
from alf_lite.engine import summaries
from alf_lite.engine.compiling import Compiled
from alf_lite.engine.program import Capture, Program
from alf_lite.engine.protocol import Trainable
from alf_lite.networks import EncodingNetwork, modes
from alf_lite.ops import devices, tensors
from alf_lite.runtime import summary
from alf_lite.runtime.run import Run
from alf_lite.sources.base import BatchSource, Unroll


class Learner:
    def __init__(self, algorithm: Trainable, run: Run, source: BatchSource, capture: Capture | None) -> None:
        config, self._model_version = run.config, run.model_version
        self._algorithm, self._config, self._source = algorithm, config, source
        self._may_compile = lambda: config.compile is True and capture and not capture.has_hooks
        #: Whether ``program`` also cuts its batch from a plan, and gives the source its feedback.
        self.takes_plans = bool(capture) and source.is_traceable
        update = self._update_from if self.takes_plans else self._update
        self.program = Program("the update", update, capture)
        #: The algorithm's ``preprocess_experience``, for a whole unroll.
        self.preprocess = Program("the unroll's targets", lambda rows: algorithm.preprocess_experience(rows), capture)
        self._last: tuple[Experience, LossInfo] | None = None
        #: Functions that see each batch and its ``train_info``, after the update.
        self.observers: list[Callable[[Experience, Nest], None]] = []
        self._has_own_train_step = algorithm._has_own_train_step()
        self.refuse_idle_settings()

    def refuse_idle_settings(self) -> None:
        """Layers and settings that would do nothing. A run of an earlier model version goes on without them."""
        algorithm, name = self._algorithm, type(self._algorithm).__name__
        if self._model_version < 3 or not algorithm.update_rules():
            return
        # An on-policy update must see the policy that acted. A child with an environment has a learner of its own.
        apart = {each for child in algorithm.child_algorithms().values() if child.config for each in child.modules()}
        idle = [each for each in modes.regularizers(algorithm) if each.training and each not in apart]
        if idle and algorithm.is_on_policy():
            raise UserError(
                f"{name} is on-policy, so it cannot train with {type(idle[0]).__name__}'s dropout or batch statistics. "
                "Remove that layer, call .eval() on it, or use PPO."
            )
        if self._config.mixed_precision:
            remedy = "Set TrainerConfig.mixed_precision = False"
            if not devices.has_bfloat16(algorithm.device):
                raise UserError(f"{algorithm.device} has no bfloat16 products, so it would only be slower. {remedy}.")
            if not any(isinstance(each, EncodingNetwork) for each in algorithm.modules()):
                raise UserError(f"{name} has no built-in network. {remedy}, and use torch.autocast in your own.")

    @property
    def recomputes(self) -> bool:
        """Whether an on-policy update runs the policy again, so that the rollout need not record its graph."""
        return self._has_own_train_step or (not self.program.refusal and not self._config.complete_episodes)

    def update(self, batch: Experience, train_info: Nest = None) -> LossInfo:
        """One update. ``train_info`` is the rollout's, with its graph; by default it is computed anew."""
        is_captured = train_info is None and not self.takes_plans
        self._last = self.program(batch) if is_captured else self._update(batch, train_info)
        return self._last[1]

    def update_from(self, plan: Sequence[Nest]) -> None:
        """Cut a batch, update, and give feedback, as one program."""
        self._last = self.program(*plan)

    def finish(self, unroll: Unroll) -> None:
        """What follows an iteration's updates."""
        algorithm = self._algorithm
        if summary.should_record_summaries():
            summaries.summarize(self._config, algorithm, unroll, self.losses())
        recomputed = unroll.train_info is None and algorithm.is_on_policy() and self.recomputes
        train_info = unroll.experience.rollout_info if recomputed else unroll.train_info
        _notify("after_train_iter", algorithm, unroll.experience, train_info)
        # Statistics move only now, so that the whole iteration saw the same ones.
        if algorithm.data_transformer.learns and unroll.length:
            algorithm.data_transformer.observe(unroll.executed())

    def losses(self) -> dict[str, float]:
        """The last update's losses under ``loss/``, and its ``LossInfo.extra`` under ``extra/``."""
        return summaries.loss_values(*self._last, self._algorithm.bootstrap_rows) if self._last else {}

    def _update_from(self, *plan: Nest) -> tuple[Experience, LossInfo]:
        batch = self._source.cut(plan)
        last = self._update(batch)
        self._source.feedback(batch, last[1])
        return last

    def _update(self, batch: Experience, train_info: Nest = None) -> tuple[Experience, LossInfo]:
        # An update through the rollout's own graph cannot be compiled apart from the rollout.
        is_guarded = self.program.refusal and self._may_compile() and train_info is None
        with modes.regularized(self._algorithm) if not self._algorithm.is_on_policy() else contextlib.nullcontext():
            train_info, loss_info = (self._guarded if is_guarded else self._learn)(batch, train_info)
        _notify("after_update", self._algorithm, batch, train_info)
        for observer in self.observers:
            host.refuse("another algorithm watches it")
            observer(batch, train_info)
        kept = Experience(valid=batch.valid, batch_info=batch.batch_info)
        return kept, nest.map_structure(_detached, loss_info) if host.is_recording() else loss_info

    @functools.cached_property
    def _guarded(self) -> Compiled:
        return Compiled(self._learn_and_detach, self._algorithm.device)

    def _learn(self, batch: Experience, train_info: Nest) -> tuple[Nest, LossInfo]:
        algorithm = self._algorithm
        if train_info is None:
            stored = batch if self._config.use_rollout_state or algorithm.is_on_policy() else batch._replace(state=())
            train_info = algorithm.train_sequence(batch, algorithm.get_stored_train_state(stored))
        loss_info = algorithm.calc_loss(batch, train_info)
        if not isinstance(loss_info, LossInfo):
            raise UserError(
                f"{type(algorithm).__name__}.calc_loss returned a {type(loss_info).__name__}, not a LossInfo."
            )
        algorithm.update(batch, train_info, loss_info)
        return train_info, loss_info

    def _learn_and_detach(self, batch: Experience, train_info: None) -> tuple[Nest, LossInfo]:
        train_info, loss_info = self._learn(batch, train_info)
        return tensors.detach(train_info), nest.map_structure(_detached, loss_info)


def _detached(leaf: Any) -> Any:
    return leaf.detach() if isinstance(leaf, Tensor) else leaf


def _notify(hook: str, algorithm: Trainable, experience: Experience, train_info: Nest) -> None:
    """Call a hook on an algorithm and on those inside it. A child gets the part of each info that bears its name."""
    getattr(algorithm, hook)(experience, train_info)
    for name, child in algorithm.child_algorithms().items():
        info, state, own = (
            nest.get_field(whole, name, whole) for whole in (experience.rollout_info, experience.state, train_info)
        )
        _notify(hook, child, experience._replace(rollout_info=info, state=state), own)
