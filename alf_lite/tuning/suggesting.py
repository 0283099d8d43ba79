"""Which setting a sweep's next trial gets."""

from typing import Any

import numpy as np

from alf_lite.checks.errors import import_extra
from alf_lite.tuning.space import Range, Setting
from alf_lite.tuning.sweep import Sweep

_RANDOM_TRIALS_BEFORE_OPTUNA = 5


def suggest(sweep: Sweep, seed: int, number: int, history: list[tuple[Setting, float | None]]) -> Setting:
    """The setting of trial ``number``. ``history`` holds the ended trials; a failed one has no score."""
    if sweep.search == "grid":
        return sweep.grid[number]
    rng = np.random.default_rng([seed, number])
    if sweep.search == "random":
        return sweep.first_space.sample(rng)
    if callable(sweep.search):
        return sweep.whole_space.checked(sweep.search({**sweep.space, **(sweep.start or {})}, history, rng))
    return _from_optuna(sweep, int(rng.integers(2**31)), history)


def _from_optuna(sweep: Sweep, seed: int, history: list[tuple[Setting, float | None]]) -> Setting:
    """The study is made anew from the history each time, so that there is nothing more to save."""
    optuna, dimensions = import_extra("optuna", "tune"), sweep.first_space.dimensions
    optuna.logging.set_verbosity(optuna.logging.WARNING)

    def distribution(each: Range | list[Any]) -> Any:
        if isinstance(each, list):
            return optuna.distributions.CategoricalDistribution(range(len(each)))
        if each.kind == "int":
            return optuna.distributions.IntDistribution(int(each.low), int(each.high))
        return optuna.distributions.FloatDistribution(each.low, each.high, log=each.kind == "loguniform")

    distributions = {key: distribution(each) for key, each in dimensions.items()}
    sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=_RANDOM_TRIALS_BEFORE_OPTUNA)
    study = optuna.create_study(sampler=sampler, direction=f"{sweep.mode}imize")
    worst = -np.inf if sweep.mode == "max" else np.inf
    for setting, score in history:
        params = {
            key: each.index(setting[key]) if isinstance(each, list) else setting[key]
            for key, each in dimensions.items()
        }
        value = worst if score is None else score
        study.add_trial(optuna.trial.create_trial(params=params, distributions=distributions, value=value))
    params = study.ask(distributions).params
    return {
        key: each[params[key]] if isinstance(each, list) else each.scaled(params[key], 1)
        for key, each in dimensions.items()
    }
