import json
import logging
import shutil
import warnings
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import alf_lite
from alf_lite import UserError, diagnose
from alf_lite.bin import diagnose as diagnose_command
from tests.building import quickly
from tests.run_folders import written_run

VITALS = {
    **{"kl": 0.01, "clip_fraction": 0.1, "entropy": 0.5, "exploration": 0.3, "dormant_units": 0.1, "gamma": 0.99},
    **{"learning_rate": 1e-3, "weight_change": 0.2, "predicted_return": 5, "realized_return": 6, "largest_reward": 0.1},
}
TASK = {
    **{"action_effect": 30, "history_gain": 0.1, "has_memory": 0, "terminates_at": 0, "observes_constants": 1},
    **{"reward_unexplained": 0.1, "reward_hidden": 0.05, "early_reward_ratio": 1},
}
SETTINGS = {
    **{"TrainerConfig_algorithm_ctor": "@Mine", "TrainerConfig_num_env_steps": 40_000, "Adam_lr": 1e-3},
    **{"Base_gamma": 0.99, "Mine_gamma": 0.99, "RewardNormalizer_gamma": 0.99, "Mine_epsilon": 0.0},
}


def run_with(count=4, settings=None, policy="", first=range(5), **changes):
    """Unless that is changed, its first episodes return 0 to 4, its return is then 20, and its signs are sound."""
    signs = {f"vitals/{policy}{key}": changes.pop(key, each) for key, each in (VITALS | {"temperature": None}).items()}
    signs |= {f"task/{key}": changes.pop(key, each) for key, each in (TASK | {"horizon_coverage": None}).items()}
    line = {"return": changes.pop("earns", 20), "return_std": 3, "episode_length": 200} | signs | changes
    lines = [{key: each[n] if isinstance(each, tuple) else each for key, each in line.items()} for n in range(count)]
    folder = written_run("run", lines, **SETTINGS | (settings or {}))
    (folder / "episodes.csv").write_text("env_steps,env_id,return,length\n" + "".join(f"1,0,{n},1\n" for n in first))
    return folder


@pytest.mark.parametrize(
    ("signs", "kind", "params"),
    [
        ({"kl": 2}, "steps_too_large", {"Adam.lr": 3e-4}),
        (
            {"learning_rate": 0.1, "weight_change": 8, "dormant_units": 0.9, "exploration": 0, "earns": 1},
            "steps_too_large",
            {"Adam.lr": 5e-4},
        ),
        ({"kl": 2, "earns": 0, "return_std": 0}, "steps_too_large", {"Adam.lr": 3e-4}),  # It did have rewards.
        ({"kl": 1e-5, "learning_rate": 1e-6}, "steps_too_small", {"Adam.lr": 5e-4}),
        ({"kl": None, "clip_fraction": None, "weight_change": 0.01}, "steps_too_small", {"Adam.lr": 0.01}),
        ({"earns": 0, "return_std": 0, "kl": 0, "weight_change": 0, "first": [0] * 5}, "no_reward", {}),
        ({"earns": None, "return_std": None, "largest_reward": 0}, "no_reward", {}),
        ({"exploration": 0.001, "earns": 2}, "exploration_collapsed", {"Mine.epsilon": 0.1}),
        ({"exploration": 0.001, "earns": (10, 50, 9, 9)}, "exploration_collapsed", {"Mine.epsilon": 0.1}),
        ({"predicted_return": -900, "gamma": 1}, "value_diverged", {"Mine.gamma": 0.99}),
        ({"predicted_return": 40}, "value_diverged", {"Adam.lr": 3e-4}),
        ({"action_effect": 3, "earns": 2}, "actions_have_no_effect", {}),
        ({"reward_hidden": 0.6}, "reward_unpredictable", {}),
        ({"reward_unexplained": 1, "earns": 2, "action_effect": 3}, "reward_unpredictable", {}),
        ({"reward_hidden": 0.05, "observes_constants": 0}, "reward_unpredictable", {}),
        ({"exploration": 0.001, "earns": 5}, "exploration_collapsed", {"Mine.epsilon": 0.1}),
        ({"predicted_return": 900, "realized_return": 800, "gamma": 1}, "value_diverged", {"Mine.gamma": 0.99}),
        ({"terminates_at": 200}, "time_limit_as_termination", {}),
        ({"gamma": 0.5, "horizon_coverage": 0.02, "predicted_return": 0.2}, "horizon_too_short", {"Mine.gamma": 0.99}),
        ({"early_reward_ratio": 9}, "horizon_too_short", {"Mine.gamma": 0.999}),
    ],
)
def test_each_fault_is_found_alone_with_the_setting_to_change(signs, kind, params):
    (finding,) = diagnose(run_with(**signs))
    assert (finding.kind, finding.params) == (kind, pytest.approx(params, rel=0.4))
    assert all(key in finding.remedy for key in params) and finding.remedy and "nan" not in str(finding).split()


