"""The scorecard's tasks. A task gives the default agent an environment and a budget, and nothing else."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Task(NamedTuple):
    """The score is the mean return of so many ``episodes`` or, with ``info_key``, the mean of that at their ends."""

    env: str
    steps: int
    most_minutes: float | None
    mark: float
    source: str
    episodes: int = 100
    env_kwargs: Mapping[str, Any] = {}
    info_key: str | None = None

    @property
    def name(self) -> str:
        return self.env.rpartition(":")[2].replace("/", "-")


_THRESHOLD, _ZOO_PPO = "its threshold", "the Zoo's tuned PPO at 1M"
LISTED = (
    Task("CartPole-v1", 20_000, 0.5, 475, _THRESHOLD),
    Task("LunarLander-v3", 300_000, 8, 242, _ZOO_PPO),
    Task("MountainCar-v0", 300_000, 8, -110, _THRESHOLD),
    Task("FrozenLake8x8-v1", 300_000, 8, 0.85, _THRESHOLD, 1000),
    Task("BipedalWalker-v3", 300_000, 12, 300, _THRESHOLD, 20),
    Task("Swimmer-v5", 500_000, 15, 282, _ZOO_PPO, 20),
    Task("Ant-v5", 1_000_000, 35, 5813, "the Zoo's best", 20),
    Task("Humanoid-v5", 1_000_000, 35, 6000, "the Zoo's best is 7,239, at 2M", 20),
    Task("dm_control/cheetah-run-v0", 300_000, 12, 750, "TD-MPC2 has 758 at 500k", 20),
    Task("dm_control/cartpole-swingup_sparse-v0", 300_000, 12, 700, "DreamerV3 has 504 at 500k", 20),
    Task("PandaPush-v3", 200_000, 20, 0.9, "successes, as our tuned conf", info_key="is_success"),
    Task("MinAtar/Breakout-v1", 500_000, 10, 12, "its authors' DQN has about 10 at 5M"),
    Task("VizdoomBasic-v1", 100_000, 12, 70, "our own mark", env_kwargs={"frame_skip": 4}),
    Task("MiniGrid-DoorKey-8x8-v0", 300_000, 10, 0.9, "`ppo` with three wrappers has 0.92"),
    Task("MiniGrid-MultiRoom-N4-S5-v1", 1_000_000, 25, 0.4, "the Zoo's PPO has 0 at 10M"),
    Task("popgym-RepeatPreviousEasy-v0", 300_000, 10, 0.95, "near the most there is"),
    Task("examples.scheduling:Scheduling", 300_000, 10, -850, "the weighted-shortest-job rule", 500),
)
#: No setting of the agent was chosen on these.
HELD_OUT = (
    Task("Acrobot-v1", 100_000, None, -100, _THRESHOLD),
    Task("Taxi-v4", 300_000, None, 8, _THRESHOLD, 1000),
    Task("MountainCarContinuous-v0", 100_000, None, 90, _THRESHOLD, 20),
    Task("InvertedDoublePendulum-v5", 100_000, None, 9100, _THRESHOLD, 20),
    Task("popgym-PositionOnlyCartPoleEasy-v0", 100_000, None, 0.95, "near the most there is"),
    Task("MiniGrid-Unlock-v0", 200_000, None, 0.9, "near the most there is"),
)
#: No setting was chosen on these either.
SEEDS = (2001, 2002, 2003)
