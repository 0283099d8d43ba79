"""``Sweep``: the space that a search over hyperparameters tries, how it chooses, and how it judges."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np

from alf_lite.config import arguments, checking
from alf_lite.config.arguments import Count, NonNegative, Positive, Range, Share, Size, configurable, one_of
from alf_lite.config.conf import Conf, bindings_of, refuse_missing
from alf_lite.config.reading import written
from alf_lite.config.trainer_config import TrainerConfig
from alf_lite.config.trust import redacted_settings
from alf_lite.errors import UserError, import_extra
from alf_lite.storage.migrations import stored_conf
from alf_lite.trainer.rl_trainer import RLTrainer

Setting = dict[str, Any]

_KINDS = ("uniform", "loguniform", "int")
_MOST_TRIALS = 100_000
_RANDOM_TRIALS_BEFORE_OPTUNA = 5


@dataclasses.dataclass
class _Span:
    kind: str
    low: float
    high: float

    def __contains__(self, value: Any) -> bool:
        return isinstance(value, int if self.kind == "int" else int | float) and self.low <= value <= self.high

    def sample(self, rng: np.random.Generator) -> float:
        if self.kind == "int":
            return int(rng.integers(int(self.low), int(self.high), endpoint=True))
        if self.kind == "uniform":
            return self.nearest(rng.uniform(self.low, self.high))
        return self.nearest(math.exp(rng.uniform(math.log(self.low), math.log(self.high))))

    def scaled(self, value: float, factor: float) -> float:
        if self.kind == "int":
            return self.nearest(math.ceil(value * factor) if factor > 1 else math.floor(value * factor))
        return self.nearest(value * factor)

    def nearest(self, value: float) -> float:
        """The member that is closest, which has six significant digits unless it is a whole number."""
        within = min(max(value if self.kind == "int" else float(f"{value:.6g}"), self.low), self.high)
        return int(within) if self.kind == "int" else float(within)


class _Choices(list[Any]):
    def sample(self, rng: np.random.Generator) -> Any:
        return self[rng.integers(len(self))]


class Space:
    """``{'Name.arg': [choice, ...]}`` or ``{'Name.arg': (kind, low, high)}``."""

    def __init__(self, written: Mapping[str, Any], label: str = "Sweep.space") -> None:
        if not (isinstance(written, Mapping) and written and all(isinstance(key, str) for key in written)):
            raise UserError(f"{label} must be a dict such as {{'Adam.lr': ('loguniform', 1e-5, 0.1)}}.")
        self.dimensions = {key: _dimension(f"{label}[{key!r}]", value) for key, value in written.items()}

    def sample(self, rng: np.random.Generator) -> Setting:
        return {key: each.sample(rng) for key, each in self.dimensions.items()}

    def checked(self, setting: Any) -> Setting:
        """A suggester's setting, in plain values. One that lies outside the space is refused."""
        if not (isinstance(setting, Mapping) and setting.keys() == self.dimensions.keys()):
            raise UserError(f"Sweep.search must return a dict with the keys {[*self.dimensions]}, not {setting!r}.")
        plain = {key: value.item() if isinstance(value, np.generic) else value for key, value in setting.items()}
        for key, each in self.dimensions.items():
            if plain[key] not in each:
                raise UserError(f"Sweep.search chose {plain[key]!r} for {key}, which lies outside Sweep.space.")
        return plain

    def grid(self) -> list[Setting]:
        lists = [each for each in self.dimensions.values() if isinstance(each, list)]
        if len(lists) < len(self.dimensions):
            raise UserError("a grid search needs a list of values for every binding, not a range.")
        if math.prod(map(len, lists)) > _MOST_TRIALS:
            raise UserError(f"this grid has more than {_MOST_TRIALS:,} points. Use a random search.")
        return [dict(zip(self.dimensions, values, strict=True)) for values in itertools.product(*lists)]

    def examples(self) -> list[Setting]:
        """A few settings that between them hold every choice, and both ends of each range of whole numbers."""
        first, lists = self.sample(np.random.default_rng(0)), {}
        for key, each in self.dimensions.items():
            if isinstance(each, list) or each.kind == "int":
                lists[key] = each if isinstance(each, list) else [first[key], int(each.low), int(each.high)]
        count = max(map(len, lists.values()), default=1)
        return [{**first, **{key: each[index % len(each)] for key, each in lists.items()}} for index in range(count)]

    def mutated(
        self, setting: Setting, factors: Sequence[float], resample_probability: float, rng: np.random.Generator
    ) -> Setting:
        """Each value is drawn anew, or else: multiplied by one of the factors if in a range, kept if a choice."""
        fresh, changed = self.sample(rng), dict(setting)
        for key, each in self.dimensions.items():
            if rng.random() < resample_probability:
                changed[key] = fresh[key]
            elif isinstance(each, _Span):
                changed[key] = each.scaled(setting[key], float(rng.choice(factors)))
        return changed


