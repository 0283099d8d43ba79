"""Every algorithm on a strict stand-in for a GPU. To see one test, give pytest ``on_the_stand_in.py`` itself."""

from pathlib import Path

import pytest

from tests.building import run_python

# The first two go through every algorithm.
PARTS = [
    pytest.param("trains_saves", marks=pytest.mark.slow),
    pytest.param("waits_once", marks=pytest.mark.slow),
    "not trains_saves and not waits_once",
]


@pytest.mark.parametrize("part", PARTS)
def test_on_a_second_device(part):
    tests = Path(__file__).with_name("on_the_stand_in.py")
    assert " passed" in run_python(
        "-m", "pytest", tests, "-k", part, "--tb=short", "--show-capture=no", "-p", "no:cacheprovider"
    )


@pytest.mark.slow
def test_the_rules_of_cuda_graphs_on_a_second_device():
    tests = Path(__file__).with_name("graphs_on_the_stand_in.py")
    assert " passed" in run_python("-m", "pytest", tests, "--tb=short", "--show-capture=no", "-p", "no:cacheprovider")