@pytest.mark.parametrize(
    "signs",
    [
        {},
        {"kl": (2, 0.01, 0.01, 0.01)},  # Once is not enough.
        {"kl": 2, "replay_ratio": 32},
        {"weight_change": 8, "dormant_units": 0.6},  # A long run at a usual rate.
        {"kl": 1e-5, "count": 3, "settings": {"TrainerConfig_num_env_steps": 10**6}},  # It is too early to tell.
        {"kl": 1e-5, "settings": {"TrainerConfig_init_from": "other"}},
        {  # A copy of a controller succeeds from its first episode on.
            **{"earns": 1, "return_std": 0, "first": [1] * 5, "exploration": 0.015},
            "settings": {"TrainerConfig_demonstration_updates": 3000, "Mine_epsilon": 0.1},
        },
        {"return_std": 0, "exploration": 0, "kl": 1e-5},  # It is solved.
        {"predicted_return": 40, "temperature": 1},
        {"predicted_return": (5, 900, 5, 5)},
        {"action_effect": 3},
        {"exploration": (0.3, 0.01, 0.01, 0.01), "earns": 5},
        {"predicted_return": 90, "realized_return": 80, "gamma": 0.999},
        {"action_effect": 3, "earns": 2, "history_gain": 0.9, "has_memory": 1},
        {"history_gain": (0.1, 0.1, 0.6, 0.6), "reward_hidden": (0, 0, 0.4, 0.4)},
        {"reward_unexplained": 1},
        {"terminates_at": (0, 0, 80, 90)},
        {"gamma": 0.9, "horizon_coverage": 0.3, "predicted_return": 1},
    ],
)
def test_what_is_not_sure_or_does_no_harm_is_no_finding(signs):
    assert diagnose(run_with(**signs)) == []


_VALUES = st.sampled_from([None, 0, 1e-6, 0.02, 0.5, 1, 9, -3e38])
_NAMES = st.sampled_from([*VITALS, *TASK, "earns", "return_std", "episode_length", "horizon_coverage", "temperature"])


@settings(max_examples=150, phases=[Phase.generate], suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.dictionaries(_NAMES, _VALUES | st.tuples(*[_VALUES] * 4), min_size=8), st.integers(1, 4))
def test_no_signs_make_a_diagnosis_fail_since_that_would_end_training(signs, count):
    shutil.rmtree("run", ignore_errors=True)
    with warnings.catch_warnings(action="error"):
        assert all(each.evidence and each.remedy for each in diagnose(run_with(count, **signs)))


def test_the_remedy_for_a_lack_of_memory_trains():
    stages = {"TrainerConfig_data_transformer_ctor": ["@ObservationNormalizer"]}
    (finding,) = diagnose(run_with(history_gain=0.9, reward_hidden=0.9, settings=stages))
    assert finding.kind == "needs_memory" and "= [@ObservationNormalizer, @FrameStacker]" in finding.remedy
    assert quickly(env="CartPole-v1", root_dir="again", params=finding.params).algorithm.observation_spec.shape == (16,)


def test_lines_from_before_a_change_of_settings_do_not_count():
    folder = run_with(kl=(2, 2, 2, 0.01))
    assert diagnose(folder)
    (folder / "config-until-3.gin").touch()
    assert diagnose(folder) == []


def test_a_finding_names_the_policy_of_a_game(capsys):
    run_with(policy="hunters/", kl=2)
    assert diagnose_command.main(["run"]) == 0
    assert capsys.readouterr().out.startswith("run: steps_too_large: This is about the policy hunters.")


def test_a_run_without_vital_signs_is_not_called_healthy(capsys):
    with pytest.raises(UserError, match="no vital signs"):
        diagnose(folder := written_run("old", [{"return": 1}]))
    assert diagnose_command.main([str(folder)]) == 0 and "no vital signs" in capsys.readouterr().out


def test_training_prints_a_finding_once_even_across_a_resume(caplog):
    class Stop(alf_lite.Callback):
        def on_iteration(self, trainer):
            if caplog.text and trainer.progress() < 0.8 and not Path("stopped").exists():
                Path("stopped").touch()
                trainer.stop()

    options = {"num_iterations": 8, "summary_interval": 1, "unroll_length": 32, "params": {"Adam.lr": 0.1}}
    with caplog.at_level(logging.WARNING):
        for _ in range(2):
            quickly("ppo", "Pendulum-v1", callbacks=[Stop()], **options)
    assert Path("stopped").exists() and caplog.text.count("steps_too_large") == 1
    assert [each.kind for each in diagnose("run")] == ["steps_too_large"]


def test_the_results_page_has_the_table_of_the_kept_results():
    from benchmarks import diagnosis

    assert diagnosis.page_with_tables() == diagnosis.PAGE.read_text()
    assert json.loads(diagnosis.RESULTS.read_text()).keys() == {
        each.name for each in (*diagnosis.BROKEN, *diagnosis.HEALTHY)
    }
