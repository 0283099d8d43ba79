import json
import statistics
from pathlib import Path

import alf_lite
from benchmarks import results, returns


def test_the_results_page_has_the_table_of_the_kept_runs():
    assert results.page_with_table() == results.PAGE.read_text() and results.table() in results.PAGE.read_text()


def test_a_run_is_kept_with_its_score_and_shipped_without_its_moments(monkeypatch, tmp_path):
    for name, path in {"ROOT": tmp_path, "RUNS": tmp_path / "kept", "PLOT": tmp_path / "curves.png"}.items():
        monkeypatch.setattr(results, name, path)
    Path("pretrained").mkdir()
    returns.measure(
        "ppo",
        7,
        ["create_environment.env_name='CartPole-v1'", "TrainerConfig.num_iterations=1"],
        3,
        run := Path("ppo-7"),
    )
    results.keep(run, "ppo")
    results.ship(run, "mine")
    results.draw()
    mean = statistics.mean(json.loads((run / "result.json").read_text())["returns"])
    assert f"| `ppo` | CartPole-v1 | 2k | 7: {round(mean)}" in results.table().replace(f"{mean:.2f}", f"{round(mean)}")
    assert "| 475, its threshold |" in results.table() and Path("curves.png").stat().st_size
    shipped, whole = (alf_lite.load(each).algorithm.state_dict() for each in ("pretrained/mine", run))
    assert all(shipped[name].equal(whole[name]) for name in whole)
    assert next(Path("pretrained").rglob("optimizer.pt")).stat().st_size < 4000
