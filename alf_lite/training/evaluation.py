"""Whole episodes of ``predict_step``, for evaluation and play."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from alf_lite import nest
from alf_lite.config.trainer_config import default_config
from alf_lite.data_structures import AlgStep, TimeStep
from alf_lite.errors import UserError
from alf_lite.metrics import Episode
from alf_lite.nest import Nest
from alf_lite.networks.modes import evaluating
from alf_lite.ops import distributions
from alf_lite.training.episodes import EpisodeTimeout
from alf_lite.training.lockstep import LockstepRollout
from alf_lite.training.rollout import Rollout, RolloutStep


@torch.no_grad()
def run_episodes(
    env: Any,
    algorithm: Any,
    epsilon_greedy: float,
    num_episodes: int,
    max_episode_length: int = 0,
    num_steps: int = 0,
    observer: Callable[[RolloutStep, list[int]], None] | None = None,
    gives_up: Callable[[int], bool] | None = None,
) -> list[Episode]:
    """Play until ``num_episodes`` or ``num_steps`` is reached; 0 is no limit.

    An episode is truncated at ``max_episode_length``, which by default is the algorithm's ``episode_step_limit``.
    All environments start together and each counts once a round, so short episodes are not favoured.
    ``observer`` gets every row, the LAST included, with the environments whose episodes count. If ``gives_up`` is
    true of the steps that the open episodes have taken, they are truncated and no others are played.
    """
    rollout = (LockstepRollout if getattr(env, "pauses", False) else Rollout)(env, algorithm, epsilon_greedy)
    limit = max_episode_length or (algorithm.config or default_config()).episode_step_limit or math.inf
    episodes: list[Episode] = []
    gives_up = gives_up or (None if max_episode_length or num_steps else EpisodeTimeout("play"))
    with evaluating(algorithm):
        steps_left = num_steps or math.inf
        while steps_left > 0 and (wanted := num_episodes - len(episodes) if num_episodes else env.batch_size):
            playing = list(range(min(wanted, env.batch_size)))
            steps, length = 0, min(limit, steps_left / len(playing))
            rollout.restart()
            while playing:
                row = rollout.decide()
                if observer:
                    observer(row, playing)
                for episode in rollout.tracker.episodes:
                    if episode.env_id in playing:
                        playing.remove(episode.env_id)
                        episodes.append(episode)
                        steps_left -= episode.length
                rollout.tracker.episodes.clear()
                if playing:
                    steps += 1
                    if gives_up and gives_up(steps):
                        length = steps_left = 0
                    rollout.execute(row, np.ones(env.batch_size, bool) if steps >= length else None)
    return episodes


class Tempered:
    """An algorithm whose ``predict_step`` samples from its policy at a temperature. At 0 it takes the mode."""

    def __init__(self, algorithm: Any, temperature: float) -> None:
        self._algorithm, self._temperature = algorithm, temperature

    def __getattr__(self, name: str) -> Any:
        return getattr(self._algorithm, name)

    def predict_step(self, time_step: TimeStep, state: Nest, epsilon_greedy: float) -> AlgStep:
        step = self._algorithm.predict_step(time_step, state, 0.0)
        if (policy := distributions.policy_in(step)) is None:
            raise UserError(
                f"eval_temperatures needs {self.name}.predict_step to have an action_distribution in its info. "
                "Without one, use epsilon_greedy."
            )
        if not self._temperature:
            return step
        policy = nest.map_structure(lambda each: distributions.tempered(each, self._temperature), policy)
        return step._replace(output=distributions.sample(policy))


def check_same_task(env: Any, eval_env: Any) -> None:
    """Refuse an environment for evaluation whose observations or actions have other shapes."""
    training, evaluation = (
        [(path, tuple(spec.shape)) for path, spec in nest.flatten_with_paths(specs)]
        for specs in (
            {"observation": each.observation_spec(), "action": each.action_spec()} for each in (env, eval_env)
        )
    )
    if training != evaluation:
        raise UserError(
            f"training has {dict(training)}, but evaluation has {dict(evaluation)}. With addresses, set "
            "create_environment.eval_addresses or env_name to the same task."
        )