def _dimension(label: str, written: Any) -> _Span | _Choices:
    if isinstance(written, list) and written:
        return _Choices(written)
    if isinstance(written, tuple) and len(written) == 3 and written[0] in _KINDS:
        kind, low, high = written
        numbers = all(isinstance(end, int | float) and math.isfinite(end) for end in (low, high))
        if not numbers or low > high or (kind == "loguniform" and low <= 0):
            raise UserError(f"{label} needs two numbers, low then high, above 0 for 'loguniform'; not {written!r}.")
        return _Span(kind, low, high)
    raise UserError(f"{label} must be a [list] of choices, or (kind, low, high) with a kind from {_KINDS}.")


@configurable
@dataclasses.dataclass
class Sweep:
    """The settings of ``alf-lite tune``.

    Args:
        space: for each binding, a list of choices or a range, which is ``('uniform' | 'loguniform' | 'int', low,
            high)``.
        search: ``'random'``; ``'grid'``, over lists only; ``'optuna'``; or a function of your own.
        scheduler: ``'asha'`` stops weak trials early, and ``'pbt'`` is population-based training.
        num_trials, num_seeds: the settings to try (a grid takes all its points), and the runs of each, which are
            averaged.
        metric, mode: a key of ``metrics.jsonl``, and ``'max'`` or ``'min'``. ``eval_return`` needs
            ``TrainerConfig.evaluate``.
        num_reports: the scores that a trial reports, evenly over its run.
        max_seconds: a time limit for this start of the sweep; 0 is none.
        keep_checkpoints: how many each run keeps.
        cpus_per_trial, gpus_per_trial: what a trial reserves. With no GPU reserved, trials are spread evenly over the
            GPUs, unless their ``device`` is the CPU.
        grace_reports, reduction_factor: for ASHA, the report of the first cut, and one in how many trials passes each
            cut.
        start: a narrower space for the first settings.
        quantile: for PBT, the share of the worst that at each report become copies of the best, with their weights and
            optimizer state.
        factors, resample_probability: for PBT, a copy's value is drawn anew with that chance, or else multiplied by one
            of the factors.
    """

    space: Any = None
    search: Annotated[str, one_of("grid", "random", "optuna")] | Callable[..., Setting] = "random"
    scheduler: Annotated[str, one_of("asha", "pbt")] | None = None
    num_trials: Size = 10
    num_seeds: Size = 1
    metric: str = "return"
    mode: Annotated[str, one_of("max", "min")] = "max"
    num_reports: Size = 10
    max_seconds: NonNegative = 0.0
    keep_checkpoints: Count = 2
    cpus_per_trial: NonNegative = 1.0
    gpus_per_trial: NonNegative = 0.0

    grace_reports: Size = 1
    reduction_factor: Annotated[float, Range(1, above=True)] = 3.0

    start: Any = None
    quantile: Annotated[float, Range(0, 0.5, above=True)] = 0.25
    factors: Sequence[Positive] = (0.8, 1.25)
    resample_probability: Share = 0.25

    def __post_init__(self) -> None:
        if self.num_trials * self.num_seeds > _MOST_TRIALS:
            raise UserError(f"a sweep has at most {_MOST_TRIALS:,} runs.")
        if isinstance(self.search, type):
            raise UserError(f"Sweep.search needs a function, or @{self.search.__name__}() with the parentheses.")
        self.reads_history = self.search not in ("grid", "random")
        if self.scheduler == "pbt" and self.reads_history:
            raise UserError("PBT starts its whole population at once, so Optuna cannot help it, nor can a suggester.")
        if self.grace_reports > self.num_reports:
            raise UserError("Sweep.grace_reports must be at most Sweep.num_reports.")
        self.whole_space = Space(self.space)
        if self.start and not Space(self.start, "Sweep.start").dimensions.keys() <= self.space.keys():
            raise UserError("Sweep.start may name only bindings that Sweep.space has.")
        self.first_space = Space({**self.space, **(self.start or {})})
        self.grid = self.first_space.grid() if self.search == "grid" else []
        for key in self.space:
            choices = {written(each): written(_as_stored(key, each)) for each in self._choices(key)}
            if len(set(choices.values())) < len(choices):
                raise UserError(f"the choices for {key} differ only in a password or token, which no trial records.")

    @classmethod
    def of(cls, conf: Conf) -> "Sweep":
        """The conf's sweep. Its spaces keep their ``@references`` as written."""
        with conf.applied():
            refuse_missing()
            return cls(space=conf.get("Sweep.space"), start=conf.get("Sweep.start"))

    def trial_conf(self, conf: Conf, setting: Setting) -> Conf:
        trial = conf.without("")
        trial.bind("TrainerConfig.keep_checkpoints", self.keep_checkpoints)
        return trial.with_choices(setting, "Sweep.space")

    def setting_in(self, file: Path) -> Setting:
        """The member of the space that a trial's conf records."""
        stored, setting = stored_conf(file), {}
        for key in self.space:
            value = stored.get(key, file)
            found = [each for each in self._choices(key) if value in (each, _as_stored(key, each))]
            found += [value for space in (self.whole_space, self.first_space) if value in space.dimensions[key]]
            if not found:
                raise UserError(f"{file} is no trial of this sweep: its {key} lies outside Sweep.space.")
            setting[key] = found[0]
        return setting

    def check(self, conf: Conf) -> None:
        """Refuse bindings that do not exist or that no trial reads, and weights that PBT could not copy."""
        idle, refusal, shapes = {each.key for each in bindings_of(conf)} | {*self.space}, "", None
        for setting in (*self.whole_space.examples(), *self.first_space.examples() * bool(self.start)):
            trial, is_open = self.trial_conf(conf, setting).without("Sweep"), shapes is None or refusal
            # A later choice that is out of range fails its own trial, and leaves the others to run.
            with contextlib.nullcontext() if is_open else arguments.only_warning(of_kinds=False), trial.applied():
                refuse_missing()
                if not (is_open or self.scheduler == "pbt"):
                    continue
                with contextlib.closing(RLTrainer(TrainerConfig(None))) as trainer:
                    own = {name: getattr(each, "shape", ()) for name, each in trainer.algorithm.state_dict().items()}
                idle &= {line.rpartition(": ")[2] for line in trial.unused()}
                refusal = self._refusal(trial, idle)
            if self.metric.startswith("eval_") and not trainer.config.evaluate:
                raise UserError(f"Sweep.metric {self.metric!r} needs TrainerConfig.evaluate = True.")
            shapes = own if shapes is None else shapes
            if self.scheduler == "pbt" and (changed := own.items() ^ shapes.items()):
                raise UserError(
                    f"Sweep.space changes the shape of {min(name for name, _ in changed)}, so a copy could not load "
                    "its parent's weights. Search over that with Sweep.scheduler = 'asha' or None."
                )
        if refusal:
            raise UserError(refusal)

    def _refusal(self, trial: Conf, idle: set[str]) -> str:
        """Why a conf with those unread bindings is refused, unless another choice comes to read them."""
        for key in filter(idle.__contains__, self.space):
            return f"Sweep.space names {key!r}, which nothing in this conf reads. Check its scope."
        try:
            checking.refuse_unused([each for each in bindings_of(trial) if each.key in idle], bindings_of(trial))
        except UserError as error:
            return str(error)
        return ""

    def _choices(self, key: str) -> list[Any]:
        dimensions = self.whole_space.dimensions[key], self.first_space.dimensions[key]
        return [choice for each in dimensions if isinstance(each, list) for choice in each]


