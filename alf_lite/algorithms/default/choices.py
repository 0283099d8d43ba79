"""``default_choices``: what the default agent settles from the spaces and the budget, before it is built."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from alf_lite import nest
from alf_lite.algorithms.default.agent import DefaultAgent
from alf_lite.config.arguments import configurable
from alf_lite.config.checking import is_packaged
from alf_lite.config.choices import Choice
from alf_lite.config.conf import Conf, bindings_of
from alf_lite.config.reading import Reference
from alf_lite.config.trainer_config import TrainerConfig, num_collectors
from alf_lite.environments.suites.pettingzoo_games import is_game_of_turns, is_parallel_game
from alf_lite.errors import UserError
from alf_lite.nest import Nest
from alf_lite.networks.observations import parts_of
from alf_lite.specs import TensorSpec, image_axes
from alf_lite.transformers.frames import FrameShrinker, is_frame

_ALGORITHM, _ENCODER = "TrainerConfig.algorithm_ctor", "DefaultAgent.encoder_ctor"
_SOURCE = "TrainerConfig.batch_source"
_MOST_STEPS, _MOST_BYTES = 1_000_000, 2 * 2**30
# What replay keeps of a step besides its observation, roughly.
_STEP_BYTES = 640
_WARM_UP, _WARM_UP_SHARE = 5000, 0.05
# With so many random steps in each environment, a robot has time to get stuck.
_LONG_WALK, _RESTARTS = 200, 7
_MANY_NUMBERS, _FEWEST_UPDATES = 200, 25_000
_OFFLINE_UPDATES, _FIRST_UPDATES = 40_000, 3000


@configurable
def default_choices(config: TrainerConfig, conf: Conf, env: Any) -> list[Choice]:
    """The default agent's ``TrainerConfig.chooser``. It never looks at a task's name.

    Args:
        config, conf: the run's settings. What the conf binds already is left as it is.
        env: the batch that the run trains on.
    """
    choices = [*_for_games(config, conf, env), *_for_the_learner(config, conf, env)]
    choices += _for_recorded_episodes(config, conf) if config.dataset or config.demonstrations else []
    return [each for each in choices if each.key in (_ALGORITHM, _SOURCE) or conf.get(each.key, each) is each]


def _for_games(config: TrainerConfig, conf: Conf, env: Any) -> Iterator[Choice]:
    spec, named = env.observation_spec(), conf.get(_ALGORITHM)
    learner = named if isinstance(named, Reference) else config.algorithm_ctor
    if getattr(getattr(config.algorithm_ctor, "func", config.algorithm_ctor), "is_multi_agent", False):
        return
    if is_game_of_turns(spec):
        yield Choice(_ALGORITHM, Reference("@SelfPlayAlgorithm"), "The players take turns, so one policy plays itself.")
        yield Choice("SelfPlayAlgorithm.policy_ctor", learner, "That policy is the learner.")
        yield Choice("SelfPlayAlgorithm.snapshot_interval", 200, "Its past selves are kept as opponents.")
        yield Choice("SelfPlayAlgorithm.pool_size", 2, "The latest two are enough beside random play.")
    elif is_parallel_game(spec):
        yield Choice(_ALGORITHM, Reference("@MultiAgentAlgorithm"), "The game has several agents.")
        yield Choice("MultiAgentAlgorithm.policies", learner, "Each policy is one learner.")
        reason = "Agents with equal spaces, whose names differ only in a number, share a policy."
        yield Choice("MultiAgentAlgorithm.agent_to_policy", _teams_in(env), reason)


def _teams_in(env: Any) -> dict[str, str]:
    """Each policy is named after its first agent. Opponents can share one too, since each has its own rewards."""
    spec, actions = env.observation_spec(), env.action_spec()
    kinds = {agent: (agent.rstrip("0123456789"), spec[agent]["observation"], actions[agent]) for agent in sorted(spec)}
    firsts = {agent: next(other for other in kinds if kinds[other] == kind) for agent, kind in kinds.items()}
    return {agent: f"as_{first.replace('.', '_')}" for agent, first in firsts.items()}


def _for_recorded_episodes(config: TrainerConfig, conf: Conf) -> Iterator[Choice]:
    if config.algorithm_ctor is DefaultAgent:
        yield Choice(_ALGORITHM, Reference("@GuidedAgent"), "It starts as a copy of the recorded episodes.")
    if config.dataset:
        yield Choice(_SOURCE, "dataset", "It learns from the recorded episodes alone.")
        yield Choice("TrainerConfig.num_updates_per_train_iter", 100, "An iteration takes no step, and only updates.")
        yield Choice("TrainerConfig.summary_interval", 10, "There is a line of metrics for each 1,000 updates.")
        limits = ("TrainerConfig.num_env_steps", "TrainerConfig.max_seconds")
        if all(is_packaged(each) for each in bindings_of(conf) if each.key in limits):
            yield Choice(
                "TrainerConfig.num_iterations", _OFFLINE_UPDATES // 100, f"That is {_OFFLINE_UPDATES:,} updates."
            )
        return
    yield Choice("TrainerConfig.demonstration_updates", _FIRST_UPDATES, "It learns the demonstrations before it acts.")
    yield Choice("TrainerConfig.successful_return", "auto", "Episodes that are as good as theirs join them.")
    yield Choice("TrainerConfig.demonstration_share", 0.5, "The two kinds fill half of each batch.")


def _for_the_learner(config: TrainerConfig, conf: Conf, env: Any) -> Iterator[Choice]:
    views = _views_in(env)
    observation, action = max(views, key=lambda view: _bytes_in(view[0]))
    frames = [path for path, spec in nest.flatten_with_paths(observation) if is_frame(spec)]
    if frames and not (conf.get(_ENCODER) or config.data_transformer_ctor):
        stages = [Reference("@FrameShrinker")]
        if all(view[0] == observation for view in views):
            stages.append(Reference("@FrameStacker"))
            yield Choice("FrameStacker.stack_size", 2, "Two frames show motion.")
            yield Choice("FrameStacker.fields", frames if any(frames) else None, "These are the frames.")
        yield Choice("TrainerConfig.data_transformer_ctor", stages, "Frames are shrunk if they are large.")
        observation = FrameShrinker(observation).transformed_observation_spec
    if not config.dataset and _has_goals(env):
        yield Choice("TrainerConfig.hindsight", Reference("@Hindsight()"), "The task has goals, and can judge others.")
    elif all(spec.is_continuous for spec in nest.flatten(action)) and _is_plain(observation):
        yield Choice("DefaultAgent.max_n_step", 12, "Steps are cheap to sample, so a long horizon gets long targets.")

    width, length = env.batch_size * num_collectors(config), config.unroll_length
    budget = min(config.num_env_steps or math.inf, config.num_iterations * width * length or math.inf)
    size, interval, reason = _pace_for(observation, action, budget)
    yield Choice("TrainerConfig.mini_batch_size", size, reason)
    if config.dataset:
        return
    reason = f"There is an update for every {f'{interval} steps' if interval > 1 else 'step'}."
    yield Choice("TrainerConfig.num_updates_per_train_iter", math.ceil(env.batch_size * length / interval), reason)

    columns = 1 if is_game_of_turns(env.observation_spec()) else width * len(views)
    steps = min(_MOST_STEPS, _MOST_BYTES // (_bytes_in(observation) + _STEP_BYTES))
    reason = f"Replay keeps the last {steps:,} steps: a million, or what fits in 2 GB."
    yield Choice("TrainerConfig.replay_buffer_length", max(steps // columns, 16), reason)
    if not config.demonstrations:
        reason = f"The first {_WARM_UP:,} steps are random, or the first twentieth of a short run."
        warm_up = int(min(_WARM_UP, _WARM_UP_SHARE * budget))
        yield Choice("TrainerConfig.initial_collect_steps", warm_up, reason)
        is_alone = not (is_game_of_turns(env.observation_spec()) or is_parallel_game(env.observation_spec()))
        if is_alone and warm_up >= _LONG_WALK * width and any(spec.is_continuous for spec in nest.flatten(action)):
            reason = "If the first episodes outlast half of the random steps, the rest come from further starts."
            yield Choice("TrainerConfig.initial_restarts", _RESTARTS, reason)


def _pace_for(observation: Nest, action: Nest, budget: float) -> tuple[int, int, str]:
    """The size of a batch, the steps for each update, and why. Dearer networks get fewer and smaller batches."""
    if any(map(is_frame, nest.flatten(observation))):
        return 32, 16, "Frames are dear, so batches are few and small."
    if not _is_plain(observation):
        return 128, 8, "Convolutions and attention make each update dear."
    if all(spec.is_discrete for spec in nest.flatten(action)):
        return 128, 8, "Discrete actions need few updates, since there is no actor to train."
    if budget < 4 * _FEWEST_UPDATES:
        return 256, math.ceil(budget / _FEWEST_UPDATES), "Continuous actions need many updates, and steps are few."
    if sum(part.numel for part in nest.flatten(observation)) > _MANY_NUMBERS:
        return 192, 7, "Continuous actions need many updates, and a wide observation makes each dear."
    return 256, 4, "Continuous actions need many updates."


def _is_plain(observation: Nest) -> bool:
    """Whether it has no images and no lists."""
    return all(isinstance(part, TensorSpec) and not image_axes(part) for _, part in parts_of(observation))


def _views_in(env: Any) -> list[tuple[Nest, Nest]]:
    """The specs of what each agent observes and does."""
    spec, action = env.observation_spec(), env.action_spec()
    if is_parallel_game(spec):
        return [(spec[agent]["observation"], action[agent]) for agent in spec]
    return [(spec["views"][0] if is_game_of_turns(spec) else spec, action)]


def _bytes_in(spec: Nest) -> int:
    return sum(leaf.numel * leaf.dtype.itemsize for leaf in nest.flatten(spec))


def _has_goals(env: Any) -> bool:
    """Whether it has Gymnasium's keys for goals, and gives the reward for a goal with no ``info`` to go by."""
    spec = env.observation_spec()
    goal = spec.get("achieved_goal") if isinstance(spec, dict) else None
    if not (isinstance(goal, TensorSpec) and "desired_goal" in spec and hasattr(env, "judge_goals")):
        return False
    try:
        env.judge_goals(*[torch.zeros(2, *goal.shape, dtype=goal.dtype)] * 2)
    except (UserError, KeyError):
        return False
    return True
