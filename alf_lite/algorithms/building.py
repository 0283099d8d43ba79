"""Build the algorithm that a config names."""

from typing import Any

from alf_lite.algorithms.algorithm import Algorithm
from alf_lite.checks.errors import UserError
from alf_lite.data.nest import get_field
from alf_lite.data.steps import ACTION_MASK
from alf_lite.environments.multi_agent import is_parallel_game
from alf_lite.environments.turns import is_game_of_turns
from alf_lite.processes.machine import resolve_device, torch_threads
from alf_lite.runtime.own_inputs import with_inputs_that_suit
from alf_lite.runtime.run import Run
from alf_lite.settings.trainer_config import TrainerConfig
from alf_lite.transformers.base import create_data_transformer


def build_algorithm(config: TrainerConfig, env: Any) -> Algorithm:
    """The algorithm on its device, with a new run that is current while it is built."""
    if config.algorithm_ctor is None:
        raise UserError("TrainerConfig.algorithm_ctor is not set. Bind it, for example to @PPOAlgorithm.")
    device = resolve_device(config.device)
    ctor, stages = config.algorithm_ctor, config.data_transformer_ctor

    def build() -> Any:
        return ctor(
            observation_spec=create_data_transformer(stages, env.observation_spec()).transformed_observation_spec,
            action_spec=env.action_spec(),
            env=env,
            config=config,
            debug_summaries=config.debug_summaries,
        )

    with Run(config, env).active(), torch_threads(1):
        algorithm = with_inputs_that_suit(build)
    if not isinstance(algorithm, Algorithm):
        raise UserError(f"TrainerConfig.algorithm_ctor made a {type(algorithm).__name__}, not an Algorithm.")
    if algorithm.env is not env or algorithm.config is None:
        raise UserError(f"{algorithm.name}.__init__ must pass env= and config= on to Algorithm.__init__.")
    if is_game_of_turns(env.observation_spec()) and not algorithm.takes_turns:
        raise UserError(
            f"this game takes turns, and {algorithm.name} would add up all players' rewards. Use it as "
            "SelfPlayAlgorithm.policy_ctor, or name the game's parallel_env."
        )
    agents = env.observation_spec().values() if is_parallel_game(env.observation_spec()) else ()
    if not hasattr(algorithm, "policies_of") and any(get_field(each["observation"], ACTION_MASK) for each in agents):
        algorithm._refuse(
            f"this game's agents have an {ACTION_MASK}, which {algorithm.name} alone would ignore. Use the conf "
            "'multi_agent'."
        )
    return algorithm.to(device)
