import json
from pathlib import Path

import numpy as np
import pytest

from alf_lite.bin import plot
from alf_lite.playback.curves import band_of


def run_folder(name, seed, lr):
    folder = Path(name)
    folder.mkdir()
    (folder / "config.gin").write_text(f"TrainerConfig.random_seed = {seed}\nAdam.lr = {lr}\n")
    rows = [{"env_steps": step, "seconds": step / 2, "return": step + seed if step else None} for step in range(4)]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows) + '{"env_st')
    return folder


@pytest.mark.parametrize(("levels", "margin"), [([1], 0), ([0, 2], 12.706), ([0, 1, 2], 4.303 / 3**0.5)])
def test_the_band_is_students_interval_over_the_span_that_all_runs_cover(levels, margin):
    band = band_of([np.array([[0, level], [10 + level, level]], float) for level in levels])
    assert band.x[-1] == 10 + levels[0]
    np.testing.assert_allclose((band.mean[0], band.margin[0]), (1, margin), atol=2e-3)


def test_seeds_are_grouped_and_names_stay_text():
    folders = [run_folder("fast-0", 0, 0.1), run_folder("_$slow^$", 0, 0.01), run_folder("fast-1", 1, 0.1)]
    assert plot.grouped(folders) == {"fast": folders[::2], "_$slow^$": [folders[1]]}
    assert plot.main([*map(str, folders), "--out=figures/curves.svg"]) == 0
    picture = Path("figures/curves.svg").read_text()
    assert "fast (2 seeds)" in picture and "_$slow^$ (1 seed)" in picture


@pytest.mark.parametrize(
    ("flags", "cause"), [(["--metric=retrun"], "Did you mean 'return'"), (["--out=a.doc"], ".png"), (["no"], "no run")]
)
def test_a_mistake_is_named(flags, cause, capsys):
    assert plot.main([str(run_folder("run", 0, 1)), *flags]) == 2
    assert cause in capsys.readouterr().err
