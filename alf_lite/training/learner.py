"""``Learner``: from a batch to optimizer steps."""

import contextlib

import torch
from torch import Tensor

from alf_lite import nest, summary
from alf_lite.algorithm import Algorithm, run_of
from alf_lite.data_structures import Experience, LossInfo
from alf_lite.errors import UserError
from alf_lite.nest import Nest
from alf_lite.networks import modes
from alf_lite.ops.losses import masked_mean, reduce_losses
from alf_lite.sources.base import BatchSource, Unroll
from alf_lite.training.building import has_own_train_step, refuse_idle_layers
from alf_lite.training.model_changes import ModelChanges


class Learner:
    """The ``after_update`` of ``outer``, an algorithm that has this one as a policy, also follows each update."""

    def __init__(self, algorithm: Algorithm, source: BatchSource, outer: Algorithm | None = None) -> None:
        self._algorithm, self._source, self._outer = algorithm, source, outer
        self._config, self.always_recomputes = run_of(algorithm).config, has_own_train_step(algorithm)
        #: Whether ``update`` gets the source's plans. One that overrides ``batches`` hands those over instead.
        self.cuts_batches = type(source).batches is BatchSource.batches
        #: What the latest ``update`` returned.
        self.last: tuple[Experience, LossInfo] | None = None
        refuse_idle_layers(algorithm)
        self.changes = ModelChanges(algorithm)

    @property
    def recomputes(self) -> bool:
        """Whether an on-policy update runs the policy again, so that the rollout need not record its graph."""
        return self.always_recomputes

    def preprocess(self, experience: Experience) -> Experience:
        return self._algorithm.preprocess_experience(experience)

    def update(self, plan: Nest, graph: Nest = None) -> tuple[Experience, LossInfo]:
        """Cut a batch, train on it, and give the source its feedback. ``graph`` is the rollout's ``train_info``."""
        batch = self._source.cut(plan) if self.cuts_batches else plan
        result = self.learn_anew(batch) if graph is None else self.learn(batch, graph)
        self._source.feedback(batch, result[1])
        return result

    def learn(self, batch: Experience, train_info: Nest = None) -> tuple[Experience, LossInfo]:
        """One step of the optimizers. Returns the batch's masks and weights, and its losses without their graph."""
        algorithm, is_on_policy = self._algorithm, self._algorithm.is_on_policy()
        with contextlib.nullcontext() if is_on_policy else modes.regularized(algorithm):
            if train_info is None:
                stored = batch if self._config.use_rollout_state or is_on_policy else batch._replace(state=())
                train_info = algorithm.train_sequence(batch, algorithm.get_stored_train_state(stored))
            loss_info = algorithm.calc_loss(batch, train_info)
            if not isinstance(loss_info, LossInfo):
                raise UserError(f"{algorithm.name}.calc_loss returned a {type(loss_info).__name__}, not a LossInfo.")
            algorithm.update(batch, train_info, loss_info)
        _notify("after_update", algorithm, batch, train_info)
        if self._outer:
            self._outer.after_update(batch, train_info)
        return Experience(valid=batch.valid, batch_info=batch.batch_info), nest.map_structure(_detached, loss_info)

    #: The same, where ``train_info`` is computed from the batch. A subclass may wrap this one alone.
    learn_anew = learn

    def finish(self, unroll: Unroll) -> None:
        """What follows an iteration's updates."""
        algorithm = self._algorithm
        if summary.should_record_summaries():
            self._summarize(unroll.experience)
        recomputed = unroll.train_info is None and algorithm.is_on_policy() and self.recomputes
        train_info = unroll.experience.rollout_info if recomputed else unroll.train_info
        _notify("after_train_iter", algorithm, unroll.experience, train_info)
        # Statistics move only now, so that the whole iteration saw the same ones.
        if algorithm.data_transformer.learns and unroll.length:
            algorithm.data_transformer.observe(unroll.executed())

    def follow_changes(self) -> None:
        """Have the optimizers follow what has been changed in the model since the last iteration."""
        if self.changes.follow():
            refuse_idle_layers(self._algorithm)

    @torch.no_grad()
    def losses(self) -> dict[str, float]:
        """The last update's losses under ``loss/``, and its ``LossInfo.extra`` under ``extra/``."""
        if not self.last:
            return {}
        batch, loss_info = self.last
        losses = reduce_losses(batch, loss_info, self._algorithm.bootstrap_rows, masked_mean)
        values = {f"loss/{name}": float(loss) for name, loss in losses.items() if loss is not None}
        for path, value in nest.flatten_with_paths(loss_info.extra):
            value = torch.as_tensor(value).float()
            per_step = value.ndim == 2 and value.shape[1] == batch.valid.shape[1] and len(value) <= len(batch.valid)
            values[f"extra/{path or 'value'}"] = float(masked_mean(value, batch.valid) if per_step else value.mean())
        return values

    @torch.no_grad()
    def _summarize(self, steps: Experience) -> None:
        """Write the losses, and the histograms that the config asks for."""
        for name, value in self.losses().items():
            summary.scalar(name, value)
        if self._config.summarize_action_distributions:
            for path, action in nest.flatten_with_paths(steps.action, "action"):
                for index, values in enumerate(action.reshape(steps.valid.numel(), -1).T):
                    summary.histogram(f"actions/{path}/{index}", values[steps.valid.flatten()])
        if self._config.debug_summaries:
            summary.histogram("rollout/reward", steps.reward)
        for name, parameter in self._algorithm.named_parameters() if self._config.summarize_grads_and_vars else ():
            summary.histogram(f"variables/{name}", parameter)
            if parameter.grad is not None:
                summary.histogram(f"gradients/{name}", parameter.grad)
                summary.scalar(f"gradient_norms/{name}", parameter.grad.norm())


def _detached(leaf: object) -> object:
    return leaf.detach() if isinstance(leaf, Tensor) else leaf


def _notify(hook: str, algorithm: Algorithm, experience: Experience, train_info: Nest) -> None:
    """Call a hook on an algorithm and on those inside it. A child gets the part of each info that bears its name."""
    getattr(algorithm, hook)(experience, train_info)
    for name, child in algorithm.child_algorithms().items():
        info, state = (nest.get_field(whole, name, whole) for whole in (experience.rollout_info, experience.state))
        own = experience._replace(rollout_info=info, state=state)
        _notify(hook, child, own, nest.get_field(train_info, name, train_info))
