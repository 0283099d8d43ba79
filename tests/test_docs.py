import re
from pathlib import Path

import pytest

from alf_lite import TrainerConfig
from alf_lite.bin import train
from tests.building import ROOT, metrics_of

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language=""):
    found = re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)
    return [text for kind, text in found if kind == language]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_python_example_trains():
    exec(blocks("docs/confs.md", "python")[0], {})
    assert metrics_of("runs/mine")[-1]["iteration"] == 2


def test_the_multi_agent_example_trains():
    Path("tag.gin").write_text(blocks("docs/multi-agent.md")[0])
    short = ["--conf_param=TrainerConfig.num_iterations=2", "--conf_param=TrainerConfig.unroll_length=16"]
    assert train.main(["--conf=tag.gin", "--root_dir=run", *short]) == 0
    assert {"return/hunters", "return/prey"} <= metrics_of()[-1].keys()


def test_every_config_field_is_documented():
    text = "".join(page.read_text() for page in PAGES)
    assert [name for name in TrainerConfig.__dataclass_fields__ if name not in text] == []
