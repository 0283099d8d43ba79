import json

import pytest

from benchmarks import scorecard, teaching
from benchmarks.scorecard_tasks import Task


def test_the_results_page_has_the_tables_of_the_kept_results():
    page = scorecard.PAGE.read_text()
    assert scorecard.page_with_tables() == page and scorecard.table_of(scorecard.LISTED) in page


def test_a_run_is_kept_and_its_share_is_measured_from_random_play(monkeypatch, tmp_path):
    monkeypatch.setattr(scorecard, "RESULTS", tmp_path)
    task = Task("tests.worlds:Bandit", 60, 1, 0.9, "a guess", episodes=200)
    scorecard.measure(task, 2002)
    random = json.loads(scorecard.result_file(task, "random").read_text())["score"]
    (result,) = scorecard.results_of(task).values()
    assert random == pytest.approx(1 / 3, abs=0.1) and result["core_minutes"] > 0
    assert random + result["share"] * (0.9 - random) == pytest.approx(result["score"])
    assert "Of these 3 runs, 1 have been made" in scorecard.summary_of([task]) and "| …; " in scorecard.table_of([task])


def test_the_tables_of_teaching_are_those_of_the_kept_results():
    page = teaching.PAGE.read_text()
    assert teaching.page_with_tables() == page
    assert page.count("<!-- benchmarks.teaching writes") == len(teaching.tables())
