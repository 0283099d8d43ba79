"""Build the algorithm that a config names, and refuse the overrides and settings that would have no effect."""

from collections.abc import Container

from alf_lite import context
from alf_lite.algorithm import Algorithm, run_of
from alf_lite.config.trainer_config import TrainerConfig
from alf_lite.data_structures import ACTION_MASK
from alf_lite.environments.base import Environment, SpecsOnly
from alf_lite.environments.suites.pettingzoo_games import is_game_of_turns, is_parallel_game
from alf_lite.errors import UserError
from alf_lite.nest import get_field
from alf_lite.networks import EncodingNetwork, modes
from alf_lite.ops import devices
from alf_lite.sources.base import info_keys_of
from alf_lite.system.machine import resolve_device, torch_threads
from alf_lite.transformers.base import create_data_transformer


def build_algorithm(config: TrainerConfig, env: Environment | SpecsOnly) -> Algorithm:
    """The algorithm on its device, with a new run that is current while it is built."""
    if config.algorithm_ctor is None:
        raise UserError("TrainerConfig.algorithm_ctor is not set. Bind it, for example to @PPOAlgorithm.")
    ctor, device, raw_spec = config.algorithm_ctor, resolve_device(config.device), env.observation_spec()

    def build() -> object:
        spec = create_data_transformer(config.data_transformer_ctor, raw_spec).transformed_observation_spec
        debug = config.debug_summaries
        return ctor(observation_spec=spec, action_spec=env.action_spec(), env=env, config=config, debug_summaries=debug)

    with context.Run(config, env).active(), torch_threads(1):
        algorithm = context.with_inputs_that_suit(build)
    if not isinstance(algorithm, Algorithm):
        raise UserError(f"TrainerConfig.algorithm_ctor made a {type(algorithm).__name__}, not an Algorithm.")
    if algorithm.env is not env or algorithm.config is None:
        raise UserError(f"{algorithm.name}.__init__ must pass env= and config= on to Algorithm.__init__.")
    if is_game_of_turns(raw_spec) and not algorithm.is_multi_agent:
        raise UserError(
            f"this game takes turns, and {algorithm.name} would add up all players' rewards. Use it as "
            "SelfPlayAlgorithm.policy_ctor, or name the game's parallel_env."
        )
    agents = raw_spec.values() if is_parallel_game(raw_spec) and not algorithm.is_multi_agent else ()
    if any(get_field(each["observation"], ACTION_MASK) for each in agents):
        problem = f"this game's agents have an {ACTION_MASK}, which {algorithm.name} alone would ignore"
        refuse_idle(algorithm, f"{problem}. Use the conf 'multi_agent'.")
    return algorithm.to(device)


def refuse_untrainable(algorithm: Algorithm) -> None:
    if (config := algorithm.config) is None:
        raise UserError(f"{algorithm.name} cannot train without env= and config=; pass them on to Algorithm.__init__.")
    if isinstance(keys := algorithm.env_info_keys, str):
        raise UserError(f"{algorithm.name}.env_info_keys must be a list, such as [{keys!r}].")
    reader = "cost_limits reads each step's info" if config.cost_limits else f"{algorithm.name} has env_info_keys"
    if info_keys_of(algorithm) and (config.dataset or not hasattr(algorithm.env, "step")):
        raise UserError(f"{reader}, but a run on a dataset takes no steps, and a game's players have no info.")
    if config.cost_limits and (algorithm.is_multi_agent or algorithm.reward_spec.shape):
        raise UserError("cost_limits needs one agent, whose reward is one number.")
    if config.initial_restarts and (algorithm.is_multi_agent or is_overridden(algorithm, "unroll")):
        raise UserError("TrainerConfig.initial_restarts needs one agent, with no unroll of its own. Set it to 0.")
    algorithm.check_config(config)
    algorithm._ownership.check_complete()
    _refuse_idle_train_step(algorithm)


def refuse_idle_layers(algorithm: Algorithm) -> None:
    """Layers and a precision that would do nothing. A run of an earlier model version goes on without them."""
    run, name = run_of(algorithm), type(algorithm).__name__
    if run.model_version < 3 or not algorithm.optimizers():
        return
    # An on-policy update must see the policy that acted. A child with an environment has a learner of its own.
    apart = {each for child in algorithm.child_algorithms().values() if child.config for each in child.modules()}
    idle = [each for each in modes.regularizers(algorithm) if each.training and each not in apart]
    if idle and algorithm.is_on_policy():
        raise UserError(
            f"{name} is on-policy, so it cannot train with {type(idle[0]).__name__}'s dropout or batch statistics. "
            "Remove that layer, call .eval() on it, or use PPO."
        )
    if run.config.mixed_precision is True:
        remedy = "Set TrainerConfig.mixed_precision = False"
        if not devices.has_bfloat16(algorithm.device):
            raise UserError(f"{algorithm.device} has no bfloat16 products, so it would only be slower. {remedy}.")
        if not any(isinstance(each, EncodingNetwork) for each in algorithm.modules()):
            raise UserError(f"{name} has no built-in network. {remedy}, and use torch.autocast in your own.")


def predates(algorithm: Algorithm, version: int) -> bool:
    """Whether its run keeps the behaviour of an earlier model version."""
    algorithm.model_version = (algorithm._run or context.current()).model_version
    return algorithm.model_version < version


def refuse_idle(algorithm: Algorithm, problem: str) -> None:
    """Refuse a hook or a setting that would have no effect, unless a stored run has trained with it."""
    if not predates(algorithm, 3):
        raise UserError(problem)


def refuse_arguments(algorithm: Algorithm, given: Container[str], *names: str, because: str) -> None:
    """For arguments of a base class that this one has no use for."""
    for name in filter(given.__contains__, names):
        refuse_idle(algorithm, f"{algorithm.name}.{name} would have no effect: {because}. Leave it out.")


def refuse_overrides_inside(outer: Algorithm, inner: Algorithm, *hooks: str) -> None:
    """The training loop calls these on the outer algorithm, and only an override there can hand them on."""
    for hook in hooks:
        if is_overridden(inner, hook) and not is_overridden(outer, hook):
            refuse_idle(inner, f"{inner.name}.{hook} would never be called inside {outer.name}. Override it there.")


def is_overridden(algorithm: Algorithm, hook: str) -> bool:
    """Whether the hook that runs is a user's."""
    return not _definer(algorithm, hook).__module__.startswith("alf_lite.")


def has_own_train_step(algorithm: Algorithm) -> bool:
    """Whether a user has said how to compute ``train_info``, so that an on-policy update must do it that way."""
    is_own = is_overridden(algorithm, "train_step") or is_overridden(algorithm, "train_sequence")
    return is_own or ((inner := algorithm.inner_algorithm()) is not None and has_own_train_step(inner))


def _refuse_idle_train_step(algorithm: Algorithm) -> None:
    base = _definer(algorithm, "train_sequence")
    if is_overridden(algorithm, "train_step") and not (base is Algorithm or is_overridden(algorithm, "train_sequence")):
        problem = f"{algorithm.name}.train_step would never be called: {base.__name__} trains on whole sequences"
        refuse_idle(algorithm, f"{problem}. Override train_sequence.")
    if (inner := algorithm.inner_algorithm()) is not None:
        _refuse_idle_train_step(inner)


def _definer(algorithm: Algorithm, hook: str) -> type:
    return next(base for base in type(algorithm).__mro__ if hook in vars(base))
