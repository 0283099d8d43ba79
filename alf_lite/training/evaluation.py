"""Whole episodes of ``predict_step``, for evaluation and play."""

import functools
import math
from collections.abc import Callable

import numpy as np
import torch

from alf_lite import nest
from alf_lite.algorithm import Algorithm
from alf_lite.config.trainer_config import default_config
from alf_lite.data_structures import AlgStep, TimeStep
from alf_lite.environments.base import Environment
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
    env: Environment,
    algorithm: Algorithm,
    epsilon_greedy: float,
    num_episodes: int,
    max_episode_length: int = 0,
    num_steps: int = 0,
    observer: Callable[[RolloutStep, list[int]], None] | None = None,
    gives_up: Callable[[int], bool] | None = None,
    temperature: float | None = None,
) -> list[Episode]:
    """Play until ``num_episodes`` or ``num_steps`` is reached; 0 is no limit.

    An episode is truncated at ``max_episode_length``, which by default is the algorithm's ``episode_step_limit``.
    All environments start together and each counts once a round, so short episodes are not favoured.
    ``observer`` gets every step, the LAST included, with the environments whose episodes count. If ``gives_up`` is
    true of the steps that the open episodes have taken, they are truncated and no others are played. With a
    ``temperature``, actions are sampled from the policy at that, and at 0 they are its mode.
    """
    rollout = (LockstepRollout if getattr(env, "pauses", False) else Rollout)(env, algorithm, epsilon_greedy)
    if temperature is not None:
        rollout.runner.act = functools.partial(_tempered_step, algorithm, temperature)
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
                step = rollout.decide()
                if observer:
                    observer(step, playing)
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
                    rollout.execute(step, np.ones(env.batch_size, bool) if steps >= length else None)
    return episodes


def _tempered_step(algorithm: Algorithm, temperature: float, time_step: TimeStep, state: Nest) -> AlgStep:
    step = algorithm.predict_step(time_step, state, 0.0)
    if (policy := distributions.policy_in(step)) is None:
        problem = f"eval_temperatures needs {algorithm.name}.predict_step to have an action_distribution in its info"
        raise UserError(f"{problem}. Without one, use epsilon_greedy.")
    if not temperature:
        return step
    policy = nest.map_structure(lambda each: distributions.tempered(each, temperature), policy)
    return step._replace(output=distributions.sample(policy))


def check_same_task(env: Environment, eval_env: Environment) -> None:
    """Refuse an environment for evaluation whose observations or actions have other shapes."""
    specs = ({"observation": each.observation_spec(), "action": each.action_spec()} for each in (env, eval_env))
    training, evaluation = ({path: spec.shape for path, spec in nest.flatten_with_paths(each)} for each in specs)
    if training != evaluation:
        raise UserError(
            f"training has {training}, but evaluation has {evaluation}. With addresses, set "
            "create_environment.eval_addresses or env_name to the same task."
        )
