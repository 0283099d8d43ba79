"""The runs on which ``diagnose`` is measured.

Its rules were set on other tasks: CartPole, Pendulum, Acrobot, MountainCar, LunarLander, FrozenLake, CliffWalking, both
inverted pendulums, Reacher, Pusher, Hopper, Swimmer, PandaReachDense, Catch, Recall, and a point that moves to a goal.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from benchmarks.faults import Hidden, IgnoredActions, LimitTerminates, RewardAbove

SEED = 3002


class Case(NamedTuple):
    """A broken one has the ``kind`` that should be found. Its fault is in its ``params`` or is its ``wrapper``."""

    conf: str
    env: str
    steps: int
    params: Mapping[str, Any] = {}
    kind: str = ""
    fault: str = ""
    wrapper: Callable[..., Any] | None = None

    @property
    def name(self) -> str:
        return f"{self.conf} on {self.env.rpartition(':')[2]}" + f", {self.fault}" * bool(self.fault)

    def broken(self, kind: str, fault: str, params: Mapping[str, Any] | None = None, wrapper: Any = None) -> "Case":
        return self._replace(params={**self.params, **(params or {})}, kind=kind, fault=fault, wrapper=wrapper)


def _hiding(*entries: int) -> Callable[..., Any]:
    return functools.partial(Hidden, entries=entries)


_ROOM, _FURNACE, _MAZE, _PACED = (
    f"benchmarks.diagnosis_tasks:{name}" for name in ("Thermostat", "Furnace", "Maze", "PacedCheetah")
)
_WALKER, _CARDS, _TAXI = "Walker2d-v5", "Blackjack-v1", "Taxi-v4"
_LIMIT, _GAMMA = "create_environment.max_episode_steps", "ActorCriticAlgorithm.gamma"
_SMALL = {
    "create_environment.num_parallel_environments": 4,
    "EncodingNetwork.fc_layer_params": (64, 64),
    "TrainerConfig.summary_interval": 250,
}
_NO_TARGET = {
    "TemporalDifferenceAlgorithm.gamma": 1.0,
    "DqnAlgorithm.target_update_period": 1,
    "DqnAlgorithm.double": False,
    "DqnAlgorithm.n_step": 1,
}

_NO_DISCOUNT = {"TemporalDifferenceAlgorithm.gamma": 1.0, "DdpgAlgorithm.target_update_tau": 1.0}

_ppo_room, _ppo_maze, _ppo_walker = (Case("ppo", env, 40_000) for env in (_ROOM, _MAZE, _WALKER))
_ppo_cheetah, _ppo_paced = Case("ppo", "HalfCheetah-v5", 45_000, {_LIMIT: 200}), Case("ppo", _PACED, 45_000)
_a2c_room, _a2c_furnace, _a2c_maze, _a2c_cards = (Case("a2c", env, 100_000) for env in (_ROOM, _FURNACE, _MAZE, _CARDS))
_dqn_room, _dqn_maze = (Case("dqn", env, 20_000) for env in (_ROOM, _MAZE))
_ddpg_furnace, _ddpg_walker = (Case("ddpg", env, 8000, _SMALL) for env in (_FURNACE, _WALKER))

HEALTHY = (
    *(_ppo_room, _ppo_maze, _ppo_walker, _ppo_cheetah, _ppo_paced, _a2c_room, _a2c_furnace, _a2c_maze, _a2c_cards),
    *(_dqn_room, _dqn_maze, _ddpg_furnace),
    *(Case("ppo", env, 40_000) for env in (_FURNACE, _CARDS, _TAXI, "HopperBulletEnv-v0")),
    Case("ppo", _FURNACE, 40_000, {_GAMMA: 0.95}, fault="a discount of 0.95"),
    Case("ppo", _MAZE, 40_000, {_GAMMA: 0.9}, fault="a discount of 0.9"),
    Case("a2c", _WALKER, 60_000),
    Case("dqn", _CARDS, 20_000),
    *(Case(conf, env, 60_000) for conf in ("pqn", "trpo") for env in (_ROOM, _MAZE)),
    Case("trpo", _FURNACE, 60_000),
    *(Case(conf, _FURNACE, 8000, _SMALL) for conf in ("sac", "td3")),
    *(Case("auto", env, 15_000) for env in (_ROOM, _MAZE, _CARDS)),
)
BROKEN = (
    *(
        each.broken("steps_too_large", "a rate of 0.1", {"Adam.lr": 0.1})
        for each in (_ppo_walker, _dqn_maze, _a2c_room)
    ),
    *(
        each.broken("steps_too_small", "a rate of 1e-6", {"Adam.lr": 1e-6})
        for each in (_ppo_walker, _dqn_room, _a2c_maze)
    ),
    *(
        each.broken("no_reward", "never paid", wrapper=functools.partial(RewardAbove, least=2))
        for each in (_ppo_maze, _dqn_room, _a2c_cards)
    ),
    _ppo_maze.broken(
        "exploration_collapsed", "entropy punished", {"ActorCriticAlgorithm.entropy_regularization": -1.0}
    ),
    _ppo_walker.broken("exploration_collapsed", "a deviation of 0.005", {"NormalProjectionNetwork.init_std": 0.005}),
    _dqn_maze.broken("exploration_collapsed", "an epsilon of 0", {"DqnAlgorithm.epsilon": 0.0}),
    _dqn_room.broken("value_diverged", "no discount or target", _NO_TARGET),
    *(each.broken("value_diverged", "no discount or target", _NO_DISCOUNT) for each in (_ddpg_furnace, _ddpg_walker)),
    *(
        each.broken("actions_have_no_effect", "actions ignored", wrapper=IgnoredActions)
        for each in (_ppo_room, _a2c_maze, _ppo_cheetah)
    ),
    *(each.broken("reward_unpredictable", "goal hidden", wrapper=_hiding(2)) for each in (_ppo_room, _a2c_furnace)),
    _ppo_paced.broken("reward_unpredictable", "goal hidden", wrapper=_hiding(17)),
    _a2c_maze.broken("reward_unpredictable", "goal hidden", wrapper=_hiding(2, 3)),
    _ppo_room.broken("needs_memory", "radiator hidden", wrapper=_hiding(1)),
    *(
        each.broken("needs_memory", "velocities hidden", wrapper=_hiding(*range(8, 17)))
        for each in (_ppo_walker, _ppo_cheetah)
    ),
    *(
        each.broken("time_limit_as_termination", "the limit terminates", wrapper=LimitTerminates)
        for each in (_ppo_room, _ppo_cheetah, _dqn_room)
    ),
    *(
        each.broken("horizon_too_short", "a discount of 0.5", {_GAMMA: 0.5})
        for each in (_ppo_room, _ppo_walker, _a2c_furnace)
    ),
)
