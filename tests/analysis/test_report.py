import os
import shutil
from html.parser import HTMLParser
from pathlib import Path

import pytest

from alf_lite.analysis.comparison import comparisons_of, scores_of
from alf_lite.analysis.runs import grouped
from alf_lite.bin import report
from tests.building import quickly
from tests.run_folders import written_run, written_seeds

HOSTILE = '<img src=x onerror="alert(1)">&amp;$a^$'


class Page(HTMLParser):
    def __init__(self, path="report.html"):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)


def verdict_of(first, second):
    groups = grouped([written_seeds("a", first), written_seeds("b", second)])
    (comparison,) = comparisons_of(scores_of(groups, "env_steps", "return"))
    return comparison


@pytest.mark.parametrize(
    ("first", "second", "probability", "verdict"),
    [
        ([1], [9], 1, "too few seeds"),
        ([1, 2, 3], [7, 8, 9], 1, "too few seeds"),
        ([1, 2, 3, 4], [6, 7, 8, 9], 1, "b beats a (p = 0.029)"),
        ([1, 2, 3, 8], [4, 5, 6, 7], 0.75, "may be chance"),
    ],
)
def test_a_group_wins_only_when_its_seeds_can_show_that(first, second, probability, verdict):
    comparison = verdict_of(first, second)
    assert (comparison.first, comparison.probability) == ("b", probability) and verdict in comparison.verdict
    assert (comparison.interval is None) == (len(first) < 4)


def test_seeds_in_progress_are_scored_where_all_have_come_and_a_longer_run_is_named():
    written_seeds("a", [4, 8])
    written_run("a/seed-2", [{"return": 0.5}, {"return": 1.5}], 2)
    written_run("a/seed-3", [], 3)
    with open("a/seed-2/metrics.jsonl", "a") as file:
        file.write('{"iteration": 3, "env_steps": 30000, "return": 1')
    scores = scores_of(grouped(["a", written_seeds("b", [1])]), "env_steps", "return")
    assert (scores[0].x, scores[0].values.tolist()) == (20_000, [2, 4, 1.5])
    assert "b has trained for longer" in comparisons_of(scores)[0].verdict
    assert report.main(["a", "b"]) == 0 and "a/seed-3 has no score yet, and is left out." in Page().texts


def test_the_page_has_the_scores_the_differing_settings_and_nothing_from_elsewhere(capsys):
    runs = (
        written_seeds("a", [1, 2, 3, 40], Adam_lr=0.1, Adam_eps=1),
        written_seeds("b", [5, 6], Adam_lr=0.2, Adam_eps=1),
    )
    assert report.main(runs) == 0 and "a: return 2.5, the interquartile mean of 4 seeds" in capsys.readouterr().out
    page = Page()
    assert {"2.5", "1; 2; 3; 40", "too few seeds", "75%", "Adam.lr", "0.1", "0.2", "kl"} <= set(page.texts)
    assert not {"Adam.eps", "TrainerConfig.random_seed"} & set(page.texts)
    links = [own[key] for _, own in page.tags for key in ("src", "href") if key in own]
    assert len(links) > 6 and all(link.startswith(("data:", "#")) for link in links)


def test_names_settings_and_info_keys_stay_text():
    written_run(HOSTILE, [{"return": 1, HOSTILE: 2, "text": "words"}], Task_name=HOSTILE)
    written_run("other\x1b", [{"return": [1, 2]}], Task_name="")
    assert report.main([HOSTILE, "other\x1b"]) == 0
    page = Page()
    assert page.texts.count(HOSTILE) > 4 and "other\\x1b" in page.texts
    assert not any("onerror" in own or own.get("src") == "x" or tag == "script" for tag, own in page.tags)


def test_a_hundred_thousand_lines_give_a_small_page():
    written_run("long", [{"return": step % 7, "vitals/kl": 0.01} for step in range(100_000)])
    assert report.main(["long"]) == 0 and Path("report.html").stat().st_size < 200_000


@pytest.mark.parametrize(("flags", "cause"), [(["--metric=retrun"], "Did you mean 'return'"), (["--out=a"], ".html")])
def test_a_mistake_is_named(flags, cause, capsys):
    assert report.main([written_seeds("a", [1]), *flags]) == 2 and cause in capsys.readouterr().err


@pytest.mark.slow
def test_a_browser_shows_all_of_it_at_desktop_and_phone_widths_with_no_request():
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium")) and not os.environ.get("CI"):
        pytest.skip("there is no chromium")
    quickly("ppo", "CartPole-v1", root_dir="pole", summary_interval=1)
    quickly("ppo", root_dir=(blind := HOSTILE + "x" * 80))
    assert report.main(["pole", blind, written_seeds("seeds", [1, 2, 3])]) == 0
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--host-resolver-rules=MAP * ~NOTFOUND"])
        for width in (1280, 360):
            page, events = browser.new_page(viewport={"width": width, "height": 800}, offline=True), []
            for kind in ("request", "console", "dialog", "pageerror"):
                page.on(kind, lambda event, events=events: events.append(getattr(event, "url", str(event))))
            page.goto(address := Path("report.html").absolute().as_uri())
            for summary in page.locator("details:not([open]) summary").element_handles():
                summary.click()
            video = "video => video.play().then(() => video.videoWidth)"
            assert page.locator("video").evaluate(video) == 600 and "has no video" in page.inner_text("#videos")
            sizes = page.evaluate("[...document.images].map(image => [image.naturalWidth, image.clientWidth])")
            assert len(sizes) > 10 and all(natural > 0 and 280 < shown < width for natural, shown in sizes)
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert [each for each in events if not each.startswith("data:")] == [address]
