"""Every algorithm on a strict stand-in for a GPU. To see one test, give pytest ``on_the_stand_in.py`` itself."""

from pathlib import Path

import pytest

from tests.building import run_python

FILES = [Path(__file__).with_name(name) for name in ("on_the_stand_in.py", "graphs_on_the_stand_in.py")]


@pytest.mark.slow
@pytest.mark.parametrize("part", ["waits_once", "not waits_once"])
def test_on_a_second_device(part):
    options = "-k", part, "--tb=short", "--show-capture=no", "-p", "no:cacheprovider"
    assert " passed" in run_python("-m", "pytest", *FILES, *options)
