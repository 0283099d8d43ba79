import contextlib
import functools
import itertools
import json
import os
from pathlib import Path

import numpy as np
import pytest

from alf_lite import UserError
from alf_lite.bin import play, train
from alf_lite.tuning import ArchitectureSearchEnv, DigitsEvaluator, MathEnv
from tests.building import SHORT
from tests.isolation import run_isolated

SPACE = {"a": [1, 2], "b": [10, 20, 30]}


def searched(choices, evaluator, **options):
    """The rewards of one episode, step by step, for an environment for each row of choices."""
    with contextlib.closing(ArchitectureSearchEnv(len(choices), SPACE, evaluator, **options)) as env:
        env.reset()
        return [env.step(step)[1].tolist() for step in np.array(choices).T]


def total(architecture):
    return sum(architecture.values())


def fragile(architecture):
    if architecture["b"] == 30:
        os._exit(3)
    return 1 / (architecture["b"] - 20)


def test_the_score_comes_at_the_last_step_or_in_parts_at_every_step():
    assert searched([[1, 2], [0, 1]], total) == [[0, 0], [32, 21]]
    assert searched([[1, 2], [0, 1]], total, reward_every_step=True) == [[12, 11], [20, 10]]


def test_an_architecture_is_evaluated_once_even_across_runs_and_the_best_are_written_out():
    calls = []
    for choices in ([[0, 0], [0, 0], [1, 2]], [[1, 2], [1, 0]]):
        searched(choices, lambda each: calls.append(each) or total(each), output_dir="out")
        with open("out/evaluations.jsonl", "a") as file:
            file.write('{"architecture": {"a"')
    assert list(map(total, calls)) == [11, 32, 12]
    best = json.loads(Path("out/best_architectures.json").read_text())
    assert [each["score"] for each in best] == [32, 12, 11] and best[0]["architecture"] == {"a": 2, "b": 30}


def test_the_cache_answers_only_for_the_evaluator_that_filled_it():
    def scaled(architecture, factor):
        return factor * total(architecture)

    for factor in (1, 2):
        assert searched([[0, 0]], functools.partial(scaled, factor=factor), output_dir="out")[-1] == [11 * factor]
    Path("out/evaluations.jsonl").write_text('{"architecture": {"a": 1, "b": 10}, "score": 5, "error": null}\n')
    assert searched([[0, 0]], total, output_dir="out")[-1] == [5]  # Earlier releases did not name the evaluator.


@pytest.mark.parametrize("name", ["evaluations.jsonl", "best_architectures.json"])
def test_a_users_file_is_left_alone(name):
    Path(name).write_text("precious")
    with pytest.raises(UserError, match="no search wrote"):
        searched([[0, 0]], total, output_dir=".")
    assert Path(name).read_text() == "precious"


@pytest.mark.slow
def test_a_search_in_a_worker_must_be_told_where_to_write(capsys):
    flags = ["--conf=ppo_math", "--root_dir=run", "--conf_param=create_environment.num_workers=1", *SHORT]
    assert train.main(flags) == 2 and "Set its output_dir" in capsys.readouterr().err
    assert train.main([*flags, "--conf_param=ArchitectureSearchEnv.output_dir='out'"]) == 0
    assert json.loads(Path("out/best_architectures.json").read_text())


def test_a_later_run_tries_a_failed_architecture_again():
    assert searched([[0, 0]], lambda each: 1 / 0, output_dir="out")[-1] == [0]
    assert searched([[0, 0]], total, output_dir="out")[-1] == [11]


def check_failures(**options):
    rewards = searched(
        [[0, 1], [0, 2], [0, 0]], fragile, failure_score=-5, num_evaluators=1, output_dir="out", **options
    )
    assert rewards[-1] == [-5, -5, -0.1]
    errors = [json.loads(line)["error"] for line in Path("out/evaluations.jsonl").read_text().splitlines()]
    assert "ZeroDivisionError" in errors[0] and "an evaluator" in errors[1] and errors[2] is None


def test_an_evaluation_that_raises_or_kills_its_worker_is_recorded_and_the_search_goes_on():
    check_failures()


@pytest.mark.slow
def test_evaluators_run_on_ray():
    run_isolated("python", "-c", "from tests.tuning.test_architecture_search import *; check_failures(on_ray=True)")


def test_a_node_refuses_an_operation_that_it_lacks():
    with pytest.raises(UserError, match="'a' has fewer operations"):
        searched([[2, 0]], total)


def test_the_math_function_has_its_one_optimum_where_it_says():
    vectors = np.array(list(itertools.product(range(5), repeat=3)))
    env = MathEnv(len(vectors), size=3)
    env.reset()
    scores = [env.step(step)[1] for step in vectors.T][-1]
    assert (vectors[scores >= 1] - 2).tolist() == [[2, -1, 0]] and scores.max() == 1
    assert scores[0] == pytest.approx(1 - (4**2 + 5**2 + 3**2) / 3 / 4)


@pytest.mark.slow
def test_an_lstm_controller_learns_a_small_search_from_asynchronous_collectors():
    params = "MathEnv.size=2", "TrainerConfig.unroll_length=3", "TrainerConfig.num_env_steps=3000"
    params += "TrainerConfig.algorithm_ctor=@AsyncPPOAlgorithm", "Collectors.synchronous=False", "Collectors.count=1"
    assert train.main(["--conf=ppo_math", "--conf=collectors", "--seed=0", *(f"--conf_param={p}" for p in params)]) == 0
    assert play.main(["--norender", "--result_file=r.json"]) == 0
    assert min(json.loads(Path("r.json").read_text())["returns"]) >= 0.5  # Random choices average -0.375.
    (best,) = Path("runs").glob("*/best_architectures.json")
    assert json.loads(best.read_text())[0] == {"score": 1, "architecture": {"x0": 2, "x1": -1}}


def test_the_digits_evaluator_repeats_and_tells_good_networks_from_bad():
    evaluator = DigitsEvaluator()
    linear = {node: operations[0] for node, operations in evaluator.search_space.items()}
    narrow = {**linear, "width_0": 8, "width_1": 8, "width_2": 8}
    assert evaluator(linear) == evaluator(linear) > 0.8 > evaluator(narrow)


def test_an_evaluator_gets_the_nodes_in_the_order_of_the_space():
    env = ArchitectureSearchEnv(1, {"layer_2": [1], "layer_10": [5]}, lambda each: next(iter(each.values())))
    env.reset()
    assert [env.step(np.zeros(1, int))[1].item() for _ in range(2)] == [0, 1]
