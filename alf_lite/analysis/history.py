"""``History``: what a run's logs say of one policy since its settings last changed, as a diagnosis reads it."""

import csv
import functools
import itertools
import types
from typing import Any

import numpy as np

from alf_lite.analysis.runs import RunLog
from alf_lite.config.trainer_config import CONFIG_FILE, progress_of
from alf_lite.storage.run_folder import EPISODES_FILE, earlier_versions

_LIMITS = ("num_iterations", "num_env_steps", "max_seconds")
_FIRST_EPISODES = 50


class History:
    """``policy`` is the name of one of a game's policies, or empty. One that ``is_whole`` reaches back to the start."""

    def __init__(self, run: RunLog, policy: str = "", is_whole: bool = False) -> None:
        self.run, self.policy = run, policy
        changes = [] if is_whole else earlier_versions(run.folder / CONFIG_FILE)
        self._lines = run["iteration"] > (changes[-1][0] if changes else -1)

    def __getitem__(self, name: str) -> np.ndarray:
        """The values that were logged, oldest first."""
        if self.policy:
            name = f"return/{self.policy}" if name == "return" else name.replace("/", f"/{self.policy}/", 1)
        values = self.run[name][self._lines]
        return values[np.isfinite(values)]

    def latest(self, name: str, count: int = 2) -> np.ndarray:
        """The last values; or NaN, of which no comparison is true, while there are too few to be sure."""
        values = self[name][-count:]
        return values if len(values) == count else np.full(count, np.nan)

    def looks(self, name: str) -> np.ndarray:
        """The last two of a task's sign. At its end, a short run must go by one."""
        return self.latest(f"task/{name}", 1 if self.progress >= 1 and len(self[f"task/{name}"]) == 1 else 2)

    def highest(self, name: str) -> float:
        """NaN if there is none."""
        return float(values.max()) if len(values := self[name]) else np.nan

    @functools.cached_property
    def progress(self) -> float:
        limits = {name: value for name in _LIMITS if type(value := self.setting(name)) in (int, float)}
        counters = (np.nan_to_num(self.run[name][-1]) for name in ("iteration", "env_steps", "seconds"))
        return progress_of(types.SimpleNamespace(**dict.fromkeys(_LIMITS, 0) | limits), *counters)

    @property
    def began_as_it_is(self) -> bool:
        """Whether most of the first episodes had the present return, as far as that is known."""
        if self.run.has_vector_reward or not len(first := self._first_returns):
            return not self.began_trained
        return bool(np.isclose(first, self["return"][-1], rtol=1e-4).mean() >= 0.9)

    @property
    def is_stuck(self) -> bool:
        """Whether the return is no better than that of the first episodes, or has fallen far from its best."""
        return self.has_gained_less_than(0.4)

    def has_gained_less_than(self, deviations: float) -> bool:
        """Than so many of the returns' own, or than a quarter of its best gain. In a game the others learn too."""
        returns, first = self["return"], self._first_returns
        if self.run.has_vector_reward or not (len(returns) and len(first)):
            return False
        gains, spread = returns - first.mean(), first.std() or np.nan_to_num(self.latest("return_std", 1)[0])
        recent = gains[-max(len(gains) // 4, 1) :].mean()
        return bool(recent <= deviations * spread or (gains.max() > 2 * spread and recent <= gains.max() / 4))

    def name_of(self, parameter: str) -> str | None:
        """The binding that sets one of the algorithm's parameters, if it has one of that name."""
        names = [key for key in self.names_of(parameter) if not key.startswith("RewardNormalizer.")]
        own = f"{str(self.run.settings.get('TrainerConfig.algorithm_ctor')).lstrip('@')}.{parameter}"
        return own if own in names else next(iter(names), None)

    def names_of(self, parameter: str) -> list[str]:
        return [key for key in self.run.settings if key.endswith(f".{parameter}")]

    def setting(self, parameter: str) -> Any:
        return self.run.settings.get(self.name_of(parameter) or "")

    @property
    def began_trained(self) -> bool:
        """Whether its first episodes were played by weights that had learned already."""
        return bool(self.setting("init_from") or self.setting("demonstration_updates"))

    @functools.cached_property
    def _first_returns(self) -> np.ndarray:
        """Those of the untrained policy, if it began as one."""
        if self.began_trained:
            return np.zeros(0)
        try:
            with (self.run.folder / EPISODES_FILE).open(encoding="utf-8-sig", newline="") as file:
                return np.array(
                    [float(row["return"]) for row in itertools.islice(csv.DictReader(file), _FIRST_EPISODES)]
                )
        except (FileNotFoundError, ValueError, KeyError, TypeError, csv.Error):  # A row may still be being written.
            return np.zeros(0)


def histories_in(run: RunLog) -> list[History]:
    """One for each policy that has vital signs."""
    paths = (name.split("/")[1:-1] for name in run.columns if name.startswith("vitals/"))
    return [History(run, policy) for policy in dict.fromkeys(map("/".join, paths))]
