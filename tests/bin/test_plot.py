import csv
import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib.figure import Figure

from alf_lite.analysis.curves import band_of, curves_of, smoothed
from alf_lite.analysis.runs import RunLog, grouped
from alf_lite.bin import plot
from tests.run_folders import written_run, written_seeds


def run_folder(name, seed, lr, steps=4):
    folder = Path(name)
    folder.mkdir()
    (folder / "config.gin").write_text(f"TrainerConfig.random_seed = {seed}\nAdam.lr = {lr}\n")
    lines = [{"env_steps": step, "seconds": step / 2, "return": step + seed if step else None} for step in range(steps)]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines) + '{"env_st')
    return folder


@pytest.mark.parametrize(("levels", "margin"), [([1], 0), ([0, 2], 12.706), ([0, 1, 2], 4.303 / 3**0.5)])
def test_the_band_is_students_interval_where_all_runs_have_values(levels, margin):
    band = band_of([np.array([[0, level], [10 + level, level]], float) for level in levels])
    np.testing.assert_allclose((band.mean[0], band.margin[0]), (1, margin), atol=2e-3)


def test_seeds_that_end_a_few_steps_apart_give_a_mean_without_a_jump():
    assert set(band_of([np.array([[10, 1], [5003, 1]], float), np.array([[12, 3], [5010, 3]], float)]).mean) == {2}


def test_seeds_of_different_lengths_are_drawn_whole(monkeypatch):
    band = band_of([np.array([[0, 1], [5000, 1]], float), np.array([[100, 3], [3183, 3]], float)])
    both = (band.x >= 100) & (band.x <= 3183)
    assert (band.x[0], band.x[both][-1], band.x[-1]) == (0, 3183, 5000)
    assert set(band.mean[both]) == {2} and set(band.mean[~both]) == {1} and not band.margin[~both].any()
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, path, dpi: (figures.append(figure), path.touch()))
    assert plot.main([str(run_folder("a-0", 0, 1, steps=9)), str(run_folder("a-1", 1, 1))]) == 0
    assert [line.get_xdata()[-1] for line in figures[0].axes[0].lines] == [8, 8, 3]


def test_an_image_that_fails_leaves_the_old_one(monkeypatch):
    def fail(figure, path, dpi):
        path.write_text("half")
        raise KeyboardInterrupt

    Path("plot.png").write_text("precious")
    monkeypatch.setattr(Figure, "savefig", fail)
    assert plot.main([str(run_folder("run", 0, 1))]) == 130
    assert Path("plot.png").read_text() == "precious" and sorted(map(str, Path().glob("*.png"))) == ["plot.png"]


def test_a_stored_conf_is_only_read():
    folder = run_folder("run", 0, "{'@': 'os:mkdir', 'args': ['called']}")
    (folder / "theirs.py").write_text("open('imported', 'w')")
    (folder / "config.gin").write_text("import theirs\n" + (folder / "config.gin").read_text())
    assert plot.main(["run"]) == 0 and not (Path("called").exists() or Path("imported").exists())


def test_a_name_with_control_characters_leaves_the_picture_readable():
    assert plot.main([str(run_folder("a\x1b<b>\n", 0, 1)), "--out=curves.svg"]) == 0
    ElementTree.parse("curves.svg")
    assert r"a\x1b&lt;b&gt;\n (1 seed)" in Path("curves.svg").read_text()


def test_seeds_are_grouped_and_names_stay_text():
    folders = [run_folder("fast-0", 0, 0.1), run_folder("_$slow^$", 0, 0.01), run_folder("fast-1", 1, 0.1)]
    groups = {name: [run.folder for run in runs] for name, runs in grouped(folders).items()}
    assert groups == {"fast": folders[::2], "_$slow^$": [folders[1]]}
    assert plot.main([*map(str, folders), "--out=figures/curves.svg"]) == 0
    image = Path("figures/curves.svg").read_text()
    assert "fast (2 seeds)" in image and "_$slow^$ (1 seed)" in image


def test_a_folder_of_seeds_is_named_after_itself_however_it_is_given():
    written_seeds("runs/ppo-3", [1, 2])
    Path("runs/ppo-3/seed-9").mkdir()
    for given in (["runs/ppo-3"], ["runs/ppo-3/seed-0", "runs/ppo-3/seed-1"]):
        assert {name: len(runs) for name, runs in grouped(given).items()} == {"ppo-3": 2}
    assert plot.main(["--out=newest.svg"]) == 0 and "ppo-3 (2 seeds)" in Path("newest.svg").read_text()


def test_a_figure_for_a_paper_has_its_labels_limits_axis_and_table(monkeypatch):
    runs = written_seeds("a", [4, 8]), written_seeds("b", [2], Adam_lr=1)
    flags = ["--labels", "=Ours", "$Theirs$", "--x", "seconds", "--xlim", "0", "1.5", "--ylim", "-1", "9", "--title=T"]
    assert plot.main([*runs, *flags, "--ylabel=Score", "--size", "3", "2", "--out=f.pdf", "--csv=f.csv"]) == 0
    pdf = Path("f.pdf").read_bytes()
    assert b"/MediaBox [ 0 0 216 144 ]" in pdf and b"/Type3" not in pdf
    with open("f.csv", newline="") as file:
        rows = {(row["group"], row["run"]): row for row in csv.DictReader(file)}  # Each one's last.
    mean = rows["'=Ours", "mean"]
    assert [float(mean[key]) for key in ("x", "value", "low")] == pytest.approx([2, 6, 6 - 12.706 * 2], abs=0.01)
    assert rows["'=Ours", "a/seed-1"]["value"] == "8.0" and rows["$Theirs$", "mean"]["low"] == ""
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, path, dpi: (figures.append(figure), path.touch()))
    assert plot.main([*runs, *flags]) == 0
    (panel,) = figures[0].axes
    assert (panel.get_xlim(), panel.get_ylim(), panel.get_xlabel()) == ((0, 1.5), (-1, 9), "seconds of training")
    assert [text.get_text() for text in panel.get_legend().get_texts()] == ["=Ours", "$Theirs$"]


def test_smoothing_removes_noise_and_leaves_a_straight_line_and_the_ends_as_they_are():
    x = np.arange(101.0)
    np.testing.assert_allclose(smoothed(np.stack([x, 2 * x], 1), 0.3)[:, 1], 2 * x)
    noisy = smoothed(np.stack([x, (-1) ** x], 1), 0.1)[:, 1]
    assert np.abs(noisy[5:-5]) == pytest.approx(1 / 11) and noisy[0] == noisy[-1] == 1


def test_a_long_curve_is_averaged_down_with_its_ends_kept():
    run = RunLog(written_run("long", [{"return": step} for step in range(1, 1001)]))
    (curve,) = curves_of([run], "iteration", "return", most_points=50).values()
    assert len(curve) == 50 and curve[[0, -1]].tolist() == [[1, 1], [1000, 1000]] and (curve[:, 0] == curve[:, 1]).all()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--metric=retrun"], "Did you mean 'return'"),
        (["--out=a.doc"], ".png"),
        (["no"], "no run"),
        (["--labels", "a", "b"], "each of these 1 groups: run"),
        (["--smooth=10"], "share of the run"),
        (["--ylim", "2", "1"], "lower one first"),
        (["--size", "800", "600"], "inches"),
        (["--csv=run/episodes.csv"], "run's own log"),
    ],
)
def test_a_mistake_is_named(flags, cause, capsys):
    assert plot.main([str(run_folder("run", 0, 1)), *flags]) == 2
    assert cause in capsys.readouterr().err
