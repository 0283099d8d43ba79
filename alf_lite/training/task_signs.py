"""What a stretch of raw steps shows of the task itself, by small regressions that know nothing of the algorithm."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from alf_lite.ops.returns import discounted_sums

_FEWEST, _MOST = 1500, 3072
_FEWEST_EPISODES, _FEWEST_REWARDS = 12, 96
_HINGES, _PRODUCTS, _FOLDS, _RIDGE = 48, 96, 3, 10.0
_LAGS, _WIDEST = 4, 3.5
# A horizon of up to so many steps is compared with one that is five times as long.
_SHORT_HORIZON = 25

Array = np.ndarray
_Signs = Iterator[tuple[str, Any]]


class Steps(NamedTuple):
    """``[T, B, n]`` observations and actions as numbers; the rest is ``[T, B]``."""

    observation: Array
    action: Array
    reward: Array
    is_first: Array
    is_last: Array
    is_terminal: Array


class _Transitions:
    """A sample of the steps. Each environment's steps lie end to end, so a step's successor is at the next index."""

    def __init__(self, steps: Steps, generator: np.random.Generator) -> None:
        is_last = steps.is_last.copy()
        is_last[-1] = True
        self.all = Steps(*(each.swapaxes(0, 1).reshape(-1, *each.shape[2:]) for each in steps))
        self.ends = is_last.T.flatten()
        self.episode = np.cumsum(self.ends) - self.ends
        self.start = np.flatnonzero(np.concatenate([[True], self.ends[:-1]]))[self.episode]
        self.age, self.has_start = np.arange(len(self.ends)) - self.start, self.all.is_first[self.start]
        self.taken = generator.permutation(np.flatnonzero(~self.ends))

    def earlier(self, values: Array, rows: Array, lag: int) -> Array:
        """The values so many steps before, or at the episode's start."""
        return values[np.maximum(rows - lag, self.start[rows])]


