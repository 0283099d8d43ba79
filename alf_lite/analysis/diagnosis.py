"""``diagnose``: rules that read a run's vital signs, and say why it does not learn."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from alf_lite.analysis.history import History, histories_in
from alf_lite.analysis.runs import RunLog
from alf_lite.config import reading
from alf_lite.config.trainer_config import saved_run_at
from alf_lite.errors import UserError

NO_VITALS = "there are no vital signs to go by, since it has logged no update with them."
# Only so far into a run is it known that something will not happen.
_HALF, _MANY_STEPS, _FEWEST_LINES, _FEWEST_STEPS = 0.5, 500_000, 3, 4000
_UNDISCOUNTED = 0.99995
#: The kinds that a finding explains, and which are therefore left out beside it.
_EXPLAINS = {
    "steps_too_large": ("exploration_collapsed", "value_diverged", "actions_have_no_effect", "horizon_too_short"),
    "no_reward": ("steps_too_small", "horizon_too_short"),
    "needs_memory": ("reward_unpredictable", "horizon_too_short"),
    "reward_unpredictable": ("steps_too_small", "horizon_too_short", "actions_have_no_effect"),
    "actions_have_no_effect": ("steps_too_small", "horizon_too_short", "exploration_collapsed"),
    "exploration_collapsed": ("steps_too_small", "actions_have_no_effect"),
}


@dataclasses.dataclass(frozen=True)
class Finding:
    """A reason why a run does not learn.

    Args:
        kind: a fixed name, such as ``"steps_too_large"``.
        evidence, remedy: sentences that say what was measured, and what to change.
        params: the remedy as ``train``'s ``params``. It is empty where the environment must change.
    """

    kind: str
    evidence: str
    remedy: str
    params: dict[str, Any] = dataclasses.field(default_factory=dict, hash=False)

    def __str__(self) -> str:
        return f"{self.kind}: {self.evidence} {self.remedy}"


def diagnose(root_dir: str | os.PathLike[str]) -> list[Finding]:
    """What a run's logs show to be wrong, with causes before their effects. The run may still be training.

    Args:
        root_dir: the run folder.
    """
    if not (run := RunLog(saved_run_at(root_dir))).has_vitals:
        raise UserError(f"for {root_dir}, {NO_VITALS}")
    return findings_in(run)


def findings_in(run: RunLog) -> list[Finding]:
    findings = []
    for history in histories_in(run):
        found = {rule.__name__.lstrip("_"): result for rule in _RULES if (result := rule(history))}
        explained = {each for kind in found for each in _EXPLAINS.get(kind, ())}
        for kind, (evidence, advice, params) in found.items():
            bindings = " and ".join(f"{key} = {reading.written(value)}" for key, value in params.items())
            whose, remedy = (
                f"This is about the policy {history.policy}. " * bool(history.policy),
                f"Set {bindings}. " * bool(params) + advice,
            )
            findings += [Finding(kind, whose + evidence, remedy.strip(), params)] * (kind not in explained)
    return findings


#: The evidence, the advice, and the settings.
_Found = tuple[str, str, dict[str, Any]] | None


def _steps_too_large(run: History) -> _Found:
    kl, rate, change = run["vitals/kl"], run.highest("vitals/learning_rate"), run.highest("vitals/weight_change")
    jumps, dormant, exploration = kl[kl > 0.25], run.latest("vitals/dormant_units"), run.latest("vitals/exploration")
    # With replay or a dataset, a policy may jump without harm. A very narrow one has a large KL at any step.
    is_jumping = (
        len(jumps) >= max(2, len(kl) / 2)
        and not len(run["replay_ratio"])
        and run["env_steps"].max() > 0
        and (change > 0.5 or exploration.min() > 0.05)
    )
    is_wrecked = rate >= 3e-3 and change > 3 and (len(jumps) >= 2 or dormant.min() > 0.45 or exploration.max() < 0.02)
    if not (is_jumping or is_wrecked):
        return None
    signs = [f"the weights have moved by {change:.2g} times their first size"] * (change > 0.5)
    signs += [
        f"an iteration moves the policy by a KL of {np.median(jumps):.2g}, where 0.01 is usual" for _ in jumps[:1]
    ]
    signs += [f"{dormant[-1]:.0%} of the hidden units are dormant"] * bool(dormant[-1] > 0.3)
    return f"At a learning rate of {rate:.2g}, {'; '.join(signs)}.", *_new_rate(run, min(5e-4, rate / 4), "Lower")


def _steps_too_small(run: History) -> _Found:
    whole = History(run.run, run.policy, is_whole=True)  # A run that has learned may rightly go on in small steps.
    kl, change, exploration = (
        whole.highest("vitals/kl"),
        whole.highest("vitals/weight_change"),
        run["vitals/exploration"],
    )
    is_still = (change < 0.05 and not kl >= 1e-3) or (kl < 5e-4 and len(run["vitals/clip_fraction"]) > 0)
    has_settled = len(run["vitals/entropy"]) and len(exploration) and exploration[-1] < 0.1
    if not (is_still and _is_late(run)) or has_settled or run.began_trained or np.isnan(change):
        return None
    rate, clip_range = run.highest("vitals/learning_rate"), run.setting("importance_ratio_clipping")
    evidence = f"At a learning rate of {rate:.2g}, the weights have moved by only {change:.1%} of their first size"
    evidence += f", and no iteration has moved the policy by a KL of more than {kl:.1g}." if kl >= 0 else "."
    if isinstance(clip_range, float) and clip_range < 0.05:
        return evidence, "", _bound(run, importance_ratio_clipping=0.2)
    return evidence, *_new_rate(run, max(5e-4, 10 * rate), "Raise")


def _no_reward(run: History) -> _Found:
    returns, spreads = run["return"], run["return_std"]
    if len(returns) and len(spreads) == len(returns):
        is_flat = (spreads == 0) & (returns == returns.min())
        if not (is_flat.mean() >= 0.9 and is_flat[-1] and run.began_as_it_is and _is_late(run)):
            return None
        evidence = f"{'Every' if is_flat.all() else 'Nearly every'} episode has returned {returns[-1]:g}"
    elif run.highest("vitals/largest_reward") == 0 and _is_late(run):
        evidence = "Every reward that was looked at has been 0"
    else:
        return None
    explores = "" if run.name_of("novelty") else " The default agent, which train uses with no conf, seeks new states."
    advice = (
        f"Check that the reward is ever paid. Pay for progress too, or start some episodes near the goal.{explores}"
    )
    return f"{evidence}, in {run.run['env_steps'][-1]:,.0f} steps, so nothing tells good actions from bad.", advice, {}


def _exploration_collapsed(run: History) -> _Found:
    exploration = run["vitals/exploration"]
    recent = run.latest("vitals/exploration", max(_FEWEST_LINES, len(exploration) // 2))
    if not (recent.max() < 0.025 and (run.progress >= _HALF / 2 or _is_late(run))):
        return None
    usual = {"epsilon": 0.1, "exploration_noise": 0.1, "init_std": 0.5, "entropy_regularization": 0.01}
    low = {
        name: value
        for name, value in usual.items()
        if type(own := run.setting(name)) in (int, float) and own < value / 2
    }
    # A policy that has narrowed by itself may have solved its task. One that was set so has never looked around.
    was_set = exploration.max() < 0.025 and low.keys() - {"entropy_regularization"}
    if not (run.has_gained_less_than(3) if was_set else run.is_stuck):
        return None
    evidence = f"Actions depart from the likeliest by only {recent.mean():.1%}, "
    evidence += f"while the return is stuck at {run['return'][-1]:.4g}."
    return (
        evidence,
        "" if low else "Raise the entropy's weight or target, or the exploration noise.",
        _bound(run, **low),
    )


def _value_diverged(run: History) -> _Found:
    predicted, reward, gamma = (
        run.latest("vitals/predicted_return"),
        run.highest("vitals/largest_reward"),
        run.highest("vitals/gamma"),
    )
    horizon = 1 / max(1 - gamma, 1e-9)
    # Where episodes are cut off, a value may exceed what one of them earns, but then so does the realised return.
    # With no discount, both grow without end.
    realized = np.abs(run["vitals/realized_return"]).max(initial=0) * (gamma <= _UNDISCOUNTED)
    earned = np.fmax(reward * run.highest("episode_length"), realized)
    entropy = np.nan_to_num(run.highest("vitals/temperature")) * np.abs(run["vitals/entropy"]).max(initial=1)
    most = min(reward * horizon, earned if len(run["episode_length"]) else np.inf) + entropy * min(horizon, 1000)
    if not (reward > 0 and np.abs(predicted).min() > 3 * most and np.abs(predicted).min() > 1):
        return None
    period, tau = (run.setting(f"target_update_{name}") for name in ("period", "tau"))
    fixes: dict[str, Any] = {"gamma": 0.99} if gamma > _UNDISCOUNTED else {}
    if isinstance(tau, int | float) and tau / (period := period if isinstance(period, int) else 1) > 0.05:
        fixes["target_update_tau"] = round(0.01 * period, 6)
    fixes |= {"double": True} if run.setting("double") is False else {}
    realized = run.latest("vitals/realized_return", 1)[0]
    evidence = f"The values predict a return of {predicted[-1]:.3g}, where {realized:.3g} follows "
    evidence += f"and the rewards allow about {most:.3g}."
    return evidence, *(
        ("", _bound(run, **fixes)) if fixes else _new_rate(run, run.highest("vitals/learning_rate") / 3, "Lower")
    )


def _actions_have_no_effect(run: History) -> _Found:
    effects = run["task/action_effect"]
    is_unseen = run.looks("action_effect").max() < 12 and effects.min() < 5.5 and effects.max() < 12
    if not (is_unseen and run["task/history_gain"].max() < 0.3 and run.is_stuck):
        return None
    evidence = (
        f"Neither the reward nor the next observation follows the action more than by chance (z = {effects.min():.1f})."
    )
    return (
        evidence,
        "Check that the environment's step applies the action, and that its scale suits the action space.",
        {},
    )


def _reward_unpredictable(run: History) -> _Found:
    hidden, unexplained = run.looks("reward_hidden"), run.looks("reward_unexplained")
    # A regression's own error also stays through an episode, where it is about an observed constant, such as a goal.
    least = 0.3 if run.highest("task/observes_constants") else max(0.03, unexplained.max() / 4)
    if (
        hidden.min() > least
        and np.median(run["task/reward_hidden"]) > least
        and not run.latest("task/has_memory", 1)[0]
    ):
        evidence = (
            f"Something that is not observed, and stays fixed through an episode, causes {min(hidden[-1], 1):.0%} "
        )
        evidence += "of the variance of the reward, apart from the action's cost."
        return evidence, "Add it to the observation. It may be a goal, or a parameter that reset draws.", {}
    if unexplained.min() > 0.9 and run.looks("history_gain").max() < 0.3 and run.is_stuck and _is_late(run):
        evidence = f"The observations and the action explain only {1 - unexplained[-1]:.0%} of the reward's variance."
        return evidence, "Add what the reward depends on to the observation, or take the noise out of the reward.", {}
    return None


def _needs_memory(run: History) -> _Found:
    gain = run.looks("history_gain")
    if not (gain.min() > 0.5 and np.median(run["task/history_gain"]) > 0.5) or run.latest("task/has_memory", 1)[0]:
        return None
    evidence = (
        f"Earlier steps explain {gain[-1]:.0%} of the variance of what happens next, beyond what the observation does."
    )
    advice = "Better still, add what is missing, such as a velocity, to the observation."
    if run.name_of("memory"):
        return evidence, advice, _bound(run, memory=True)
    stages = run.run.settings.get(key := "TrainerConfig.data_transformer_ctor") or []
    stages = [stages] if isinstance(stages, str) else stages
    advice += " For a cue more than three steps back, use a recurrent network or the default agent."
    if not all(isinstance(each, str) and each.startswith("@") for each in stages):
        return evidence, f"Add FrameStacker to {key}. {advice}", {}
    return evidence, advice, {key: [*map(reading.Reference, [*stages, "@FrameStacker"])]}


def _time_limit_as_termination(run: History) -> _Found:
    lengths = run.looks("terminates_at")
    if not lengths.min() == lengths.max() > 0 or run.latest("task/has_memory", 1)[0]:
        return None
    evidence = (
        f"Episodes that reach {lengths[-1]:.0f} steps terminate there, and nothing in the observation foretells that."
    )
    advice = (
        "Return truncated, and not terminated, at a time limit. If the limit is part of the task, observe the time."
    )
    return evidence, advice, {}


def _horizon_too_short(run: History) -> _Found:
    gamma, coverage, ratio = (
        run.latest("vitals/gamma", 1)[0],
        run.looks("horizon_coverage"),
        run.looks("early_reward_ratio"),
    )
    start = f"At a discount of {gamma:.5g}, the horizon is {1 / max(1 - gamma, 1e-9):.0f} steps"
    if coverage.max() < 0.1:
        evidence = f"{start}, and only {max(coverage[-1], 0):.0%} of an action's effect on the return falls within it."
        return evidence, *_new_discount(run, 0.99)
    if ratio.min() > 3 and run.setting("gamma") != "auto":
        evidence = f"{start}. Within it, an episode earns {ratio[-1]:.2g} times its mean reward, and little after that."
        return evidence, *_new_discount(run, round(float(1 - (1 - gamma) / 10), 6))
    return None


def _is_late(run: History) -> bool:
    steps = run.run["env_steps"][-1] or run.run["iteration"][-1]
    has_lines = len(run["vitals/learning_rate"]) >= _FEWEST_LINES and steps >= _FEWEST_STEPS
    return bool(has_lines and (run.progress >= _HALF or steps >= _MANY_STEPS))


def _new_rate(run: History, rate: float, verb: str) -> tuple[str, dict[str, Any]]:
    """An optimizer that Python code has made has no binding."""
    rate, names = float(f"{rate:.1g}"), run.names_of("lr")
    return "" if names else f"{verb} the learning rate to about {rate:g}.", dict.fromkeys(names, rate)


def _new_discount(run: History, gamma: float) -> tuple[str, dict[str, Any]]:
    return "" if run.name_of("gamma") else f"Raise the discount to {gamma:g}.", _bound(run, gamma=gamma)


def _bound(run: History, **values: Any) -> dict[str, Any]:
    return {name: value for parameter, value in values.items() if (name := run.name_of(parameter))}


_RULES: tuple[Callable[[History], _Found], ...] = (
    *(_actions_have_no_effect, _no_reward, _reward_unpredictable, _needs_memory, _time_limit_as_termination),
    *(_steps_too_large, _steps_too_small, _horizon_too_short, _exploration_collapsed, _value_diverged),
)
