"""``Learner``: from an unroll to optimizer steps."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from alf_lite.checks.errors import UserError
from alf_lite.data import nest
from alf_lite.data.nest import Nest
from alf_lite.data.steps import Experience, LossInfo
from alf_lite.engine import limits, summaries
from alf_lite.engine.collector import Unroll
from alf_lite.engine.compiling import Compiled
from alf_lite.engine.epochs import minibatches
from alf_lite.engine.protocol import Trainable
from alf_lite.engine.replay_source import ReplaySource
from alf_lite.ops import tensors
from alf_lite.processes import learners
from alf_lite.runtime import run, summary
from alf_lite.settings.trainer_config import TrainerConfig


class Learner:
    """Trains in one of three ways.

    On-policy: one update on the unroll, through its own graph if it has one. Otherwise, with
    ``whole_replay_buffer_training``: epochs over the unroll, or over all of replay if it is not cleared.
    Otherwise: updates on windows sampled from replay.
    """

    def __init__(self, algorithm: Trainable, config: TrainerConfig, env: Any) -> None:
        self._algorithm, self._config = algorithm, config
        samples = not (algorithm.is_on_policy() or config.whole_replay_buffer_training)
        keeps_steps = samples or not (algorithm.is_on_policy() or config.clear_replay_buffer)
        limits.check_settings(algorithm, config, samples, keeps_steps)
        limits.check_sizes(algorithm, config, env, samples, keeps_steps)
        self.replay = ReplaySource(algorithm, config, env) if keeps_steps else None
        # An update through the rollout's own graph cannot be compiled apart from the rollout.
        self._relearn = Compiled(self._learn_and_detach, algorithm.device) if config.compile else self._learn

    def train_on(self, unroll: Unroll) -> None:
        """One iteration's training."""
        algorithm, config = self._algorithm, self._config
        experience, train_info = unroll.experience, None
        if self.replay:
            self.replay.add(unroll.executed(), unroll.origins)
            batches = self._replayed(self.replay)
        else:
            experience = algorithm.preprocess_experience(experience)
            train_info = unroll.train_info if algorithm.is_on_policy() else None
            batches = [experience] if algorithm.is_on_policy() else self._epochs(experience)
        last = None
        for batch in batches:
            last = batch, self._update(batch, train_info)
        if summary.should_record_summaries():
            summaries.summarize_unroll(config, unroll.experience)
            if last:
                summaries.summarize_update(config, algorithm, *last)
        _notify("after_train_iter", algorithm, experience, train_info)
        # Statistics move only now, so that the whole iteration saw the same ones.
        if algorithm.data_transformer.learns and unroll.length:
            algorithm.data_transformer.observe(unroll.executed())

    def _replayed(self, replay: ReplaySource) -> Iterable[Experience]:
        preprocess = self._algorithm.preprocess_experience
        if run.is_warming_up() or not all(learners.in_force.gather(replay.is_ready)):
            return []
        if self._config.whole_replay_buffer_training:
            return self._epochs(preprocess(replay.everything()))
        updates = range(self._config.num_updates_per_train_iter)
        return (preprocess(replay.sample()) for _ in updates if replay.is_below_ratio)

    def _epochs(self, experience: Experience) -> Iterable[Experience]:
        config = self._config
        return minibatches(
            experience,
            config.num_updates_per_train_iter,
            config.mini_batch_length or (len(experience.valid) if config.complete_episodes else config.unroll_length),
            config.mini_batch_size or experience.valid.shape[1],
            config.burn_in_length,
            self._algorithm.bootstrap_rows,
        )

    def _update(self, batch: Experience, train_info: Nest) -> LossInfo:
        train_info, loss_info = (self._learn if train_info is not None else self._relearn)(batch, train_info)
        if self.replay and not self._config.whole_replay_buffer_training:
            self.replay.update_priorities(batch, loss_info)
        _notify("after_update", self._algorithm, batch, train_info)
        return loss_info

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