def task_signs(steps: Steps, gamma: float | None, has_memory: bool) -> _Signs:
    """Nothing, if there are too few steps. docs/diagnosing.md defines each sign."""
    data = _Transitions(steps, generator := np.random.default_rng(0))
    if len(data.taken) < _FEWEST:
        return
    rows, reward = data.taken[:_MOST], data.all.reward
    observed, acted, blocks = _features_of(data, rows, generator)
    is_terminal, earned = data.all.is_terminal[rows + 1], reward[rows + 1]
    is_dense = np.mean(earned == np.median(earned)) < 0.5
    own = np.where(is_terminal, np.median(earned), earned) if is_dense else earned  # A final reward would drown others.
    changes = _standardized(data.all.observation[rows + 1] - data.all.observation[rows])
    outcomes = np.concatenate([_standardized(np.stack([own, is_terminal], 1), False), changes], 1)
    # Few episodes are held out in pieces. That suits all but the reward, which may depend on a hidden constant.
    has_episodes = len(np.unique(data.episode[rows])) >= _FEWEST_EPISODES
    model = _Regression(blocks, (data.episode[rows] + (0 if has_episodes else data.age[rows] // 100)) % _FOLDS)

    parts = acted, _earlier_actions(data, rows), outcomes
    edges = np.cumsum([each.shape[1] for each in parts[:2]])
    noise, earlier_noise, surprise = np.split(model.residuals(np.hstack(parts), "now"), edges, 1)
    causes = np.hstack([noise, (noise[:, :, None] * observed[:, None]).reshape(len(noise), -1)])
    yield "action_effect", _largest_z(np.hstack([causes, earlier_noise]), surprise)
    rare = {} if is_dense else _rare_rewards_signs(data, generator)
    yield "history_gain", max(_history_gain(model, outcomes), rare.pop("history_gain", 0))
    yield from rare.items()
    yield "has_memory", has_memory
    judged = _standardized(np.stack([_without_costs(own, acted), is_terminal], 1), False)
    unexplained = model.residuals(judged, "now", "action", "next")
    yield from _time_limit(data, np.square(unexplained[:, 1]).mean())
    if is_dense and has_episodes:
        yield "observes_constants", any(_shared_within(each, data.episode[rows]) > 0.9 for each in observed.T)
        yield "reward_unexplained", min(np.square(unexplained[:, 0]).mean(), 1)
        yield "reward_hidden", _shared_within(unexplained[:, 0].clip(-2, 2), data.episode[rows])
    if gamma is not None and gamma < 1:
        yield from _front_loading(data, 1 / (1 - gamma))
        if 1 / (1 - gamma) <= _SHORT_HORIZON + 1e-3:
            yield from _horizon_coverage(data, rows, gamma, model, causes)


class _Regression:
    """Ridge regression on any of the named blocks of features. Each fold is predicted from the others."""

    def __init__(self, blocks: dict[str, Array], folds: Array) -> None:
        edges = np.cumsum([1, *(each.shape[1] for each in blocks.values())])
        self._columns = {name: np.arange(*edges[index : index + 2]) for index, name in enumerate(blocks)}
        features = torch.from_numpy(np.concatenate([np.full((len(folds), 1), 10, np.float32), *blocks.values()], 1))
        self._rows = [np.flatnonzero(folds == fold) for fold in range(_FOLDS)]
        self._features = [features[rows] for rows in self._rows]
        self._grams = [each.T @ each for each in self._features]

    def residuals(self, targets: Array, *names: str) -> Array:
        columns = torch.from_numpy(np.concatenate([[0], *(self._columns[name] for name in names)]))
        parts = [each.index_select(1, columns) for each in self._features]
        grams = [each.index_select(0, columns).index_select(1, columns).double() for each in self._grams]
        moments = [
            (each.T @ torch.from_numpy(targets[rows])).double() for each, rows in zip(parts, self._rows, strict=True)
        ]
        total, moment = sum(grams) + _RIDGE * torch.eye(len(columns)), sum(moments)
        residuals = targets.copy()
        for rows, part, own_gram, own_moment in zip(self._rows, parts, grams, moments, strict=True):
            weights = torch.cholesky_solve(moment - own_moment, torch.linalg.cholesky_ex(total - own_gram)[0])
            fitted = (part @ weights.float()).nan_to_num().numpy()
            residuals[rows] -= fitted.clip(targets.min(0), targets.max(0))
        return residuals


def _features_of(
    data: _Transitions, rows: Array, generator: np.random.Generator
) -> tuple[Array, Array, dict[str, Array]]:
    """The observation, the action, and blocks of features: of those, of the next observation and of earlier steps."""
    observation, action = data.all.observation, data.all.action
    observed, acted = _standardized(observation[rows]), _standardized(action[rows])
    change = _standardized(observation[rows + 1] - observation[rows])
    earlier = [data.earlier(observation, rows, lag) - observation[rows] for lag in range(1, _LAGS + 1)]
    past = _standardized(np.concatenate([*earlier, observation[data.start[rows]] * data.has_start[rows, None]], 1))
    now, products = _curves(observed, generator), functools.partial(_products, generator)
    blocks = {
        "now": [now],
        "action": [
            acted,
            _standardized(np.square(acted)),
            products(acted, observed),
            products(acted, now)[:, :_HINGES],
        ],
        "next": [change, _standardized(np.abs(change)), products(change, np.sign(observed))],
        "past": [past, _earlier_actions(data, rows), products(acted, past)],
    }
    return observed, acted, {name: np.concatenate(each, 1) for name, each in blocks.items()}


def _curves(values: Array, generator: np.random.Generator) -> Array:
    """The values, their sizes, hinges along random directions, and products."""
    directions = generator.standard_normal((values.shape[1], _HINGES), np.float32)
    hinges = np.maximum(_standardized(values @ directions, False) + generator.standard_normal(_HINGES, np.float32), 0)
    parts = values, _standardized(np.abs(values)), _standardized(hinges), _products(generator, values, values)
    return np.concatenate(parts, 1)


def _products(generator: np.random.Generator, left: Array, right: Array) -> Array:
    """Of a column of each: all of them, or a sample."""
    pairs = generator.permutation(left.shape[1] * right.shape[1])[:_PRODUCTS]
    first, second = np.unravel_index(pairs, (max(left.shape[1], 1), max(right.shape[1], 1)))
    return _standardized(left[:, first] * right[:, second])


def _standardized(values: Array, drops_constants: bool = True) -> Array:
    """Each column with a variance of 1, after its outliers have been pulled in. A constant one is dropped, or 0."""
    values = values.astype(np.float32) - values[0]
    if drops_constants:
        values = values[:, values.any(0)]
    for is_second in (False, True):
        values -= values.mean(0)
        values /= np.maximum(np.sqrt(np.einsum("ij,ij->j", values, values) / len(values)), 1e-30)
        if not is_second:
            values.clip(-_WIDEST, _WIDEST, out=values)
    return values


def _earlier_actions(data: _Transitions, rows: Array) -> Array:
    lags = range(1, _LAGS)
    return _standardized(
        np.hstack([data.earlier(data.all.action, rows, lag) * (data.age[rows, None] >= lag) for lag in lags])
    )


def _largest_z(causes: Array, effects: Array) -> float:
    """The largest z-score of the sum of a cause times an effect. Both are what the observation does not predict."""
    spread = np.sqrt(np.square(causes).T @ np.square(effects))
    return float(np.max(np.abs(causes.T @ effects) / np.maximum(spread, 1e-6), initial=0))


def _without_costs(earned: Array, acted: Array) -> Array:
    """The action's own cost could drown the part of the reward that depends on the state."""
    costs = np.hstack([np.ones_like(earned)[:, None], np.square(acted), acted])
    net = earned - costs @ np.linalg.lstsq(costs, earned)[0]
    return net if net.std() > 0.01 * earned.std() else earned


def _rare_rewards_signs(data: _Transitions, generator: np.random.Generator) -> dict[str, float]:
    """Of the few steps that are paid, if their rewards differ. History may matter only there, as for a cue."""
    earned = data.all.reward[data.taken + 1]
    rows = data.taken[earned != np.median(earned)][: _MOST // 3]
    if len(rows) < _FEWEST_REWARDS or not (target := _standardized(data.all.reward[rows + 1, None])).size:
        return {}
    model = _Regression(_features_of(data, rows, generator)[2], data.episode[rows] % _FOLDS)
    unexplained = min(np.square(model.residuals(target, "now", "action", "next")).mean(), 1)
    # Where transitions repeat exactly, their rewards tell more than a regression can.
    seen = np.hstack([data.all.observation[rows], data.all.action[rows], data.all.observation[rows + 1]])
    kinds = np.unique(seen, axis=0, return_inverse=True)[1].ravel()
    if (repeats := len(rows) - kinds.max() - 1) >= _FEWEST_REWARDS:
        means = np.bincount(kinds, target[:, 0]) / np.bincount(kinds)
        unexplained = min(unexplained, np.square(target[:, 0] - means[kinds]).sum() / repeats)
    return {"history_gain": _history_gain(model, target), "reward_unexplained": unexplained}


def _history_gain(model: _Regression, outcomes: Array) -> float:
    """The share of the variance that the earlier steps explain, and the present one does not.

    It is that of the first outcome, the reward, or else what a quarter of the observed numbers reach. A few of those
    may only be too intricate for the regression, as the place of a robot's hand is.
    """
    without, with_past = (
        np.square(model.residuals(outcomes, "now", "action", *more)).mean(0) for more in ((), ("past",))
    )
    gains = without.clip(max=1) - with_past
    return float(max(gains[0], np.quantile(gains[2:], 0.75, method="higher") if len(gains) > 2 else 0))


def _shared_within(residuals: Array, episodes: Array) -> float:
    """The mean product of two residuals of one episode: the variance of what stays the same throughout it."""
    counts, sums, squares = (np.bincount(episodes, weights) for weights in (None, residuals, np.square(residuals)))
    return float(((np.square(sums) - squares) / np.maximum(counts - 1, 1)).sum() / max(counts[counts > 1].sum(), 1))


def _time_limit(data: _Transitions, unexplained: float) -> _Signs:
    """The greatest length, if many episodes terminate exactly there and the observation does not foretell it."""
    ends = np.flatnonzero(data.all.is_last & data.has_start & (data.age > 0))
    if len(ends) < _FEWEST_EPISODES // 2:
        return
    longest, known = data.age[ends].max(), data.taken[data.has_start[data.taken]][:_MOST]
    at_the_limit = ends[data.age[ends] == longest]
    is_limit = (
        len(at_the_limit) >= max(5, len(ends) / 10) and longest >= 10 and data.all.is_terminal[at_the_limit].all()
    )
    clocks = _standardized(data.all.observation[known]).T @ _standardized(data.age[known, None], False) / len(known)
    is_seen = unexplained < 0.5 or np.abs(clocks).max(initial=0) > 0.995
    yield "terminates_at", longest if is_limit and not is_seen else 0


def _front_loading(data: _Transitions, horizon: float) -> _Signs:
    """In long episodes that only time ends: the mean reward within the horizon, over that of whole episodes."""
    ends = np.flatnonzero(data.all.is_last & data.has_start & (data.age > 5 * horizon))
    if len(ends) >= _FEWEST_EPISODES // 2 and not data.all.is_terminal.any():
        is_counted = np.isin(data.episode, data.episode[ends]) & (data.age > 0)
        early, mean = (data.all.reward[each].mean() for each in (is_counted & (data.age <= horizon), is_counted))
        yield "early_reward_ratio", early / mean if mean > 0 else 0


def _horizon_coverage(data: _Transitions, rows: Array, gamma: float, model: _Regression, causes: Array) -> _Signs:
    """The share of an action's effect on the return over a longer horizon that the run's own horizon sees.

    Both values are fitted to real returns. An action's effect is what its noise explains of the one-step target.
    """
    following = rows + 1
    ahead = _Regression(
        {"now": _curves(_standardized(data.all.observation[following]), np.random.default_rng(0))},
        data.episode[rows] % _FOLDS,
    )
    discounts = np.array([gamma, 1 - min((1 - gamma) / 5, 1 / _SHORT_HORIZON)], np.float32)
    # What an episode would have earned after it was cut off is taken to be the mean.
    reward, is_cut = np.append(data.all.reward[1:], 0), data.ends & ~data.all.is_terminal
    rest = reward[~data.ends].mean() / (1 - discounts) * is_cut[:, None]
    terms = np.where(data.ends[:, None], rest, reward[:, None]).astype(np.float32)
    to_go = discounted_sums(torch.from_numpy(terms), torch.from_numpy(discounts * ~data.ends[:, None])).numpy()[
        following
    ]
    targets = (
        reward[rows, None]
        + discounts * (to_go - ahead.residuals(to_go, "now")) * ~data.all.is_terminal[following, None]
    )
    short, long = (causes @ np.linalg.lstsq(causes, model.residuals(targets.astype(np.float32), "now"))[0]).T
    if long.any():
        yield "horizon_coverage", short @ long / (long @ long)