def _as_stored(key: str, value: Any) -> Any:
    return redacted_settings({key: value})[key]


def trials_that_fit(wanted: Mapping[str, float], node: Mapping[str, float]) -> float:
    """How many trials, each of which reserves ``wanted``, run at once on a node with those resources."""
    fits = [math.inf]
    for kind in filter(wanted.get, wanted):
        # Ray counts in ten-thousandths, and a share of one GPU does not reach over into the next.
        each, total = max(round(wanted[kind] * 10_000), 1), node.get(kind, 0)
        fits.append(total * (10_000 // each) if kind == "GPU" and each < 10_000 else total * 10_000 // each)
    return min(fits)


def share_of_gpus(sweep: Sweep, device: str, resources: Mapping[str, float]) -> float:
    """Unless the sweep names a share, the trials that the cores have room for are spread evenly over the GPUs."""
    if sweep.gpus_per_trial:
        return sweep.gpus_per_trial
    if not (resources.get("GPU") and device.startswith(("auto", "cuda"))):
        return 0.0
    at_once = resources.get("CPU", 1) // sweep.cpus_per_trial if sweep.cpus_per_trial else 1
    # Ray counts in ten-thousandths.
    return 10_000 // max(1, math.ceil(at_once / resources["GPU"])) / 10_000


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

    def distribution(each: _Span | list[Any]) -> Any:
        if isinstance(each, list):
            return optuna.distributions.CategoricalDistribution(range(len(each)))
        if each.kind == "int":
            return optuna.distributions.IntDistribution(int(each.low), int(each.high))
        return optuna.distributions.FloatDistribution(each.low, each.high, log=each.kind == "loguniform")

    distributions = {key: distribution(each) for key, each in dimensions.items()}
    sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=_RANDOM_TRIALS_BEFORE_OPTUNA)
    study = optuna.create_study(sampler=sampler, direction=f"{sweep.mode}imize")
    choices = {key: each for key, each in dimensions.items() if isinstance(each, list)}
    worst = -np.inf if sweep.mode == "max" else np.inf
    for setting, score in history:
        params = setting | {key: each.index(setting[key]) for key, each in choices.items()}
        value = worst if score is None else score
        study.add_trial(optuna.trial.create_trial(params=params, distributions=distributions, value=value))
    params = study.ask(distributions).params
    spans = {key: each.nearest(params[key]) for key, each in dimensions.items() if isinstance(each, _Span)}
    return {key: spans[key] if key in spans else choices[key][params[key]] for key in dimensions}
