"""Build the algorithm that a config names, and refuse an override of a hook that nothing would call."""

from typing import Any

from alf_lite.algorithm import Algorithm
from alf_lite.config.trainer_config import TrainerConfig
from alf_lite.context import Run, with_inputs_that_suit
from alf_lite.data_structures import ACTION_MASK
from alf_lite.environments.suites.pettingzoo_games import is_game_of_turns, is_parallel_game
from alf_lite.errors import UserError
from alf_lite.nest import get_field
from alf_lite.system.machine import resolve_device, torch_threads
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


_WITH_POLICIES = {"MultiAgentAlgorithm", "SelfPlayAlgorithm"}


def refuse_untrainable(algorithm: Algorithm) -> None:
    if (config := algorithm.config) is None:
        raise UserError(f"{algorithm.name} cannot train without env= and config=; pass them on to Algorithm.__init__.")
    if algorithm.env_info_keys and (config.dataset or config.demonstrations or not hasattr(algorithm.env, "step")):
        raise UserError(f"{algorithm.name} has env_info_keys, but recorded episodes and a game's players have no info.")
    algorithm._ownership.check_complete()
    algorithm._check_config(config)
    refuse_idle_hooks(algorithm)


def is_overridden(algorithm: Any, hook: str) -> bool:
    """Whether the hook that runs is a user's."""
    return not _definer(algorithm, hook).__module__.startswith("alf_lite.")


def has_own_train_step(algorithm: Any) -> bool:
    """Whether a user has said how to compute ``train_info``, so that an on-policy update must do it that way."""
    wraps = any(base.__name__ == "AlgorithmWrapper" for base in type(algorithm).__mro__)
    is_own = is_overridden(algorithm, "train_step") or is_overridden(algorithm, "train_sequence")
    return is_own or (wraps and has_own_train_step(algorithm.inner))


def refuse_idle_hooks(algorithm: Algorithm) -> None:
    """Covers the algorithm, and the built-in ways of putting another inside it."""
    runs_steps = _definer(algorithm, "train_sequence").__name__ == "Algorithm"
    if is_overridden(algorithm, "train_step") and not (runs_steps or is_overridden(algorithm, "train_sequence")):
        base = _definer(algorithm, "train_sequence").__name__
        algorithm._refuse(
            f"{algorithm.name}.train_step would never be called: {base} trains on whole sequences. "
            "Override train_sequence."
        )
    bases = {base.__name__ for base in type(algorithm).__mro__}
    if "AlgorithmWrapper" in bases:
        _refuse_inside(algorithm, inner := algorithm.child_algorithms()["inner"], "train_iter", "unroll", "train_on")
        _refuse_inside(algorithm, inner, "transform_timestep")
        refuse_idle_hooks(inner)
    for policy in algorithm.child_algorithms().values() if bases & _WITH_POLICIES else ():
        _refuse_inside(algorithm, policy, "train_iter", "unroll")


def refuse_hooks_of_a_policy(algorithm: Any, *further: str) -> None:
    """For an algorithm that leaves the learning to the policies inside it."""
    for hook in ("preprocess_experience", "train_step", "train_sequence", "calc_loss", "update", *further):
        if is_overridden(algorithm, hook):
            raise UserError(f"{algorithm.name}.{hook} would never be called. Override it in a policy's class.")


def _definer(algorithm: Any, hook: str) -> type:
    return next(base for base in type(algorithm).__mro__ if hook in vars(base))


def _refuse_inside(outer: Any, inner: Any, *hooks: str) -> None:
    """The training loop calls these on the outer algorithm, and only an override there can hand them on."""
    for hook in hooks:
        if is_overridden(inner, hook) and not is_overridden(outer, hook):
            inner._refuse(f"{inner.name}.{hook} would never be called inside {outer.name}. Override it there.")
