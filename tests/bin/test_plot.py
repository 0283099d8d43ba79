import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib.figure import Figure

from alf_lite.bin import plot
from alf_lite.bin.plot import band_of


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
    assert plot.grouped(folders) == {"fast": folders[::2], "_$slow^$": [folders[1]]}
    assert plot.main([*map(str, folders), "--out=figures/curves.svg"]) == 0
    image = Path("figures/curves.svg").read_text()
    assert "fast (2 seeds)" in image and "_$slow^$ (1 seed)" in image


@pytest.mark.parametrize(
    ("flags", "cause"), [(["--metric=retrun"], "Did you mean 'return'"), (["--out=a.doc"], ".png"), (["no"], "no run")]
)
def test_a_mistake_is_named(flags, cause, capsys):
    assert plot.main([str(run_folder("run", 0, 1)), *flags]) == 2
    assert cause in capsys.readouterr().err
